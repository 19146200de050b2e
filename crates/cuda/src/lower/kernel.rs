//! Fused kernels. Blocks cannot wait for each other, so a reduction that spans several leaves
//! partial results in scratch memory, and another kernel combines them.

use anfora_program::{Inst, Kernel, Output, Value, View};

use super::axes::{distance, is_per_row, needs_whole_rows, push_unit_row, simplify};
use super::{LaunchLowerer, tiling};
use crate::source::{self, Partial, ThreadTiling};

/// A row longer than this is shared among blocks, if there are too few rows to fill the device.
const LONG_ROW: usize = 1 << 16;
const FEW_ROWS: usize = 48;
/// From this many points on, reading rows that run against the order of memory costs more than launches.
const MANY_POINTS: usize = 1 << 19;

impl LaunchLowerer<'_> {
    pub(super) fn kernel(&mut self, kernel: Kernel) {
        if kernel.outputs.is_empty() {
            return;
        }
        let kernel = simplify(kernel);
        let tiling = tiling::choose(&self.memory, &kernel, self.limits.shared_bytes);
        let has_column_totals =
            kernel.outputs.iter().any(|output| output.across_rows.is_some() && !is_per_row(&kernel, output));
        let is_long = kernel.row_length() > LONG_ROW && kernel.row_count() < FEW_ROWS;
        let is_strided = kernel.row_axis > 0
            && kernel.row_count() * kernel.row_length() >= MANY_POINTS
            && distance(&kernel, kernel.row_axis - 1) < distance(&kernel, kernel.extents.len() - 1);
        if needs_whole_rows(&kernel) && (is_long || is_strided || has_column_totals && !tiling.resident) {
            return self.in_phases(kernel, !is_long && !is_strided);
        }
        let mut finishers = Vec::new();
        let partials: Vec<_> = (kernel.outputs.iter().filter(|output| output.across_rows.is_some()))
            .map(|output| self.partial(&kernel, &tiling, output, &mut finishers))
            .collect();
        self.launch(source::rows(&self.memory, &kernel, &tiling, &partials));
        finishers.into_iter().for_each(|finisher| self.kernel(finisher));
    }

    /// Copies an array, and converts it if the types differ.
    pub(super) fn copy(&mut self, from: &View, to: &View, extents: &[usize]) {
        let body = vec![Inst::Load(from.clone()), Inst::Cast(self.memory.dtype(to.buffer), Value(0))];
        let outputs = vec![Output { view: to.clone(), value: Value(1), across_rows: None }];
        self.kernel(Kernel { extents: extents.to_vec(), row_axis: extents.len() - 1, body, outputs });
    }

    /// Chooses where the blocks leave their totals of an output, and arranges to combine them.
    fn partial(
        &mut self,
        kernel: &Kernel,
        tiling: &ThreadTiling,
        output: &Output,
        finishers: &mut Vec<Kernel>,
    ) -> Partial {
        if tiling.parts == 1 && !tiling.kept_axes.iter().any(|&axis| output.combines(axis)) {
            return Partial { view: output.view.clone(), stride: 0 };
        }
        let is_gone = |axis| {
            tiling.reduced_axes.contains(&axis) || axis >= kernel.row_axis && is_per_row(kernel, output)
        };
        let remaining =
            kernel.extents.iter().enumerate().map(|(axis, &extent)| if is_gone(axis) { 1 } else { extent });
        let extents: Vec<_> = [tiling.parts].into_iter().chain(remaining).collect();
        // Each part starts where a whole chunk may be stored.
        let (mut room, last) = (extents.clone(), extents.len() - 1);
        room[last] = if room[last] > 1 { room[last].next_multiple_of(tiling.lanes) } else { 1 };
        let parts = self.memory.scratch(self.memory.dtype(output.view.buffer), &room);
        let view = View { strides: [&[0], &output.view.strides[..]].concat(), ..output.view.clone() };

        // Outputs that combine the same axes share a finisher.
        let zeros = |view: &View| view.strides.iter().map(|&stride| stride == 0).collect::<Vec<_>>();
        let shared = finishers.iter().position(|other| zeros(&other.outputs[0].view) == zeros(&view));
        let at = shared.unwrap_or_else(|| {
            finishers.push(Kernel {
                extents,
                row_axis: kernel.row_axis + 1,
                body: Vec::new(),
                outputs: Vec::new(),
            });
            finishers.len() - 1
        });
        let Kernel { body, outputs, .. } = &mut finishers[at];
        outputs.push(Output { view, value: Value(body.len() as u32), across_rows: output.across_rows });
        body.push(Inst::Load(parts.clone()));
        Partial {
            stride: parts.strides[0] as usize,
            view: View { strides: parts.strides[1..].to_vec(), ..parts },
        }
    }

    /// Frees a kernel of the need for whole rows. Each iteration of row reductions becomes a kernel that
    /// reduces across points into scratch memory, from where later kernels load the results. If a block
    /// `can_take_rows`, one kernel does all the reductions, while each row is in the cache.
    fn in_phases(&mut self, mut kernel: Kernel, can_take_rows: bool) {
        let dtypes = kernel.dtypes(|id| self.memory.dtype(id));
        let mut rows = kernel.extents.clone();
        rows[kernel.row_axis..].fill(1);
        loop {
            let mut phase = Kernel { outputs: Vec::new(), ..kernel.clone() };
            let mut waits: Vec<bool> = Vec::new();
            for (inst, &dtype) in kernel.body.iter_mut().zip(&dtypes) {
                let operand_waits = inst.operands().any(|operand| waits[operand.index()]);
                waits.push(operand_waits || matches!(inst, Inst::ReduceRow(..)));
                if let (&mut Inst::ReduceRow(how, of), true) = (&mut *inst, can_take_rows || !operand_waits) {
                    let view = self.memory.scratch(dtype, &rows);
                    let (value, across_rows) =
                        if can_take_rows { (Value(waits.len() as u32 - 1), None) } else { (of, Some(how)) };
                    phase.outputs.push(Output { view: view.clone(), value, across_rows });
                    *inst = Inst::Load(view);
                }
            }
            if phase.outputs.is_empty() {
                break;
            }
            if !can_take_rows {
                push_unit_row(&mut phase);
            }
            self.kernel(phase);
        }
        // Values of a row are written last, because its points may still need the old ones.
        let (per_row, per_point) =
            kernel.outputs.iter().cloned().partition(|output| is_per_row(&kernel, output));
        self.kernel(Kernel { outputs: per_point, ..kernel.clone() });
        self.kernel(Kernel { outputs: per_row, extents: rows, ..kernel });
    }
}
