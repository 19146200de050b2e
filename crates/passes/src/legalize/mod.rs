//! Leaves only what the planner can lower for a target: primitives in types that the target computes in, and
//! the operators that it claims. Only it and `live_rows`, which follows it, know the target.
//!
//! The rules are tried in order, and again on whatever they build:
//!
//! | Rule | Gives |
//! |---|---|
//! | `even_pads` | a convolution that the target can claim |
//! | `widen_halves` | the operator in `f32`, rounded once at its results |
//! | `leave_unfused` | a kernel of its own, for an operator that its pass has not prepared |
//! | `winograd`, `skip_masked_blocks`, `one_pass_batch_norm` | a faster form of an operator that is not claimed |
//! | `expand` | the definition of such an operator |

mod bands;
mod claims;
mod even_pads;
mod halves;
mod one_pass;
mod unslice;
mod winograd;

use anfora_ir::{Class, Op, Val};
use anfora_program::Target;
use anfora_rewrite::{Rule, Site};

use crate::fuse::split::open_update;
use claims::is_claimed;
pub use halves::computes;

/// The rules that `--disable` knows. Without `claims`, every operator expands.
pub const SWITCHES: [&str; 4] = ["claims", "winograd", "skip_masked_blocks", "one_pass_batch_norm"];

type Legalizer = for<'g> fn(&Site<'_, 'g>, &Target) -> Option<Val<'g>>;

pub fn rules(target: &Target, allows: impl Fn(&str) -> bool) -> Vec<Rule> {
    let mut target = target.clone();
    // A fused attention skips masked blocks by itself.
    target.claims.retain(|claim| {
        allows("claims")
            && (allows("skip_masked_blocks") || !matches!(claim, anfora_program::Claim::Attention { .. }))
    });
    let rule = |name: &str, roots: &[&str], legalize: Legalizer| {
        let target = target.clone();
        Rule::visitor(name, roots, move |site| {
            // An expansion keeps its operator's origin, so that messages name the user's line.
            let build = || site.b.with_origin(site.root.data().origin.clone(), || legalize(site, &target));
            (!is_claimed(site.op, site.inputs, &target)).then(build).flatten()
        })
    };
    let own = [
        rule("even_pads", &["conv", "conv_grad"], |site, target| {
            even_pads::rewrite(site.op, site.inputs, target)
        }),
        rule("widen_halves", &[], halves::widen),
        rule("leave_unfused", &[], |site, _| leave_unfused(site)),
        rule("winograd", &["conv", "conv_grad"], |site, _| winograd::rewrite(site.op, site.inputs)).finite(),
        rule("skip_masked_blocks", &["fused_attention", "fused_attention_grad"], |site, target| {
            bands::in_bands(site.op, site.inputs, target)
        })
        .finite(),
        rule("one_pass_batch_norm", &["batch_norm"], |site, target| {
            one_pass::batch_norm(site.op, site.inputs, target)
        })
        .finite(),
        rule("expand", &[], |site, _| expand(site)),
        // Attention's gradient leaves that of the keys transposed.
        crate::algebra::transpose_into_matmul(),
    ];
    [crate::algebra::structure(), own.into()].concat()
}

fn expand<'g>(site: &Site<'_, 'g>) -> Option<Val<'g>> {
    let writes = matches!(site.op.class(), Class::Updates(_)) && site.inputs[0].is_weight();
    (!writes)
        .then(|| site.op.expand(site.b, site.inputs).or_else(|| unslice::rewrite(site.op, site.inputs)))?
}

/// A fused kernel holds only tensors and one kind of result. So an update that still has its state token, and
/// LayerNorm's gradient before it is split, run by themselves, on operands in memory.
fn leave_unfused<'g>(site: &Site<'_, 'g>) -> Option<Val<'g>> {
    let stored = || site.inputs.iter().map(|x| x.materialized()).collect::<Vec<_>>();
    match (site.op, site.op.class(), site.inputs) {
        (Op::LayerNormGrad(_), ..) => {
            let results = site.op.expand(site.b, &stored())?.items();
            Some(site.b.tuple(&results.into_iter().map(Val::materialized).collect::<Vec<_>>()))
        }
        (Op::Assign(_), _, [_, _]) => None,
        (_, Class::Updates(_), [first, ..]) if first.is_weight() => {
            let results = open_update(site.op, &stored())?;
            Some(if matches!(site.root.ty(), anfora_ir::Type::Tuple(_)) { results } else { results.get(0) })
        }
        _ => None,
    }
}
