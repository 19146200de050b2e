//! The passes, in order.

use std::sync::LazyLock;

use anfora_ir::{Error, Module};
use anfora_rewrite::{Rule, Trace};

use crate::recognise::{activation, attention, loss, norm};
use crate::{algebra, dead_code, dead_stores, differentiate, fuse, grad_partial, push_slices, specialise};

/// The stages, in order. The last two run once sizes are bound.
pub const STAGES: [&str; 8] =
    ["specialise", "effects", "recognise", "differentiate", "simplify", "fuse", "expand", "legalize"];

#[derive(Clone, Debug)]
pub struct Pass {
    pub name: &'static str,
    pub stage: &'static str,
    pub summary: &'static str,
    /// Whether it may be switched off.
    pub is_optional: bool,
    pub(crate) action: PassBody,
}

#[derive(Clone, Debug)]
pub(crate) enum PassBody {
    Run(fn(Module, &mut Trace) -> Result<Module, Error>),
    Rules(Vec<Rule>),
    /// Rules, with common subexpressions merged on the way.
    Simplify(Vec<Rule>),
    /// The rules in the options, less those that mention these operators.
    UserRules(&'static [&'static str]),
    /// The rules that the target in the options calls for.
    Legalize,
    /// It runs if that target can leave rows out.
    LiveRows,
}

impl Pass {
    /// The built-in rules that the pass consists of, if it does.
    pub fn rules(&self) -> &[Rule] {
        if let PassBody::Rules(rules) | PassBody::Simplify(rules) = &self.action { rules } else { &[] }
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

fn optional(name: &'static str, action: PassBody, summary: &'static str) -> Pass {
    Pass { name, stage: "", summary, is_optional: true, action }
}

fn required(name: &'static str, action: PassBody, summary: &'static str) -> Pass {
    Pass { is_optional: false, ..optional(name, action, summary) }
}

#[rustfmt::skip]
fn stages() -> [Vec<Pass>; STAGES.len()] {
    use PassBody::{Rules, Run, Simplify, UserRules};
    let rules = |except| optional("rules", UserRules(except), "applies your own rules");
    let softmax_grad = |name, spelling, summary| optional(name, Rules(fuse::softmax_grad_ext_fusion(name, spelling)), summary);
    let unify = |name, operator, summary| optional(name, Rules(fuse::unify_output(name, operator)), summary);
    [
        vec![
            optional("grad_partial_transform", Rules(grad_partial::rules()), "moves the bound values of a closure out of its grad"),
            required("specialise", Run(|module, _| specialise::run(&module)),
                "inlines calls, turns tail recursion into loops and forwards writes to reads"),
        ],
        vec![optional("dead_stores", Run(dead_stores::run), "drops assignments that are overwritten or change nothing")],
        vec![
            // Dropping one of these would keep the values and change the gradients.
            rules(&["stop_gradient", "custom_gradient", "watch", "backprop"]),
            optional("canonicalize", Simplify(algebra::canonical()), "folds and simplifies, keeping every derivative"),
            optional("recognise_layer_norm", Rules(norm::layer_norm()), "finds LayerNorm, with its scale and shift"),
            optional("recognise_rms_norm", Rules(norm::rms_norm()), "finds RMSNorm"),
            optional("recognise_gelu", Rules(activation::gelu()), "finds GELU, by erf or by tanh"),
            optional("recognise_softmax", Rules(activation::softmax()), "finds softmax and its logarithm"),
            optional("recognise_attention", Rules(attention::rules()), "finds scaled, masked attention"),
            optional("recognise_cross_entropy", Rules(loss::rules()), "finds cross-entropy against labels"),
            optional("push_slices", Simplify(push_slices::rules()), "computes only the positions that a slice keeps"),
        ],
        vec![required("differentiate", Run(differentiate::run), "builds the gradients that `grad` asks for")],
        vec![
            required("drop_gradient_markers", Rules(differentiate::drop_markers()), "drops stop_gradient and custom_gradient"),
            optional("open_composites", Rules(algebra::open_composites()), "expands linear, attention, softmax_grad and padded max pools"),
            optional("algebra", Simplify(algebra::all()), "folds constants, merges common subexpressions and simplifies"),
            rules(&[]),
            optional("dead_code", Run(dead_code::run), "drops unused outputs, carried values and captures of control flow"),
        ],
        vec![
            optional("layer_norm_grad_split", Rules([fuse::layer_norm_grad_split(), algebra::structure()].concat()),
                "splits LayerNorm's gradient into its row half and its column half"),
            softmax_grad("softmax_grad_ext_fusion", "s * y * d", "fuses a scaled softmax's gradient, (s * y) * d"),
            softmax_grad("softmax_grad_ext_fusion_v2", "ordered(s * (y * d))", "the same for s * (y * d)"),
            softmax_grad("softmax_grad_ext_fusion_v3", "ordered(y * d * s)", "the same for (y * d) * s"),
            unify("ftrl_unify_output", "apply_ftrl", "makes FTRL return all that it updates"),
            unify("momentum_unify_output", "apply_momentum", "the same for Momentum"),
            unify("rmsprop_unify_output", "apply_rmsprop", "the same for RMSProp"),
            unify("centered_rmsprop_unify_output", "apply_centered_rmsprop", "the same for centered RMSProp"),
            optional("split_assign", Rules(fuse::split::split_assign()), "moves an assignment's token onto its weight"),
        ],
        vec![optional("expand_updates", Rules(fuse::split::expand_updates()), "opens optimizers into loads, arithmetic and assignments")],
        vec![
            required("legalize", PassBody::Legalize, "keeps what the target claims, expands the rest, and widens half floats"),
            optional("live_rows", PassBody::LiveRows, "lets matmuls skip the rows that masks and labels keep from every result"),
        ],
    ]
}
