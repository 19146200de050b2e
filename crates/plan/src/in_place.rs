//! Has each kernel write its results over the operands that it is the last to read, which are in the cache
//! already. It must do both through equal views.

use anfora_program::{BufferId, Inst, Place, Program, View};

use crate::lifetimes::Lifetimes;

pub fn reuse_in_place(program: &mut Program, least_bytes: usize) {
    let Lifetimes { spans, kernels, .. } = Lifetimes::of(program);
    let mut homes: Vec<_> = (0..program.buffers.len() as u32).map(BufferId).collect();
    for (now, step) in kernels {
        let (Some(kernel), views) = (step.kernel(), [step.reads(), step.writes()].concat()) else { continue };
        // A temporary that the step uses through this view alone, and whose life ends or starts here.
        let is_free = |view: &View, time: fn((usize, usize)) -> usize| {
            matches!(program.buffer(view.buffer).place, Place::Arena(_))
                && program.buffer(view.buffer).bytes() >= least_bytes
                && spans[view.buffer.index()].map(time) == Some(now)
                && views.iter().filter(|other| other.buffer == view.buffer).count() == 1
        };
        let loads = kernel.body.iter().filter(|inst| matches!(inst, Inst::Load(_))).filter_map(Inst::view);
        let mut dying: Vec<_> = loads.filter(|old| is_free(old, |span| span.1)).collect();
        let stores =
            kernel.outputs.iter().filter(|output| output.across_rows.is_none()).map(|output| &output.view);
        for new in stores.filter(|new| is_free(new, |span| span.0)) {
            let is_alike = |old: &&View| {
                let [a, b] = [old.buffer, new.buffer].map(|id| program.buffer(id));
                (a.dtype, a.len, old.offset, &old.strides) == (b.dtype, b.len, new.offset, &new.strides)
            };
            if let Some(at) = dying.iter().position(is_alike) {
                homes[new.buffer.index()] = homes[dying.remove(at).buffer.index()];
            }
        }
    }
    program.steps.iter_mut().for_each(|step| step.rename(&|id| homes[id.index()]));
}
