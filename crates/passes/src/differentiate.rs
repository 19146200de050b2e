//! Replaces each `backprop` by the gradients that it asks for.

use anfora_ir::{Builder, Error, Graph, Module, Op};
use anfora_rewrite::{Rewriter, Rule, Trace};
use rustc_hash::FxHashSet;

pub fn run(module: Module, trace: &mut Trace) -> Result<Module, Error> {
    let (entry, b) = (module.entry, Builder::new(module));
    expand_backprops(&b, entry, &mut FxHashSet::default(), trace)?;
    let has_gradients = trace.total() > 0;
    let unwatch = Rule::visitor("drop_watch", &["watch"], |site| Some(site.inputs[0]));
    let module = Rewriter::new([unwatch]).run(b.finish()?, trace)?;
    // Gradients bring tuples and closures of their own.
    if has_gradients { crate::specialise::run(&module) } else { Ok(module) }
}

/// Inner gradients come first, so that the outer ones differentiate ordinary nodes.
fn expand_backprops(
    b: &Builder,
    graph: Graph,
    done: &mut FxHashSet<Graph>,
    trace: &mut Trace,
) -> Result<(), Error> {
    let mut body = b.module().body(graph);
    body.retain(|&node| matches!(b.module()[node].op, Op::Function(_) | Op::Backprop(_)));
    for value in body.into_iter().map(|node| b.val(node)) {
        let data = value.data();
        match &data.op {
            Op::Function(function) if done.insert(function.graph) => {
                expand_backprops(b, function.graph, done, trace)?
            }
            Op::Backprop(_) => {
                let gradients = b.within(graph, || {
                    b.with_origin(data.origin.clone(), || data.op.expand(b, &value.inputs()))
                });
                b.check()?;
                gradients.inspect(|&gradients| b.redirect(value, gradients));
                trace.record(&"backprop".into(), &data.origin);
            }
            _ => {}
        }
    }
    Ok(())
}

/// Once every gradient is built, what steered them is only in the way.
pub fn drop_markers() -> Vec<Rule> {
    vec![Rule::visitor("drop_gradient_marker", &["stop_gradient", "custom_gradient"], |site| {
        Some(site.inputs[0])
    })]
}
