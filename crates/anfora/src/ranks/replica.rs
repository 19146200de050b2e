//! What turns one process's step into a rank's.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use anfora_ir::{DType, Dim, Module, Node, Origin, Val, ops};

use crate::Error;
use crate::rebuild::{builder_with, rebuild};

/// A bucket is sent once it has this much. Smaller ones would pay more latency; with larger ones, more is
/// left to travel when the backward pass ends.
const BUCKET_BYTES: usize = 4 << 20;

/// A rank's part in one step, as host numbers or as IR values. They end the step's last input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share<T = f64> {
    /// Its rows, as a fraction of the whole batch's.
    pub of_rows: T,
    /// 1 for the first rank that has rows, and 0 for the others.
    pub leads: T,
}

impl<T> Share<T> {
    pub const COUNT: usize = 2;

    pub fn into_values(self) -> [T; 2] {
        [self.of_rows, self.leads]
    }
}

impl<'g> Share<Val<'g>> {
    pub(crate) fn at_end_of(hyper: Val<'g>) -> Self {
        let [of_rows, leads] = [2, 1].map(|back| hyper.index(0, hyper.dim(0) - back));
        Self { of_rows, leads }
    }

    /// This rank's term in a mean over the whole batch. A mean over no rows is NaN, and adds nothing.
    pub(crate) fn weigh(&self, mean: Val<'g>) -> Val<'g> {
        let mean = widened(mean);
        self.of_rows.greater(0).select(mean * self.of_rows.cast(mean.dtype()), 0)
    }

    /// This rank's term in a sum that gives the leader's value.
    pub(crate) fn if_leading(&self, value: Val<'g>) -> Val<'g> {
        self.leads.greater(0).select(widened(value), 0)
    }
}

/// The value in a type that a collective can sum: `f32`, `f64` or `i64`.
pub(super) fn widened(value: Val<'_>) -> Val<'_> {
    value.cast(if value.dtype().is_float() { value.dtype().computed_as() } else { DType::I64 })
}

/// Takes the types and sizes of tensors, in the order in which the step finds them. Neighbours of one type travel together.
pub(super) fn in_buckets(tensors: &[(DType, usize)]) -> Vec<Vec<usize>> {
    let (mut buckets, mut open) = (Vec::new(), BTreeMap::<DType, (Vec<usize>, usize)>::new());
    for (at, &(dtype, count)) in tensors.iter().enumerate() {
        let (members, bytes) = open.entry(dtype).or_default();
        members.push(at);
        *bytes += count * dtype.size();
        if *bytes >= BUCKET_BYTES {
            buckets.extend(open.remove(&dtype).map(|(members, _)| members));
        }
    }
    buckets.extend(open.into_values().map(|(members, _)| members));
    buckets.sort_by_key(|members| members.last().copied());
    buckets
}

/// Replaces each value by its sum over the ranks, and gives the buckets that are summed.
pub(crate) fn sum_in_buckets<'g>(values: &mut [&mut Val<'g>]) -> Vec<Node> {
    let sizes: Vec<Dim> = values.iter().map(|value| value.tensor_type().count()).collect();
    let tensors =
        values.iter().zip(&sizes).map(|(value, size)| (value.dtype(), size.size().unwrap_or_default()));
    let mut buckets = Vec::new();
    for members in in_buckets(&tensors.collect::<Vec<_>>()) {
        let b = values[members[0]].builder();
        b.with_origin(Origin::new("the sum over the ranks"), || {
            let sizes: Vec<_> = members.iter().map(|&at| sizes[at].clone()).collect();
            let parts = members.iter().zip(sizes.chunks(1)).map(|(&at, size)| values[at].reshape(size));
            let bucket = widened(b.concat(&parts.collect::<Vec<_>>(), 0));
            buckets.push(bucket.node());
            for (&at, part) in members.iter().zip(bucket.apply(ops::AllReduce {}).split(0, &sizes)) {
                *values[at] = part.reshape(&values[at].shape()).cast(values[at].dtype());
            }
        });
    }
    buckets
}

/// Moves the model's random numbers to a stream of this rank's own. The key stays the same on all ranks,
/// so a checkpoint does not depend on their number.
pub(crate) fn with_own_stream(model: &Module, rank: usize) -> Result<Module, Error> {
    let b = builder_with(model.weights.values());
    rebuild(model, &b, |data, inputs| {
        let mut op = data.op.clone();
        let site = op.random_site_mut()?;
        *site = site.wrapping_add((rank as i64) << 40);
        Some(b.apply_exact(op, inputs))
    });
    Ok(b.finish()?)
}

/// What ranks compare, to know that they have compiled the same step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Digest {
    /// The weights that the step writes, and the optimizer.
    pub update: u64,
    /// The types of the inputs. A graph that was captured for other sizes may well be another.
    pub inputs: u64,
    pub graph: u64,
}

impl Digest {
    /// The hashes of a model's inputs and graph. `update` is left at zero.
    pub(crate) fn of_model(model: &Module) -> Self {
        let nodes = model.reachable_graphs(model.entry).into_iter().flat_map(|graph| model.body(graph));
        let nodes: Vec<_> = nodes.map(|node| (&model[node].op, &model[node].inputs[..])).collect();
        Self { update: 0, inputs: digest(model.signature(model.entry).parameters), graph: digest(nodes) }
    }
}

/// A hash that is the same in every process that runs this build.
pub(crate) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
