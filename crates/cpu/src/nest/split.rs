//! Takes from a nest the parts that are better done by nests of their own. They pass their results on
//! through shared scratch.

use anfora_core::{DType, Reduction};

use super::{Access, Axes, Base, Nest, NestOutput, contains};
use crate::memory::Scratch;
use crate::sweep::{Id, SweepNode, SweepOp};

impl Access {
    /// New scratch for a row-major array over some axes of a box.
    pub fn reserve(base: Base, scratch: &mut Scratch, sizes: &[usize], axes: Axes, dtype: DType) -> Self {
        let (mut strides, mut bytes) = (vec![0; sizes.len()], dtype.size());
        for axis in (0..sizes.len()).rev().filter(|&axis| contains(axes, axis)) {
            strides[axis] = bytes as isize;
            bytes = bytes.saturating_mul(sizes[axis]);
        }
        Self::new(base, scratch.reserve(bytes, 1) as isize, strides, dtype)
    }
}

impl Nest {
    /// A flat nest with this body, over only `axes`, and as yet without outputs.
    fn blank_copy(&self, axes: Axes) -> Self {
        let extents = (0..self.rank()).map(|axis| if contains(axes, axis) { self.extents[axis] } else { 1 });
        Self { extents: extents.collect(), row_axis: self.rank(), outputs: Vec::new(), ..self.clone() }
    }

    /// Makes `id` a load of new scratch over `axes`, which `producer` fills from its own `source`.
    fn delegate(
        &mut self,
        id: Id,
        axes: Axes,
        producer: &mut Self,
        source: (Id, Option<Reduction>),
        shared: &mut Scratch,
    ) {
        let access = Access::reserve(Base::Shared, shared, &self.extents, axes, self.body[id].dtype);
        producer.add_output(access.clone(), source.0, source.1);
        self.body[id].op = SweepOp::Load(self.add_access(access));
    }

    /// The number of row reductions that must finish, one after another, before each value is known.
    pub(super) fn depths(&self) -> Vec<usize> {
        let mut depths: Vec<usize> = Vec::with_capacity(self.body.len());
        for node in &self.body {
            let inherited = node.op.inputs().map(|input| depths[input]).max().unwrap_or(0);
            depths.push(inherited + usize::from(matches!(node.op, SweepOp::ReduceRow(..))));
        }
        depths
    }

    /// Computes beforehand the values that would otherwise be computed over and over: a bias correction,
    /// a row's clamped index, an attention mask. Gives the nests to run first, and what is left.
    pub(super) fn hoisted(self, shared: &mut Scratch) -> (Vec<Self>, Self) {
        let (varying, depths, total) = (self.varying_axes(), self.depths(), self.points(self.all_axes()));
        let is_repeated = |id: Id| {
            let points = self.points(varying[id]);
            // A large value costs memory and a pass over it, so it must save more.
            let least_repeats = if points <= 1 << 16 { 4 } else { 32 };
            let is_work = match self.body[id].op {
                // Vectors run along the rows, and would gather it each time.
                SweepOp::Load(access) => !self.is_flat() && self.accesses[access].is_apart(self.rank() - 1),
                op => !op.is_leaf(),
            };
            total / points >= least_repeats && depths[id] == 0 && is_work
        };
        let repeated: Vec<_> = (0..self.body.len()).map(is_repeated).collect();
        self.without(&repeated, shared)
    }

    /// Computes beforehand what comes of 64-bit values, such as a gather's offsets, if all the rest of the work
    /// then fits the JIT's lanes. The results take no more room than the largest operand.
    pub(super) fn narrowed(self, shared: &mut Scratch) -> (Vec<Self>, Self) {
        /// Less than this gains nothing over the interpreter.
        const LEAST_WORK: usize = 16;
        let is_wide = |node: &SweepNode| node.dtype.size() > 4;
        if !self.body.iter().any(is_wide) {
            return (Vec::new(), self);
        }
        let (varying, depths) = (self.varying_axes(), self.depths());
        let largest = self.accesses.iter().map(|access| self.points(access.axes())).max().unwrap_or(0);
        let narrows = |(id, node): (usize, &SweepNode)| {
            let is_early = depths[id] == 0 && self.points(varying[id]) <= largest;
            is_early && !is_wide(node) && node.op.inputs().any(|input| is_wide(&self.body[input]))
        };
        let chosen: Vec<_> = self.body.iter().enumerate().map(narrows).collect();
        let (_, rest) = self.clone().without(&chosen, &mut Scratch::default());
        let only_copies = rest.body.iter().all(|node| node.op.is_leaf());
        match only_copies || rest.body.iter().any(is_wide) || rest.work() < LEAST_WORK {
            true => (Vec::new(), self),
            false => self.without(&chosen, shared),
        }
    }

    /// Nests that compute the chosen values, and one that loads those which it needs.
    fn without(mut self, chosen: &[bool], shared: &mut Scratch) -> (Vec<Self>, Self) {
        let varying = self.varying_axes();
        let stayers = self.body.iter().zip(chosen).filter(|&(_, &is_chosen)| !is_chosen);
        let needed =
            stayers.flat_map(|(node, _)| node.op.inputs()).chain(self.outputs.iter().map(|out| out.value));
        let mut hoisted: Vec<_> = needed.filter(|&id| chosen[id]).map(|id| (varying[id], id)).collect();
        // A subset of axes is a smaller number, so each group can read the results that it needs.
        hoisted.sort_unstable();
        hoisted.dedup();

        let groups = hoisted.chunk_by(|a, b| a.0 == b.0).map(|group| {
            let mut before = self.blank_copy(group[0].0);
            group.iter().for_each(|&(axes, id)| self.delegate(id, axes, &mut before, (id, None), shared));
            before
        });
        (groups.collect(), self.pruned())
    }

    /// Flat nests that do the same, so that threads can share a row: one for each phase of row
    /// reductions, then the outputs at each point, then those of each row.
    ///
    /// In this order no load follows a store to the same view.
    pub(super) fn flattened(mut self, shared: &mut Scratch) -> (Vec<Self>, Self, Self) {
        let (depths, outer) = (self.depths(), self.outer_axes());
        let phases = (1..=depths.iter().copied().max().unwrap_or(0)).map(|depth| {
            let mut phase = self.blank_copy(self.all_axes());
            for id in (0..depths.len()).filter(|&id| depths[id] == depth) {
                if let SweepOp::ReduceRow(reduction, input) = self.body[id].op {
                    self.delegate(id, outer, &mut phase, (input, Some(reduction)), shared);
                }
            }
            phase
        });
        let phases = phases.collect();
        let [points, rows] = [(false, self.all_axes()), (true, outer)].map(|(per_row, axes)| {
            let outputs = self.outputs.iter().filter(|output| output.per_row == per_row);
            let outputs = outputs.map(|&output| NestOutput { per_row: false, ..output }).collect();
            Self { outputs, ..self.blank_copy(axes) }
        });
        (phases, points.pruned(), rows)
    }

    /// Lays many short rows side by side in fewer long ones, which have less overhead and no tails. What
    /// belongs to a column is repeated beforehand, or summed afterwards. Gives the nests to run instead.
    pub(super) fn widened(&self, shared: &mut Scratch) -> Option<Vec<Self>> {
        let [.., rows @ (512..), columns @ ..=64] = self.extents[..] else { return None };
        let (outer, inner) = (self.rank() - 2, self.rank() - 1);
        let factor = 1 << (256 / columns).ilog2().min(rows.trailing_zeros());
        let is_per_column = |access: &Access| access.axes() == 1 << inner && access.base != Base::Number;
        let runs_on =
            |access: &Access| access.strides[outer] == access.strides[inner].wrapping_mul(columns as isize);
        let gathers = self.body.iter().any(|node| matches!(node.op, SweepOp::Gather(..)));
        let fits = self.accesses.iter().all(|access| runs_on(access) || is_per_column(access));
        if !self.is_flat() || factor < 4 || gathers || !fits {
            return None;
        }
        let (mut nest, mut before, mut after) = (self.clone(), Vec::new(), Vec::new());
        (nest.extents[outer], nest.extents[inner]) = (rows / factor, columns * factor);
        for (at, access) in nest.accesses.iter_mut().enumerate() {
            if !is_per_column(access) {
                access.strides[outer] = access.strides[outer].wrapping_mul(factor as isize);
                continue;
            }
            let single = Access { strides: vec![0, access.strides[inner]], ..access.clone() };
            let repeated = Access::reserve(Base::Shared, shared, &[factor, columns], Axes::MAX, access.dtype);
            (access.base, access.offset, access.strides[inner]) =
                (Base::Shared, repeated.offset, repeated.strides[1]);
            match self.outputs.iter().find(|output| output.access == at) {
                Some(output) => {
                    after.push(Self::transfer(vec![factor, columns], repeated, single, output.combine))
                }
                None => before.push(Self::transfer(vec![factor, columns], single, repeated, None)),
            }
        }
        Some(before.into_iter().chain([nest]).chain(after).collect())
    }

    /// Where tiles divide a combined output's sum, gives each tile a partial result of its own. Returns
    /// the nests that then combine those, in order.
    pub(super) fn divide_sums(&mut self, tile: &[usize], shared: &mut Scratch) -> Vec<Self> {
        let mut combiners = Vec::new();
        for output in self.outputs.clone() {
            let (reduced, target) = (self.reduced_axes(&output), self.accesses[output.access].clone());
            let parts_along = |axis: usize| {
                if contains(reduced, axis) { self.extents[axis].div_ceil(tile[axis]) } else { 1 }
            };
            let parts: usize = (0..self.rank()).map(parts_along).product();
            if parts == 1 {
                continue;
            }
            // The combiner's axes are the parts, and then this nest's.
            let kept = target.axes();
            let kept_extents =
                (0..self.rank()).map(|axis| if contains(kept, axis) { self.extents[axis] } else { 1 });
            let extents: Vec<_> = [parts].into_iter().chain(kept_extents).collect();
            let partials = Access::reserve(Base::Shared, shared, &extents, kept << 1 | 1, target.dtype);

            let (mut tile_strides, mut stride) = (vec![0; self.rank()], partials.strides[0]);
            for axis in (0..self.rank()).rev().filter(|&axis| contains(reduced, axis)) {
                tile_strides[axis] = stride;
                stride = stride.wrapping_mul(parts_along(axis) as isize);
            }
            self.accesses[output.access] =
                Access { strides: partials.strides[1..].to_vec(), tile_strides, ..partials.clone() };

            let target = Access { strides: [&[0], &target.strides[..]].concat(), ..target };
            combiners.push(Self::transfer(extents, partials, target, output.combine));
        }
        combiners
    }
}
