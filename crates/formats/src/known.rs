//! Small tensors whose elements are known before the model runs, as numbers or as sizes.
//!
//! Model files compute shapes with ordinary operators. Following those through the IR turns the
//! operand of a reshape, say, back into the dimensions that it was made from.

use std::cell::RefCell;

use anfora_ir::eval::{self, ExactArray, ExactValue};
use anfora_ir::{Binary, Builder, DType, Dim, Node, Op, Reduction, Scalar, TensorType, Unary, Val, ops};
use rustc_hash::FxHashMap;

/// Larger tensors are data, and are left to the compiler.
const MAX_ELEMENTS: usize = 1024;

#[derive(Clone)]
pub(crate) enum KnownTensor {
    Numbers(ExactArray),
    /// Row-major, with a symbol among them.
    Sizes(TensorType, Vec<Dim>),
}

impl KnownTensor {
    fn from_sizes(ty: TensorType, sizes: Vec<Dim>) -> Option<Self> {
        let Some(numbers) = sizes.iter().map(Dim::known).collect::<Option<Vec<_>>>() else {
            return (ty.dtype.size() >= 4).then_some(Self::Sizes(ty, sizes));
        };
        let elements = numbers.into_iter().map(|number| Scalar::Int(number).cast(ty.dtype)).collect();
        Some(Self::Numbers(ExactArray { dtype: ty.dtype, shape: ty.sizes()?, elements: Vec::into(elements) }))
    }

    fn ty(&self) -> TensorType {
        match self {
            Self::Numbers(array) => array.ty(),
            Self::Sizes(ty, _) => ty.clone(),
        }
    }

    pub fn numbers(&self) -> Option<&ExactArray> {
        if let Self::Numbers(array) = self { Some(array) } else { None }
    }

    /// The elements, if all are whole.
    pub fn sizes(&self) -> Option<Vec<Dim>> {
        let whole =
            |number: &Scalar| (number.as_f64() == number.as_i64() as f64).then(|| Dim::from(number.as_i64()));
        match self {
            Self::Numbers(array) => array.elements.iter().map(whole).collect(),
            Self::Sizes(_, sizes) => Some(sizes.clone()),
        }
    }

    fn build<'g>(&self, b: &'g Builder) -> Val<'g> {
        match self {
            Self::Numbers(array) => {
                array.to_tensor().map_or_else(|why| b.fail(why), |value| b.constant(value))
            }
            Self::Sizes(ty, sizes) => {
                b.apply(ops::Dims { values: sizes.clone(), dtype: ty.dtype }, &[]).reshape(&ty.shape)
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct ConstantFolder {
    seen: RefCell<FxHashMap<Node, Option<KnownTensor>>>,
}

impl ConstantFolder {
    /// `value` as a constant or a vector of sizes in the current graph, if it is known.
    pub fn fold<'g>(&self, value: Val<'g>) -> Val<'g> {
        match self.known(value) {
            Some(known) if !matches!(value.data().op, Op::Constant(_)) => known.build(value.builder()),
            _ => value,
        }
    }

    pub fn known(&self, value: Val<'_>) -> Option<KnownTensor> {
        if let Some(known) = self.seen.borrow().get(&value.node()) {
            return known.clone();
        }
        let known = self.compute(value);
        self.seen.borrow_mut().insert(value.node(), known.clone());
        known
    }

    fn compute(&self, value: Val<'_>) -> Option<KnownTensor> {
        let (data, ty) = (value.data(), value.ty().as_tensor().ok()?.clone());
        ty.count().size().filter(|&count| count <= MAX_ELEMENTS)?;
        if let Op::Dims(dims) = &data.op {
            return KnownTensor::from_sizes(ty, dims.values.clone());
        }
        if let Some(quotient) = self.rounded_quotient(value) {
            return KnownTensor::from_sizes(ty, quotient);
        }
        let inputs = value.inputs().into_iter().map(|input| self.known(input)).collect::<Option<Vec<_>>>()?;
        if let Some(numbers) = inputs.iter().map(|input| input.numbers().cloned()).collect() {
            let is_given = matches!(data.op, Op::Parameter(_));
            return if is_given { None } else { evaluate(&data.op, numbers).map(KnownTensor::Numbers) };
        }
        let sizes = match &data.op {
            Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Slice(_) | Op::Concat(_) => {
                rearranged(&data.op, &inputs, |_| true)?
            }
            Op::Gather(_) => rearranged(&data.op, &inputs, |operand| operand == 0)?,
            Op::Select(_) => rearranged(&data.op, &inputs, |operand| operand > 0)?,
            Op::Cast(cast) if cast.to.size() >= 4 => inputs[0].sizes()?,
            Op::Unary(Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc) => inputs[0].sizes()?,
            Op::Unary(Unary::Neg) => inputs[0].sizes()?.iter().map(|size| size * -1).collect(),
            Op::Unary(Unary::Abs) => inputs[0].sizes()?.iter().map(|size| size.maximum(size * -1)).collect(),
            Op::Binary(Binary::Div) if ty.dtype.is_float() => return None,
            Op::Binary(function) => pairwise(&inputs, &ty, |a, b| combine(*function, a, b))?,
            Op::Reduce(reduce) if ty.count() == 1 => {
                let sizes = inputs[0].sizes()?.into_iter();
                vec![match reduce.how {
                    Reduction::Sum => sizes.sum(),
                    Reduction::Product => sizes.product(),
                    Reduction::Max => sizes.reduce(|a, b| a.maximum(b))?,
                    Reduction::Min => sizes.reduce(|a, b| a.minimum(b))?,
                }]
            }
            _ => return None,
        };
        KnownTensor::from_sizes(ty, sizes)
    }

    /// Exporters write `a // b` as a division of floats that is then rounded.
    fn rounded_quotient(&self, value: Val<'_>) -> Option<Vec<Dim>> {
        let divide: fn(&Dim, &Dim) -> Option<Dim> = match &value.data().op {
            Op::Unary(Unary::Floor) => |a, b| Some(a / b),
            Op::Unary(Unary::Ceil) => |a, b| Some((a * -1 / b) * -1),
            Op::Cast(cast) if cast.to.is_integer() => |a, b| combine(Binary::Div, a, b),
            _ => return None,
        };
        let quotient = value.input(0);
        (quotient.data().op == Binary::Div.into() && self.known(quotient).is_none()).then_some(())?;
        let operands = [self.known(quotient.input(0))?, self.known(quotient.input(1))?];
        pairwise(&operands, &value.tensor_type(), divide)
    }
}

fn evaluate(op: &Op, inputs: Vec<ExactArray>) -> Option<ExactArray> {
    let inputs: Vec<_> = inputs.into_iter().map(ExactValue::Array).collect();
    eval::apply(op.clone(), &inputs, true).ok()?.as_array().ok().cloned()
}

/// Runs an operator that only moves the elements of some operands, on their positions in a list.
fn rearranged(op: &Op, inputs: &[KnownTensor], is_moved: impl Fn(usize) -> bool) -> Option<Vec<Dim>> {
    let (mut list, mut operands) = (Vec::new(), Vec::new());
    for (at, input) in inputs.iter().enumerate() {
        operands.push(if is_moved(at) {
            let start = list.len();
            list.extend(input.sizes()?);
            let positions: Vec<_> =
                (start..list.len()).map(|position| Scalar::Int(position as i64)).collect();
            ExactArray { dtype: DType::I64, shape: input.ty().sizes()?, elements: positions.into() }
        } else {
            input.numbers()?.clone()
        });
    }
    evaluate(op, operands)?.elements.iter().map(|at| list.get(at.as_i64() as usize).cloned()).collect()
}

fn pairwise(
    operands: &[KnownTensor],
    result: &TensorType,
    function: impl Fn(&Dim, &Dim) -> Option<Dim>,
) -> Option<Vec<Dim>> {
    let broadcast = ops::Broadcast { shape: result.shape.to_vec() }.into();
    let spread = |at: usize| rearranged(&broadcast, &operands[at..=at], |_| true);
    spread(0)?.iter().zip(&spread(1)?).map(|(a, b)| function(a, b)).collect()
}

/// An integer function of two sizes, unless it is a comparison that the symbols decide.
fn combine(function: Binary, a: &Dim, b: &Dim) -> Option<Dim> {
    let at_most =
        |a: &Dim, b: &Dim| (b - a).is_never_negative().then_some(true).or((!a.may_fit(b)).then_some(false));
    let equal = || (a == b).then_some(true).or((!a.may_fit(b) || !b.may_fit(a)).then_some(false));
    // A division of sizes rounds down, and one of tensors toward zero.
    let quotient = || b.is_never_negative().then(|| a.maximum(0) / b - (a * -1).maximum(0) / b);
    Some(match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => quotient()?,
        Binary::Rem => a - quotient()? * b,
        Binary::Max => a.maximum(b),
        Binary::Min => a.minimum(b),
        Binary::Eq => i64::from(equal()?).into(),
        Binary::Ne => i64::from(!equal()?).into(),
        Binary::Le => i64::from(at_most(a, b)?).into(),
        Binary::Lt => i64::from(!at_most(b, a)?).into(),
        _ => return None,
    })
}
