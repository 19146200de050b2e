//! Rewrites of a kernel that keep its meaning.

use std::cmp::Reverse;

use anfora_program::{Inst, Kernel, Level, Output, Value};

/// Every list of strides in a kernel.
pub fn strides_mut(kernel: &mut Kernel) -> impl Iterator<Item = &mut Vec<isize>> {
    let reads = kernel.body.iter_mut().filter_map(|inst| match inst {
        Inst::Load(view) | Inst::Gather { view, .. } => Some(&mut view.strides),
        Inst::Index { strides, .. } => Some(strides),
        _ => None,
    });
    reads.chain(kernel.outputs.iter_mut().map(|output| &mut output.view.strides))
}

pub fn is_per_row(kernel: &Kernel, output: &Output) -> bool {
    kernel.level_of(&output.view.strides) < Level::Element
}

/// Whether the points of a row depend on each other, so that one block must take it whole.
pub fn needs_whole_rows(kernel: &Kernel) -> bool {
    kernel.row_length() > 1
        && (kernel.body.iter().any(|inst| matches!(inst, Inst::ReduceRow(..)))
            || kernel.outputs.iter().any(|output| is_per_row(kernel, output)))
}

/// Whether an output combines the rows along this axis.
pub fn combines(output: &Output, axis: usize) -> bool {
    output.across_rows.is_some() && output.view.strides[axis] == 0
}

/// Drops dead values and unit axes, puts the axes in the order of memory, makes rows as long as they
/// can be, and merges axes.
pub fn simplify(mut kernel: Kernel) -> Kernel {
    if kernel.row_length() == 1 {
        let nothing_to_reduce =
            |inst: &Inst| if let Inst::ReduceRow(_, of) = *inst { Some(of) } else { None };
        keep_live_values(&mut kernel, nothing_to_reduce);
    }
    keep_live_values(&mut kernel, |_| None);
    for axis in (0..kernel.extents.len()).rev() {
        if kernel.extents[axis] == 1 {
            remove_axis(&mut kernel, axis);
        }
    }
    for output in &mut kernel.outputs {
        if !(0..kernel.row_axis).any(|axis| combines(output, axis)) {
            output.across_rows = None;
        }
    }
    if needs_whole_rows(&kernel) {
        sort_axes(&mut kernel);
    } else {
        kernel.row_axis = kernel.extents.len();
        sort_axes(&mut kernel);
        let is_combined = |&axis: &usize| kernel.outputs.iter().any(|output| combines(output, axis));
        kernel.row_axis = (0..kernel.row_axis).rfind(is_combined).map_or(0, |axis| axis + 1);
    }
    for axis in (1..kernel.extents.len()).rev() {
        let extent = kernel.extents[axis];
        let follows =
            |strides: &mut Vec<isize>| strides[axis].checked_mul(extent as isize) == Some(strides[axis - 1]);
        if axis != kernel.row_axis && strides_mut(&mut kernel).all(follows) {
            kernel.extents[axis] *= kernel.extents[axis - 1];
            remove_axis(&mut kernel, axis - 1);
        }
    }
    if kernel.row_axis == kernel.extents.len() {
        push_unit_row(&mut kernel);
    }
    kernel
}

/// How far a step along an axis moves in memory, on a logarithmic scale. Broadcast views stay in cache
/// and do not count, and a scattered write costs more than a scattered read.
pub fn distance(kernel: &Kernel, axis: usize) -> u32 {
    let views = kernel.reads().map(|view| (view, 2)).chain(kernel.writes().map(|view| (view, 3)));
    let dense = views.filter(|(view, _)| !view.strides.contains(&0));
    dense.map(|(view, weight)| weight * view.strides[axis].unsigned_abs().ilog2()).sum()
}

/// Neighbouring threads take neighbouring points, so the shortest steps go last. Rows stay rows.
fn sort_axes(kernel: &mut Kernel) {
    let mut order: Vec<_> = (0..kernel.extents.len()).collect();
    order.sort_by_cached_key(|&axis| (axis >= kernel.row_axis, Reverse(distance(kernel, axis))));
    kernel.extents = order.iter().map(|&axis| kernel.extents[axis]).collect();
    for strides in strides_mut(kernel) {
        *strides = order.iter().map(|&axis| strides[axis]).collect();
    }
}

/// Makes each point a row of its own.
pub fn push_unit_row(kernel: &mut Kernel) {
    kernel.row_axis = kernel.extents.len();
    kernel.extents.push(1);
    strides_mut(kernel).for_each(|strides| strides.push(0));
}

fn remove_axis(kernel: &mut Kernel, axis: usize) {
    kernel.extents.remove(axis);
    kernel.row_axis -= usize::from(axis < kernel.row_axis);
    for strides in strides_mut(kernel) {
        strides.remove(axis);
    }
}

/// Keeps the values that outputs need, bypassing each instruction for which `same_as` names an operand.
fn keep_live_values(kernel: &mut Kernel, same_as: impl Fn(&Inst) -> Option<Value>) {
    let mut live = vec![false; kernel.body.len()];
    kernel.outputs.iter().for_each(|output| live[output.value.index()] = true);
    for (at, inst) in kernel.body.iter().enumerate().rev() {
        if live[at] {
            inst.operands().for_each(|operand| live[operand.index()] = true);
        }
    }
    let mut renamed: Vec<Value> = Vec::new();
    for (mut inst, live) in std::mem::take(&mut kernel.body).into_iter().zip(live) {
        let rename = |value: &mut Value| *value = renamed[value.index()];
        match &mut inst {
            Inst::Const(..) | Inst::Index { .. } | Inst::Load(_) | Inst::Matmul(_) => {}
            Inst::Gather { index: a, .. } | Inst::Unary(_, a) | Inst::Cast(_, a) | Inst::ReduceRow(_, a) => {
                rename(a)
            }
            Inst::Binary(_, a, b) => [a, b].into_iter().for_each(rename),
            Inst::Select(a, b, c) => [a, b, c].into_iter().for_each(rename),
        }
        let bypass = same_as(&inst);
        renamed.push(bypass.unwrap_or(Value(kernel.body.len() as u32)));
        kernel.body.extend((live && bypass.is_none()).then_some(inst));
    }
    kernel.outputs.iter_mut().for_each(|output| output.value = renamed[output.value.index()]);
}
