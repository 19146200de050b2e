//! Chooses passes and runs them.

use std::time::{Duration, Instant};

use anfora_ir::{Error, Module, Origin};
use anfora_program::Target;
use anfora_rewrite::{Rewriter, Rule, Trace};

use crate::pipeline::PassBody;
use crate::{Pass, STAGES, legalize, live_rows, passes};

/// The name under which the merging of common subexpressions is switched off.
const CSE: &str = "cse";

#[derive(Clone, Debug)]
pub struct Options {
    /// The optional passes to skip, or single rules of theirs, by name.
    pub disabled: Vec<String>,
    /// More rules. They run on the model as it was written, and again after the algebra.
    pub rules: Vec<Rule>,
    /// Whether to verify the module after each pass.
    pub verify: bool,
    /// What `legalize` prepares the module for.
    pub target: Target,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            disabled: Vec::new(),
            rules: Vec::new(),
            verify: cfg!(debug_assertions),
            target: Target::default(),
        }
    }
}

fn complaint(message: String) -> Error {
    Error::new(&Origin::default(), message)
}

fn unknown_pass(name: &str) -> Error {
    complaint(format!("there is no pass or rule `{name}`; `anfora opt --list` names the passes"))
}

impl Options {
    /// Refuses to switch off what is unknown or required.
    pub fn check(&self) -> Result<(), Error> {
        let is_switch = |name: &str| name == CSE || legalize::SWITCHES.contains(&name);
        for name in &self.disabled {
            if is_switch(name) || self.rules.iter().any(|rule| rule.name() == name) {
                continue;
            }
            let has_name =
                |pass: &&Pass| pass.name == name || pass.rules().iter().any(|rule| rule.name() == name);
            if !passes().iter().find(has_name).ok_or_else(|| unknown_pass(name))?.is_optional {
                return Err(complaint(format!("`{name}` cannot be switched off")));
            }
        }
        Ok(())
    }

    fn allows(&self, name: &str) -> bool {
        !self.disabled.iter().any(|disabled| disabled == name)
    }
}

/// A pass that has just run.
pub struct PassRun<'a> {
    pub pass: &'a Pass,
    pub time: Duration,
    pub trace: &'a Trace,
    /// The module after it.
    pub module: &'a Module,
}

/// A list of passes to run.
#[derive(Clone, Debug)]
pub struct Pipeline(Vec<Pass>);

impl Pipeline {
    /// The stages from `first` to `last`.
    pub fn stages(first: &str, last: &str) -> Result<Self, Error> {
        let position = |name: &str| {
            let unknown =
                || complaint(format!("there is no stage `{name}`; the stages are {}", STAGES.join(", ")));
            STAGES.iter().position(|stage| *stage == name).ok_or_else(unknown)
        };
        let stages = STAGES.get(position(first)?..=position(last)?).unwrap_or_default();
        Ok(Self(passes().iter().filter(|pass| stages.contains(&pass.stage)).cloned().collect()))
    }

    /// These passes, in the order given. The name of a built-in rule stands for a pass of that rule alone.
    pub fn named(names: &[impl AsRef<str>]) -> Result<Self, Error> {
        let single = |name: &str| {
            passes().iter().find_map(|pass| {
                let rule = pass.rules().iter().find(|rule| rule.name() == name)?;
                Some(Pass { action: PassBody::Rules(vec![rule.clone()]), ..pass.clone() })
            })
        };
        let find = |name: &str| match passes().iter().rfind(|pass| pass.name == name) {
            Some(pass) => Ok(pass.clone()),
            None if name == CSE => Ok(Pass {
                name: CSE,
                stage: "simplify",
                summary: "merges common subexpressions",
                is_optional: true,
                action: PassBody::Simplify(Vec::new()),
            }),
            None if legalize::SWITCHES.contains(&name) => {
                let rules = legalize::rules(&Target::default(), |_| true)
                    .into_iter()
                    .filter(|rule| rule.name() == name);
                let whole = Self::named(&["legalize"])?.0.remove(0);
                Ok(Pass { action: PassBody::Rules(rules.collect()), ..whole })
            }
            None => single(name).ok_or_else(|| unknown_pass(name)),
        };
        names.iter().map(|name| find(name.as_ref())).collect::<Result<_, _>>().map(Self)
    }

    /// Only the passes that cannot be switched off.
    pub fn required(mut self) -> Self {
        self.0.retain(|pass| !pass.is_optional);
        self
    }

    pub fn run(&self, module: Module, options: &Options) -> Result<Module, Error> {
        self.observe(module, options, &mut |_| {})
    }

    /// Runs the passes, and shows `observer` the outcome of each.
    pub fn observe(
        &self,
        mut module: Module,
        options: &Options,
        observer: &mut dyn FnMut(PassRun<'_>),
    ) -> Result<Module, Error> {
        options.check()?;
        if options.verify {
            module.verify()?;
        }
        let rewriter =
            |rules: &[Rule]| Rewriter::new(rules.iter().filter(|rule| options.allows(rule.name())).cloned());
        let mut survey = None;
        for pass in self.0.iter().filter(|pass| options.allows(pass.name)) {
            module.require_room().map_err(complaint)?;
            let (start, mut trace) = (Instant::now(), Trace::default());
            module = match &pass.action {
                PassBody::Run(run) => {
                    survey = None;
                    run(module, &mut trace)
                }
                PassBody::Rules(rules) => rewriter(rules).run_surveyed(module, &mut survey, &mut trace),
                PassBody::Simplify(rules) => rewriter(rules).with_cse(options.allows(CSE)).run_surveyed(
                    module,
                    &mut survey,
                    &mut trace,
                ),
                // Expansions end, since no operator is defined by itself, but one may have any number of nodes.
                PassBody::Legalize => {
                    rewriter(&legalize::rules(&options.target, |name| options.allows(name)))
                        .with_budget(usize::MAX)
                        .run_surveyed(module, &mut survey, &mut trace)
                }
                PassBody::LiveRows => {
                    survey = None;
                    live_rows::run(module, &options.target, &mut trace)
                }
                PassBody::UserRules(_) if options.rules.is_empty() => continue,
                PassBody::UserRules(except) => {
                    let mut rules = options.rules.clone();
                    rules.retain(|rule| !except.iter().any(|operator| rule.mentions(operator)));
                    rewriter(&rules).with_cse(options.allows(CSE)).run_surveyed(
                        module,
                        &mut survey,
                        &mut trace,
                    )
                }
            }?;
            let time = start.elapsed();
            if options.verify {
                let blame = |error: Error| Error {
                    message: format!("after the pass `{}`: {}", pass.name, error.message),
                    ..error
                };
                module.verify().map_err(blame)?;
            }
            observer(PassRun { pass, time, trace: &trace, module: &module });
        }
        Ok(module.compact())
    }
}

/// Runs the stages up to `differentiate`. The result can still be differentiated, by its `load` nodes.
pub fn prepare(module: Module, options: &Options) -> Result<Module, Error> {
    run_until(module, "differentiate", options)
}

/// Runs every stage that comes before sizes are bound.
pub fn optimize(module: Module, options: &Options) -> Result<Module, Error> {
    run_until(module, "fuse", options)
}

/// Simplifies an optimised module again, once its sizes are bound, and legalizes it.
pub fn simplify(module: Module, options: &Options) -> Result<Module, Error> {
    Pipeline::stages("simplify", "legalize")?.run(module, options)
}

/// Runs the stages up to and including `stage`.
pub fn run_until(module: Module, stage: &str, options: &Options) -> Result<Module, Error> {
    Pipeline::stages(STAGES[0], stage)?.run(module, options)
}

/// Runs the named passes in the order given.
pub fn run_passes(module: Module, names: &[impl AsRef<str>], options: &Options) -> Result<Module, Error> {
    Pipeline::named(names)?.run(module, options)
}
