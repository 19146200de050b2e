//! Builds nodes, checking their types and threading the state token.

mod copy;
mod scope;
mod typing;
mod val;

use std::borrow::Cow;
use std::cell::{Cell, Ref, RefCell, RefMut};

use scope::Scope;
use typing::Typing;
pub use val::{Operand, Val};

use crate::{
    Class, DType, Dim, Effect, Error, Graph, Inputs, Module, Node, NodeData, Op, Operation, Origin, Scalar,
    Tensor, Type, Weight, WeightData, ops,
};

/// Adds to a module through shared references, so that values can be combined with operators.
///
/// Building never stops at a fault. The first one is kept for [`check`](Self::check) or
/// [`finish`](Self::finish), and the faulty value has an undecided type.
#[derive(Default)]
pub struct Builder {
    module: RefCell<Module>,
    /// The graphs being built, innermost last.
    scopes: RefCell<Vec<Scope>>,
    origin: RefCell<Origin>,
    error: RefCell<Option<Error>>,
    typing: RefCell<Typing>,
    /// How many captures, each of an operand of the last, are under way.
    capturing: Cell<usize>,
}

/// After every so many nodes, the builder asks whether the module has room to double.
const NODES_BETWEEN_CHECKS: usize = 1 << 12;

impl Builder {
    pub fn new(module: Module) -> Self {
        Self { module: module.into(), ..Self::default() }
    }

    /// The module so far. Nothing can be built while this is held.
    #[inline]
    pub fn module(&self) -> Ref<'_, Module> {
        self.module.borrow()
    }

    pub fn module_mut(&self) -> RefMut<'_, Module> {
        self.module.borrow_mut()
    }

    /// Takes the first fault since the last check.
    pub fn check(&self) -> Result<(), Error> {
        self.error.take().map_or(Ok(()), Err)
    }

    pub fn has_failed(&self) -> bool {
        self.error.borrow().is_some()
    }

    pub fn finish(self) -> Result<Module, Error> {
        self.check()?;
        Ok(self.module.into_inner())
    }

    /// Records a fault at the current origin, and gives a value to carry on with.
    pub fn fail(&self, message: impl std::fmt::Display) -> Val<'_> {
        self.error.borrow_mut().get_or_insert_with(|| Error::new(&self.origin(), message));
        self.push_leaf(ops::Tuple {}.into(), Type::Unknown)
    }

    pub fn origin(&self) -> Origin {
        self.origin.borrow().clone()
    }

    /// Stamps what `build` adds with `origin`.
    pub fn with_origin<T>(&self, origin: Origin, build: impl FnOnce() -> T) -> T {
        let outer = self.origin.replace(origin);
        let built = build();
        self.origin.replace(outer);
        built
    }

    /// Gives `origin` to the nodes from number `first` on that have none. It saves setting one for
    /// code that seldom builds anything.
    pub fn stamp(&self, first: usize, origin: &Origin) {
        let mut module = self.module_mut();
        for data in module.nodes.values_mut().skip(first).filter(|data| data.origin.source.is_empty()) {
            data.origin = origin.clone();
        }
    }

    #[inline]
    pub fn val(&self, node: Node) -> Val<'_> {
        Val::new(self, node)
    }

    /// Applies an operator in program order: weights used as values are loaded, and an operator with
    /// effects gets the state token unless it is given one.
    pub fn apply<'g>(&'g self, op: impl Into<Op>, inputs: &[Val<'g>]) -> Val<'g> {
        self.apply_in_order(op.into(), inputs)
    }

    fn apply_in_order<'g>(&'g self, op: Op, inputs: &[Val<'g>]) -> Val<'g> {
        let references = match op.class() {
            _ if matches!(op, Op::Load(_) | Op::Depend(_) | Op::UpdateState(_) | Op::Grad(_)) => inputs.len(),
            Class::Updates(count) => count,
            _ => 0,
        };
        let mut inputs = Cow::Borrowed(inputs);
        if inputs.iter().skip(references).any(|input| input.is_weight()) {
            inputs.to_mut().iter_mut().skip(references).for_each(|input| *input = input.loaded());
        }
        let effect = self.effect_of(&op, &inputs);
        let is_ordered = |input: &Val<'_>| matches!(input.data().op, Op::Depend(_)) && input.is_weight();
        if effect == Effect::None
            || inputs.last().is_some_and(|last| last.ty() == Type::State)
            || inputs.iter().any(is_ordered)
        {
            return self.apply_exact(op, &inputs);
        }
        let state = self.state();
        inputs.to_mut().push(state);
        let result = self.apply_exact(op, &inputs);
        if effect == Effect::Writes {
            self.set_state(self.apply_exact(ops::UpdateState {}, &[state, result]));
        }
        result
    }

    /// Applies an operator to these very operands, adding no load and no token.
    pub fn apply_exact<'g>(&'g self, op: impl Into<Op>, inputs: &[Val<'g>]) -> Val<'g> {
        self.build_node(op.into(), inputs)
    }

    fn build_node<'g>(&'g self, op: Op, inputs: &[Val<'g>]) -> Val<'g> {
        let (mut inputs, graph) = (Cow::Borrowed(inputs), self.graph());
        let is_ready = |input: &Val<'_>| {
            let data = &self.module()[input.node()];
            data.graph == graph && !matches!(data.op, Op::Literal(_))
        };
        if !inputs.iter().all(is_ready) {
            inputs.to_mut().iter_mut().for_each(|input| *input = self.capture(*input));
            self.settle_literals(&op, inputs.to_mut());
        }
        self.note_effect(self.effect_of(&op, &inputs));
        let inputs: Inputs = inputs.iter().map(|input| input.node()).collect();
        let operation = self.typing.borrow_mut().operation(&self.module(), op, &inputs);
        match operation {
            Ok(operation) => self.push(NodeData { inputs, graph, origin: self.origin(), operation }),
            Err(why) => self.fail(why),
        }
    }

    /// Repeats a node, of any module, on operands of the very types that it had. Nothing is inferred.
    pub fn reapply<'g>(&'g self, old: &NodeData, inputs: &[Val<'g>]) -> Val<'g> {
        if !matches!(old.op.class(), Class::Tensors | Class::Arithmetic) {
            self.note_effect(self.effect_of(&old.op, inputs));
        }
        let inputs = inputs.iter().map(|&input| self.capture(input).node()).collect();
        self.push(NodeData {
            inputs,
            graph: self.graph(),
            origin: old.origin.clone(),
            operation: old.operation.clone(),
        })
    }

    /// Makes a node use other operands, of the same graph, types and values.
    pub fn relink(&self, node: Node, inputs: Inputs) {
        self.module_mut().nodes[node].inputs = inputs;
    }

    /// Makes every user of `old` use `new`, a node of the same graph, type and value that does not
    /// depend on `old`.
    pub fn redirect(&self, old: Val<'_>, new: Val<'_>) {
        let data = &mut self.module_mut().nodes[old.node()];
        data.operation = Operation::new(ops::Identity {}.into(), data.ty.clone());
        data.inputs = Inputs::from_iter([new.node()]);
    }

    fn push(&self, data: NodeData) -> Val<'_> {
        let node = self.module_mut().nodes.push(data);
        if (node.as_u32() as usize).is_multiple_of(NODES_BETWEEN_CHECKS)
            && !self.has_failed()
            && let Err(why) = self.module().require_room()
        {
            self.error.replace(Some(Error::new(&self.origin(), why)));
        }
        self.val(node)
    }

    fn push_leaf(&self, op: Op, ty: Type) -> Val<'_> {
        let (inputs, operation) = (Inputs::from_iter([]), Operation::new(op, ty));
        self.push(NodeData { inputs, graph: self.graph(), origin: self.origin(), operation })
    }

    /// Whether applying `op` to `inputs` reads or writes weights.
    pub fn effect_of(&self, op: &Op, inputs: &[Val<'_>]) -> Effect {
        let of_operand = |input: &Val<'_>| match input.ty() {
            Type::Function(signature) => signature.effect,
            Type::Unknown if !self.module().weights.is_empty() => Effect::Writes,
            _ => Effect::None,
        };
        match op.class() {
            Class::Updates(_) if inputs.first().is_some_and(|first| first.is_weight()) => Effect::Writes,
            Class::Calls => inputs.iter().map(of_operand).max().unwrap_or_default(),
            _ if matches!(op, Op::Load(_)) => Effect::Reads,
            _ if op.is_collective() => Effect::Writes,
            _ => Effect::None,
        }
    }

    /// Gives literals their types, once the other operands have theirs.
    fn settle_literals<'g>(&'g self, op: &Op, inputs: &mut [Val<'g>]) {
        let is_literal = |input: &Val<'_>| matches!(self.module()[input.node()].op, Op::Literal(_));
        if let (Op::Call(_) | Op::Partial(_), [function, arguments @ ..]) = (op, &mut *inputs)
            && let Type::Function(signature) = function.ty()
        {
            let plain =
                arguments.iter_mut().take_while(|argument| !matches!(argument.data().op, Op::Spread(_)));
            for (argument, declared) in plain.zip(&signature.parameters) {
                if let (Op::Literal(literal), Type::Tensor(declared)) = (&argument.data().op, declared) {
                    *argument = self.constant(literal.beside(Some(declared.dtype)));
                }
            }
        }
        if !matches!(op.class(), Class::Arithmetic | Class::Updates(_))
            || !inputs.iter().any(is_literal)
            || inputs.iter().any(|input| input.ty() == Type::Unknown)
        {
            return;
        }
        let typed = inputs.iter().filter(|input| !is_literal(input)).map(|input| input.dtype());
        let all_literals = inputs.iter().map(|input| input.dtype()).max();
        let neighbour = typed.clone().find(|&dtype| dtype != DType::Bool).or(all_literals);
        for input in inputs {
            if let Op::Literal(literal) = &input.data().op {
                *input = self.constant(literal.beside(neighbour));
            }
        }
    }

    pub fn add_weight(&self, weight: WeightData) -> Weight {
        self.module_mut().weights.push(weight)
    }

    /// A reference to a weight. It is loaded wherever it is used as a value.
    pub fn weight(&self, weight: Weight) -> Val<'_> {
        self.apply_exact(ops::WeightRef { weight }, &[])
    }

    pub fn function(&self, graph: Graph) -> Val<'_> {
        self.apply_exact(ops::Function { graph }, &[])
    }

    pub fn constant(&self, value: Tensor) -> Val<'_> {
        self.apply_exact(ops::Constant { value }, &[])
    }

    pub fn scalar(&self, dtype: DType, value: impl Into<Scalar>) -> Val<'_> {
        self.constant(Tensor::scalar(dtype, value))
    }

    /// A number that takes the type of the operands beside it.
    pub fn literal(&self, value: impl Into<Scalar>) -> Val<'_> {
        self.apply_exact(ops::Literal { value: value.into() }, &[])
    }

    pub fn full(&self, dtype: DType, shape: &[Dim], value: impl Into<Scalar>) -> Val<'_> {
        self.scalar(dtype, value).broadcast(shape)
    }

    pub fn tuple<'g>(&'g self, items: &[Val<'g>]) -> Val<'g> {
        self.apply(ops::Tuple {}, items)
    }
}
