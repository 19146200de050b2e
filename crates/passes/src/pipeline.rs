//! The passes, in order.

use std::sync::LazyLock;

use anfora_ir::{Error, Module};
use anfora_rewrite::{Rule, Trace};

use crate::{algebra, dead_code, dead_stores, differentiate, push_slices, specialise};

/// The stages, in order.
pub const STAGES: [&str; 6] = ["specialise", "effects", "recognise", "differentiate", "simplify", "fuse"];

#[derive(Clone, Debug)]
pub struct Pass {
    pub name: &'static str,
    pub stage: &'static str,
    pub summary: &'static str,
    /// Whether it may be switched off.
    pub is_optional: bool,
    pub(crate) action: Action,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Run(fn(Module, &mut Trace) -> Result<Module, Error>),
    Rules(Vec<Rule>),
    /// Rules, with common subexpressions merged on the way.
    Simplify(Vec<Rule>),
    /// The rules in the options.
    UserRules,
}

impl Pass {
    /// The built-in rules that the pass consists of, if it does.
    pub fn rules(&self) -> &[Rule] {
        if let Action::Rules(rules) | Action::Simplify(rules) = &self.action { rules } else { &[] }
    }
}

/// The passes, in order. A name may come twice.
pub fn passes() -> &'static [Pass] {
    static PASSES: LazyLock<Vec<Pass>> = LazyLock::new(|| {
        let stages = STAGES.into_iter().zip(stages());
        stages
            .flat_map(|(stage, passes)| passes.into_iter().map(move |pass| Pass { stage, ..pass }))
            .collect()
    });
    &PASSES
}

fn optional(name: &'static str, action: Action, summary: &'static str) -> Pass {
    Pass { name, stage: "", summary, is_optional: true, action }
}

fn required(name: &'static str, action: Action, summary: &'static str) -> Pass {
    Pass { is_optional: false, ..optional(name, action, summary) }
}

#[rustfmt::skip]
fn stages() -> [Vec<Pass>; STAGES.len()] {
    use Action::{Rules, Run, Simplify, UserRules};
    let rules = optional("rules", UserRules, "applies your own rules");
    [
        vec![
            required("specialise", Run(|module, _| specialise::run(&module)),
                "inlines calls, turns tail recursion into loops and forwards writes to reads"),
        ],
        vec![optional("dead_stores", Run(dead_stores::run), "drops assignments that are overwritten or change nothing")],
        vec![
            rules.clone(),
            optional("canonicalize", Simplify(algebra::canonical()), "folds and simplifies, keeping every derivative"),
            optional("push_slices", Simplify(push_slices::rules()), "computes only the positions that a slice keeps"),
        ],
        vec![required("differentiate", Run(differentiate::run), "builds the gradients that `grad` asks for")],
        vec![
            required("drop_gradient_markers", Rules(differentiate::drop_markers()), "drops stop_gradient and custom_gradient"),
            optional("open_composites", Rules(algebra::open_composites()), "expands linear, attention and softmax_grad"),
            optional("algebra", Simplify(algebra::all()), "folds constants, merges common subexpressions and simplifies"),
            rules,
            optional("dead_code", Run(dead_code::run), "drops unused outputs, carried values and captures of control flow"),
        ],
        vec![],
    ]
}
