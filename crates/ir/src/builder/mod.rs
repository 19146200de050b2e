//! Builds nodes, checking their types and threading the state token.

mod copy;
mod scope;
mod val;

use std::cell::{Ref, RefCell, RefMut};
use std::sync::Arc;

use scope::Scope;
pub use val::{Operand, Val};

use crate::{
    Class, DType, Dim, Effect, Error, Graph, Module, Node, NodeData, Op, Origin, Scalar, Tensor, Type,
    Weight, WeightData, list, ops,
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
}

impl Builder {
    pub fn new(module: Module) -> Self {
        Self { module: module.into(), ..Self::default() }
    }

    /// The module so far. Nothing can be built while this is held.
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
        self.push(ops::Tuple {}.into(), Vec::new(), Type::Unknown)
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
            Arc::make_mut(data).origin = origin.clone();
        }
    }

    pub fn val(&self, node: Node) -> Val<'_> {
        Val::new(self, node)
    }

    /// Applies an operator in program order: weights used as values are loaded, and an operator with
    /// effects gets the state token unless it is given one.
    pub fn apply<'g>(&'g self, op: impl Into<Op>, inputs: &[Val<'g>]) -> Val<'g> {
        let op = op.into();
        let references = match op.class() {
            _ if matches!(op, Op::Load(_) | Op::Depend(_) | Op::UpdateState(_) | Op::Grad(_)) => inputs.len(),
            Class::Updates(count) => count,
            _ => 0,
        };
        let mut inputs: Vec<_> = inputs
            .iter()
            .enumerate()
            .map(|(at, &input)| if at < references { input } else { input.loaded() })
            .collect();
        let effect = self.effect_of(&op, &inputs);
        let is_ordered = |input: &Val<'_>| matches!(input.data().op, Op::Depend(_)) && input.is_weight();
        if effect == Effect::None
            || inputs.last().is_some_and(|last| last.ty() == Type::State)
            || inputs.iter().any(is_ordered)
        {
            return self.apply_exact(op, &inputs);
        }
        let state = self.state();
        inputs.push(state);
        let result = self.apply_exact(op, &inputs);
        if effect == Effect::Writes {
            self.set_state(self.apply_exact(ops::UpdateState {}, &[state, result]));
        }
        result
    }

    /// Applies an operator to these very operands, adding no load and no token.
    pub fn apply_exact<'g>(&'g self, op: impl Into<Op>, inputs: &[Val<'g>]) -> Val<'g> {
        let mut op = op.into();
        let mut inputs: Vec<_> = inputs.iter().map(|&input| self.capture(input)).collect();
        self.settle_literals(&op, &mut inputs);
        let types: Vec<_> = inputs.iter().map(|input| input.ty()).collect();
        let ty = match &op {
            Op::Function(function) => Ok(Type::Function(Arc::new(self.module().signature(function.graph)))),
            Op::WeightRef(reference) => Ok(Type::Weight(self.module()[reference.weight].ty.clone())),
            _ => op.type_check(&types),
        };
        self.note_effect(self.effect_of(&op, &inputs));
        match ty {
            Ok(ty) => self.push(op, inputs.iter().map(|input| input.node()).collect(), ty),
            Err(why) => self.fail(format!("{}({}): {why}", op.name(), list(&types))),
        }
    }

    /// Repeats a node, of any module, on operands of the very types that it had. Nothing is inferred.
    pub fn reapply<'g>(&'g self, old: &NodeData, inputs: &[Val<'g>]) -> Val<'g> {
        if !matches!(old.op.class(), Class::Tensors | Class::Arithmetic) {
            self.note_effect(self.effect_of(&old.op, inputs));
        }
        let data = NodeData {
            op: old.op.clone(),
            inputs: inputs.iter().map(|&input| self.capture(input).node()).collect(),
            ty: old.ty.clone(),
            graph: self.graph(),
            origin: old.origin.clone(),
        };
        let node = self.module_mut().nodes.push(Arc::new(data));
        self.val(node)
    }

    /// Makes every user of `old` use `new`, a node of the same graph, type and value that does not
    /// depend on `old`.
    pub fn redirect(&self, old: Val<'_>, new: Val<'_>) {
        let data =
            NodeData { op: ops::Identity {}.into(), inputs: vec![new.node()], ..(*old.data()).clone() };
        self.module_mut().nodes[old.node()] = Arc::new(data);
    }

    fn push(&self, op: Op, inputs: Vec<Node>, ty: Type) -> Val<'_> {
        let graph = self.graph();
        let node =
            self.module_mut().nodes.push(Arc::new(NodeData { op, inputs, ty, graph, origin: self.origin() }));
        self.val(node)
    }

    /// What applying `op` to `inputs` does with weights.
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
            _ => Effect::None,
        }
    }

    /// Gives literals their types, once the other operands have theirs.
    fn settle_literals<'g>(&'g self, op: &Op, inputs: &mut [Val<'g>]) {
        let is_literal = |input: &Val<'_>| matches!(input.data().op, Op::Literal(_));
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
