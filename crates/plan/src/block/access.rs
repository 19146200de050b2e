//! Kernels and matmuls as boxes of points, so that both can be cut along any axis.
//!
//! A kernel's axes are its own. A matmul's are the batch, `m`, `n` and `k`.

use anfora_program::{BufferId, Destination, Inst, Kernel, Step, View};

/// The elements that a step reads or writes through one view.
#[derive(Clone, Debug)]
pub struct ViewAccess {
    pub buffer: BufferId,
    pub offset: usize,
    /// The extent and stride of each of the step's axes, and then of a gather's index.
    pub axes: Vec<(usize, isize)>,
    pub writes: bool,
    /// Whether it belongs to a matmul's destination.
    pub is_sink: bool,
    is_gather: bool,
}

/// `None` for a step that is no kernel or matmul, or whose groups of rows a cut would part.
pub fn extents(step: &Step) -> Option<Vec<usize>> {
    match step {
        Step::Kernel(kernel) => Some(kernel.extents.clone()),
        Step::Matmul(matmul) if !matmul.is_grouped() => {
            Some([&matmul.batch[..], &[matmul.m, matmul.n, matmul.k]].concat())
        }
        _ => None,
    }
}

/// Whether `axis` is the one that a matmul sums over.
pub fn is_depth(step: &Step, axis: usize) -> bool {
    matches!(step, Step::Matmul(matmul) if axis == matmul.batch.len() + 2)
}

/// In the order of [`Step::views_mut`].
pub fn accesses(step: &Step) -> Vec<ViewAccess> {
    let Some(extents) = extents(step) else { return Vec::new() };
    let is_matmul = matches!(step, Step::Matmul(_));
    // `missing` is the axis that the view has no stride for.
    let access = |view: &View, missing: Option<usize>| {
        let mut strides = view.strides.clone();
        missing.inspect(|&axis| strides.insert(axis, 0));
        let axes = extents.iter().copied().zip(strides).collect();
        ViewAccess {
            buffer: view.buffer,
            offset: view.offset,
            axes,
            writes: false,
            is_sink: false,
            is_gather: false,
        }
    };
    let of_result = |view: &View, writes: bool| ViewAccess {
        writes,
        is_sink: is_matmul,
        ..access(view, is_matmul.then(|| extents.len() - 1))
    };
    let mut all = Vec::new();
    if let Step::Matmul(matmul) = step {
        let rank = matmul.batch.len();
        let mut b = access(&matmul.b, Some(rank));
        let (along_k, along_n) = (b.axes[rank + 1].1, b.axes[rank + 2].1);
        (b.axes[rank + 1].1, b.axes[rank + 2].1) = (along_n, along_k);
        all.extend([access(&matmul.a, Some(rank + 1)), b]);
        all.extend(matmul.ragged.iter().map(|live| access(live.view(), Some(rank + 1))));
        if let Destination::Store(view) = &matmul.destination {
            all.push(of_result(view, true));
        }
    }
    for inst in step.kernel().iter().flat_map(|kernel| &kernel.body) {
        let Some(mut read) = inst.view().map(|view| of_result(view, false)) else { continue };
        if let Inst::Gather { extent, stride, .. } = *inst {
            read.axes.push((extent, stride));
            read.is_gather = true;
        }
        all.push(read);
    }
    all.extend(step.kernel().into_iter().flat_map(Kernel::writes).map(|view| of_result(view, true)));
    all
}

/// Whether the parts of a step along an axis can run one after another. `own` are its accesses.
pub fn can_cut(step: &Step, own: &[ViewAccess], axis: usize) -> bool {
    keeps_rows(step, axis) && own.iter().all(|access| access.axes[axis].1 >= 0)
}

/// Sums along the axis can be finished afterwards, but a row that is reduced must stay whole.
fn keeps_rows(step: &Step, axis: usize) -> bool {
    match step {
        Step::Kernel(kernel) if axis >= kernel.row_axis => {
            !kernel.body.iter().any(|inst| matches!(inst, Inst::ReduceRow(..)))
                && kernel.writes().all(|view| view.strides[axis] != 0)
        }
        _ => true,
    }
}

impl ViewAccess {
    /// How many elements it moves over along the whole of an axis.
    pub fn period(&self, axis: usize) -> usize {
        self.axes[axis].0 * self.axes[axis].1.unsigned_abs()
    }

    /// The number of different elements, or more where windows overlap.
    pub fn count(&self) -> usize {
        self.axes.iter().filter(|&&(_, stride)| stride != 0).map(|&(extent, _)| extent).product()
    }

    /// Whether, with `axis` cut into `parts`, part `i` stays in the `i`th share of every period. Steps
    /// that agree on the period then pass each other nothing across parts.
    pub fn stays_in_its_share(&self, axis: usize, parts: usize) -> bool {
        let period = self.period(axis) as isize;
        if period == 0 || self.is_gather {
            return false;
        }
        let (mut low, mut high) = (self.offset as isize % period, self.offset as isize % period);
        for (at, &(extent, stride)) in self.axes.iter().enumerate().filter(|(_, axis)| axis.1 % period != 0) {
            let reach = (if at == axis { extent / parts } else { extent } as isize - 1) * stride;
            *(if reach < 0 { &mut low } else { &mut high }) += reach;
        }
        low >= 0 && high < period / parts as isize
    }

    /// One past the highest element.
    pub fn end(&self) -> usize {
        let reaches = self.axes.iter().map(|&(extent, stride)| (extent - 1) * stride.max(0) as usize);
        self.offset + reaches.sum::<usize>() + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_must_not_reach_into_the_next_share() {
        let stays = |offset: usize, axes: &[(usize, isize)]| {
            let (buffer, axes) = (BufferId(0), axes.to_vec());
            ViewAccess { buffer, offset, axes, writes: false, is_sink: false, is_gather: false }
                .stays_in_its_share(0, 2)
        };
        // Eight rows of six, in the second of several such matrices, and in each of three.
        assert!(stays(48, &[(8, 6), (6, 1)]) && stays(0, &[(8, 6), (6, 1), (3, 48)]));
        // One row on, windows of two rows, and rows that run backwards out of the share.
        assert!(
            !stays(6, &[(8, 6), (6, 1)]) && !stays(0, &[(8, 6), (12, 1)]) && !stays(2, &[(8, 6), (6, -1)])
        );
    }
}
