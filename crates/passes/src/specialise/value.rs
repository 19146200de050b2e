//! What a node stands for while a module is specialised.

use std::rc::Rc;

use anfora_ir::{Bindings, Builder, Graph, Op, Type, Val, Weight, ops};

/// Tensors are computed at run time. Everything else is known now, apart from the tensors inside it.
#[derive(Clone)]
pub enum PartialValue<'g> {
    Tensor(Val<'g>),
    /// A graph of the source module, and the sizes in force where it was named.
    Graph(Graph, Rc<Bindings>),
    /// An operator that is not applied: a tuple, a weight, a token, `partial`, `grad` and the like.
    /// An `if` here is a choice between two functions.
    Held(Rc<Held<'g>>),
}

pub struct Held<'g> {
    op: Op,
    operands: Vec<PartialValue<'g>>,
    /// The number of values inside, nested ones included, and how deeply they nest.
    parts: usize,
    depth: usize,
}

impl<'g> PartialValue<'g> {
    pub fn held(op: impl Into<Op>, operands: Vec<Self>) -> Self {
        let (parts, depth) = operands.iter().map(Self::nesting).fold((0usize, 0), |all, (parts, depth)| {
            (all.0.saturating_add(parts).saturating_add(1), all.1.max(depth + 1))
        });
        Self::Held(Rc::new(Held { op: op.into(), operands, parts, depth }))
    }

    fn nesting(&self) -> (usize, usize) {
        if let Self::Held(held) = self { (held.parts, held.depth) } else { (0, 0) }
    }

    /// The builder cannot see how values nest whose types are undecided.
    pub fn check_nesting(&self) -> Result<(), String> {
        let (parts, depth) = self.nesting();
        anfora_ir::check_nesting(parts, depth)
    }

    pub fn tuple(items: Vec<Self>) -> Self {
        Self::held(ops::Tuple {}, items)
    }

    /// A tensor, or a tuple taken apart.
    pub fn of(value: Val<'g>) -> Self {
        let is_tuple = matches!(value.builder().module()[value.node()].ty, Type::Tuple(_));
        if is_tuple {
            Self::tuple(value.items().into_iter().map(Self::of).collect())
        } else {
            Self::Tensor(value)
        }
    }

    pub fn as_held(&self) -> Option<(&Op, &[Self])> {
        if let Self::Held(held) = self { Some((&held.op, &held.operands)) } else { None }
    }

    pub fn as_tuple(&self) -> Option<&[Self]> {
        if let (Op::Tuple(_), items) = self.as_held()? { Some(items) } else { None }
    }

    /// A tuple's items, or anything else alone.
    pub fn items(&self) -> &[Self] {
        self.as_tuple().unwrap_or(std::slice::from_ref(self))
    }

    pub fn as_weight(&self) -> Option<Weight> {
        if let (Op::WeightRef(reference), _) = self.as_held()? { Some(reference.weight) } else { None }
    }

    pub fn is_token(&self) -> bool {
        matches!(self.as_held(), Some((Op::State(_), _)))
    }

    pub fn is_function(&self) -> bool {
        self.as_held().map_or(matches!(self, Self::Graph(..)), |(op, _)| {
            matches!(
                op,
                Op::Partial(_)
                    | Op::If(_)
                    | Op::Grad(_)
                    | Op::WithSignature(_)
                    | Op::WithKeywords(_)
                    | Op::UnpackGraph(_)
            )
        })
    }

    /// A node for a tensor or for tuples of them.
    pub fn build(&self, b: &'g Builder) -> Val<'g> {
        match (self, self.as_tuple()) {
            (Self::Tensor(tensor), _) => *tensor,
            (_, Some(items)) => b.tuple(&items.iter().map(|item| item.build(b)).collect::<Vec<_>>()),
            _ => b.fail(format!("expected a tensor, found {}", self.describe())),
        }
    }

    /// The type, where the value is data.
    pub fn ty(&self) -> Type {
        match (self, self.as_tuple()) {
            (Self::Tensor(tensor), _) => tensor.ty(),
            (_, Some(items)) => Type::tuple(items.iter().map(Self::ty)),
            _ => Type::Unknown,
        }
    }

    pub fn describe(&self) -> String {
        match self.as_held() {
            _ if self.is_function() => "a function".into(),
            Some((op, _)) if self.as_tuple().is_none() => format!("a `{}`", op.name()),
            _ => self.ty().to_string(),
        }
    }

    /// The tensors inside, in order.
    pub fn leaves(&self) -> Vec<Val<'g>> {
        match self {
            Self::Tensor(tensor) => vec![*tensor],
            Self::Graph(..) => Vec::new(),
            Self::Held(held) => held.operands.iter().flat_map(Self::leaves).collect(),
        }
    }

    pub fn map(&self, change: &mut dyn FnMut(Val<'g>) -> Val<'g>) -> Self {
        match self {
            Self::Tensor(tensor) => Self::Tensor(change(*tensor)),
            Self::Graph(..) => self.clone(),
            Self::Held(held) => {
                Self::held(held.op.clone(), held.operands.iter().map(|item| item.map(change)).collect())
            }
        }
    }

    /// This value with the next of `leaves` in place of each tensor.
    pub fn refill(&self, leaves: &mut dyn Iterator<Item = Val<'g>>) -> Self {
        self.map(&mut |old| leaves.next().unwrap_or(old))
    }

    /// Whether the two may differ in nothing but the contents of their tensors.
    pub fn has_form_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tensor(a), Self::Tensor(b)) => a.ty().may_equal(&b.ty()),
            (Self::Graph(a, a_sizes), Self::Graph(b, b_sizes)) => a == b && a_sizes == b_sizes,
            (Self::Held(a), Self::Held(b)) => {
                a.op == b.op
                    && a.operands.len() == b.operands.len()
                    && a.operands.iter().zip(&b.operands).all(|(a, b)| a.has_form_of(b))
            }
            _ => false,
        }
    }
}
