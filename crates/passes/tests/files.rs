//! Tests written as IR. Each file of `tests/ir` holds cases:
//!
//! ```text
//! // case: a name
//! // passes: algebra           or `stage: fuse`; it holds for the cases that follow, too
//! // fires: drop_neutral       or `declines: ...`; these rules, or any rule of these passes
//! // error: part of a message  for a module that must be refused
//! fn main(x: f32[3]) { x + 0 }
//! //= the printed result, which `ANFORA_BLESS=1 cargo test` rewrites
//! ```
//!
//! Every case is also evaluated before and after, on random inputs.

use std::collections::BTreeSet;
use std::path::Path;

use anfora_ir::{Module, text};
use anfora_passes::compare::{Random, difference, outcome};
use anfora_passes::{Options, Pipeline};

fn directive<'a>(case: &'a str, name: &str) -> Option<&'a str> {
    case.lines().find_map(|line| line.strip_prefix("// ")?.strip_prefix(name)?.strip_prefix(": "))
}

fn names(list: Option<&str>) -> Vec<&str> {
    list.map_or(Vec::new(), |list| list.split(", ").collect())
}

/// A module that asks for gradients or keywords has values only after the required passes.
fn evaluable(module: &Module, options: &Options) -> Module {
    let printed = module.to_string();
    if ["grad(", "keyword(", "spread(", "signature(", "backprop("]
        .iter()
        .any(|op| printed.contains(&format!(" {op}")))
    {
        Pipeline::stages("specialise", "differentiate")
            .unwrap()
            .required()
            .run(module.clone(), options)
            .unwrap()
    } else {
        module.clone()
    }
}

/// The printed result, or why the case fails.
fn check(case: &str, pipeline: &Pipeline) -> Result<String, String> {
    let (options, mut fired) = (Options { verify: true, ..Options::default() }, BTreeSet::new());
    let both = text::parse("case", case).and_then(|before| {
        let after = pipeline.observe(before.clone(), &options, &mut |step| {
            fired.extend(
                step.trace.counts().flat_map(|(rule, _)| [rule.to_owned(), step.pass.name.to_owned()]),
            );
        })?;
        Ok((before, after))
    });
    let (before, after) = match (both, directive(case, "error")) {
        (Err(error), Some(part)) if error.to_string().contains(part) => return Ok(String::new()),
        (Err(error), _) => return Err(error.to_string()),
        (Ok(_), Some(_)) => return Err("it was not refused".into()),
        (Ok(both), None) => both,
    };
    let printed = after.outline().to_string();
    if let Some(rule) = names(directive(case, "fires")).iter().find(|&&rule| !fired.contains(rule)) {
        return Err(format!("`{rule}` did not fire:\n{printed}"));
    }
    if let Some(rule) = names(directive(case, "declines")).iter().find(|&&rule| fired.contains(rule)) {
        return Err(format!("`{rule}` fired:\n{printed}"));
    }
    let reread = text::parse("result", &after.to_string()).map_err(|error| format!("{error}\n{printed}"))?;
    let [before, after, reread] = [before, after, reread].map(|module| evaluable(&module, &options));
    for seed in 0..4 {
        let arguments = Random(seed).arguments(&before).unwrap();
        let expected = outcome(&before, &arguments, &[]).map_err(|error| format!("before: {error}"))?;
        for module in [&after, &reread] {
            let found =
                outcome(module, &arguments, &[]).map_err(|error| format!("after: {error}\n{printed}"))?;
            difference(&expected, &found)
                .map_or(Ok(()), |difference| Err(format!("{difference}\n{printed}")))?;
        }
    }
    Ok(if directive(case, "declines").is_some() && fired.is_empty() { String::new() } else { printed })
}

fn check_file(path: &Path, failures: &mut Vec<String>) {
    let (old, mut new, mut pipeline) = (std::fs::read_to_string(path).unwrap(), Vec::new(), None);
    let is_blessing = std::env::var_os("ANFORA_BLESS").is_some();
    let mut parts = old.split("// case: ");
    let preamble = parts.next().unwrap();
    for part in parts {
        let case = format!("// case: {part}");
        if let Some(stage) = directive(&case, "stage") {
            pipeline = Some(Pipeline::stages("specialise", stage).unwrap());
        } else if let list @ Some(_) = directive(&case, "passes") {
            pipeline = Some(Pipeline::named(&names(list)).unwrap());
        }
        let place = format!("{}, case `{}`", path.display(), directive(&case, "case").unwrap());
        let input: Vec<_> = case.trim_end().lines().filter(|line| !line.starts_with("//=")).collect();
        match check(&case, pipeline.as_ref().expect("the first case names its passes")) {
            Ok(printed) => {
                let output: Vec<_> = printed
                    .lines()
                    .filter(|line| !line.is_empty())
                    .map(|line| format!("//= {line}\n"))
                    .collect();
                let blessed = format!("{}\n{}", input.join("\n"), output.concat());
                if !is_blessing && blessed.trim_end() != case.trim_end() {
                    failures.push(format!("{place}: the result is now\n{printed}"));
                }
                new.push(blessed);
            }
            Err(why) => {
                failures.push(format!("{place}: {why}"));
                new.push(format!("{}\n", case.trim_end()));
            }
        }
    }
    if is_blessing {
        std::fs::write(path, format!("{preamble}{}", new.join("\n"))).unwrap();
    }
}

#[test]
fn files() {
    let mut failures = Vec::new();
    for entry in std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/ir")).unwrap() {
        check_file(&entry.unwrap().path(), &mut failures);
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}
