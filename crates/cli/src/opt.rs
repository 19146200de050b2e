//! `anfora opt`.

use std::io::Write;
use std::path::PathBuf;

use anfora::rewrite::{Rewriter, Rule};
use anfora::{Error, Model, Options};
use anfora_passes::{PassRun, Pipeline, STAGES, passes};
use clap::Args;

use crate::learner::usual_loss;
use crate::say;
use crate::settings::Rewriting;
use crate::training::Training;

#[derive(Args)]
pub struct OptArgs {
    /// An .onnx, .mindir, .anf or .anfora file. With a loss or an optimizer, its training step is shown
    #[arg(required_unless_present = "list")]
    model: Option<PathBuf>,
    /// Name the stages and the passes
    #[arg(long, exclusive = true)]
    list: bool,
    /// Run only these passes or rules, in this order
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    passes: Vec<String>,
    /// The last stage to run
    #[arg(long, value_name = "STAGE", default_value = "fuse", value_parser = STAGES, conflicts_with = "passes")]
    stop_after: String,
    /// In place of the IR, say why this rule or pass does not match where it could start
    #[arg(long, value_name = "NAME")]
    why: Option<String>,
    /// Also report each pass's time and firings, on standard error
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    rewriting: Rewriting,
    #[command(flatten)]
    training: Training,
}

pub fn opt(arguments: &OptArgs) -> Result<(), Error> {
    let Some(path) = &arguments.model else {
        list();
        return Ok(());
    };
    let usage = |error: anfora_ir::Error| Error::Usage(error.message);
    let (disabled, rules) = (arguments.rewriting.disable.clone(), arguments.rewriting.rules());
    let options = anfora_passes::Options {
        disabled,
        rules,
        verify: true,
        target: anfora::Options::default().compiler()?.passes.target,
    };
    options.check().map_err(usage)?;
    let mut names = arguments.passes.clone();
    if !names.is_empty() && !options.rules.is_empty() && !names.iter().any(|name| name == "rules") {
        names.push("rules".into());
    }
    let pipeline = if names.is_empty() {
        Pipeline::stages(STAGES[0], &arguments.stop_after)
    } else {
        Pipeline::named(&names)
    };
    let pipeline = pipeline.map_err(usage)?;

    let mut module = anfora::engine::read_module(path)?;
    if arguments.training != Training::default() {
        let mut settings = Options::default();
        arguments.rewriting.apply(&mut settings);
        let model = arguments.training.with_head(Model::new(module, &settings)?)?;
        let model = arguments.training.adapted(model, None)?;
        let loss = arguments.training.loss.unwrap_or_else(|| usual_loss(&model));
        module = model.training_step(&arguments.training.recipe(loss)?)?;
    }
    let mut answers = Vec::new();
    let module = pipeline.observe(module, &options, &mut |step| {
        if arguments.stats {
            let firings: Vec<_> =
                step.trace.counts().map(|(rule, count)| format!("{rule} x{count}")).collect();
            _ = writeln!(
                std::io::stderr(),
                "{:30} {:>9.1?}  {}",
                step.pass.name,
                step.time,
                firings.join(", ")
            );
        }
        answers.extend(arguments.why.as_ref().and_then(|name| why(name, &step, &options.rules)));
    })?;
    match &arguments.why {
        Some(name) if answers.is_empty() => {
            return Err(Error::Usage(format!("no rule called `{name}` has run")));
        }
        Some(_) => say(answers.into_iter().collect::<Result<Vec<_>, _>>()?.join("\n")),
        None => say(module.outline().to_string().trim_end()),
    }
    Ok(())
}

/// If this pass has the rule, how often it fired, and what stops it at each place that is left.
fn why(name: &str, step: &PassRun<'_>, user_rules: &[Rule]) -> Option<Result<String, anfora_ir::Error>> {
    let all = if step.pass.name == "rules" { user_rules } else { step.pass.rules() };
    let rules: Vec<_> =
        all.iter().filter(|rule| rule.name() == name || step.pass.name == name).cloned().collect();
    let fired: usize = rules.iter().map(|rule| step.trace.count(rule.name())).sum();
    let heading = format!("in the stage {}, `{name}` fired {fired} times", step.pass.stage);
    let attempts = (!rules.is_empty()).then(|| Rewriter::new(rules).attempts(step.module))?;
    Some(
        attempts
            .map(|attempts| attempts.iter().fold(heading, |text, attempt| format!("{text}\n  {attempt}"))),
    )
}

fn list() {
    for stage in STAGES {
        say(format!("{stage}:"));
        for pass in passes().iter().filter(|pass| pass.stage == stage) {
            say(format!(
                "  {:31}{}{}",
                pass.name,
                pass.summary,
                if pass.is_optional { "" } else { " (required)" }
            ));
        }
    }
}
