//! Runs modules on the reference evaluator, to tell whether a rewrite kept their meaning.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use anfora_ir::eval::{Evaluator, ExactArray, ExactValue};
use anfora_ir::{Bindings, DType, Error, Module, Origin, Scalar, TensorType, Type, Weight};

/// A repeatable stream of random numbers.
pub struct Random(pub u64);

impl Random {
    /// A number in `[0, 1)`.
    pub fn unit(&mut self) -> f64 {
        (anfora_core::split_mix_next(&mut self.0) >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn below(&mut self, count: usize) -> usize {
        (self.unit() * count as f64) as usize
    }

    /// Floats lie between -2 and 2. Integers are 0 or 1, which suits indices, labels and masks alike.
    pub fn array(&mut self, ty: &TensorType) -> Result<ExactArray, String> {
        ExactArray::from_fn(ty, |_| match ty.dtype.is_float() {
            true => Scalar::Float(4.0 * self.unit() - 2.0).cast(ty.dtype),
            false => Scalar::Int(self.below(2) as i64),
        })
    }

    /// Arguments for a module's entry. Each symbol gets a size from 2 to 4.
    pub fn arguments(&mut self, module: &Module) -> Result<Vec<ExactValue>, Error> {
        let types = module.signature(module.entry).parameters;
        let sizes: Bindings =
            symbols(&types).into_iter().map(|name| (name, (2 + self.below(3)).into())).collect();
        let values = types.iter().map(|ty| self.value(&ty.substitute(&sizes)));
        values.collect::<Result<_, _>>().map_err(|why| Error::new(&Origin::default(), why))
    }

    fn value(&mut self, ty: &Type) -> Result<ExactValue, String> {
        match ty {
            Type::Tuple(items) => {
                items.iter().map(|item| self.value(item)).collect::<Result<_, _>>().map(ExactValue::Tuple)
            }
            _ => self.array(ty.as_tensor()?).map(ExactValue::Array),
        }
    }
}

/// The symbols that stand alone as a size in these types.
pub(crate) fn symbols(types: &[Type]) -> BTreeSet<Arc<str>> {
    let of_type = |ty: &Type| match ty {
        Type::Tensor(tensor) => tensor.shape.iter().filter_map(|dim| dim.as_symbol().cloned()).collect(),
        Type::Tuple(items) => symbols(items),
        _ => BTreeSet::new(),
    };
    types.iter().flat_map(of_type).collect()
}

/// Everything that a call leaves: its outputs, then the weights, each with a name for messages.
pub type Outcome = Vec<(String, ExactArray)>;

/// Calls a module once, from these values of its weights and the initial values of the others.
pub fn outcome(
    module: &Module,
    arguments: &[ExactValue],
    weights: &[(Weight, ExactArray)],
) -> Result<Outcome, Error> {
    let mut evaluator = Evaluator::new(module);
    weights.iter().for_each(|(weight, value)| evaluator.set_weight(*weight, value.clone()));
    let (result, names) = (evaluator.run(arguments)?, &module[module.entry].result_names);
    let name =
        |at: usize| names.get(at).map_or_else(|| format!("output {at}"), |name| format!("output `{name}`"));
    let mut outcome: Outcome =
        result.arrays().into_iter().enumerate().map(|(at, array)| (name(at), array.clone())).collect();
    for (weight, data) in &module.weights {
        let value = evaluator.weight(weight).map_err(|why| Error::new(&Origin::default(), why))?;
        outcome.push((format!("weight `{}`", data.name), value));
    }
    Ok(outcome)
}

/// The first place where two outcomes disagree.
#[derive(Clone, Debug, PartialEq)]
pub struct Difference {
    pub what: String,
    pub expected: String,
    pub found: String,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} should be {}, but is {}", self.what, self.expected, self.found)
    }
}

/// What two evaluations in f64 may differ by, as a share of `1 + |expected|`: folding and recognition
/// round constants to the type that they are declared with.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-9,
        DType::F32 => 1e-5,
        DType::F16 | DType::BF16 => 2e-2,
        _ => 0.0,
    }
}

/// Compares element by element. NaN agrees with NaN, and an infinity with itself.
pub fn difference(expected: &Outcome, found: &Outcome) -> Option<Difference> {
    let differs = |what: String, expected: &dyn fmt::Display, found: &dyn fmt::Display| {
        Some(Difference { what, expected: expected.to_string(), found: found.to_string() })
    };
    if expected.len() != found.len() {
        return differs("the number of results".into(), &expected.len(), &found.len());
    }
    expected.iter().zip(found).find_map(|((name, expected), (_, found))| {
        if expected.ty() != found.ty() {
            return differs(name.clone(), &expected.ty(), &found.ty());
        }
        let agree = |a: &Scalar, b: &Scalar| match (a, b) {
            (Scalar::Float(a), Scalar::Float(b)) if a.is_finite() => {
                (a - b).abs() <= tolerance(expected.dtype) * (1.0 + a.abs())
            }
            (Scalar::Float(a), Scalar::Float(b)) => a == b || a.is_nan() && b.is_nan(),
            _ => a == b,
        };
        let at = expected.elements.iter().zip(found.elements.iter()).position(|(a, b)| !agree(a, b))?;
        let what = if expected.shape.is_empty() { name.clone() } else { format!("element {at} of {name}") };
        differs(what, &expected.elements[at], &found.elements[at])
    })
}
