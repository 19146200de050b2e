//! Reverse-mode differentiation. Gradients are ordinary nodes, so it applies to its own result.
//!
//! A zero gradient is an absence. The gradient of a tuple is a tuple with `()` for the absent items.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Builder, Node, Op, Type, Val, ops};

/// A gradient for each operand.
pub type Gradients<'g> = Vec<Option<Val<'g>>>;

/// A node that is being differentiated.
pub struct Backward<'a, 'g> {
    pub b: &'g Builder,
    pub inputs: &'a [Val<'g>],
    pub y: Val<'g>,
    /// The gradient of `y`.
    pub dy: Val<'g>,
    active: &'a FxHashSet<Node>,
}

impl<'g> Backward<'_, 'g> {
    /// Whether `value` depends on a variable, so that its gradient is wanted.
    pub fn wants(&self, value: Val<'g>) -> bool {
        self.active.contains(&value.node())
    }

    /// The gradient of an operand, built only if it is wanted.
    pub fn of(&self, index: usize, gradient: impl FnOnce() -> Val<'g>) -> Option<Val<'g>> {
        self.inputs.get(index).is_some_and(|&input| self.wants(input)).then(gradient)
    }

    /// An operand's gradient, summed over the axes along which it was broadcast.
    pub fn summed(&self, index: usize, gradient: impl FnOnce() -> Val<'g>) -> Option<Val<'g>> {
        self.of(index, || gradient().sum_to(&self.inputs[index].shape()))
    }

    /// The gradient of one item of a tuple result.
    pub fn dy_item(&self, index: usize) -> Option<Val<'g>> {
        self.dy.get(index).unless_unit()
    }

    /// The gradient of each item of the result, with zeros for the absent ones.
    pub fn dy_items(&self) -> Vec<Val<'g>> {
        let items = self.dy.items().into_iter().zip(self.y.items());
        items.map(|(dy, y)| dy.unless_unit().unwrap_or_else(|| y.zeros_like())).collect()
    }
}

impl Val<'_> {
    /// `None` for the empty tuple, which stands for an absent gradient.
    pub fn unless_unit(self) -> Option<Self> {
        (!self.ty().items().is_empty()).then_some(self)
    }
}

impl Builder {
    /// The gradient of `y`, weighted by `dy`, by each variable; `None` where `y` does not use it.
    ///
    /// Between them and `y`, control flow must be pure and every function known. Composites with no
    /// gradient of their own are replaced by their expansions, whose values the gradient then shares.
    pub fn gradients<'g>(&'g self, y: Val<'g>, dy: Val<'g>, variables: &[Val<'g>]) -> Gradients<'g> {
        self.sweep(self.capture(y), dy, variables, |_| true)
    }

    /// Gradients with each variable taken to be independent of the others.
    pub fn partial_gradients<'g>(&'g self, y: Val<'g>, dy: Val<'g>, variables: &[Val<'g>]) -> Gradients<'g> {
        let ends: FxHashSet<Node> = variables.iter().map(|variable| variable.node()).collect();
        self.sweep(self.capture(y), dy, variables, |node| !ends.contains(&node))
    }

    /// Differentiates `function` on stand-ins for `arguments`, so that no other use of them counts.
    pub fn vjp<'g>(
        &'g self,
        arguments: &[Val<'g>],
        wanted: impl Fn(usize) -> bool,
        function: impl FnOnce(&[Val<'g>]) -> (Val<'g>, Val<'g>),
    ) -> Gradients<'g> {
        let first_new = self.module().node_count();
        let stand_in = |(at, &x): (usize, &Val<'g>)| {
            if wanted(at) { self.apply_exact(ops::Identity {}, &[x]) } else { x }
        };
        let stand_ins: Vec<_> = arguments.iter().enumerate().map(stand_in).collect();
        let variables: Vec<_> =
            (0..arguments.len()).filter(|&at| wanted(at)).map(|at| stand_ins[at]).collect();
        let (y, dy) = function(&stand_ins);
        let mut gradients =
            self.sweep(y, dy, &variables, |node| node.as_u32() as usize >= first_new).into_iter();
        (0..arguments.len()).map(|at| if wanted(at) { gradients.next().flatten() } else { None }).collect()
    }

    /// A tuple of gradients, with `()` for the absent ones.
    pub fn gradient_tuple<'g>(&'g self, items: impl IntoIterator<Item = Option<Val<'g>>>) -> Val<'g> {
        let unit = self.tuple(&[]);
        self.tuple(&items.into_iter().map(|item| item.unwrap_or(unit)).collect::<Vec<_>>())
    }

    /// A gradient passes only through the nodes that are `open`.
    fn sweep<'g>(
        &'g self,
        y: Val<'g>,
        dy: Val<'g>,
        variables: &[Val<'g>],
        open: impl Fn(Node) -> bool,
    ) -> Gradients<'g> {
        let mut order = self.module().post_order([y.node()], &open);
        order.retain(|&node| open(node));
        let mut active: FxHashSet<Node> = variables.iter().map(|variable| variable.node()).collect();
        for &node in &order {
            let data = &self.module()[node];
            if carries_gradient(&data.ty)
                && !matches!(data.op, Op::StopGradient(_))
                && data.inputs.iter().any(|input| active.contains(input))
            {
                active.insert(node);
            }
        }
        let mut totals = FxHashMap::from_iter([(y.node(), dy)]);
        for &node in order.iter().rev() {
            let (y, inputs) = (self.val(node), self.val(node).inputs());
            let Some(&dy) = totals.get(&node) else { continue };
            let call = Backward { b: self, inputs: &inputs, y, dy, active: &active };
            if !call.wants(y) || !inputs.iter().any(|&input| call.wants(input)) || self.has_failed() {
                continue;
            }
            self.with_origin(y.data().origin.gradient(), || {
                for (&input, gradient) in inputs.iter().zip(differentiate(&call)) {
                    if let Some(gradient) = gradient.filter(|_| call.wants(input)) {
                        let total =
                            totals.get(&input.node()).map_or(gradient, |&total| accumulate(total, gradient));
                        totals.insert(input.node(), total);
                    }
                }
            });
        }
        variables.iter().map(|variable| totals.get(&variable.node()).copied()).collect()
    }
}

fn carries_gradient(ty: &Type) -> bool {
    match ty {
        Type::Tensor(tensor) => tensor.dtype.is_float(),
        Type::Tuple(items) => items.iter().any(carries_gradient),
        Type::Function(_) | Type::Unknown => true,
        Type::Weight(_) | Type::State => false,
    }
}

fn differentiate<'g>(call: &Backward<'_, 'g>) -> Gradients<'g> {
    let (b, data) = (call.b, call.y.data());
    if !data.ty.is_decided() || call.b.effect_of(&data.op, call.inputs) > crate::Effect::None {
        return vec![Some(b.fail(format!(
            "`{}` has effects or an undecided type here, and so no gradient",
            data.op.name()
        )))];
    }
    if let Some(gradients) = data.op.vjp(call) {
        return gradients;
    }
    if matches!(data.op, Op::Call(_)) && call.wants(call.inputs[0]) {
        return vec![Some(b.fail("a call of a closure must be inlined before it is differentiated"))];
    }
    b.vjp(
        call.inputs,
        |at| call.wants(call.inputs[at]),
        |stand_ins| {
            let expansion = b.with_origin(data.origin.clone(), || data.op.expand(b, stand_ins));
            let expansion =
                expansion.unwrap_or_else(|| b.fail(format!("`{}` has no gradient", data.op.name())));
            b.redirect(call.y, expansion);
            (expansion, call.dy)
        },
    )
}

fn accumulate<'g>(total: Val<'g>, part: Val<'g>) -> Val<'g> {
    match (total.unless_unit(), part.unless_unit(), total.ty()) {
        (None, ..) => part,
        (_, None, _) => total,
        (.., Type::Tuple(_)) => {
            let sums =
                total.items().into_iter().zip(part.items()).map(|(total, part)| accumulate(total, part));
            total.builder().tuple(&sums.collect::<Vec<_>>())
        }
        _ => total + part,
    }
}
