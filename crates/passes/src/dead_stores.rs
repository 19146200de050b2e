//! Drops the assignments that change nothing, or that a later one overwrites.

use anfora_ir::{Builder, Class, Error, Module, Op, Type, Weight};
use anfora_rewrite::Trace;
use rustc_hash::FxHashSet;

/// It acts on the one chain of writes that specialisation leaves, and stops at anything else.
pub fn run(module: Module, trace: &mut Trace) -> Result<Module, Error> {
    let (mut chain, body) = (Vec::new(), module.body(module.entry));
    let is_forwarded = body.iter().all(|&node| match module[node].op {
        Op::Load(_) => {
            module[node].inputs.get(1).is_some_and(|&token| matches!(module[token].op, Op::State(_)))
        }
        ref op => {
            op.class() != Class::Calls
                || module[node].inputs.iter().all(|&input| module[input].ty != Type::State)
        }
    });
    let result = body.last().filter(|&&result| is_forwarded && matches!(module[result].op, Op::Depend(_)));
    let mut link = result.map(|&result| module[result].inputs[1]);
    while let Some(token) = link
        && let (Op::UpdateState(_), &[before, write]) = (&module[token].op, &module[token].inputs[..])
        && let Class::Updates(count) = module[write].op.class()
    {
        let weights: Vec<_> =
            module[write].inputs[..count].iter().filter_map(|&input| module.referent(input)).collect();
        chain.push((token, write, weights));
        link = Some(before);
    }
    if !link.is_some_and(|first| matches!(module[first].op, Op::State(_))) {
        return Ok(module);
    }

    let (mut dead, mut overwritten) = (FxHashSet::default(), FxHashSet::<Weight>::default());
    for (token, write, weights) in &chain {
        if !matches!(module[*write].op, Op::Assign(_)) {
            weights.iter().for_each(|weight| _ = overwritten.remove(weight));
        } else if weights.iter().any(|&weight| !overwritten.insert(weight)) {
            dead.insert(*token);
        }
    }
    let (b, mut changed) = (Builder::new(module), FxHashSet::default());
    for (token, write, weights) in chain.into_iter().rev() {
        let (token, write) = (b.val(token), b.val(write));
        let restores = || {
            let value = write.input(1);
            let source =
                matches!(value.data().op, Op::Load(_)).then(|| b.module().referent(value.input(0).node()));
            source.flatten().is_some_and(|weight| weights == [weight] && !changed.contains(&weight))
        };
        if dead.contains(&token.node()) || matches!(write.data().op, Op::Assign(_)) && restores() {
            trace.record(&"drop_dead_store".into(), &write.data().origin);
            b.redirect(token, token.input(0));
            b.redirect(write, write.input(1));
        } else {
            changed.extend(weights);
        }
    }
    crate::algebra::tidy(b.finish()?, trace)
}
