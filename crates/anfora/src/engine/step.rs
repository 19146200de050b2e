//! Builds a training step: the model, its gradients, and the optimizer's writes.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use anfora_ir::{
    Builder, DType, Graph, Initializer, Module, Node, Op, Origin, Type, Val, Weight, WeightData,
};

use super::bound::{NON_FINITE_GRADIENT, NON_FINITE_LOSS};
use super::{Compiler, OptimizerForm};
use crate::Error;
use crate::mixed_precision::{Precision, autocast};
use crate::ranks::replica::{digest, sum_in_buckets, with_own_stream};
use crate::ranks::{Digest, Share, UpdateSharder};
use crate::rebuild::written_weights;

/// The slot in which micro-batches add up their gradients. It starts as zeros.
pub const GRADIENT_SUM: &str = "gradient_sum";

/// The slot of master weights: the `f32` copy of a half-precision parameter. An element is used only while
/// it rounds to the parameter's, so the copy may start as zeros, and follows when the parameter is replaced.
pub(crate) const MASTER: &str = "master";

/// What only a `Trainer`'s step does. A step from PyTorch has to match PyTorch's optimizer state instead.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ownership {
    /// Whether half-precision parameters have a [`MASTER`], and gradients and other slots in `f32`.
    pub has_masters: bool,
    /// Whether the gradient is a weighted mean of micro-batches. Two more hyperparameters then give this
    /// micro-batch's weight, and the sum of all the update's.
    pub weighs: bool,
    /// How many ranks share out the optimizer's state, if they do. The step then goes through [`UpdateSharder`].
    pub shards: Option<usize>,
}

/// What comes with a `Trainer`'s step.
pub(crate) struct Companions {
    /// With weighed micro-batches, it updates by those so far. It has the step's weights, and takes no batch.
    pub flush: Option<Module>,
    pub sharder: Option<UpdateSharder>,
}

/// Parameters that share an optimizer and its hyperparameters.
#[derive(Clone, Debug, PartialEq)]
pub struct ParameterGroup {
    pub weights: Vec<Weight>,
    pub form: OptimizerForm,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepSpec {
    pub groups: Vec<ParameterGroup>,
    /// Whether gradients are scaled down to a global norm.
    pub clips: bool,
    /// An update uses the mean gradient of this many calls. Zero means one.
    pub micro_batches: usize,
    /// Whether a loss or a gradient that is infinite or NaN fails the step.
    pub requires_finite_loss: bool,
    pub precision: Precision,
    /// This process's number, if others take the step with it. The loss and the gradients are then those
    /// of all their rows, and what the model writes ends as the leader's.
    pub rank: Option<usize>,
}

/// Optimizer state for a parameter. It is a weight of the step, after those of the model.
#[derive(Clone, Debug)]
pub struct OptimizerSlot {
    pub of: Weight,
    /// One of the optimizer's slots, or [`GRADIENT_SUM`].
    pub name: &'static str,
}

/// Both modules take the model's inputs and then the hyperparameters, give the model's results, and
/// have the same weights. The hyperparameters are an `f64` vector: each group's, the norm to clip to,
/// and then a rank's [`Share`].
pub struct TrainingStep {
    pub update: Module,
    /// With micro-batches, what every call but the last runs.
    pub accumulate: Option<Module>,
    pub slots: Vec<OptimizerSlot>,
    /// The parameters that get a gradient. The others are left alone, and have no slots.
    pub trained: Vec<Weight>,
    /// What ranks compare to know that they have the same step. Zeros for a process alone.
    pub digest: Digest,
}

/// The step that minimises the first result of `model`, a float with one element.
pub fn training_step(model: Module, spec: &StepSpec, compiler: &Compiler) -> Result<TrainingStep, Error> {
    Ok(owned_step(model, spec, Ownership::default(), compiler)?.0)
}

pub(crate) fn owned_step(
    model: Module,
    spec: &StepSpec,
    ownership: Ownership,
    compiler: &Compiler,
) -> Result<(TrainingStep, Companions), Error> {
    let identity = spec.rank.map(|_| Digest::of_model(&model));
    let (mut model, mut buffers) =
        (autocast(anfora_passes::prepare(model, &compiler.passes)?, spec.precision)?, Vec::new());
    if let Some(rank) = spec.rank {
        model = with_own_stream(&model, rank)?;
        buffers.extend(written_weights(&model));
        buffers.sort_unstable();
    }
    let (forward, first_slot) = (model.entry, model.weights.len());
    let b = Builder::new(model);
    let mut builder = StepBuilder {
        b: &b,
        forward,
        spec,
        ownership,
        buffers,
        slots: Vec::new(),
        known_slots: HashMap::new(),
        trained: Vec::new(),
        marks: HashSet::new(),
    };
    let update = builder.graph(true);
    let accumulate = (spec.micro_batches > 1).then(|| builder.graph(false));
    let flush = ownership.weighs.then(|| builder.flush());
    let digest = identity.map(|model| Digest { update: builder.digest(), ..model }).unwrap_or_default();
    let StepBuilder { slots, trained, marks, .. } = builder;
    let mut module = b.finish()?;
    debug_assert_eq!(module.weights.len(), first_slot + slots.len());
    let sharded_rank = spec.rank.zip(ownership.shards);
    let sharder =
        sharded_rank.map(|(rank, ranks)| UpdateSharder::new(&module, &trained, &slots, rank, ranks));
    let mut entered_at = |graph| {
        module.entry = graph;
        sharder.as_ref().map_or_else(|| Ok(module.compact()), |sharder| sharder.run(&module, &marks))
    };
    let [accumulate, flush] = [accumulate, flush].map(|graph| graph.map(&mut entered_at).transpose());
    Ok((
        TrainingStep { update: entered_at(update)?, accumulate: accumulate?, slots, trained, digest },
        Companions { flush: flush?, sharder },
    ))
}

struct StepBuilder<'g> {
    b: &'g Builder,
    forward: Graph,
    spec: &'g StepSpec,
    ownership: Ownership,
    /// The buffers that a rank's forward pass writes.
    buffers: Vec<Weight>,
    slots: Vec<OptimizerSlot>,
    known_slots: HashMap<(Weight, &'static str), Weight>,
    trained: Vec<Weight>,
    /// What [`UpdateSharder`] starts from.
    marks: HashSet<Node>,
}

/// A parameter, the position of its group, and its gradient.
type Gradient<'g> = (Weight, usize, Val<'g>);

impl<'g> StepBuilder<'g> {
    /// How many hyperparameters the optimizer has.
    fn own_count(&self) -> usize {
        self.spec.groups.iter().map(|group| group.form.scalar_count()).sum::<usize>() + 1
    }

    fn hyper_type(&self) -> Type {
        let others = 2 * usize::from(self.ownership.weighs) + self.spec.rank.map_or(0, |_| <Share>::COUNT);
        Type::tensor(DType::F64, [self.own_count() + others])
    }

    fn graph(&mut self, updates: bool) -> Graph {
        let (b, forward) = (self.b, self.forward);
        let mut parameters: Vec<_> =
            b.module().parameters(forward).map(|(name, ty)| (name.to_owned(), ty.clone())).collect();
        parameters.push(("hyper".into(), self.hyper_type()));
        let parameters: Vec<_> = parameters.iter().map(|(name, ty)| (name.as_str(), ty.clone())).collect();
        let graph = b.with_origin(Origin::new("the optimizer"), || {
            b.main(&parameters, |arguments| {
                let (inputs, hyper) = arguments.split_at(arguments.len() - 1);
                let mut results = b.inline(b.function(forward), inputs).items();
                let Some(loss) = results
                    .first()
                    .copied()
                    .filter(|loss| loss.dtype().is_float() && loss.tensor_type().count() == 1)
                else {
                    return b.fail(format!(
                        "the loss must be a single float, but the model gives {}",
                        b.tuple(&results).ty()
                    ));
                };
                let mut gradients = self.gradients(loss);
                self.trained = gradients.iter().rev().map(|&(weight, ..)| weight).collect();
                let (mut total, share) = (loss, self.spec.rank.map(|_| Share::at_end_of(hyper[0])));
                if let Some(share) = &share {
                    total = share.weigh(total);
                    gradients.iter_mut().for_each(|(.., gradient)| *gradient = share.weigh(*gradient));
                }
                let is_guarded = self.spec.requires_finite_loss;
                if is_guarded {
                    total = total + zero_if_finite(total, NON_FINITE_LOSS).cast(total.dtype());
                }
                // Gradients are checked after the all-reduce, so that every rank reaches the same verdict.
                let (sums_early, sums_late) =
                    (share.filter(|_| self.shards()), share.filter(|_| !self.shards()));
                let all_reduces = sums_late.is_some() && updates;
                if let Some(share) = &sums_early {
                    self.sum_over_ranks(share, &mut total, &mut []);
                    self.marks.extend(sum_in_buckets(&mut in_sending_order(&mut gradients)));
                }
                if is_guarded && !all_reduces {
                    total = self.with_finite(total, &mut gradients);
                }
                if self.spec.micro_batches > 1 {
                    self.accumulate(&mut gradients, hyper[0], updates);
                }
                if let Some(share) = &sums_late {
                    self.sum_over_ranks(share, &mut total, if updates { &mut gradients } else { &mut [] });
                }
                if is_guarded && all_reduces {
                    total = self.with_finite(total, &mut gradients);
                }
                if updates {
                    self.update(gradients, hyper[0]);
                }
                results[0] = total.cast(loss.dtype());
                b.tuple(&results)
            })
        });
        let names = b.module()[forward].result_names.clone();
        b.module_mut()[graph].result_names = names;
        graph
    }

    fn flush(&mut self) -> Graph {
        let b = self.b;
        b.with_origin(Origin::new("the optimizer"), || {
            b.main(&[("hyper", self.hyper_type())], |hyper| {
                let groups = self.groups();
                let zero = |&weight: &Weight| (weight, groups[&weight], b.scalar(DType::F32, 0));
                let mut gradients: Vec<_> = self.trained.iter().map(zero).collect();
                self.accumulate(&mut gradients, hyper[0], true);
                if self.spec.rank.is_some() && !self.shards() {
                    sum_in_buckets(&mut in_sending_order(&mut gradients));
                }
                self.update(gradients, hyper[0]);
                b.tuple(&[])
            })
        })
    }

    /// Gradients then travel at every micro-batch, so that their sums are shared out too, and apart from the loss.
    fn shards(&self) -> bool {
        self.ownership.shards.is_some()
    }

    /// The position of each parameter's group.
    fn groups(&self) -> HashMap<Weight, usize> {
        let groups = self.spec.groups.iter().enumerate();
        groups.flat_map(|(at, group)| group.weights.iter().map(move |&weight| (weight, at))).collect()
    }

    /// The type of a parameter's gradient and slots.
    fn state_type(&self, weight: Weight) -> DType {
        let dtype = self.b.module()[weight].ty.dtype;
        if self.ownership.has_masters { dtype.computed_as() } else { dtype }
    }

    /// From the last parameter that the model reads to the first, which is the order in which the
    /// backward pass finds them, and so the one that frees memory soonest.
    fn gradients(&self, loss: Val<'g>) -> Vec<Gradient<'g>> {
        let (b, group_of) = (self.b, self.groups());
        let nodes = b.module().post_order([loss.node()], |_| true);
        let nodes: Vec<_> = nodes.into_iter().rev().map(|node| b.val(node)).collect();
        let loaded = |x: Val<'g>| {
            matches!(x.data().op, Op::Load(_)).then(|| b.module().referent(x.input(0).node()))?
        };
        let widens = |x: Val<'g>| {
            let weight = matches!(x.data().op, Op::Cast(_)).then(|| loaded(x.input(0))).flatten();
            weight.filter(|&weight| x.dtype() == self.state_type(weight) && x.dtype() != x.input(0).dtype())
        };
        // A half-precision parameter that is only ever cast to `f32` takes the gradient of the cast, unrounded.
        let users =
            nodes.iter().filter(|&&x| widens(x).is_none() && !matches!(x.data().op, Op::UpdateState(_)));
        let narrow: HashSet<_> = users.flat_map(|x| x.inputs()).map(Val::node).chain([loss.node()]).collect();
        let (loads, weights): (Vec<_>, Vec<_>) = nodes
            .iter()
            .filter_map(|&x| match widens(x) {
                Some(weight) => (!narrow.contains(&x.input(0).node())).then_some((x, weight)),
                None => Some((x, loaded(x).filter(|_| narrow.contains(&x.node()))?)),
            })
            .filter(|(_, weight)| group_of.contains_key(weight))
            .unzip();
        let (mut gradients, mut positions): (Vec<Gradient<'g>>, _) = (Vec::new(), HashMap::new());
        for (weight, gradient) in weights.into_iter().zip(b.gradients(loss, loss.full_like(1), &loads)) {
            let Some(gradient) = gradient.map(|x| x.cast(self.state_type(weight))) else { continue };
            match *positions.entry(weight).or_insert(gradients.len()) {
                at if at < gradients.len() => gradients[at].2 = gradients[at].2 + gradient,
                _ => gradients.push((weight, group_of[&weight], gradient)),
            }
        }
        gradients
    }

    fn slot(&mut self, of: Weight, name: &'static str) -> Val<'g> {
        let (b, dtype) = (self.b, self.state_type(of));
        b.weight(*self.known_slots.entry((of, name)).or_insert_with(|| {
            self.slots.push(OptimizerSlot { of, name });
            let weight = b.module()[of].clone();
            b.add_weight(WeightData {
                name: format!("{}.{name}", weight.name),
                ty: weight.ty.with_dtype(dtype),
                trainable: false,
                initial: Initializer::Fill(0.into()),
            })
        }))
    }

    fn accumulate(&mut self, gradients: &mut [Gradient<'g>], hyper: Val<'g>, is_last: bool) {
        let weights = self.ownership.weighs.then(|| [0, 1].map(|at| hyper.index(0, self.own_count() + at)));
        for (weight, _, gradient) in gradients {
            let sum = self.slot(*weight, GRADIENT_SUM);
            let (term, weights) =
                (gradient.cast(sum.dtype()), weights.map(|pair| pair.map(|x| x.cast(sum.dtype()))));
            let total = sum + weights.map_or(term, |[own, _]| term * own);
            sum.assign(if is_last { total.zeros_like() } else { total });
            *gradient =
                weights.map_or_else(|| total / self.spec.micro_batches as f64, |[_, all]| total / all);
        }
    }

    fn sum_over_ranks(&self, share: &Share<Val<'g>>, loss: &mut Val<'g>, gradients: &mut [Gradient<'g>]) {
        let b = self.b;
        let mut buffers: Vec<_> =
            self.buffers.iter().map(|&buffer| share.if_leading(b.weight(buffer).loaded())).collect();
        let values = [loss].into_iter().chain(&mut buffers).chain(in_sending_order(gradients));
        sum_in_buckets(&mut values.collect::<Vec<_>>());
        for (buffer, value) in self.buffers.iter().map(|&buffer| b.weight(buffer)).zip(buffers) {
            buffer.assign(value.cast(buffer.dtype()));
        }
        gradients.iter_mut().for_each(|(weight, _, sum)| *sum = sum.cast(self.state_type(*weight)));
    }

    /// `loss`, once the gradients are known to be finite. Their uses wait for that, since an update that did
    /// not would be computed early, into a copy of its weight and state.
    fn with_finite(&self, loss: Val<'g>, gradients: &mut [Gradient<'g>]) -> Val<'g> {
        let sum = |x: Val<'g>| x.widened().sum_all().cast(DType::F64);
        // A loss that is not finite is the better message, so its check comes first.
        let all = gradients.iter().fold(sum(loss), |all, &(.., gradient)| all + sum(gradient));
        let zero = zero_if_finite(all, NON_FINITE_GRADIENT);
        // Clipping waits for all gradients already, and a second factor would make an embedding's dense.
        if !self.spec.clips || self.spec.micro_batches > 1 {
            gradients
                .iter_mut()
                .for_each(|(.., gradient)| *gradient = *gradient * (zero + 1).cast(gradient.dtype()));
        }
        loss + zero.cast(loss.dtype())
    }

    /// A hash of all that decides what ranks all-reduce, and what they do with the sums.
    fn digest(&self) -> u64 {
        let (module, StepSpec { groups, clips, micro_batches, precision, .. }) = (self.b.module(), self.spec);
        let mut trained = self.trained.clone();
        trained.sort_unstable();
        let describe = |weights: &[Weight]| -> Vec<_> {
            weights.iter().map(|&weight| (&module[weight].name, &module[weight].ty)).collect()
        };
        let groups = groups.iter().map(|ParameterGroup { weights, form }| (describe(weights), form));
        digest((
            groups.collect::<Vec<_>>(),
            describe(&trained),
            precision,
            describe(&self.buffers),
            clips,
            micro_batches,
            self.ownership.shards,
        ))
    }

    fn update(&mut self, gradients: Vec<Gradient<'g>>, hyper: Val<'g>) {
        let (b, spec, mut position) = (self.b, self.spec, 0..);
        let mut next = || hyper.index(0, position.next().unwrap_or(0));
        let scalars = |group: &ParameterGroup| (0..group.form.scalar_count()).map(|_| next()).collect();
        let hypers: Vec<Vec<_>> = spec.groups.iter().map(scalars).collect();
        let squares =
            gradients.iter().map(|(.., gradient)| gradient.widened().square().sum_all().cast(DType::F64));
        let square = spec.clips.then(|| squares.reduce(|total, square| total + square)).flatten();
        let scale = square.map(|square| (next() / (square.sqrt() + 1e-6)).min(1));
        for (weight, at, gradient) in gradients {
            let (group, hyper, stored) = (&spec.groups[at], &hypers[at], b.weight(weight));
            self.marks.insert(stored.node());
            let origin = Origin::new(format!("the update of `{}`", b.module()[weight].name));
            b.with_origin(origin, || {
                let has_master = self.state_type(weight) != stored.dtype();
                let var = if has_master { self.slot(weight, MASTER) } else { stored };
                if has_master {
                    let (exact, rounded) = (var.loaded(), stored.loaded());
                    var.assign(
                        exact.cast(rounded.dtype()).equal(rounded).select(exact, rounded.cast(exact.dtype())),
                    );
                }
                let like = |scalar: Val<'g>| scalar.cast(var.dtype());
                let gradient = scale.map_or(gradient, |scale| gradient * like(scale));
                let slots = group.form.slots().map(|name| self.slot(weight, name));
                group.form.apply(&[var].into_iter().chain(slots).collect::<Vec<_>>(), gradient, hyper);
                if has_master {
                    stored.assign(var.loaded().cast(stored.dtype()));
                }
            });
        }
    }
}

/// The last weight's first, which all ranks number alike. The gradients keep their own order, and so the slots that of a
/// process alone.
fn in_sending_order<'a, 'g>(gradients: &'a mut [Gradient<'g>]) -> Vec<&'a mut Val<'g>> {
    let mut sorted: Vec<_> = gradients.iter_mut().collect();
    sorted.sort_by_key(|(weight, ..)| Reverse(*weight));
    sorted.into_iter().map(|(.., value)| value).collect()
}

/// A zero whose computation fails the step if `value` is infinite or NaN.
fn zero_if_finite<'g>(value: Val<'g>, what: &str) -> Val<'g> {
    (!value.abs().less(f64::INFINITY)).cast(DType::I32).check_range(0, 1, what)
}
