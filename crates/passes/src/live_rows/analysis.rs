//! Finds where each value may be other than zero, and then where it is needed.
//!
//! Both take the product of zero and a finite value for zero. Masks come only from *early* values, which depend on no
//! matmul.

use anfora_ir::{Binary, Builder, DType, Node, Op, Reduction, Unary, Val, ops};
use rustc_hash::FxHashMap;

use super::finite::Finite;
use super::keys::KeyMasks;
use super::region::{Masks, Region};

/// A tensor, or an item of a tuple.
type Item = (Node, usize);

pub struct Analysis<'g> {
    pub masks: Masks<'g>,
    pub finite: Finite<'g>,
    /// What is missing may be other than zero everywhere.
    nonzero: FxHashMap<Item, Region>,
    /// What is missing is needed nowhere.
    needed: FxHashMap<Item, Region>,
    pub keys: KeyMasks,
}

pub fn shape(x: Val<'_>) -> Vec<usize> {
    x.ty().as_tensor().ok().and_then(|ty| ty.sizes()).unwrap_or_default()
}

fn item(x: Val<'_>) -> Item {
    match &x.data().op {
        Op::Get(get) => (x.input(0).node(), get.index),
        _ => (x.node(), 0),
    }
}

/// Each part of a concatenation, with its start and its size.
fn parts<'g>(inputs: &[Val<'g>], axis: usize) -> impl Iterator<Item = (Val<'g>, [usize; 2])> {
    inputs.iter().scan(0, move |end, &part| {
        let size = shape(part)[axis];
        *end += size;
        Some((part, [*end - size, size]))
    })
}

fn is_by_rows(op: &ops::LayerNormXBackprop, x: Val<'_>) -> bool {
    op.axis.index() + 1 == x.rank()
}

fn is_of_rows(op: &ops::SoftmaxGradExt, y: Val<'_>) -> bool {
    matches!(op.axes[..], [axis] if axis.index() + 1 == y.rank())
}

impl<'g> Analysis<'g> {
    /// `body` has each node after its operands, and ends with the result.
    pub fn new(b: &'g Builder, body: &[Val<'g>], most_rows: usize) -> Self {
        let (masks, finite) = (Masks::new(b, most_rows), Finite::new(b, body));
        let (nonzero, needed, keys) = Default::default();
        let mut this = Self { masks, finite, nonzero, needed, keys };
        for &y in body {
            let (op, inputs) = (y.data().op.clone(), y.inputs());
            let regions = this.find_nonzero(y, &op, &inputs).into_iter().enumerate();
            this.nonzero
                .extend(regions.filter(|it| !it.1.is_all()).map(|(at, region)| ((y.node(), at), region)));
        }
        body.last().into_iter().for_each(|&result| this.need(result, Region::all()));
        for &y in body.iter().rev().filter(|y| !matches!(y.data().op, Op::Get(_))) {
            let inputs = y.inputs();
            let mut regions = this.find_needed(y, &y.data().op.clone(), &inputs).into_iter();
            inputs.into_iter().for_each(|x| this.need(x, regions.next().unwrap_or_else(Region::all)));
        }
        this
    }

    pub fn nonzero(&self, x: Val<'g>) -> Region {
        self.nonzero.get(&item(x)).cloned().unwrap_or_else(Region::all)
    }

    pub fn needed(&self, x: Val<'g>) -> Region {
        self.needed.get(&item(x)).cloned().unwrap_or_default()
    }

    /// The queries for which any result of an attention is needed.
    pub fn needed_rows(&self, attention: Val<'g>) -> Region {
        let regions = (0..3).filter_map(|at| self.needed.get(&(attention.node(), at)));
        regions.fold(Region::default(), |all, own| all.or(own)).lines(0)
    }

    fn need(&mut self, x: Val<'g>, region: Region) {
        let items = match x.ty() {
            anfora_ir::Type::Tuple(items) => {
                (0..items.len()).map(|at| (x.node(), at)).chain([item(x)]).collect()
            }
            _ => vec![item(x)],
        };
        for item in items {
            let known = self.needed.entry(item).or_default();
            *known = known.or(&region.within(&shape(x)));
        }
    }

    /// Where a product may be other than zero, by the region of one factor alone.
    pub fn times(&mut self, region: Region, other: Val<'g>) -> Region {
        if region.is_all() || self.finite.holds(other) { region } else { Region::all() }
    }

    /// The same for a product, given where each factor may be other than zero.
    fn product(&mut self, [a, b]: [Val<'g>; 2], [of_a, of_b]: [Region; 2]) -> Region {
        let by_one = self.times(of_a.clone(), b).and(&self.times(of_b.clone(), a));
        if by_one.is_all() { of_a.or(&of_b) } else { by_one }
    }

    fn swapped(&mut self, region: &Region, rank: usize) -> Region {
        self.masks.transposed(region, &(0..rank - 2).chain([rank - 1, rank - 2]).collect::<Vec<_>>())
    }

    /// The columns of `a` whose terms in `a @ b` may be other than zero.
    pub fn terms(&mut self, [a, b]: [Val<'g>; 2]) -> Region {
        let of_b = self.swapped(&self.nonzero(b).lines(0), b.rank());
        self.product([a, b], [self.nonzero(a).lines(1), of_b])
    }

    /// The queries of an attention's gradient that add to it.
    pub fn rows_with_gradient(&mut self, gradient: Val<'g>) -> Region {
        self.times(self.nonzero(gradient.input(5)).lines(0), gradient)
    }

    /// Where `x` may be true, or false.
    fn may_be(&mut self, x: Val<'g>, truth: bool) -> Region {
        match x.data().op.clone() {
            _ if truth && x.dtype() == DType::Bool => self.nonzero(x),
            Op::Broadcast(_) => self.may_be(x.input(0), truth),
            Op::Reshape(_) => {
                let source = self.may_be(x.input(0), truth);
                self.masks.reshaped(&source, &shape(x.input(0)), &shape(x))
            }
            _ if !self.finite.is_early(x) || !self.masks.is_small(&shape(x)) => Region::all(),
            _ if truth => {
                let zero = self.masks.scalar(x.dtype(), 0);
                let booleans = self.masks.apply(Binary::Ne, &[x, zero]);
                self.masks.region(booleans, &shape(x))
            }
            _ => {
                let booleans = self.masks.apply(Unary::Not, &[x]);
                self.masks.region(booleans, &shape(x))
            }
        }
    }

    /// The positions along an axis of `x` that some indices name.
    fn picked(&mut self, x: Val<'g>, indices: Val<'g>, axis: usize) -> Region {
        let (mut sizes, count) = (shape(x).split_off(axis), shape(indices).iter().product::<usize>());
        sizes[1..].fill(1);
        if !(self.finite.is_early(indices) && self.masks.is_small(&sizes) && count < sizes[0]) {
            return Region::all();
        }
        let [none, ones] = [(&sizes[..1], 0), (&shape(indices)[..], 1)]
            .map(|(sizes, value)| self.masks.full(sizes, DType::I32, value));
        let hits = self.masks.apply(ops::ScatterAdd { axis: 0.into(), clamp: true }, &[none, indices, ones]);
        let zero = self.masks.scalar(DType::I32, 0);
        let booleans = self.masks.apply(Binary::Ne, &[hits, zero]);
        self.masks.region(booleans, &sizes)
    }

    /// For each item of `y`, or for the first few.
    fn find_nonzero(&mut self, y: Val<'g>, op: &Op, inputs: &[Val<'g>]) -> Vec<Region> {
        if y.as_uniform().is_some_and(|value| !value.is_true()) {
            return vec![Region::default()];
        }
        let of: Vec<_> = inputs.iter().map(|&x| self.nonzero(x)).collect();
        vec![match op {
            Op::Parameter(input) if input.name == super::SEED && shape(y).len() == 3 => {
                let rows = y.widened().not_equal(0).cast(DType::I32).amax([-1], true).not_equal(0);
                self.masks.region(rows, &shape(rows))
            }
            Op::Cast(_) if inputs[0].dtype().is_integer() && of[0].is_all() && y.dtype().is_float() => {
                self.may_be(inputs[0], true)
            }
            Op::Broadcast(_) | Op::Materialize(_) => of[0].clone(),
            Op::Reshape(_) => self.masks.reshaped(&of[0], &shape(inputs[0]), &shape(y)),
            _ if y.ty().as_tensor().is_ok_and(|ty| ty.dtype == DType::Bool)
                && self.finite.is_early(y)
                && self.masks.is_small(&shape(y)) =>
            {
                self.masks.region(y, &shape(y))
            }
            Op::Cast(_) | Op::Unary(Unary::Neg) => of[0].clone(),
            Op::Unary(Unary::Exp) => self.unhidden_scores(y),
            Op::SoftmaxGradExt(op) if is_of_rows(op, y) => self.times(of[0].lines(0).and(&of[1]), y),
            Op::Binary(Binary::Div) if !of[0].is_all() && self.finite.divides(inputs[1]) => of[0].clone(),
            Op::Binary(Binary::Mul) => self.product([inputs[0], inputs[1]], [of[0].clone(), of[1].clone()]),
            Op::Binary(Binary::Add | Binary::Sub) => of[0].or(&of[1]),
            Op::Select(_) if of[1] == of[2] => of[1].clone(),
            Op::Select(_) => of[0].and(&of[1]).or(&self.may_be(inputs[0], false).and(&of[2])),
            Op::Transpose(op) => {
                self.masks.transposed(&of[0], &op.axes.iter().map(|axis| axis.index()).collect::<Vec<_>>())
            }
            Op::Slice(op) => self.masks.sliced(&of[0], y.rank(), op),
            Op::Concat(op) if !of.iter().all(Region::is_all) => {
                let axis = op.axis.index();
                let placed = parts(inputs, axis)
                    .zip(&of)
                    .map(|((_, at), own)| self.masks.placed(own, &shape(y), axis, at));
                placed.fold(Region::default(), |all, own| all.or(&own))
            }
            Op::Reduce(op) if op.how == Reduction::Sum => {
                let kept = op.result_shape(&shape(inputs[0]), Some(1));
                self.masks.reshaped(&of[0].within(&kept), &kept, &shape(y))
            }
            Op::MatMul(_) => {
                let [rows, columns] = [0, 1].map(|at| match of[at].lines(at) {
                    lines if lines.is_all() || self.finite.holds_if_shared(inputs[1 - at]) => lines,
                    _ => Region::all(),
                });
                rows.and(&columns)
            }
            Op::ScatterAdd(op) if !of[0].is_all() => of[0].or(&self.picked(y, inputs[1], op.axis.index())),
            Op::LayerNormXBackprop(op) if is_by_rows(op, inputs[0]) => self.times(of[1].lines(0), y),
            Op::FusedAttentionGrad(op) => {
                let rows = self.rows_with_gradient(y);
                let keys = self.keys_of(y, op.causal, &rows);
                return vec![rows, keys.clone(), keys];
            }
            _ => Region::all(),
        }]
    }

    /// For each operand of `y`, or for the first few.
    fn find_needed(&mut self, y: Val<'g>, op: &Op, inputs: &[Val<'g>]) -> Vec<Region> {
        let own = self.needed(y);
        match op {
            Op::Binary(Binary::Mul) => {
                (0..2).map(|at| own.and(&self.times(self.nonzero(inputs[1 - at]), inputs[at]))).collect()
            }
            Op::Binary(Binary::Div) => vec![own.clone(), own.and(&self.nonzero(y))],
            Op::Unary(Unary::Exp) => vec![own.and(&self.nonzero(y))],
            Op::SoftmaxGradExt(op) if is_of_rows(op, y) => {
                let [of_dy, of_y] = [self.nonzero(inputs[0]).lines(0), self.nonzero(inputs[1])];
                [of_y, of_dy].map(|of_other| own.lines(0).and(&self.times(of_other, y))).into()
            }
            Op::Unary(_) | Op::Binary(_) | Op::Cast(_) | Op::Broadcast(_) | Op::Materialize(_) => {
                vec![own; 2]
            }
            Op::Select(_) => {
                let [then, otherwise] = [true, false].map(|truth| own.and(&self.may_be(inputs[0], truth)));
                vec![own, then, otherwise]
            }
            Op::Reshape(_) => vec![self.masks.reshaped(&own, &shape(y), &shape(inputs[0]))],
            Op::Transpose(op) => vec![self.masks.transposed(&own, &op.inverse())],
            Op::Slice(op) if op.step == 1 => {
                let (axis, Some(start)) = (op.axis.index(), op.start.size()) else { return Vec::new() };
                vec![self.masks.placed(&own, &shape(inputs[0]), axis, [start, shape(y)[axis]])]
            }
            Op::Concat(op) => {
                let slice = |[start, size]: [usize; 2]| ops::Slice {
                    axis: op.axis,
                    start: start.into(),
                    size: size.into(),
                    step: 1,
                };
                parts(inputs, op.axis.index())
                    .map(|(_, at)| self.masks.sliced(&own, y.rank(), &slice(at)))
                    .collect()
            }
            Op::Reduce(op) => {
                let lines =
                    self.masks.reshaped(&own, &shape(y), &op.result_shape(&shape(inputs[0]), Some(1)));
                vec![lines.and(&self.unhidden_scores(y))]
            }
            Op::MatMul(_) => {
                let of_operand = |at: usize| {
                    let terms = self.swapped(&self.nonzero(inputs[1 - at]).lines(at), inputs[1 - at].rank());
                    own.lines(at).and(&self.times(terms, inputs[at]))
                };
                (0..2).map(of_operand).collect()
            }
            Op::Gather(op) if !self.finite.is_early(inputs[0]) => {
                vec![self.picked(inputs[0], inputs[1], op.axis.index())]
            }
            Op::LayerNormXBackprop(op) if is_by_rows(op, inputs[0]) => {
                let rows = own.lines(0);
                let normalised = self.needed.get(&(y.node(), 1)).cloned().unwrap_or_default().lines(0);
                let of_x = rows.and(&self.nonzero(y)).or(&normalised);
                vec![of_x.clone(), rows, of_x.clone(), of_x]
            }
            Op::FusedAttention(op) => {
                let rows = self.needed_rows(y);
                let keys = self.keys_of(y, op.causal, &rows);
                vec![rows, keys.clone(), keys]
            }
            Op::FusedAttentionGrad(op) => {
                let rows = self.rows_with_gradient(y);
                let keys = self.keys_of(y, op.causal, &rows);
                [vec![rows.clone(), keys.clone(), keys], vec![Region::all(); 3], vec![rows; 3]].concat()
            }
            _ => Vec::new(),
        }
    }
}
