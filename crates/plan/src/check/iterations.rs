//! Proves that of iterations which run side by side, none touches what another writes through an induction pointer.

use std::collections::BTreeMap;

use anfora_program::{BufferId, Destination, InductionPointer, Inst, Kernel, Step, View};

/// An extent, and a stride in elements.
type StridedAxis = (i128, i128);

/// The elements of a buffer that one view reaches in one iteration.
struct Reach {
    buffer: BufferId,
    offset: i128,
    axes: Vec<StridedAxis>,
    is_written: bool,
}

/// Gives the buffers that the iterations write other than through an induction pointer, of which each has its own copy.
/// `home` looks through the induction pointers of the enclosing loops.
pub fn check_apart(
    count: usize,
    inductions: &[InductionPointer],
    body: &[Step],
    home: impl Fn(BufferId) -> BufferId,
) -> Result<Vec<BufferId>, String> {
    let mut by_home = BTreeMap::<_, Vec<_>>::new();
    for mut reach in reaches(body)? {
        let advance = reach.leave(inductions).unwrap_or(0);
        by_home.entry(home(reach.buffer)).or_default().push((reach, advance));
    }
    by_home.retain(|_, all| all.iter().any(|(reach, _)| reach.is_written));
    let mut private = Vec::new();
    for (id, all) in by_home {
        let (first, advance) = (&all[0].0, all[0].1);
        let is_apart = all.iter().all(|(reach, own)| (reach.buffer, *own) == (first.buffer, advance))
            && match all[..] {
                _ if advance == 0 => first.buffer == id,
                [_] if first.never_repeats((count as i128, advance)) => true,
                _ => all.iter().all(|(reach, _)| reach.keeps_to_its_share(count as i128, advance)),
            };
        if !is_apart {
            return Err(format!("runs iterations side by side that may meet in b{}", id.0));
        }
        private.extend((advance == 0).then_some(id));
    }
    Ok(private)
}

impl Reach {
    fn new(view: &View, extents: &[usize], is_written: bool) -> Self {
        let axes =
            extents.iter().zip(&view.strides).map(|(&extent, &stride)| (extent as i128, stride as i128));
        Self { buffer: view.buffer, offset: view.offset as i128, axes: axes.collect(), is_written }
    }

    /// Moves from an induction pointer to its base, as of the first iteration, and gives the induction pointer's advance.
    fn leave(&mut self, inductions: &[InductionPointer]) -> Option<i128> {
        let induction = inductions.iter().find(|induction| induction.buffer == self.buffer)?;
        (self.buffer, self.offset) = (induction.base, self.offset + induction.start as i128);
        Some(induction.advance as i128)
    }

    /// Whether, with one more axis, each stride steps over all that the smaller ones span.
    fn never_repeats(&self, iterations: StridedAxis) -> bool {
        let moving =
            self.axes.iter().chain([&iterations]).filter(|&&(extent, stride)| extent > 1 && stride != 0);
        let mut axes: Vec<_> = moving.map(|&(extent, stride)| (stride.abs(), extent)).collect();
        axes.sort_unstable();
        let widen = |span, (stride, extent)| (stride > span).then(|| span + stride * (extent - 1));
        axes.into_iter().try_fold(0, widen).is_some()
    }

    /// Whether the first iteration's elements are below `advance`, modulo the distance that all iterations cover.
    fn keeps_to_its_share(&self, count: i128, advance: i128) -> bool {
        let period = count * advance;
        let spans = self.axes.iter().filter(|axis| axis.1 % period != 0).map(|axis| (axis.0 - 1) * axis.1);
        let start = self.offset.rem_euclid(period);
        start + spans.clone().map(|span| span.min(0)).sum::<i128>() >= 0
            && start + spans.map(|span| span.max(0)).sum::<i128>() < advance
    }
}

fn reaches(steps: &[Step]) -> Result<Vec<Reach>, String> {
    let mut all = Vec::new();
    for step in steps {
        match step {
            Step::Kernel(kernel) => all.extend(of_kernel(kernel)),
            Step::Matmul(matmul) if !matmul.is_grouped() => {
                let (m, n, k) = (matmul.m, matmul.n, matmul.k);
                let with = |matrix: [usize; 2]| [&matmul.batch[..], &matrix].concat();
                all.push(Reach::new(&matmul.a, &with([m, k]), false));
                all.push(Reach::new(&matmul.b, &with([k, n]), false));
                all.extend(matmul.ragged.iter().map(|live| Reach::new(live.view(), &with([m, k]), false)));
                match &matmul.destination {
                    Destination::Store(view) => all.push(Reach::new(view, &with([m, n]), true)),
                    Destination::Epilogue(kernel) => all.extend(of_kernel(kernel)),
                }
            }
            Step::Repeat { count, inductions, body, .. } => {
                for mut reach in reaches(body)? {
                    let iterations = reach.leave(inductions).map(|advance| (*count as i128, advance));
                    reach.axes.extend(iterations);
                    all.push(reach);
                }
            }
            other => return Err(format!("runs iterations side by side that hold a {}", other.summary())),
        }
    }
    Ok(all)
}

fn of_kernel(kernel: &Kernel) -> impl Iterator<Item = Reach> {
    let reads = kernel.body.iter().filter_map(|inst| {
        let mut reach = Reach::new(inst.view()?, &kernel.extents, false);
        if let Inst::Gather { extent, stride, .. } = *inst {
            reach.axes.push((extent as i128, stride as i128));
        }
        Some(reach)
    });
    reads.chain(kernel.writes().map(|view| Reach::new(view, &kernel.extents, true)))
}
