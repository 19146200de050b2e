//! The reference evaluator: the meaning of a module at any stage, computed slowly and plainly in
//! f64. It is the oracle for passes and kernels, and never runs a user's step.

mod array;
mod control;

use std::sync::Arc;

pub use array::ExactArray;
use rustc_hash::FxHashMap;

use crate::{
    Bindings, Builder, Class, DType, Error, Graph, Module, NodeData, Op, Origin, Tensor, Type, Weight,
};

/// Calls nested deeper than this are refused, before they overflow the stack.
const MAX_CALL_DEPTH: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub enum ExactValue {
    Array(ExactArray),
    Tuple(Vec<ExactValue>),
    /// A graph, the arguments that it has so far, and the sizes in force where it was named.
    Closure(Graph, Vec<ExactValue>, Arc<Bindings>),
    /// A weight, with the token that a `depend` attached to it.
    Weight(Weight, Option<Time>),
    State(Time),
}

/// The number of writes so far.
type Time = usize;

impl From<&Tensor> for ExactValue {
    fn from(tensor: &Tensor) -> Self {
        Self::Array(tensor.into())
    }
}

impl ExactValue {
    pub fn as_array(&self) -> Result<&ExactArray, String> {
        if let Self::Array(array) = self { Ok(array) } else { Err("expected a tensor".into()) }
    }

    /// A tuple's items, or anything else alone.
    pub fn items(&self) -> &[Self] {
        if let Self::Tuple(items) = self { items } else { std::slice::from_ref(self) }
    }

    /// The arrays in this value, through tuples at any depth.
    pub fn arrays(&self) -> Vec<&ExactArray> {
        match self {
            Self::Array(array) => vec![array],
            Self::Tuple(items) => items.iter().flat_map(Self::arrays).collect(),
            _ => Vec::new(),
        }
    }

    fn ty(&self) -> Type {
        match self {
            Self::Array(array) => array.ty().into(),
            Self::Tuple(items) => Type::tuple(items.iter().map(Self::ty)),
            _ => Type::Unknown,
        }
    }

    fn time(&self) -> Option<Time> {
        match *self {
            Self::State(time) | Self::Weight(_, Some(time)) => Some(time),
            _ => None,
        }
    }
}

/// Runs a module, keeping its weights from one call to the next.
pub struct Evaluator<'m> {
    module: &'m Module,
    /// Each weight's values, with the times from which they hold.
    history: FxHashMap<Weight, Vec<(Time, ExactArray)>>,
    now: Time,
    depth: usize,
    /// Whether to round each result to its declared type, which matters for ties and overflow.
    pub rounds: bool,
}

impl<'m> Evaluator<'m> {
    /// Weights start at their initial values for seed 0.
    pub fn new(module: &'m Module) -> Self {
        Self { module, history: FxHashMap::default(), now: 0, depth: 0, rounds: false }
    }

    pub fn weight(&mut self, weight: Weight) -> Result<ExactArray, String> {
        self.load(weight, self.now)
    }

    pub fn set_weight(&mut self, weight: Weight, value: ExactArray) {
        self.history.insert(weight, vec![(0, value)]);
    }

    /// Calls the entry graph. A call that fails changes no weight.
    pub fn run(&mut self, arguments: &[ExactValue]) -> Result<ExactValue, Error> {
        let (entry, start) = (ExactValue::Closure(self.module.entry, Vec::new(), Arc::default()), self.now);
        let result = self.call(&entry, arguments, start, &Origin::default());
        for values in self.history.values_mut() {
            values.retain(|(time, _)| result.is_ok() || *time <= start);
            values.drain(..values.len() - 1);
        }
        result
    }

    fn load(&mut self, weight: Weight, time: Time) -> Result<ExactArray, String> {
        if !self.history.contains_key(&weight) {
            self.set_weight(weight, (&self.module[weight].initial_value(0)?).into());
        }
        let values = &self.history[&weight];
        Ok(values.iter().rfind(|(since, _)| *since <= time).unwrap_or(&values[0]).1.clone())
    }

    fn call(
        &mut self,
        function: &ExactValue,
        arguments: &[ExactValue],
        entered: Time,
        at: &Origin,
    ) -> Result<ExactValue, Error> {
        let ExactValue::Closure(graph, bound, sizes) = function else {
            return Err(Error::new(at, "only a function can be called"));
        };
        if self.depth == MAX_CALL_DEPTH {
            return Err(Error::new(at, format!("calls nest more than {MAX_CALL_DEPTH} deep")));
        }
        let (module, arguments) = (self.module, [bound, arguments].concat());
        let given: Vec<_> = arguments.iter().map(ExactValue::ty).collect();
        let mut own = Type::unify(&module.signature(*graph).parameters, &given)
            .map_err(|why| Error::new(at, format!("in a call of `{}`: {why}", module[*graph].name)))?;
        sizes.iter().for_each(|(name, size)| _ = own.entry(name.clone()).or_insert_with(|| size.clone()));
        let (mut sizes, body) = (Arc::new(own), module.body_by_sizes(*graph));
        let mut values: FxHashMap<_, _> = module[*graph].parameters.iter().copied().zip(arguments).collect();
        // A value is dropped after its last use, or a large step would hold every intermediate at once.
        let last_users: FxHashMap<_, _> = body
            .iter()
            .flat_map(|&user| module[user].inputs.iter().map(move |&input| (input, user)))
            .collect();
        self.depth += 1;
        let outcome = body.iter().try_for_each(|&node| {
            if !values.contains_key(&node) {
                let inputs: Vec<_> = module[node].inputs.iter().map(|input| values[input].clone()).collect();
                if let (Op::Length(length), [ExactValue::Array(count)]) = (&module[node].op, &inputs[..]) {
                    let defined = length.define(count.elements[0].as_i64(), Arc::make_mut(&mut sizes));
                    defined.map_err(|why| Error::new(&module[node].origin, why))?;
                }
                values.insert(node, self.node(&module[node], inputs, &sizes, entered)?);
                module[node]
                    .inputs
                    .iter()
                    .filter(|input| last_users[input] == node)
                    .for_each(|input| _ = values.remove(input));
            }
            Ok(())
        });
        self.depth -= 1;
        outcome?;
        body.last()
            .and_then(|result| values.remove(result))
            .ok_or_else(|| Error::new(at, "the function has no body"))
    }

    fn node(
        &mut self,
        data: &NodeData,
        mut inputs: Vec<ExactValue>,
        sizes: &Arc<Bindings>,
        entered: Time,
    ) -> Result<ExactValue, Error> {
        let fail = |why: String| Error::new(&data.origin, why);
        let mut op = data.op.clone();
        op.substitute(sizes);
        let time = inputs.iter().filter_map(ExactValue::time).max().unwrap_or(self.now);
        let takes_token = data.inputs.last().is_some_and(|&last| self.module[last].ty == Type::State);
        if takes_token && matches!(op.class(), Class::Updates(_) | Class::Calls) {
            inputs.pop();
        }
        if matches!(op.class(), Class::Arithmetic | Class::Updates(_)) {
            self.settle_literals(data, &mut inputs);
        }
        Ok(match (&op, &inputs[..]) {
            (Op::Function(function), _) => ExactValue::Closure(function.graph, Vec::new(), sizes.clone()),
            (Op::WeightRef(reference), _) => ExactValue::Weight(reference.weight, None),
            (Op::Tuple(_), _) => ExactValue::Tuple(inputs),
            (Op::Get(get), [ExactValue::Tuple(items)]) if get.index < items.len() => items[get.index].clone(),
            (Op::Partial(_), [ExactValue::Closure(graph, bound, sizes), more @ ..]) => {
                ExactValue::Closure(*graph, [bound, more].concat(), sizes.clone())
            }
            (Op::State(_), _) => ExactValue::State(entered),
            (Op::UpdateState(_), _) => ExactValue::State(self.now),
            (Op::Depend(_), [ExactValue::Weight(weight, _), _]) => ExactValue::Weight(*weight, Some(time)),
            (Op::Depend(_) | Op::Identity(_) | Op::CustomGradient(_) | Op::Length(_), [value, ..]) => {
                value.clone()
            }
            (Op::ReduceScatter(it), [_, ..]) => {
                apply(it.slice().into(), &inputs[..1], self.rounds).map_err(fail)?
            }
            (op, [value, ..]) if op.is_collective() => value.clone(),
            (Op::Load(_), [ExactValue::Weight(weight, _), ..]) => {
                ExactValue::Array(self.load(*weight, time).map_err(fail)?)
            }
            (Op::Backprop(_), _) => {
                return Err(fail("a gradient has a value only after differentiation".into()));
            }
            (
                Op::Grad(_)
                | Op::Keyword(_)
                | Op::Spread(_)
                | Op::WithSignature(_)
                | Op::WithKeywords(_)
                | Op::UnpackGraph(_),
                _,
            ) => {
                return Err(fail(format!("`{}` has a value only after specialisation", op.name())));
            }
            _ if op.class() == Class::Calls => self.control(&op, &inputs, time, &data.origin)?,
            (_, [ExactValue::Weight(..), ..]) => self.update(op, inputs, time).map_err(fail)?,
            _ => apply(op, &inputs, self.rounds).map_err(fail)?,
        })
    }

    /// In a generic function, a number learns its type only when the operands beside it have theirs.
    fn settle_literals(&self, data: &NodeData, inputs: &mut [ExactValue]) {
        let literal = |at: usize| match &self.module[data.inputs[at]].op {
            Op::Literal(literal) => Some(literal),
            _ => None,
        };
        let dtype = |at: usize| match &inputs[at] {
            ExactValue::Weight(weight, _) => Some(self.module[*weight].ty.dtype),
            value => value.as_array().ok().map(|array| array.dtype),
        };
        let mut typed = (0..inputs.len()).filter(|&at| literal(at).is_none()).filter_map(dtype);
        let neighbour =
            typed.find(|&dtype| dtype != DType::Bool).or((0..inputs.len()).filter_map(dtype).max());
        for (at, input) in inputs.iter_mut().enumerate() {
            literal(at).inspect(|literal| *input = (&literal.beside(neighbour)).into());
        }
    }

    fn update(&mut self, mut op: Op, mut inputs: Vec<ExactValue>, time: Time) -> Result<ExactValue, String> {
        let (mut weights, mut types) = (Vec::new(), inputs.iter().map(ExactValue::ty).collect::<Vec<_>>());
        for (input, ty) in inputs.iter_mut().zip(&mut types) {
            if let ExactValue::Weight(weight, _) = *input {
                weights.push(weight);
                (*input, *ty) = (
                    ExactValue::Array(self.load(weight, time)?),
                    Type::Weight(self.module[weight].ty.clone()),
                );
            }
        }
        let returns_all = matches!(op.type_check(&types)?, Type::Tuple(_));
        let new = apply(op, &inputs, self.rounds)?;
        self.now += 1;
        for (weight, value) in weights.into_iter().zip(new.arrays()) {
            self.history.entry(weight).or_default().push((self.now, value.clone()));
        }
        Ok(if returns_all { new } else { new.items()[0].clone() })
    }
}

/// The value of a pure operator on tensors. With `rounds`, each result is rounded to its type.
pub fn apply(mut op: Op, inputs: &[ExactValue], rounds: bool) -> Result<ExactValue, String> {
    let types: Vec<_> = inputs.iter().map(ExactValue::ty).collect();
    let ty = op.type_check(&types).map_err(|why| format!("{}({}): {why}", op.name(), crate::list(&types)))?;
    let arrays = inputs.iter().map(|input| input.as_array().cloned()).collect::<Result<Vec<_>, _>>()?;
    if let Some(result) = ty.as_tensor().ok().and_then(|ty| op.reference(&arrays, ty)) {
        let result = result?;
        return Ok(ExactValue::Array(if rounds {
            ExactArray::map(std::slice::from_ref(&result), &result.ty(), |x| x[0].cast(result.dtype))?
        } else {
            result
        }));
    }
    let b = Builder::default();
    b.main(&types.into_iter().map(|ty| ("", ty)).collect::<Vec<_>>(), |inputs| {
        op.expand(&b, inputs).unwrap_or_else(|| b.fail(format!("`{}` has no value here", op.name())))
    });
    let expansion = b.finish().map_err(|error| error.message)?;
    Evaluator { rounds, ..Evaluator::new(&expansion) }.run(inputs).map_err(|error| error.message)
}
