//! Lets matmuls skip the rows that cannot reach a result: padding that no attention reads, positions whose label is
//! ignored, and the zeros in their gradients.
//!
//! No row moves, so dropout, batch norm and returned tensors are as they were. A skipped row holds zeros, and what is
//! computed from it is *stale*: right where it is needed, and anything elsewhere, even NaN. So a stale value is
//! cleared before a product with zero would have hidden it.

mod analysis;
mod region;

use analysis::{Analysis, shape};
use anfora_ir::{Binary, Builder, Error, Module, Node, Op, Val, ops};
use anfora_program::{Claim, Target};
use anfora_rewrite::Trace;
use region::Region;
use rustc_hash::{FxHashMap, FxHashSet};

/// A mask for each query is made for no more scores than this, so that memory stays linear in a long sequence.
const MAX_MASK: usize = 512 * 512;

pub fn run(module: Module, target: &Target, trace: &mut Trace) -> Result<Module, Error> {
    let of_claim =
        |claim: &Claim| if let Claim::LiveRows { min_work } = *claim { Some(min_work) } else { None };
    let Some(min_work) = target.claims.iter().find_map(of_claim) else { return Ok(module) };
    let b = Builder::new(module);
    let entry = b.module().entry;
    let has_changed = b.within(entry, || {
        let body = b.module().body(entry);
        let body: Vec<_> = body.into_iter().map(|node| b.val(node)).collect();
        let sides = |&y: &Val<'_>| worthwhile(y, min_work).map(|[m, _, k]| m.max(k));
        let Some(most_rows) = body.iter().filter_map(sides).max() else { return false };
        let mut changes = Changes::new(Analysis::new(&b, &body, most_rows));
        body.iter().for_each(|&y| changes.visit(y, worthwhile(y, min_work).is_some()));
        changes.apply(&body, trace)
    });
    if has_changed { crate::algebra::tidy(b.finish()?, trace) } else { b.finish() }
}

/// The sizes of a large matmul of two matrices.
fn worthwhile(y: Val<'_>, min_work: usize) -> Option<[usize; 3]> {
    let [m, n] = matches!(y.data().op, Op::MatMul(_)).then(|| shape(y))?[..] else { return None };
    let k = *shape(y.input(0)).last()?;
    (m.min(n).min(k) > 1 && (m * n).saturating_mul(k) >= min_work).then_some([m, n, k])
}

struct Changes<'g> {
    analysis: Analysis<'g>,
    stale: FxHashSet<Node>,
    /// For a matmul, the live part of its first operand.
    live: FxHashMap<Node, Region>,
    /// For attention, the scores that its mask need not hide.
    scored: FxHashMap<Node, Region>,
    /// The values that become zero outside each of some regions.
    cleared: FxHashMap<Node, Vec<Region>>,
}

impl<'g> Changes<'g> {
    fn new(analysis: Analysis<'g>) -> Self {
        let (stale, live, scored, cleared) = Default::default();
        Self { analysis, stale, live, scored, cleared }
    }

    fn is_stale(&self, x: Val<'g>) -> bool {
        self.stale.contains(&x.node())
    }

    fn visit(&mut self, y: Val<'g>, is_worthwhile: bool) {
        let (inputs, needed, nonzero) = (y.inputs(), self.analysis.needed(y), self.analysis.nonzero(y));
        let mut is_stale = inputs.iter().any(|&x| self.is_stale(x));
        match &y.data().op {
            Op::MatMul(_) => {
                let terms = self.analysis.terms([inputs[0], inputs[1]]);
                for (&x, other) in inputs.iter().zip(&terms) {
                    if !other.is_all() {
                        self.clear(x);
                    }
                }
                let of_a = self.analysis.nonzero(inputs[0]);
                let (rows, terms) = (needed.and(&of_a).lines(0), terms[0].and(&of_a).lines(1));
                if let Some(live) = [rows, terms].into_iter().find(|live| is_worthwhile && !live.is_all()) {
                    is_stale |= !needed.lines(0).is_all();
                    self.live.insert(y.node(), live);
                }
            }
            Op::FusedAttention(op) => is_stale |= self.attend(y, op, self.analysis.needed_rows(y)),
            Op::FusedAttentionGrad(op) => {
                _ = self.attend(y, &op.forward(), self.analysis.nonzero(inputs[5]).lines(0))
            }
            Op::Binary(Binary::Mul) if is_stale => {
                inputs.iter().for_each(|&x| self.clear_outside(y, self.analysis.nonzero(x)))
            }
            Op::Binary(Binary::Div) if is_stale => self.clear_outside(y, nonzero),
            Op::Get(_) if is_stale && matches!(inputs[0].data().op, Op::LayerNormXBackprop(_)) => {
                self.clear_outside(y, nonzero)
            }
            _ => {}
        }
        // A tuple leaves it to its items.
        let is_partial = match y.data().op {
            Op::FusedAttention(_) | Op::FusedAttentionGrad(_) | Op::LayerNormXBackprop(_) => true,
            _ => y.ty().as_tensor().is_ok() && !needed.is_all(),
        };
        self.stale.extend((is_stale && is_partial).then_some(y.node()));
    }

    /// Hides the queries that do not count, and outright the keys that are only far below others, so that the device
    /// skips both. Tells whether it has hidden anything.
    fn attend(&mut self, y: Val<'g>, op: &ops::FusedAttention, queries: Region) -> bool {
        let (inputs, rank) = (y.inputs(), y.input(0).rank());
        inputs[..3].iter().for_each(|&x| self.clear(x));
        let scores = shape(inputs[0])[rank - 2] * shape(inputs[1])[rank - 3];
        if scores > MAX_MASK || inputs[3].as_uniform().is_some() {
            return false;
        }
        let mut scored = if op.zero_if_masked { queries } else { Region::all() };
        if inputs[3].dtype().is_float() {
            let (keys, by_keys) = (self.analysis.visible(&inputs, op.causal), shape(inputs[1]));
            let (batch, length) = (&by_keys[..rank - 3], by_keys[rank - 3]);
            let [from, to] = [&[length, 1][..], &[1, 1, length]].map(|last| [batch, last].concat());
            scored = scored.and(&self.analysis.masks.reshaped(&keys, &from, &to));
        }
        self.scored.extend((!scored.is_all()).then_some((y.node(), scored)));
        self.scored.contains_key(&y.node())
    }

    fn clear_outside(&mut self, y: Val<'g>, region: Region) {
        if !region.is_all() {
            let known = self.cleared.entry(y.node()).or_default();
            known.extend((!known.contains(&region)).then_some(region));
        }
    }

    /// Makes a value finite, in the kernel that computes its elements.
    fn clear(&mut self, x: Val<'g>) {
        let mut due = vec![x];
        while let Some(x) = due.pop() {
            match x.data().op {
                _ if !self.is_stale(x) => {}
                Op::Reshape(_)
                | Op::Transpose(_)
                | Op::Broadcast(_)
                | Op::Slice(_)
                | Op::Concat(_)
                | Op::Materialize(_) => due.extend(x.inputs()),
                Op::Cast(_) if x.input(0).dtype().is_float() => due.push(x.input(0)),
                // Its own operands have been cleared.
                Op::Get(_) if matches!(x.input(0).data().op, Op::FusedAttention(_)) => {}
                _ => self.clear_outside(x, self.analysis.needed(x)),
            }
        }
    }

    fn apply(mut self, body: &[Val<'g>], trace: &mut Trace) -> bool {
        let (b, masks) = (self.analysis.masks.b, &mut self.analysis.masks);
        for &y in body {
            let (live, cleared) = (self.live.get(&y.node()), self.cleared.get(&y.node()));
            let scored = self.scored.get(&y.node());
            if live.is_none() && scored.is_none() && cleared.is_none() {
                continue;
            }
            let (data, mut inputs) = (y.data(), y.inputs());
            let new = b.with_origin(data.origin.clone(), || {
                if let Some(scored) = scored {
                    trace.record(&"live_rows".into(), &data.origin);
                    inputs[3] = masks.hidden_outside(scored, inputs[3], inputs[0].rank());
                }
                let value = match live {
                    Some(live) => {
                        trace.record(&"live_rows".into(), &data.origin);
                        b.apply(ops::LiveMatMul {}, &[inputs[0], inputs[1], masks.booleans(live, 2)])
                    }
                    None => b.apply_exact(data.op.clone(), &inputs),
                };
                let clear = |x: Val<'g>, kept| {
                    masks.booleans(kept, y.rank()).select(x.cast(y.dtype().computed_as()), 0).cast(y.dtype())
                };
                cleared.into_iter().flatten().fold(value, clear)
            });
            b.redirect(y, new);
        }
        !(self.live.is_empty() && self.scored.is_empty())
    }
}
