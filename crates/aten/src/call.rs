//! One ATen call, as its lowering sees it.

use std::cell::RefCell;
use std::fmt::Display;

use anfora_core::Element;
use anfora_ir::ops::ComplexParts;
use anfora_ir::{Bindings, Builder, DType, Dim, Shape, Tensor, TensorType, Val};

use crate::numbers::RunScalars;

#[derive(Clone)]
pub enum AtenValue<'a, 'g> {
    None,
    Bool(bool),
    Int(Dim),
    Real(f64),
    Complex([f64; 2]),
    Text(&'a str),
    Tensor(Val<'g>),
    /// A complex tensor, as it is stored.
    Pairs(Val<'g>),
    List(Vec<Self>),
    /// A Python number that may differ from run to run: its position, and its value in the recording.
    Number(usize, Box<Self>),
}

/// Names an argument: by its position, or as the schema does.
pub trait Key: Copy + Display {
    fn matches(self, position: usize, name: &str) -> bool;
}

impl Key for usize {
    fn matches(self, position: usize, _: &str) -> bool {
        self == position
    }
}

impl Key for &str {
    fn matches(self, _: usize, name: &str) -> bool {
        self == name
    }
}

/// The arguments of one call. One that this overload lacks reads as `None`. One of the wrong kind is a fault.
pub struct AtenCall<'a, 'g> {
    pub b: &'g Builder,
    /// As PyTorch has them, but a complex one has the type of its parts.
    pub results: &'a [TensorType],
    gives_complex: bool,
    pub operator: &'a str,
    arguments: Vec<(&'a str, AtenValue<'a, 'g>)>,
    hints: &'a Bindings,
    numbers: &'a RunScalars<'g>,
    side_effects: RefCell<Vec<(usize, Val<'g>)>>,
}

impl<'a, 'g> AtenCall<'a, 'g> {
    pub fn new(
        b: &'g Builder,
        operator: &'a str,
        arguments: Vec<(&'a str, AtenValue<'a, 'g>)>,
        results: &'a [TensorType],
        hints: &'a Bindings,
        numbers: &'a RunScalars<'g>,
    ) -> Self {
        let (gives_complex, side_effects) = Default::default();
        Self { b, results, gives_complex, operator, arguments, hints, numbers, side_effects }
    }

    pub fn giving_complex(self, gives_complex: bool) -> Self {
        Self { gives_complex, ..self }
    }

    pub fn gives_complex(&self) -> bool {
        self.gives_complex
    }

    /// The same call, with each named argument replaced.
    pub fn with_arguments(&self, replace: impl Fn(&str, &AtenValue<'a, 'g>) -> AtenValue<'a, 'g>) -> Self {
        let arguments = self.arguments.iter().map(|(name, value)| (*name, replace(name, value))).collect();
        Self::new(self.b, self.operator, arguments, self.results, self.hints, self.numbers)
    }

    pub fn refuse(&self, case: impl Display) -> Val<'g> {
        self.b.fail(format!("{} is not supported {case}", crate::ops::qualified(self.operator)))
    }

    fn misread<T: Default>(&self, key: impl Key) -> T {
        self.refuse(format_args!("with this argument `{key}`"));
        T::default()
    }

    /// The first result's shape.
    pub fn shape(&self) -> &'a [Dim] {
        &self.results[0].shape
    }

    /// The type in which to compute the first result.
    pub fn dtype(&self) -> DType {
        if self.results[0].dtype == DType::Bool { DType::I32 } else { self.results[0].dtype.computed_as() }
    }

    /// `y` in the element type of the result at `position`.
    pub fn narrowed(&self, y: Val<'g>, position: usize) -> Val<'g> {
        let items = self.arguments.iter().flat_map(|(_, value)| match value {
            AtenValue::List(items) => items,
            single => std::slice::from_ref(single),
        });
        let tensors = items.filter_map(|item| if let AtenValue::Tensor(x) = item { Some(*x) } else { None });
        self.results.get(position).map_or(y, |ty| y.narrowed(ty.dtype, &tensors.collect::<Vec<_>>()))
    }

    /// The value that a size had in the recording. PyTorch's guards cover the choices that it made by it.
    pub fn hint(&self, dim: &Dim) -> i64 {
        dim.substitute(self.hints).known().unwrap_or_default()
    }

    /// The key, and a site that no other draw with that key has.
    pub fn random_site(&self) -> (Val<'g>, i64) {
        self.numbers.random_site().unwrap_or_else(|| (self.refuse("without a random key"), 0))
    }

    /// A constant that a lowering has worked out.
    pub fn table<T: Element>(&self, shape: &[usize], elements: &[T]) -> Val<'g> {
        Tensor::new(shape, elements).map_or_else(|why| self.b.fail(why), |tensor| self.b.constant(tensor))
    }

    /// A result with no elements. As in PyTorch, the first argument still gets a gradient, of zeros.
    pub fn nothing(&self, ty: &TensorType) -> Val<'g> {
        match self.get(0) {
            AtenValue::Tensor(x) | AtenValue::Pairs(x) if x.dtype().is_float() && ty.dtype.is_float() => {
                x.flatten(0..x.rank()).slice(0, 0, 0).cast(ty.dtype).reshape(&ty.shape)
            }
            _ => self.b.full(ty.dtype, &ty.shape, 0),
        }
    }

    /// For a backward operator, the gradients by the `count` tensors that follow the result's gradient.
    /// `forward` gets the call without that first argument.
    pub fn gradients_of(
        &self,
        count: usize,
        forward: impl FnOnce(&AtenCall<'_, 'g>) -> Val<'g>,
    ) -> Vec<Val<'g>> {
        let (dy, inputs) = (self.tensor(0), (1..=count).map(|at| self.tensor(at)).collect::<Vec<_>>());
        let (mut arguments, results) = (self.arguments[1..].to_vec(), [dy.tensor_type()]);
        let run = |inputs: &[Val<'g>]| {
            arguments.iter_mut().zip(inputs).for_each(|((_, value), &x)| *value = AtenValue::Tensor(x));
            let call = AtenCall::new(self.b, self.operator, arguments, &results, self.hints, self.numbers);
            (forward(&call).reshape(&dy.shape()), dy)
        };
        let gradients = self.b.vjp(&inputs, |_| true, run);
        gradients.into_iter().zip(inputs).map(|(dx, x)| dx.unwrap_or_else(|| x.zeros_like())).collect()
    }

    /// Overwrites an argument that is not a result, with no effect on gradients.
    pub fn overwrite(&self, key: impl Key, value: Val<'g>) {
        self.side_effects.borrow_mut().extend(self.position(key).map(|position| (position, value)));
    }

    pub fn into_side_effects(self) -> Vec<(usize, Val<'g>)> {
        self.side_effects.into_inner()
    }

    fn position(&self, key: impl Key) -> Option<usize> {
        self.arguments.iter().enumerate().position(|(position, (name, _))| key.matches(position, name))
    }

    fn argument(&self, key: impl Key) -> &AtenValue<'a, 'g> {
        self.position(key).map_or(&AtenValue::None, |position| &self.arguments[position].1)
    }

    /// A lowering that looks at a number's value holds for that value alone.
    pub fn get(&self, key: impl Key) -> &AtenValue<'a, 'g> {
        match self.argument(key) {
            AtenValue::Number(position, recorded) => {
                self.numbers.pin(*position);
                recorded
            }
            other => other,
        }
    }

    /// An argument, for its kind alone.
    pub fn kind_of(&self, key: impl Key) -> &AtenValue<'a, 'g> {
        match self.argument(key) {
            AtenValue::Number(_, recorded) => recorded,
            other => other,
        }
    }

    /// Whether an argument is a number that each run is given.
    pub fn varies(&self, key: impl Key) -> bool {
        matches!(self.argument(key), AtenValue::Number(..))
    }

    /// The value of a Python number that is the same in every run.
    pub fn literal(&self, key: impl Key) -> Option<f64> {
        if self.varies(key) { None } else { self.constant(key) }
    }

    pub fn has(&self, key: impl Key) -> bool {
        !matches!(self.argument(key), AtenValue::None)
    }

    /// The items of a list, or anything else but `None` alone.
    pub fn list(&self, key: impl Key) -> &[AtenValue<'a, 'g>] {
        match self.get(key) {
            AtenValue::None => &[],
            AtenValue::List(items) => items,
            single => std::slice::from_ref(single),
        }
    }

    /// A tensor, in its own type.
    pub fn stored(&self, key: impl Key) -> Val<'g> {
        match self.get(key) {
            AtenValue::Tensor(x) => *x,
            _ => self.refuse(format_args!("without a tensor for `{key}`")),
        }
    }

    /// PyTorch's kernels compute on half floats in `f32`, and round once. [`narrowed`](Self::narrowed) undoes this
    /// cast where one of the IR's operators does all the work.
    pub fn tensor(&self, key: impl Key) -> Val<'g> {
        self.stored(key).widened()
    }

    pub fn optional(&self, key: impl Key) -> Option<Val<'g>> {
        self.has(key).then(|| self.tensor(key))
    }

    pub fn tensors(&self, key: impl Key) -> Vec<Val<'g>> {
        self.all_stored(key).into_iter().map(Val::widened).collect()
    }

    /// A list of tensors, in their own types.
    pub fn all_stored(&self, key: impl Key) -> Vec<Val<'g>> {
        let tensor = |item: &AtenValue<'a, 'g>| if let AtenValue::Tensor(x) = item { Some(*x) } else { None };
        self.list(key).iter().map(tensor).collect::<Option<_>>().unwrap_or_else(|| self.misread(key))
    }

    /// A tensor or a Python number, converted.
    pub fn operand(&self, key: impl Key, dtype: DType) -> Val<'g> {
        match self.argument(key) {
            AtenValue::Tensor(x) => x.cast(dtype),
            AtenValue::Number(position, recorded) => {
                let number = self.numbers.get(self.b, *position);
                // A whole number wraps around in a narrower type.
                if matches!(**recorded, AtenValue::Int(_)) && dtype.is_integer() {
                    number.cast(DType::I64)
                } else {
                    number
                }
                .cast(dtype)
            }
            AtenValue::Bool(value) => self.b.scalar(dtype, *value),
            AtenValue::Int(dim) => self.b.size(dtype, dim),
            AtenValue::Real(value) => self.b.scalar(dtype, *value),
            _ => self.refuse(format_args!("without a number for `{key}`")),
        }
    }

    /// An operand in the type in which the result is computed.
    pub fn number(&self, key: impl Key) -> Val<'g> {
        self.operand(key, self.dtype())
    }

    /// The same for an operand that may be complex.
    pub fn parts(&self, key: impl Key) -> ComplexParts<'g> {
        match *self.argument(key) {
            AtenValue::Pairs(pairs) => ComplexParts::of_pairs(pairs.cast(self.dtype())),
            AtenValue::Complex([re, im]) => {
                ComplexParts::new(self.b.scalar(self.dtype(), re), self.b.scalar(self.dtype(), im))
            }
            _ => ComplexParts::real(self.number(key)),
        }
    }

    /// `x` times an argument such as `alpha`, which is usually 1 or absent.
    pub fn scaled(&self, x: Val<'g>, key: impl Key) -> Val<'g> {
        if !self.has(key) || self.literal(key) == Some(1.0) { x } else { x * self.operand(key, x.dtype()) }
    }

    /// The value of a Python number that holds no symbol.
    pub fn constant(&self, key: impl Key) -> Option<f64> {
        match self.get(key) {
            AtenValue::Bool(value) => Some(u8::from(*value).into()),
            AtenValue::Int(dim) => dim.known().map(|value| value as f64),
            AtenValue::Real(value) => Some(*value),
            _ => None,
        }
    }

    pub fn real(&self, key: impl Key) -> f64 {
        self.constant(key).unwrap_or_else(|| self.misread(key))
    }

    pub fn flag(&self, key: impl Key) -> bool {
        self.has(key) && self.real(key) != 0.0
    }

    pub fn text(&self, key: impl Key) -> &'a str {
        match self.get(key) {
            AtenValue::Text(text) => text,
            AtenValue::None => "",
            _ => self.misread(key),
        }
    }

    pub fn dims(&self, key: impl Key) -> Vec<Dim> {
        let dim =
            |item: &AtenValue<'a, 'g>| if let AtenValue::Int(dim) = item { Some(dim.clone()) } else { None };
        self.list(key).iter().map(dim).collect::<Option<_>>().unwrap_or_else(|| self.misread(key))
    }

    pub fn dim(&self, key: impl Key) -> Dim {
        self.dims(key).pop().unwrap_or_else(|| self.misread::<i64>(key).into())
    }

    pub fn ints(&self, key: impl Key) -> Vec<i64> {
        self.dims(key).iter().map(Dim::known).collect::<Option<_>>().unwrap_or_else(|| self.misread(key))
    }

    pub fn int(&self, key: impl Key) -> i64 {
        self.ints(key).pop().unwrap_or_else(|| self.misread(key))
    }

    /// A setting for each of `rank` axes, where one number stands for all.
    pub fn sizes(&self, key: impl Key, rank: usize) -> Vec<usize> {
        let sizes: Vec<_> = self.ints(key).into_iter().map(|size| size.max(0) as usize).collect();
        if let [size] = sizes[..] { vec![size; rank] } else { sizes }
    }

    /// The first argument's shape, as PyTorch has it.
    pub fn input_shape(&self) -> Shape {
        match self.get(0) {
            AtenValue::Pairs(pairs) => ComplexParts::of_pairs(*pairs).re.shape(),
            _ => self.stored(0).shape(),
        }
    }

    /// Axes of the first argument, counted from the front. A scalar passes for a vector.
    pub fn axes(&self, key: impl Key) -> Vec<usize> {
        let rank = self.input_shape().len().max(1) as i64;
        self.ints(key).into_iter().map(|axis| axis.rem_euclid(rank) as usize).collect()
    }

    pub fn axis(&self, key: impl Key) -> usize {
        self.axes(key).pop().unwrap_or_else(|| self.misread(key))
    }
}

/// A scalar as a vector of one element, since PyTorch lets it have an axis 0.
pub fn with_an_axis(x: Val<'_>) -> Val<'_> {
    if x.rank() == 0 { x.unsqueeze(0) } else { x }
}
