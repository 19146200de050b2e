//! Proves values finite, since only then is their product with zero a zero.
//!
//! A proof starts from values that the program tests before its first matmul. If a test fails, every row is live, and
//! a NaN reaches all that it would have reached.

use anfora_ir::{Binary, Builder, DType, Node, Op, Reduction, Unary, Val, ops, post_order};
use rustc_hash::{FxHashMap, FxHashSet};

use super::range::Range;

/// A tested value must be so far from overflowing that the product of two is, too.
const MAX_TESTED: f64 = 1e15;
const MAX_F16: f64 = 65504.0;

/// A value, and whether each of its elements meets every row, as those of a matmul's weight do. A live row then
/// shows any fault that a dead one would.
type Use = (Node, bool);

pub struct Finite<'g> {
    b: &'g Builder,
    /// The values that depend on no matmul. They are right even where others are not.
    early: FxHashSet<Node>,
    /// An item of a tuple has the range of the whole.
    ranges: FxHashMap<Node, Option<Range>>,
    /// Early values whose ranges only a test shows.
    tested: FxHashSet<Node>,
    relied_on: Vec<Use>,
    divisors: Vec<Val<'g>>,
}

impl<'g> Finite<'g> {
    /// `body` has each node after its operands.
    pub fn new(b: &'g Builder, body: &[Val<'g>]) -> Self {
        let (early, ranges, tested, relied_on, divisors) = Default::default();
        let mut this = Self { b, early, ranges, tested, relied_on, divisors };
        for &y in body {
            let (op, inputs) = (y.data().op.clone(), y.inputs());
            let is_late = matches!(op, Op::MatMul(_) | Op::FusedAttention(_) | Op::FusedAttentionGrad(_));
            let mut range = this.find_range(y, &op, &inputs);
            if !is_late && inputs.iter().all(|&x| this.is_early(x)) {
                this.early.insert(y.node());
                // A part of a table is quicker to test than the table.
                let is_part = matches!(op, Op::Gather(_)) && range == Some(Range::FINITE);
                if is_float(y) && (range.is_none() || is_part) {
                    this.tested.insert(y.node());
                    range = Some(Range::FINITE);
                }
            }
            this.ranges.insert(y.node(), range);
        }
        this
    }

    pub fn is_early(&self, x: Val<'g>) -> bool {
        self.early.contains(&x.node())
    }

    /// The scores and the mask, if `x` adds an early value to a late one.
    pub fn as_masked(&self, x: Val<'g>) -> Option<[Val<'g>; 2]> {
        let [a, b] = matches!(x.data().op, Op::Binary(Binary::Add)).then(|| x.inputs())?[..] else {
            return None;
        };
        (self.is_early(a) != self.is_early(b)).then(|| if self.is_early(b) { [a, b] } else { [b, a] })
    }

    fn range(&self, x: Val<'g>) -> Option<Range> {
        self.ranges.get(&x.node()).copied().flatten()
    }

    /// Whether `x` is finite if the tests pass. It adds the tests that this takes, and so do the next two.
    pub fn holds(&mut self, x: Val<'g>) -> bool {
        self.rely_on(x, false, Range::is_finite)
    }

    /// The same for the operand of a matmul that all rows are multiplied by.
    pub fn holds_if_shared(&mut self, x: Val<'g>) -> bool {
        self.rely_on(x, true, Range::is_finite)
    }

    /// Whether zero divided by `x` is zero.
    pub fn divides(&mut self, x: Val<'g>) -> bool {
        let is_tested = self.is_tested_divisor(x);
        self.divisors.extend(is_tested.then_some(x));
        is_tested || self.rely_on(x, false, |range| !range.has(0.0))
    }

    fn rely_on(&mut self, x: Val<'g>, is_shared: bool, wanted: fn(Range) -> bool) -> bool {
        let holds = self.range(x).is_some_and(wanted);
        self.relied_on.extend(holds.then_some((x.node(), is_shared)));
        holds
    }

    fn is_tested_divisor(&self, x: Val<'g>) -> bool {
        self.is_early(x) && is_float(x) && self.range(x).is_none_or(|range| range.has(0.0))
    }

    fn find_range(&self, y: Val<'g>, op: &Op, inputs: &[Val<'g>]) -> Option<Range> {
        if y.ty().as_tensor().is_ok_and(|ty| !ty.dtype.is_float()) {
            return if y.dtype() == DType::Bool { Range::of([0.0, 1.0]) } else { Some(Range::FINITE) };
        }
        let of = |at: usize| self.range(inputs[at]);
        let finite_if = |operands: &[Val<'g>]| {
            operands.iter().all(|&x| self.range(x).is_some_and(Range::is_finite)).then_some(Range::FINITE)
        };
        let rounded = |range: Range| match inputs[0].dtype() == DType::F16 || y.dtype() == DType::F16 {
            true => range.overflowing(MAX_F16),
            false => range,
        };
        match op {
            Op::Constant(constant) if constant.value.len() == 1 => {
                Range::of([constant.value.get(0).as_f64()])
            }
            Op::Load(_) => Some(Range::FINITE),
            Op::Cast(_) if y.dtype() == DType::F16 => of(0).map(rounded),
            Op::Cast(_) | Op::Gather(_) | Op::Get(_) | Op::Depend(_) | Op::Identity(_) => of(0),
            _ if moves(op) => (0..inputs.len()).map(of).reduce(|a, b| Some(a?.or(b?)))?,
            Op::Select(_) => Some(of(1)?.or(of(2)?)),
            Op::Unary(function) => of(0)?.unary(*function),
            Op::Binary(Binary::Mul) if inputs[0] == inputs[1] => {
                of(0)?.unary(Unary::Abs).and_then(|size| size.binary(Binary::Mul, size))
            }
            Op::Binary(Binary::Sub) if let Some((_, spares_masked)) = shift_by_largest(y) => {
                let x = of(0).filter(|x| x.is_finite() || spares_masked && x.high < f64::INFINITY)?;
                Range::of([x.low.min(f64::MIN), 0.0])
            }
            Op::Binary(Binary::Div) if self.is_tested_divisor(inputs[1]) && !self.is_early(inputs[0]) => {
                finite_if(&inputs[..1])
            }
            Op::Binary(function) => of(0)?.binary(*function, of(1)?),
            Op::Reduce(sum) if is_softmax_sum(sum, inputs[0]) => of(0).and(Range::of([1.0, f64::MAX])),
            Op::Reduce(reduce) => match reduce.how {
                Reduction::Sum => of(0)?.summed(),
                Reduction::Max | Reduction::Min => of(0),
                Reduction::Product => None,
            },
            Op::ScatterReduce(scatter) if scatter.how == Reduction::Product => None,
            Op::ScatterReduce(scatter) if scatter.how != Reduction::Sum => Some(of(0)?.or(of(2)?)),
            Op::LayerNormXBackprop(norm) if norm.epsilon.0 <= 0.0 => None,
            Op::ScatterAdd(_)
            | Op::ScatterReduce(_)
            | Op::LayerNormXBackprop(_)
            | Op::SoftmaxGradExt(_)
            | Op::MatMul(_)
            | Op::GroupedMatMul(_) => finite_if(inputs).map(rounded),
            Op::FusedAttention(_) | Op::FusedAttentionGrad(_) => {
                let (attention, mask) = (attention_of(op)?, inputs[3]);
                let can_hide_all = !attention.zero_if_masked && !ops::hides_nothing(mask);
                let is_safe = match self.is_early(mask) {
                    true => !(can_hide_all && attention.causal),
                    false => !can_hide_all && self.range(mask)?.high < f64::INFINITY,
                };
                finite_if(&inputs[..3]).and(finite_if(&inputs[4..])).filter(|_| is_safe).map(rounded)
            }
            _ => None,
        }
    }

    /// A scalar that is true if a test fails, unless there is none to make.
    pub fn failure(&self) -> Option<Val<'g>> {
        let (b, mut seen) = (self.b, FxHashSet::default());
        let mut values: Vec<_> = self.divisors.iter().map(|&x| 1.0 / x.widened()).collect();
        let mut masks = Vec::new();
        let operands = |(node, is_shared): Use| {
            let (y, mut inputs) = (b.val(node), b.val(node).inputs());
            let op = &y.data().op;
            match op {
                Op::Load(_) if is_shared => inputs.clear(),
                _ if self.tested.contains(&node) || matches!(op, Op::Load(_)) => {
                    values.push(y);
                    inputs.clear();
                }
                Op::Binary(Binary::Div) if self.is_tested_divisor(inputs[1]) && !self.is_early(y) => {
                    values.extend(inputs.pop().map(|x| 1.0 / x.widened()))
                }
                _ if let Some(attention) = attention_of(op).filter(|_| self.is_early(inputs[3])) => {
                    masks.push((inputs.remove(3).node(), attention.zero_if_masked));
                }
                // A mask's numbers are far too large for the usual test.
                _ if let Some((_, spares_masked)) =
                    shift_by_largest(y).filter(|(it, _)| is_along_rows(it, y))
                    && let Some([scores, mask]) = self.as_masked(inputs[0]) =>
                {
                    masks.push((mask.node(), spares_masked));
                    inputs = vec![scores];
                }
                Op::Depend(_) => inputs.truncate(1),
                _ => {}
            }
            let multiplies = matches!(op, Op::MatMul(_) | Op::GroupedMatMul(_));
            let are_shared = multiplies || is_shared && self.is_early(y);
            let floats = inputs.into_iter().filter(|&x| is_float(x) || x.ty().as_tensor().is_err());
            floats.map(move |x| (x.node(), are_shared))
        };
        post_order(self.relied_on.iter().copied(), |it| seen.insert(it), operands);
        masks.sort_unstable();
        masks.dedup();
        values.extend(
            masks.into_iter().filter_map(|(mask, zero_if_masked)| of_mask(b.val(mask), zero_if_masked)),
        );
        let faults = values.into_iter().map(|x| {
            let is_usual = x.widened().abs().less(MAX_TESTED);
            is_usual.select(0, b.scalar(DType::I32, 1)).amax(0..x.rank(), false)
        });
        faults.reduce(Val::max).map(|any| any.greater(0))
    }
}

fn is_float(x: Val<'_>) -> bool {
    x.ty().as_tensor().is_ok_and(|ty| ty.dtype.is_float())
}

pub fn is_along_rows(reduce: &ops::Reduce, x: Val<'_>) -> bool {
    (0..x.rank()).all(|axis| reduce.reduces(axis) == (axis + 1 == x.rank()))
}

fn moves(op: &Op) -> bool {
    matches!(
        op,
        Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Broadcast(_)
            | Op::Slice(_)
            | Op::Windows(_)
            | Op::Concat(_)
            | Op::Materialize(_)
            | Op::StopGradient(_)
    )
}

fn attention_of(op: &Op) -> Option<ops::FusedAttention> {
    match op {
        Op::FusedAttention(op) => Some(op.clone()),
        Op::FusedAttentionGrad(op) => Some(op.forward()),
        _ => None,
    }
}

/// A value that is finite if attention gives no NaN for this mask.
fn of_mask(mut mask: Val<'_>, zero_if_masked: bool) -> Option<Val<'_>> {
    while matches!(mask.data().op, Op::Broadcast(_)) {
        mask = mask.input(0);
    }
    let scores = match mask.dtype() {
        _ if ops::hides_nothing(mask) => return None,
        DType::Bool if zero_if_masked => return None,
        DType::Bool => mask.select(0, mask.builder().scalar(DType::F32, f64::NEG_INFINITY)),
        _ => mask.widened(),
    };
    let largest = scores.amax(scores.rank().saturating_sub(1)..scores.rank(), false);
    Some(if zero_if_masked { largest.max(0) } else { largest * 0.0 })
}

/// For `x - amax(x)`, that reduction, and whether a row of minus infinity is left as it is.
pub fn shift_by_largest(y: Val<'_>) -> Option<(ops::Reduce, bool)> {
    let [x, mut largest] = matches!(y.data().op, Op::Binary(Binary::Sub)).then(|| y.inputs())?[..] else {
        return None;
    };
    let mut spares_masked = false;
    loop {
        match &largest.data().op {
            Op::StopGradient(_) | Op::Identity(_) => largest = largest.input(0),
            Op::Select(_) if is_where_masked(largest) => (largest, spares_masked) = (largest.input(2), true),
            Op::Reduce(reduce) if reduce.how == Reduction::Max && reduce.keep && largest.input(0) == x => {
                return Some((reduce.clone(), spares_masked));
            }
            _ => return None,
        }
    }
}

/// Whether it is `select(x == -inf, 0, x)`.
fn is_where_masked(select: Val<'_>) -> bool {
    let (test, number) = (select.input(0), |x: Val<'_>| x.as_uniform().map(|it| it.as_f64()));
    matches!(test.data().op, Op::Binary(Binary::Eq))
        && test.input(0) == select.input(2)
        && number(test.input(1)) == Some(f64::NEG_INFINITY)
        && number(select.input(1)) == Some(0.0)
}

/// One of its terms is then 1. For a row that is all masked, softmax does not use it.
fn is_softmax_sum(sum: &ops::Reduce, terms: Val<'_>) -> bool {
    sum.how == Reduction::Sum
        && matches!(terms.data().op, Op::Unary(Unary::Exp))
        && shift_by_largest(terms.input(0)).is_some_and(|(largest, _)| largest.axes == sum.axes)
}
