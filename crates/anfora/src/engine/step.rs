//! Builds a training step: the model, its gradients, and the optimizer's writes.

use std::cmp::Reverse;
use std::collections::HashMap;

use anfora_ir::{Builder, DType, Graph, Initializer, Module, Op, Origin, Type, Val, Weight, WeightData};

use super::compiled::NON_FINITE_LOSS;
use super::{Algorithm, Hyper, Target};
use crate::Error;
use crate::adapt::written_weights;
use crate::ranks::replica::{digest, sum_in_buckets, with_own_stream};
use crate::ranks::{Digest, Share};

/// The slot in which micro-batches add up their gradients. It starts as zeros.
pub const GRADIENT_SUM: &str = "gradient_sum";

/// Weights that share an optimizer and its hyper-parameters.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub weights: Vec<Weight>,
    pub algorithm: Algorithm,
    /// Whether [`Hyper::weight_decay`] applies.
    pub decays: bool,
    /// Whether [`Hyper::dampening`] applies.
    pub dampens: bool,
    pub maximize: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepSpec {
    pub groups: Vec<Group>,
    /// Whether gradients are scaled down to a global norm.
    pub clips: bool,
    /// An update uses the mean gradient of this many calls. Zero means one.
    pub micro_batches: usize,
    /// Whether a loss that is infinite or NaN fails the step.
    pub requires_finite_loss: bool,
    /// This process's number, if others take the step with it. The loss and the gradients are then those
    /// of all their rows, and what the model writes ends as the leader's.
    pub rank: Option<usize>,
}

/// State that the step keeps for a weight. It is a weight itself, after those of the model.
#[derive(Clone, Debug)]
pub struct Slot {
    pub of: Weight,
    /// One of [`Algorithm::slots`], or [`GRADIENT_SUM`].
    pub name: &'static str,
}

/// Both modules take the model's inputs and then the hyper-parameters, give the model's results, and
/// have the same weights.
pub struct Step {
    pub update: Module,
    /// With micro-batches, what every call but the last runs.
    pub accumulate: Option<Module>,
    pub slots: Vec<Slot>,
    /// The weights that get a gradient. The others are left alone, and have no slots.
    pub trained: Vec<Weight>,
    /// Zeros, unless the step is a rank's.
    pub digest: Digest,
}

impl Step {
    /// The elements of the last input, an `f64` vector. A rank's [`Share`] follows them.
    pub fn hyper_values(
        groups: impl IntoIterator<Item = Hyper>,
        max_grad_norm: f64,
    ) -> impl Iterator<Item = f64> {
        groups.into_iter().flat_map(Hyper::into_values).chain([max_grad_norm])
    }
}

/// The step that minimises the first result of `model`, a float with one element.
pub fn training_step(model: Module, spec: &StepSpec, target: &Target) -> Result<Step, Error> {
    let identity = spec.rank.map(|_| Digest::of_model(&model));
    let (mut model, mut buffers) = (anfora_passes::prepare(model, &target.passes)?, Vec::new());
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
        buffers,
        slots: Vec::new(),
        known_slots: HashMap::new(),
        trained: Vec::new(),
    };
    let update = builder.graph(true);
    let accumulate = (spec.micro_batches > 1).then(|| builder.graph(false));
    let digest = identity.map(|model| Digest { update: builder.digest(), ..model }).unwrap_or_default();
    let StepBuilder { slots, trained, .. } = builder;
    let mut module = b.finish()?;
    debug_assert_eq!(module.weights.len(), first_slot + slots.len());
    let mut entered_at = |graph| {
        module.entry = graph;
        module.compact()
    };
    Ok(Step { update: entered_at(update), accumulate: accumulate.map(entered_at), slots, trained, digest })
}

struct StepBuilder<'g> {
    b: &'g Builder,
    forward: Graph,
    spec: &'g StepSpec,
    /// The weights that a rank's forward pass writes.
    buffers: Vec<Weight>,
    slots: Vec<Slot>,
    known_slots: HashMap<(Weight, &'static str), Weight>,
    trained: Vec<Weight>,
}

/// A weight, the position of its group, and its gradient.
type Gradient<'g> = (Weight, usize, Val<'g>);

impl<'g> StepBuilder<'g> {
    fn graph(&mut self, updates: bool) -> Graph {
        let (b, forward) = (self.b, self.forward);
        let mut parameters: Vec<_> =
            b.module().parameters(forward).map(|(name, ty)| (name.to_owned(), ty.clone())).collect();
        let hyper_count = Step::hyper_values(self.spec.groups.iter().map(|_| Hyper::default()), 0.0).count()
            + self.spec.rank.map_or(0, |_| <Share>::COUNT);
        parameters.push(("hyper".into(), Type::tensor(DType::F64, [hyper_count])));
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
                if self.spec.requires_finite_loss {
                    let is_bad = (!total.abs().less(f64::INFINITY)).cast(DType::I32);
                    total = total + is_bad.check_range(0, 1, NON_FINITE_LOSS).cast(total.dtype());
                }
                if self.spec.micro_batches > 1 {
                    self.accumulate(&mut gradients, updates);
                }
                if let Some(share) = &share {
                    self.sum_over_ranks(share, &mut total, if updates { &mut gradients } else { &mut [] });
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

    /// From the last weight that the model reads to the first, which is the order in which the
    /// backward pass finds them, and so the one that frees memory soonest.
    fn gradients(&self, loss: Val<'g>) -> Vec<Gradient<'g>> {
        let b = self.b;
        let groups = self.spec.groups.iter().enumerate();
        let group_of: HashMap<_, _> =
            groups.flat_map(|(at, group)| group.weights.iter().map(move |&weight| (weight, at))).collect();
        let nodes = b.module().post_order([loss.node()], |_| true);
        let loads = nodes
            .into_iter()
            .rev()
            .map(|node| b.val(node))
            .filter(|val| matches!(val.data().op, Op::Load(_)));
        let (loads, weights): (Vec<_>, Vec<_>) = loads
            .filter_map(|load| Some((load, b.module().referent(load.input(0).node())?)))
            .filter(|(_, weight)| group_of.contains_key(weight))
            .unzip();
        let (mut gradients, mut positions): (Vec<Gradient<'g>>, _) = (Vec::new(), HashMap::new());
        for (weight, gradient) in weights.into_iter().zip(b.gradients(loss, loss.full_like(1), &loads)) {
            let Some(gradient) = gradient else { continue };
            match *positions.entry(weight).or_insert(gradients.len()) {
                at if at < gradients.len() => gradients[at].2 = gradients[at].2 + gradient,
                _ => gradients.push((weight, group_of[&weight], gradient)),
            }
        }
        gradients
    }

    fn slot(&mut self, of: Weight, name: &'static str) -> Val<'g> {
        let b = self.b;
        b.weight(*self.known_slots.entry((of, name)).or_insert_with(|| {
            self.slots.push(Slot { of, name });
            let weight = b.module()[of].clone();
            b.add_weight(WeightData {
                name: format!("{}.{name}", weight.name),
                trainable: false,
                initial: Initializer::Fill(0.into()),
                ..weight
            })
        }))
    }

    fn accumulate(&mut self, gradients: &mut [Gradient<'g>], is_last: bool) {
        for (weight, _, gradient) in gradients {
            let sum = self.slot(*weight, GRADIENT_SUM);
            let total = sum + gradient.cast(sum.dtype());
            sum.assign(if is_last { total.zeros_like() } else { total });
            *gradient = total / self.spec.micro_batches as f64;
        }
    }

    fn sum_over_ranks(&self, share: &Share<Val<'g>>, loss: &mut Val<'g>, gradients: &mut [Gradient<'g>]) {
        let b = self.b;
        // Ranks whose graphs were captured for different sizes still number their weights alike.
        gradients.sort_by_key(|&(weight, ..)| Reverse(weight));
        let mut buffers: Vec<_> =
            self.buffers.iter().map(|&buffer| share.if_leading(b.weight(buffer).loaded())).collect();
        let values =
            [loss].into_iter().chain(&mut buffers).chain(gradients.iter_mut().map(|(.., value)| value));
        sum_in_buckets(&mut values.collect::<Vec<_>>());
        for (buffer, value) in self.buffers.iter().map(|&buffer| b.weight(buffer)).zip(buffers) {
            buffer.assign(value.cast(buffer.dtype()));
        }
        gradients.iter_mut().for_each(|(weight, _, sum)| *sum = sum.cast(b.weight(*weight).dtype()));
    }

    /// Of all that decides what ranks send each other, and what they do with the sums.
    fn digest(&self) -> u64 {
        let (module, StepSpec { groups, clips, micro_batches, .. }) = (self.b.module(), self.spec);
        let mut trained = self.trained.clone();
        trained.sort_unstable();
        let describe = |weights: &[Weight]| -> Vec<_> {
            weights.iter().map(|&weight| (&module[weight].name, &module[weight].ty)).collect()
        };
        let groups = groups.iter().map(|Group { weights, algorithm, decays, dampens, maximize }| {
            (describe(weights), algorithm, decays, dampens, maximize)
        });
        digest((
            groups.collect::<Vec<_>>(),
            describe(&trained),
            describe(&self.buffers),
            clips,
            micro_batches,
        ))
    }

    fn update(&mut self, gradients: Vec<Gradient<'g>>, hyper: Val<'g>) {
        let (b, spec, mut position) = (self.b, self.spec, 0..);
        let mut next = || hyper.index(0, position.next().unwrap_or(0));
        let hypers: Vec<_> = spec.groups.iter().map(|_| Hyper::from_fn(&mut next)).collect();
        let squares = gradients.iter().map(|(.., gradient)| {
            gradient.cast(gradient.dtype().computed_as()).square().sum_all().cast(DType::F64)
        });
        let norm =
            spec.clips.then(|| squares.reduce(|total, square| total + square)).flatten().map(Val::sqrt);
        let scale = norm.map(|norm| (next() / (norm + 1e-6)).min(1));
        for (weight, at, gradient) in gradients {
            let (group, hyper, var) = (&spec.groups[at], &hypers[at], b.weight(weight));
            let origin = Origin::new(format!("the update of `{}`", b.module()[weight].name));
            b.with_origin(origin, || {
                let like = |scalar: Val<'g>| scalar.cast(var.dtype());
                let gradient = scale.map_or(gradient, |scale| gradient * like(scale));
                let slots = group.algorithm.slots().into_iter().map(|name| self.slot(weight, name));
                group.apply(&[var].into_iter().chain(slots).collect::<Vec<_>>(), gradient, hyper);
            });
        }
    }
}
