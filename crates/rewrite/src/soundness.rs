//! Tries a rule on random shapes and values, looking for a case that it gets wrong.

use std::fmt;

use anfora_ir::eval::{ExactArray, ExactValue};
use anfora_ir::{
    Attr, Attribute, Bindings, Builder, DType, Dim, Module, Op, Origin, Real, Scalar, TensorType, Type, Val,
};

use crate::compare::{Difference, Outcome, Random, difference, outcome, symbols};
use crate::pattern::{Call, PatternForm};
use crate::{Accuracy, AttrPattern, Match, Pattern, Rewriter, Rule, Trace};

/// Random instances of the pattern are drawn until this many match, or the attempts run out.
const CASES: usize = 300;
const ATTEMPTS: usize = 20_000;

pub enum Verdict {
    /// No difference in this many cases. That is evidence, not proof.
    Holds(usize),
    Fails(Box<CounterExample>),
    /// No random instance matched, or the rule is a visitor.
    Untested,
}

/// Completes "rule NAME ...".
impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Holds(cases) => write!(f, "holds in {cases} random cases"),
            Self::Fails(example) => write!(f, "is unsound:\n{example}"),
            Self::Untested => f.write_str("is untested: no random case matches it; give its variables types"),
        }
    }
}

pub struct CounterExample {
    pub before: Module,
    /// Absent if the rule cannot be run to its end.
    pub after: Option<Module>,
    pub arguments: Vec<ExactArray>,
    pub complaint: String,
}

impl fmt::Display for CounterExample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.before)?;
        self.after.iter().try_for_each(|after| write!(f, "becomes\n{after}"))?;
        for ((name, _), array) in self.before.parameters(self.before.entry).zip(&self.arguments) {
            let elements: Vec<_> = array.elements.iter().map(Scalar::to_string).collect();
            writeln!(f, "with {name} = {}{{{}}}", array.ty(), elements.join(", "))?;
        }
        f.write_str(&self.complaint)
    }
}

impl Rule {
    /// The same seed gives the same verdict. Early cases are small, so a counter-example usually is.
    pub fn test(&self, seed: u64) -> Verdict {
        let Some(matching) = self.matching() else { return Verdict::Untested };
        let (mut random, mut cases) = (Random(seed), 0);
        for attempt in 0..ATTEMPTS {
            let max_rank = (1 + attempt / 40).min(4);
            let Some(before) = instance(&matching.source, &mut random, max_rank) else { continue };
            match self.test_on(before, &mut random) {
                Ok(counts) => cases += usize::from(counts),
                Err(example) => return Verdict::Fails(example),
            }
            if cases == CASES {
                break;
            }
        }
        if cases == 0 { Verdict::Untested } else { Verdict::Holds(cases) }
    }

    /// Whether the rule fired, and there was something to compare.
    fn test_on(&self, before: Module, random: &mut Random) -> Result<bool, Box<CounterExample>> {
        let mut trace = Trace::default();
        let after = match Rewriter::new([self.clone()]).with_budget(200).run(before.clone(), &mut trace) {
            Ok(_) if trace.total() == 0 => return Ok(false),
            Ok(after) => after,
            Err(error) => {
                return Err(CounterExample {
                    before,
                    after: None,
                    arguments: Vec::new(),
                    complaint: error.message,
                }
                .into());
            }
        };
        let (is_exact, mut compared) = (self.accuracy() == Accuracy::Exact, false);
        for style in [Style::Plain, Style::Positive, Style::Whole, Style::Extreme]
            .into_iter()
            .take(3 + usize::from(is_exact))
        {
            let types = before.signature(before.entry).parameters;
            let arguments: Vec<_> =
                types.iter().filter_map(|ty| style.array(ty.as_tensor().ok()?, random)).collect();
            let values: Vec<_> = arguments.iter().cloned().map(ExactValue::Array).collect();
            let Ok(expected) = outcome(&before, &values, &[]) else { continue };
            let complaint = match outcome(&after, &values, &[]) {
                Ok(found) if is_exact => difference(&expected, &found).as_ref().map(Difference::to_string),
                Ok(found) => {
                    difference(&expected, &where_finite(&expected, found)).as_ref().map(Difference::to_string)
                }
                Err(error) => Some(format!("the result fails: {}", error.message)),
            };
            if let Some(complaint) = complaint {
                return Err(CounterExample { before, after: Some(after), arguments, complaint }.into());
            }
            compared = true;
        }
        Ok(compared)
    }
}

/// `found`, made to agree with `expected` wherever either is not finite.
fn where_finite(expected: &Outcome, mut found: Outcome) -> Outcome {
    for ((_, expected), (_, found)) in expected.iter().zip(&mut found) {
        for (expected, found) in expected.elements.iter().zip(std::sync::Arc::make_mut(&mut found.elements)) {
            if !expected.as_f64().is_finite() || !found.as_f64().is_finite() {
                *found = *expected;
            }
        }
    }
    found
}

#[derive(Clone, Copy)]
enum Style {
    Plain,
    Positive,
    /// Small whole numbers, for zeros and ties.
    Whole,
    Extreme,
}

fn pick<T: Clone>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len())].clone()
}

impl Style {
    fn array(self, ty: &TensorType, random: &mut Random) -> Option<ExactArray> {
        let extremes = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, 1000.0, -1000.0, 1.0, -0.5];
        let element = |_: &[usize]| {
            let value = match self {
                _ if ty.dtype == DType::Bool => random.below(2) as f64,
                Self::Plain => (random.below(8 * 64) as f64 / 64.0 - 4.0) * 1.001,
                Self::Positive => 0.01 + 3.0 * random.unit(),
                Self::Extreme if ty.dtype.is_float() => pick(random, &extremes),
                Self::Whole | Self::Extreme => random.below(5) as f64 - 2.0,
            };
            Scalar::Float(value).cast(ty.dtype)
        };
        ExactArray::from_fn(ty, element).ok()
    }
}

/// A module that computes one random instance of `pattern`, if the draw type-checks.
fn instance(pattern: &Pattern, random: &mut Random, max_rank: usize) -> Option<Module> {
    let (b, is_square, size) = (Builder::default(), random.below(2) == 0, 2 + random.below(2));
    let shape = (0..random.below(max_rank + 1))
        .map(|_| if is_square { size } else { 1 + random.below(4) }.into())
        .collect();
    let dtype = pick(random, &[DType::F32, DType::F32, DType::F32, DType::F64, DType::I64, DType::Bool]);
    let variety = pick(random, &[0.0, 0.3, 0.7]);
    let graph = b.with_origin(Origin::new("example"), || b.declare("main", &[]));
    let result = b.within(graph, || {
        let found = Match::new(b.tuple(&[]));
        Sampler { random, found, usual: TensorType { dtype, shape }, variety, sizes: Bindings::new() }
            .node(pattern)
    })?;
    let result = result.node();
    let mut module = b.finish().ok()?;
    (module.entry, module[graph].result) = (graph, Some(result));
    Some(module)
}

struct Sampler<'a, 'g> {
    random: &'a mut Random,
    found: Match<'g>,
    /// The type that a variable has, unless it is one of the share `variety` that differ.
    usual: TensorType,
    variety: f64,
    sizes: Bindings,
}

impl<'g> Sampler<'_, 'g> {
    fn node(&mut self, pattern: &Pattern) -> Option<Val<'g>> {
        let b = self.found.b;
        match &*pattern.0 {
            PatternForm::Variable { name, .. } | PatternForm::Named(name, _)
                if **name != *"_" && self.found.get(name).is_some() =>
            {
                self.found.get(name)
            }
            PatternForm::Variable { name, ty, .. } => {
                let value = self.variable(name, ty)?;
                self.found.values.push((name.clone(), value));
                Some(value)
            }
            PatternForm::Named(name, inner) => {
                self.node(inner).inspect(|&value| self.found.values.push((name.clone(), value)))
            }
            PatternForm::Number(value) => Some(b.literal(*value)),
            PatternForm::Either(alternatives) if !alternatives.is_empty() => {
                let chosen = pick(self.random, alternatives);
                self.node(&chosen)
            }
            PatternForm::Outputs(outputs) => Some(b.tuple(&self.operands(outputs)?)),
            PatternForm::Call(call) => {
                let operands = self.operands(&call.operands)?;
                // Attributes are hard to guess, so they get several draws.
                (0..if call.attributes.is_empty() && !call.frees_rest { 1 } else { 30 })
                    .find_map(|_| self.call(call, &operands))
            }
            _ => None,
        }
    }

    fn operands(&mut self, patterns: &[Pattern]) -> Option<Vec<Val<'g>>> {
        let mut operands = Vec::new();
        for pattern in patterns {
            let PatternForm::Sequence(name) = &*pattern.0 else {
                operands.push(self.node(pattern)?);
                continue;
            };
            if self.found.sequence(name).is_none() {
                let items =
                    (0..self.random.below(4)).map(|at| self.variable(&format!("{name}{at}"), &Type::Unknown));
                let items = items.collect::<Option<_>>()?;
                self.found.sequences.push((name.clone(), items));
            }
            operands.extend(self.found.sequence(name)?);
        }
        Some(operands)
    }

    fn variable(&mut self, name: &str, declared: &Type) -> Option<Val<'g>> {
        for symbol in symbols(std::slice::from_ref(declared)) {
            let size = self.sizes.entry(symbol.clone()).or_insert_with(|| (1 + self.random.below(4)).into());
            self.found.attributes.push((symbol, size.to_attr()));
        }
        let ty = if *declared == Type::Unknown {
            self.tensor_type()
        } else {
            declared.substitute(&self.sizes).as_tensor().ok()?.clone()
        };
        let b = self.found.b;
        if self.random.unit() < self.variety / 2.0 {
            let value = b.scalar(ty.dtype, pick(self.random, &[0.0, 1.0, -1.0, 2.0, 0.5, 3.0, 1e-3, -2.5]));
            return Some(if *declared == Type::Unknown { value } else { value.broadcast(&ty.shape) });
        }
        Some(b.add_parameter(name, &ty.into()))
    }

    fn tensor_type(&mut self) -> TensorType {
        let (mut dtype, mut shape) = (self.usual.dtype, self.usual.shape.to_vec());
        if self.random.unit() < self.variety {
            let axis = self.random.below(shape.len().max(1));
            match self.random.below(6) {
                0 | 1 => drop(shape.drain(..shape.len().min(axis + 1))),
                2 if !shape.is_empty() => shape[axis] = Dim::ONE,
                3 => shape = (0..shape.len()).map(|_| (1 + self.random.below(4)).into()).collect(),
                4 => dtype = DType::Bool,
                _ => (dtype, _) = (DType::I64, shape.pop_if(|_| self.random.below(2) == 0)),
            }
        }
        TensorType::new(dtype, shape)
    }

    fn call(&mut self, call: &Call, operands: &[Val<'g>]) -> Option<Val<'g>> {
        let (b, known) = (self.found.b, self.found.attributes.len());
        let shape = operands.first().map(|first| first.shape().to_vec()).unwrap_or_default();
        let mut values = Vec::new();
        for (key, has_default) in call.fields() {
            let given = call.attributes.iter().find(|(given, _)| given == key).map(|(_, pattern)| pattern);
            let is_drawn = call.frees_rest && (!has_default || self.random.below(2) == 0);
            if let Some(pattern) = given.or(is_drawn.then_some(&AttrPattern::Free)) {
                values.extend(self.attribute(pattern, &shape).map(|value| (key, value)));
            }
        }
        let value = Op::from_name(&call.operator, &values).ok().map(|op| b.apply_exact(op, operands));
        let value = value.filter(|_| b.check().is_ok());
        if value.is_none() {
            self.found.attributes.truncate(known);
        }
        value
    }

    fn attribute(&mut self, pattern: &AttrPattern, shape: &[Dim]) -> Option<Attr> {
        match pattern {
            AttrPattern::Variable(name) if self.found.attr(name).is_none() => {
                let value = self.any_attribute(shape);
                self.found.attributes.push((name.clone(), value.clone()));
                Some(value)
            }
            AttrPattern::Free => Some(self.any_attribute(shape)),
            AttrPattern::List(items) => {
                items.iter().map(|item| self.attribute(item, shape)).collect::<Option<_>>().map(Attr::List)
            }
            _ => pattern.value(&self.found, None),
        }
    }

    /// A value of any kind that may suit an operand of this shape.
    fn any_attribute(&mut self, shape: &[Dim]) -> Attr {
        let random = &mut *self.random;
        let mut axes: Vec<_> = (0..shape.len()).collect();
        (1..axes.len()).for_each(|at| axes.swap(at, random.below(at + 1)));
        match random.below(9) {
            0 => Attr::Bool(random.below(2) == 0),
            1 => Attr::DType(pick(random, &DType::ALL)),
            2 => Attr::Float(Real(pick(random, &[1e-3, 0.25, 1.0]))),
            3 | 4 => (random.below(5) as i64 - 1).to_attr(),
            5 => axes.to_attr(),
            6 => axes[..random.below(axes.len() + 1)].to_vec().to_attr(),
            7 => axes.iter().map(|&axis| shape[axis].clone()).collect::<Vec<_>>().to_attr(),
            _ => pick(random, &[vec![shape.iter().product()], [&[2.into()], shape].concat()]).to_attr(),
        }
    }
}
