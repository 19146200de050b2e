//! The pass that shares a rank's update out (Xu et al., 2020).
//!
//! It takes a step in which every rank sums all gradients and updates all parameters. Each sum becomes a reduce-scatter,
//! and what follows from it element by element is computed for this rank's elements alone. Any other operator gets its
//! operands whole again, so every optimizer keeps its meaning. The new values of a parameter go to a slot, from which a
//! program of its own gathers them once the step has committed.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use anfora_core::{Binary, Reduction};
use anfora_ir::{
    Builder, Class, DType, Effect, Initializer, Module, Node, NodeData, Op, Origin, TensorType, Type, Val,
    Weight, WeightData, ops,
};

use super::replica::widened;
use super::shards::{Layout, Shards};
use crate::Error;
use crate::engine::OptimizerSlot;
use crate::rebuild::rebuild;

pub(crate) struct UpdateSharder {
    shards: Shards,
    /// It has no graph, and the step's weights, with a vector of this rank's elements for each slot.
    blank: Module,
    /// Each trained parameter, in the order of the shards, and the slot for its new values.
    parameters: Vec<(Weight, Weight)>,
    /// For each slot and each trained parameter.
    layouts: HashMap<Weight, Layout>,
    first_slot: usize,
}

impl UpdateSharder {
    /// `slots` are the last weights of `step`.
    pub fn new(
        step: &Module,
        trained: &[Weight],
        slots: &[OptimizerSlot],
        rank: usize,
        ranks: usize,
    ) -> Self {
        let mut trained = trained.to_vec();
        trained.sort_by_key(|&weight| Reverse(weight));
        let gradient = |ty: &TensorType| (ty.dtype.computed_as(), ty.count().size().unwrap_or_default());
        let tensors: Vec<_> = trained.iter().map(|&weight| gradient(&step[weight].ty)).collect();
        let shards = Shards::new(&tensors, rank, ranks);
        let mut layouts: HashMap<_, _> =
            trained.iter().copied().zip(shards.layouts().iter().copied()).collect();
        let mut blank = Module::default();
        blank.weights.clone_from(&step.weights);
        let mut with_slot = |of: Weight| {
            let (name, ty) = (format!("{}.shard", step[of].name), step[of].ty.clone());
            (
                of,
                blank.weights.push(WeightData {
                    name,
                    ty,
                    trainable: false,
                    initial: Initializer::Fill(0.into()),
                }),
            )
        };
        let parameters: Vec<_> = trained.into_iter().map(&mut with_slot).collect();
        let first_slot = step.weights.len() - slots.len();
        let owners = slots.iter().map(|slot| slot.of).chain(parameters.iter().map(|&(of, _)| of));
        for ((slot, WeightData { ty, .. }), of) in blank.weights.iter_mut().skip(first_slot).zip(owners) {
            *ty = TensorType::new(ty.dtype, [layouts[&of].own().len()]);
            layouts.insert(slot, layouts[&of]);
        }
        Self { shards, blank, parameters, layouts, first_slot }
    }

    /// This rank's elements of each slot.
    pub fn ranges(&self) -> Vec<Range<usize>> {
        self.blank.weights.keys().skip(self.first_slot).map(|slot| self.layouts[&slot].own()).collect()
    }

    /// `marks` are the buckets of gradients that `step` sums, and the references by which its optimizer writes parameters.
    pub fn run(&self, step: &Module, marks: &HashSet<Node>) -> Result<Module, Error> {
        let b = Builder::new(self.blank.clone());
        let slots = self.parameters.iter().copied().collect();
        let mut copier =
            ShardCopier { b: &b, sharder: self, slots, marks, held: HashMap::new(), sums: HashMap::new() };
        rebuild(step, &b, |data, inputs| (data.graph == step.entry).then(|| copier.copy(data, inputs)));
        Ok(b.finish()?)
    }

    /// The program that makes the parameters whole after an update.
    pub fn gather(&self) -> Result<Module, Error> {
        let b = Builder::new(self.blank.clone());
        b.with_origin(Origin::new("the optimizer"), || {
            b.main(&[], |_| {
                let part = |&(_, slot): &(Weight, Weight)| widened(b.weight(slot).loaded());
                let wholes = self.shards.all_gather(&self.parameters.iter().map(part).collect::<Vec<_>>());
                for (stored, whole) in self.parameters.iter().map(|&(weight, _)| b.weight(weight)).zip(wholes)
                {
                    stored.assign(whole.reshape(&stored.shape()).cast(stored.dtype()));
                }
                b.tuple(&[])
            })
        });
        Ok(b.finish()?)
    }
}

/// How a rank holds a value that it does not have whole.
#[derive(Clone)]
enum Held<'g> {
    /// As a vector of its own elements, and the type of the whole. A tuple of such vectors counts too.
    Part(Val<'g>, Layout, Type),
    /// As its term in a sum over the ranks.
    Term,
}

struct ShardCopier<'g, 's> {
    b: &'g Builder,
    sharder: &'s UpdateSharder,
    slots: HashMap<Weight, Weight>,
    marks: &'s HashSet<Node>,
    held: HashMap<Node, Held<'g>>,
    /// The values that have been made whole.
    sums: HashMap<Node, Val<'g>>,
}

impl<'g> ShardCopier<'g, '_> {
    /// Effects are built in program order, so that a new collective has its place among them.
    fn copy(&mut self, data: &NodeData, inputs: &[Val<'g>]) -> Val<'g> {
        let (b, op) = (self.b, data.op.clone());
        if matches!(op, Op::UpdateState(_)) {
            return b.state();
        }
        let writes = b.effect_of(&op, inputs) == Effect::Writes;
        let has_token = writes && inputs.last().is_some_and(|last| last.ty() == Type::State);
        let inputs = &inputs[..inputs.len() - usize::from(has_token)];
        self.in_parts(data, inputs).or_else(|| self.in_terms(&op, inputs)).unwrap_or_else(|| {
            let wholes: Vec<_> = inputs.iter().map(|&x| self.whole(x)).collect();
            if has_token { b.apply(op, &wholes) } else { b.apply_exact(op, &wholes) }
        })
    }

    /// The node for this rank's elements alone, if it can be had so.
    fn in_parts(&mut self, data: &NodeData, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (b, op, &first) = (self.b, data.op.clone(), inputs.first()?);
        let (is_marked, weight) = (self.marks.contains(&data.inputs[0]), b.module().referent(first.node()));
        // A parameter is whole, but for the optimizer's write.
        let shared = weight
            .filter(|weight| !self.slots.contains_key(weight) || is_marked && !matches!(op, Op::Load(_)));
        let of_weight = shared.and_then(|weight| self.sharder.layouts.get(&weight).copied());
        let (own, layout) = match (&op, op.class(), self.part(first)) {
            (Op::AllReduce(_), ..) if is_marked => {
                let layout = self.sharder.shards.of_bucket(first.dim(0).size()?);
                (layout.reduce_scatter(first), layout)
            }
            (Op::Load(_), ..) => (of_weight.map(|_| b.apply_exact(op, inputs))?, of_weight?),
            (Op::Slice(ops::Slice { start, size, step: 1, .. }), _, Some((own, layout, ty)))
                if is_vector(&ty) =>
            {
                let (range, slice) = layout.slice(start.size()?, size.size()?);
                (own.slice(0, range.start, range.len()), slice)
            }
            (Op::Reshape(_), _, Some((own, layout, _))) => (own, layout),
            (Op::Get(_), _, Some((own, layout, _))) => (own.apply(op), layout),
            (_, Class::Updates(count), _) => {
                let of_operand = || inputs.iter().find_map(|&x| self.part(x)).map(|(_, layout, _)| layout);
                let layout = if weight.is_some() { of_weight } else { of_operand() }?;
                (self.update(op, count, inputs, layout), layout)
            }
            (Op::Unary(_) | Op::Binary(_) | Op::Cast(_) | Op::Select(_), ..) => {
                let (whole, is_term) = (data.ty.as_tensor().ok()?, |x: &Val<'g>| self.is_term(*x));
                let mut parts = inputs.iter().filter_map(|&x| self.part(x)).map(|(_, layout, _)| layout);
                let layout = parts.find(|layout| whole.count().size() == Some(layout.count));
                // A sum of scalars travels once, when it is complete.
                let layout = layout.filter(|_| whole.rank() > 0 || !inputs.iter().any(is_term))?;
                let operands: Vec<_> = inputs.iter().map(|&x| self.operand(x, layout, Some(whole))).collect();
                (b.apply_exact(op, &operands), layout)
            }
            _ => return None,
        };
        // Its own node, since one vector may stand for values of several shapes.
        let copy = own.apply(ops::Identity {});
        self.held.insert(copy.node(), Held::Part(own, layout, data.ty.clone()));
        Some(copy)
    }

    /// An operator of the class [`Class::Updates`], which all work element by element.
    fn update(&mut self, op: Op, count: usize, inputs: &[Val<'g>], layout: Layout) -> Val<'g> {
        let (b, is_assign) = (self.b, matches!(op, Op::Assign(_)));
        let operand = |(at, &x): (usize, &Val<'g>)| {
            let weight = b.module().referent(x.node());
            match weight.map(|weight| self.slots.get(&weight).copied()) {
                Some(Some(slot)) if is_assign => b.weight(slot),
                Some(Some(slot)) => {
                    b.weight(slot).assign(layout.part_of(x.loaded()));
                    b.weight(slot)
                }
                Some(None) => x,
                None => match self.operand(x, layout, None) {
                    scalar if scalar.rank() == 0 && (at < count || is_assign) => layout.part_of(scalar),
                    other => other,
                },
            }
        };
        b.apply(op, &inputs.iter().enumerate().map(operand).collect::<Vec<_>>())
    }

    /// The node as this rank's term in a sum, if it is linear in such terms.
    fn in_terms(&mut self, op: &Op, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let term = match (op, inputs) {
            (Op::Reduce(reduce), &[x]) if reduce.how == Reduction::Sum && !reduce.keep => {
                let (own, _, ty) = self.part(x)?;
                (0..ty.as_tensor().ok()?.rank()).all(|axis| reduce.reduces(axis)).then(|| own.sum_all())?
            }
            (Op::Cast(cast), &[x]) if self.is_term(x) && cast.to == DType::F64 => x.cast(cast.to),
            (Op::Binary(Binary::Add), &[x, y]) if self.is_term(x) || self.is_term(y) => {
                self.term(x) + self.term(y)
            }
            _ => return None,
        };
        self.held.insert(term.node(), Held::Term);
        Some(term)
    }

    fn part(&self, x: Val<'g>) -> Option<(Val<'g>, Layout, Type)> {
        match self.held.get(&x.node())? {
            Held::Part(own, layout, ty) => Some((*own, *layout, ty.clone())),
            Held::Term => None,
        }
    }

    fn is_term(&self, x: Val<'g>) -> bool {
        matches!(self.held.get(&x.node()), Some(Held::Term))
    }

    /// This rank's elements of an operand that broadcasts to `whole`, or else a scalar.
    fn operand(&mut self, x: Val<'g>, layout: Layout, whole: Option<&TensorType>) -> Val<'g> {
        if let Some((own, ..)) = self.part(x).filter(|(_, own, _)| *own == layout) {
            return own;
        }
        let x = self.whole(x);
        if x.rank() == 0 { x } else { layout.part_of(whole.map_or(x, |whole| x.broadcast(&whole.shape))) }
    }

    fn term(&self, x: Val<'g>) -> Val<'g> {
        match self.held.get(&x.node()) {
            Some(Held::Term) => x,
            Some(Held::Part(own, layout, ty)) => match ty.as_tensor() {
                Ok(whole) => layout.among_zeros(*own).reshape(&whole.shape),
                Err(why) => self.b.fail(why),
            },
            None if self.sharder.shards.rank() == 0 => x,
            None => x.zeros_like(),
        }
    }

    fn whole(&mut self, x: Val<'g>) -> Val<'g> {
        if !self.held.contains_key(&x.node()) {
            return x;
        }
        if let Some(&sum) = self.sums.get(&x.node()) {
            return sum;
        }
        let sum = widened(self.term(x)).apply(ops::AllReduce {}).cast(x.dtype());
        self.sums.insert(x.node(), sum);
        sum
    }
}

fn is_vector(ty: &Type) -> bool {
    ty.as_tensor().is_ok_and(|tensor| tensor.rank() == 1)
}
