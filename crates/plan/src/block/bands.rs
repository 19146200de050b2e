//! Splits a recurrence into bands of rows, such as the examples of a batch, that each go through all its
//! iterations. An iteration is too little work to share among threads, but a band needs no other thread at all.

use anfora_program::{BufferId, Footprint, InductionPointer, Place, Program, Step};
use rustc_hash::FxHashMap;

use super::access::{ViewAccess, accesses, can_cut, extents, is_depth};
use super::cut::Cutter;
use super::{Blocks, ENOUGH_ITERATIONS};

/// A loop's body, and what is known of how to cut it.
struct Recurrence<'s> {
    body: &'s [Step],
    accesses: Vec<Vec<ViewAccess>>,
    written: Vec<BufferId>,
    /// For each step, the axis that is cut.
    axes: Vec<Option<usize>>,
    /// For each buffer that the body writes, how far that axis moves in it.
    periods: FxHashMap<BufferId, usize>,
}

/// `None` unless the step is a loop with a matmul, whose rows never meet.
pub fn in_bands(step: &Step, program: &mut Program, sizes: Blocks) -> Option<Step> {
    let Step::Repeat { count, inductions, body, independent: false } = step else { return None };
    let is_temporary = |id: &BufferId| matches!(program.buffer(*id).place, Place::Arena(_));
    if body.iter().any(|step| extents(step).is_none()) || !step.footprint().writes.iter().all(is_temporary) {
        return None;
    }
    let recurrence = Recurrence::along_rows(body)?;
    let axes: Vec<_> = recurrence.axes.iter().copied().collect::<Option<_>>()?;
    let bands = recurrence.bands(&axes, program, sizes)?;
    // What the loop fills iteration by iteration must lie in whole periods, which no other induction pointer moves over.
    let is_in_step = |induction: &InductionPointer| {
        recurrence.periods.get(&induction.buffer).is_none_or(|&period| {
            induction.start.is_multiple_of(period)
                && induction.advance.unsigned_abs().is_multiple_of(period)
                && inductions.iter().filter(|other| other.base == induction.base).count() == 1
        })
    };
    inductions.iter().all(is_in_step).then(|| cut(*count, inductions, body, &axes, bands, program))
}

impl<'s> Recurrence<'s> {
    /// Follows the rows of the first matmul through all that the body writes.
    fn along_rows(body: &'s [Step]) -> Option<Self> {
        let (accesses, written) = (body.iter().map(accesses).collect(), Footprint::of(body).writes);
        let mut known =
            Self { body, accesses, written, axes: vec![None; body.len()], periods: FxHashMap::default() };
        let (first, rows) = body.iter().enumerate().find_map(|(at, step)| match step {
            Step::Matmul(matmul) => Some((at, matmul.batch.len())),
            _ => None,
        })?;
        known.choose(first, rows)?;
        while let Some((at, axis)) = (0..body.len()).find_map(|at| Some((at, known.implied_axis(at)?))) {
            known.choose(at, axis)?;
        }
        Some(known)
    }

    /// For a step that has no axis yet, the one that goes with those of the others.
    fn implied_axis(&self, at: usize) -> Option<usize> {
        let mut own = self.accesses[at].iter().filter(|_| self.axes[at].is_none());
        let (access, &period) = own.find_map(|access| Some((access, self.periods.get(&access.buffer)?)))?;
        let extents = extents(&self.body[at])?;
        (0..extents.len()).find(|&axis| extents[axis] > 1 && access.period(axis) == period)
    }

    fn choose(&mut self, at: usize, axis: usize) -> Option<()> {
        let (step, own) = (&self.body[at], &self.accesses[at]);
        self.axes[at] = Some(axis);
        let agrees = own.iter().filter(|access| self.written.contains(&access.buffer)).all(|access| {
            *self.periods.entry(access.buffer).or_insert(access.period(axis)) == access.period(axis)
        });
        (agrees && can_cut(step, own, axis) && !is_depth(step, axis)).then_some(())
    }

    /// As many as keep the matmuls efficient, and an even number. Each reads all the weights in every iteration,
    /// so those must stay in its cache.
    fn bands(&self, axes: &[usize], program: &Program, sizes: Blocks) -> Option<usize> {
        let all =
            || self.accesses.iter().zip(axes).flat_map(|(own, &axis)| own.iter().map(move |x| (x, axis)));
        let weights = all().filter(|(access, axis)| access.period(*axis) == 0);
        let bytes: usize = weights.map(|(x, _)| x.count() * program.buffer(x.buffer).dtype.size()).sum();
        let fits = |&bands: &usize| {
            // The first cut gains the most, so it may leave fewer rows.
            let least_rows = sizes.least_rows.div_ceil(if bands == 2 { 8 } else { 2 });
            all().all(|(access, axis)| {
                let rows = access.axes[axis].0;
                rows.is_multiple_of(bands)
                    && rows / bands >= least_rows
                    && (!self.written.contains(&access.buffer) || access.stays_in_its_share(axis, bands))
            })
        };
        (2..=ENOUGH_ITERATIONS).rev().step_by(2).find(fits).filter(|_| bytes.max(1) <= sizes.weight_bytes)
    }
}

fn cut(
    count: usize,
    old_inductions: &[InductionPointer],
    body: &[Step],
    axes: &[usize],
    bands: usize,
    program: &mut Program,
) -> Step {
    let (mut cutter, mut inductions, mut body) = (Cutter::new(program, bands), Vec::new(), body.to_vec());
    for (step, &axis) in body.iter_mut().zip(axes) {
        cutter.shorten(step, axis);
        let own = accesses(step);
        for (view, access) in step.views_mut().into_iter().zip(own) {
            let (advance, mut len) = (access.period(axis), access.end());
            let old = old_inductions.iter().find(|induction| induction.buffer == view.buffer);
            if let Some(old) = old {
                len += old.start + (count - 1) * old.advance.max(0) as usize;
                view.buffer = old.base;
            }
            if advance > 0 {
                view.buffer = cutter.induction(view.buffer, advance, len);
            }
            if let Some(old) = old {
                let moved = InductionPointer { base: view.buffer, ..old.clone() };
                view.buffer = cutter.pointer(&mut inductions, moved, access.end());
            }
        }
        cutter.move_indices(step, axis);
    }
    let iterations = Step::Repeat { count, inductions, body, independent: false };
    Step::Repeat { count: bands, inductions: cutter.inductions, body: vec![iterations], independent: true }
}
