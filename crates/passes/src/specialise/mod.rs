//! Runs everything that is known at compile time, and builds a module of what remains.
//!
//! Calls are inlined, and closures, tuples and tokens exist only in this pass. Afterwards:
//! - each function operand is `function` or `partial(function, tensors...)`, of a typed, pure graph
//!   that gives a flat tuple of tensors (the test of a loop gives a bool);
//! - only the entry graph has effects, and its writes form one chain;
//! - a weight has one `load`, at the entry token: a read after a write is the value written.

mod call;
mod control;
mod grad;
mod memory;
mod recursion;
mod value;

use std::rc::Rc;

use anfora_ir::{Bindings, Builder, Class, Error, Graph, Module, Node, NodeData, Op, Type, Val, ops};
use cranelift_entity::SecondaryMap;
use memory::{StoreHistory, Time};
use recursion::{Flow, Frame};
use rustc_hash::{FxHashMap, FxHashSet};
use value::PartialValue;

pub fn run(source: &Module) -> Result<Module, Error> {
    let mut module = Module::default();
    module.weights = source.weights.clone();
    let (b, old) = (Builder::new(module), &source[source.entry]);
    let origin = old.result.map(|result| source[result].origin.clone()).unwrap_or_default();
    let parameters: Vec<_> = source.parameters(source.entry).map(|(name, ty)| (name, ty.clone())).collect();
    if let Some((name, _)) = parameters.iter().find(|(_, ty)| !is_data(ty)) {
        return Err(Error::new(
            &origin,
            format!("the parameter `{name}` of `{}` needs a tensor type", old.name),
        ));
    }
    let entry = b.with_origin(origin.clone(), || b.declare(&old.name, &parameters));
    let outcome = b.within(entry, || {
        b.with_origin(origin.clone(), || {
            let (memory, bodies) = (StoreHistory::new(&b), FxHashMap::default());
            let mut specialiser = Specialiser {
                b: &b,
                source,
                memory,
                frames: Vec::new(),
                inlined: 0,
                bodies,
                slots: SecondaryMap::new(),
            };
            let arguments = b.parameters(entry).into_iter().map(PartialValue::of).collect();
            let result = specialiser.call(&PartialValue::Graph(source.entry, Rc::default()), arguments, 0)?;
            specialiser.memory.finish(result.build(&b));
            Ok(())
        })
    });
    if let Err(Stop::Fault(error)) = outcome {
        return Err(error);
    }
    let mut module = b.finish()?;
    module.entry = entry;
    module[entry].result_names.clone_from(&old.result_names);
    Ok(module)
}

fn is_data(ty: &Type) -> bool {
    if let Type::Tuple(items) = ty { items.iter().all(is_data) } else { ty.as_tensor().is_ok() }
}

enum Stop {
    Fault(Error),
    /// The frame at this depth has turned out to call itself, and must start again as a loop.
    Recursion(usize),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Fault(error)
    }
}

type Specialised<T> = Result<T, Stop>;

/// A graph of the source without its parameters, in the order in which it is run.
struct SortedGraph {
    nodes: Vec<Node>,
    /// The call or branch that gives the result with nothing left to do after it. It comes last.
    tail: Option<Node>,
    /// The parameters that a `backprop` differentiates by.
    variables: Vec<Node>,
}

impl SortedGraph {
    fn new(source: &Module, graph: Graph) -> Self {
        let mut nodes = source.body(graph);
        nodes.retain(|&node| !matches!(source[node].op, Op::Parameter(_)));
        let backprops = nodes.iter().filter(|&&node| matches!(source[node].op, Op::Backprop(_)));
        let mut variables: Vec<_> = backprops.flat_map(|&node| source[node].inputs[2..].to_vec()).collect();
        variables.retain(|&node| matches!(source[node].op, Op::Parameter(_)));

        let only_orders = |node: Node| match source[node].op {
            Op::Depend(_) => !matches!(source[source[node].inputs[1]].op, Op::CheckRange(_) | Op::Length(_)),
            ref op => matches!(op, Op::Identity(_) | Op::UpdateState(_)),
        };
        let mut passed_on =
            std::iter::successors(source[graph].result, |&node| source[node].inputs.first().copied());
        let mut tail = passed_on.find(|&node| !only_orders(node) || source[node].ty == Type::State);
        tail.take_if(|&mut node| !matches!(source[node].op, Op::Call(_) | Op::If(_)));
        if let Some(last) = tail {
            let mut later = FxHashSet::from_iter([last]);
            for &node in &nodes {
                if source[node].inputs.iter().any(|input| later.contains(input)) {
                    later.insert(node);
                    tail.take_if(|_| !only_orders(node));
                }
            }
            if tail.is_some() {
                nodes.retain(|node| !later.contains(node));
                nodes.push(last);
            }
        }
        Self { nodes, tail, variables }
    }
}

struct Specialiser<'g> {
    b: &'g Builder,
    source: &'g Module,
    memory: StoreHistory<'g>,
    /// The calls being inlined, innermost last.
    frames: Vec<Frame<'g>>,
    /// The nodes of all the calls so far.
    inlined: usize,
    bodies: FxHashMap<Graph, Rc<SortedGraph>>,
    /// For each node of a sorted graph, the slot of its value while that graph is specialised.
    slots: SecondaryMap<Node, u32>,
}

impl<'g> Specialiser<'g> {
    fn fault<T>(&self, message: impl std::fmt::Display) -> Specialised<T> {
        self.b.check()?;
        Err(Error::new(&self.b.origin(), message).into())
    }

    /// Runs a graph. `tail` is the depth from which the frames have nothing left to do after it.
    fn body(
        &mut self,
        (graph, sizes): (Graph, &Rc<Bindings>),
        arguments: &[PartialValue<'g>],
        entered: Time,
        tail: usize,
    ) -> Specialised<Flow<'g>> {
        let (b, source) = (self.b, self.source);
        let body = self.prepared(graph);
        let mut values = Vec::with_capacity(arguments.len() + body.nodes.len());
        self.inlined += arguments.len() + body.nodes.len();
        for (parameter, argument) in source[graph].parameters.iter().zip(arguments) {
            let is_variable = body.variables.contains(parameter);
            values
                .push((if is_variable { argument.map(&mut Val::watch) } else { argument.clone() }, entered));
        }
        let mut inputs = Vec::new();
        for &node in &body.nodes {
            let (data, mut time) = (&source[node], entered);
            inputs.clear();
            for (value, since) in data.inputs.iter().map(|&input| &values[self.slots[input] as usize]) {
                inputs.push(value.clone());
                time = time.max(*since);
            }
            if let Some(repeated) = self.repeat(data, &inputs, sizes) {
                values.push((repeated, time));
                continue;
            }
            if let (Op::Identity(_), [value]) = (&data.op, &inputs[..]) {
                values.push((value.clone(), time));
                continue;
            }
            if inputs.iter().any(|input| matches!(input.as_held(), Some((Op::Spread(_), _)))) {
                inputs = b.with_origin(data.origin.clone(), || self.spread(&inputs))?;
                if inputs.len() < *data.op.arity().start() {
                    return Err(Error::new(
                        &data.origin,
                        format!("{}: an operand is missing", data.op.name()),
                    )
                    .into());
                }
            }
            let before = self.memory.now();
            if body.tail == Some(node) {
                return b.with_origin(data.origin.clone(), || self.jump(&data.op, &inputs, time, tail));
            }
            let value = b.with_origin(data.origin.clone(), || self.node(data, &inputs, sizes, time))?;
            b.check()?;
            value.check_nesting().map_err(|why| Error::new(&data.origin, why))?;
            values.push((value, if self.memory.now() > before { self.memory.now() } else { time }));
        }
        match source[graph].result {
            Some(result) => Ok(Flow::returning(values[self.slots[result] as usize].0.clone())),
            None => self.fault(format!("`{}` has no body", source[graph].name)),
        }
    }

    fn prepared(&mut self, graph: Graph) -> Rc<SortedGraph> {
        let new = || {
            let body = SortedGraph::new(self.source, graph);
            let nodes = self.source[graph].parameters.iter().chain(&body.nodes);
            nodes.zip(0..).for_each(|(&node, slot)| self.slots[node] = slot);
            Rc::new(body)
        };
        self.bodies.entry(graph).or_insert_with(new).clone()
    }

    /// The common case: an operator on tensors that have the types that they had.
    fn repeat(
        &self,
        data: &NodeData,
        inputs: &[PartialValue<'g>],
        sizes: &Bindings,
    ) -> Option<PartialValue<'g>> {
        let is_plain = matches!(data.op.class(), Class::Tensors | Class::Arithmetic)
            && matches!(data.ty, Type::Tensor(_) | Type::Tuple(_));
        if !is_plain || !sizes.is_empty() {
            return None;
        }
        let same = |(input, &old): (&PartialValue<'g>, &Node)| match input {
            PartialValue::Tensor(new) if self.b.module()[new.node()].has_type_of(&self.source[old]) => {
                Some(*new)
            }
            _ => None,
        };
        let inputs = inputs.iter().zip(&data.inputs).map(same).collect::<Option<Vec<_>>>()?;
        let new = self.b.reapply(data, &inputs);
        Some(match data.ty {
            Type::Tensor(_) => PartialValue::Tensor(new),
            _ => self.b.with_origin(data.origin.clone(), || PartialValue::of(new)),
        })
    }

    fn node(
        &mut self,
        data: &NodeData,
        inputs: &[PartialValue<'g>],
        sizes: &Rc<Bindings>,
        time: Time,
    ) -> Specialised<PartialValue<'g>> {
        let (b, mut op) = (self.b, data.op.clone());
        op.substitute(sizes);
        Ok(match &op {
            Op::Function(function) => PartialValue::Graph(function.graph, sizes.clone()),
            Op::State(_) | Op::UpdateState(_) => PartialValue::held(ops::State {}, Vec::new()),
            Op::WeightRef(_) | Op::Tuple(_) | Op::Partial(_) | Op::Grad(_) => {
                PartialValue::held(op, inputs.to_vec())
            }
            Op::Keyword(_) | Op::Spread(_) | Op::WithSignature(_) | Op::WithKeywords(_) => {
                PartialValue::held(op, inputs.to_vec())
            }
            Op::UnpackGraph(_) => self.unpack_graph(inputs),
            Op::Get(get) => match inputs[0].as_tuple().and_then(|items| items.get(get.index)) {
                Some(item) => item.clone(),
                None => {
                    return self.fault(format!("there is no item {} in {}", get.index, inputs[0].describe()));
                }
            },
            // Every write is kept anyway, so only a check or a length is left to keep alive.
            Op::Depend(_) => {
                let mut checks = inputs[1].leaves();
                checks.retain(|leaf| matches!(leaf.data().op, Op::CheckRange(_) | Op::Length(_)));
                inputs[0].map(&mut |leaf| checks.iter().fold(leaf, |leaf, &check| leaf.depend(check)))
            }
            Op::Load(_) if inputs[0].as_weight().is_none() => {
                return self.fault("only a weight can be loaded");
            }
            Op::Load(_) => PartialValue::Tensor(self.tensor(&inputs[0], time)),
            _ if op.is_collective() => {
                let operand = self.tensor(&inputs[0], time);
                PartialValue::Tensor(self.memory.collective(&op, operand))
            }
            Op::Call(_) | Op::If(_) => self.jump(&op, inputs, time, self.frames.len())?.returned(),
            Op::While(_) => self.while_loop(without_token(inputs), time)?,
            Op::Scan(scan) => self.scan(scan, without_token(inputs), time)?,
            Op::CustomGradient(_) => self.custom_gradient(inputs, time)?,
            _ => {
                let (count, inputs) = match op.class() {
                    Class::Updates(count) => (count, without_token(inputs)),
                    _ => (0, inputs),
                };
                let weights: Vec<_> = inputs.iter().take(count).map_while(PartialValue::as_weight).collect();
                let operands: Vec<_> =
                    inputs[weights.len()..].iter().map(|input| self.tensor(input, time)).collect();
                if weights.is_empty() {
                    PartialValue::of(b.apply_exact(op, &operands))
                } else if weights.len() == count {
                    PartialValue::of(self.memory.update(op, &weights, &operands))
                } else {
                    return self
                        .fault(format!("{}: the first {count} operands must all be weights", op.name()));
                }
            }
        })
    }

    /// A call or a branch: the two operators that a recursion can go through.
    fn jump(
        &mut self,
        op: &Op,
        inputs: &[PartialValue<'g>],
        time: Time,
        tail: usize,
    ) -> Specialised<Flow<'g>> {
        match (op, without_token(inputs)) {
            (Op::If(_), [condition, then, otherwise]) => {
                let condition = self.tensor(condition, time);
                self.branch(condition, [then, otherwise], &[], time, tail)
            }
            (_, [function, arguments @ ..]) => self.tail_call(function, arguments.to_vec(), time, tail),
            _ => self.fault("a call needs a function"),
        }
    }

    /// A value as an operand. A weight is read.
    fn tensor(&mut self, value: &PartialValue<'g>, time: Time) -> Val<'g> {
        value.as_weight().map_or_else(|| value.build(self.b), |weight| *self.memory.at(weight, time))
    }
}

fn without_token<'a, 'g>(inputs: &'a [PartialValue<'g>]) -> &'a [PartialValue<'g>] {
    &inputs[..inputs.len() - usize::from(inputs.last().is_some_and(PartialValue::is_token))]
}
