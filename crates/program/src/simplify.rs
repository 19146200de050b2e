//! The rewrites of a kernel that every back end makes: they drop dead values, and sort and merge axes.
//!
//! They are written over two traits, since a back end goes on to split a kernel into loops of its own form.

use crate::{Inst, Kernel, Output, Value};

/// A box of points, with the strides by which things move over it.
pub trait LoopNest {
    /// The extents, and the first of the axes that span a row.
    fn axes_mut(&mut self) -> (&mut Vec<usize>, &mut usize);

    fn strides_mut(&mut self) -> impl Iterator<Item = &mut Vec<isize>>;

    /// Keeps the axes in `order`, in which those that count the rows still come first.
    fn keep_axes(&mut self, order: &[usize]) {
        let (extents, row_axis) = self.axes_mut();
        *extents = order.iter().map(|&axis| extents[axis]).collect();
        *row_axis = order.iter().filter(|&&axis| axis < *row_axis).count();
        self.strides_mut().for_each(|strides| *strides = order.iter().map(|&axis| strides[axis]).collect());
    }

    /// Drops the axes of extent 1, and puts those whose steps reach the least `distance` innermost. Rows stay rows.
    fn sort_axes<D: Ord>(&mut self, distance: impl Fn(&Self, usize) -> D) {
        let (extents, &mut row_axis) = self.axes_mut();
        let mut order: Vec<_> = (0..extents.len()).filter(|&axis| extents[axis] > 1).collect();
        order.sort_by_cached_key(|&axis| (axis >= row_axis, std::cmp::Reverse(distance(self, axis))));
        self.keep_axes(&order);
    }

    /// Joins each two neighbouring axes along which everything moves as along one.
    fn merge_axes(&mut self) {
        let (extents, &mut row_axis) = self.axes_mut();
        let (mut extents, mut kept) = (extents.clone(), Vec::new());
        for inner in 0..extents.len() {
            let continues = |&mut outer: &mut usize| {
                let span = |strides: &[isize]| strides[inner].checked_mul(extents[inner] as isize);
                inner != row_axis
                    && extents[outer].checked_mul(extents[inner]).is_some()
                    && self.strides_mut().all(|strides| Some(strides[outer]) == span(strides))
            };
            if let Some(outer) = kept.pop_if(continues) {
                extents[inner] *= extents[outer];
            }
            kept.push(inner);
        }
        *self.axes_mut().0 = extents;
        self.keep_axes(&kept);
    }
}

/// An instruction whose operands are earlier ones of its body.
pub trait Instruction {
    /// Replaces the position of each operand.
    fn map_operands(&mut self, change: impl FnMut(usize) -> usize);
}

/// Keeps the instructions that `roots` need, and gives the new position of each that stays.
pub fn keep_live<I: Instruction>(body: &mut Vec<I>, roots: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut is_live = vec![false; body.len()];
    roots.into_iter().for_each(|root| is_live[root] = true);
    for (at, instruction) in body.iter_mut().enumerate().rev() {
        if is_live[at] {
            instruction.map_operands(|operand| {
                is_live[operand] = true;
                operand
            });
        }
    }
    let mut positions = Vec::with_capacity(body.len());
    for (mut instruction, is_live) in std::mem::take(body).into_iter().zip(is_live) {
        positions.push(body.len());
        if is_live {
            instruction.map_operands(|operand| positions[operand]);
            body.push(instruction);
        }
    }
    positions
}

impl Instruction for Inst {
    fn map_operands(&mut self, mut change: impl FnMut(usize) -> usize) {
        self.operands_mut().for_each(|operand| *operand = Value(change(operand.index()) as u32));
    }
}

impl LoopNest for Kernel {
    fn axes_mut(&mut self) -> (&mut Vec<usize>, &mut usize) {
        (&mut self.extents, &mut self.row_axis)
    }

    fn strides_mut(&mut self) -> impl Iterator<Item = &mut Vec<isize>> {
        let reads = self.body.iter_mut().filter_map(|inst| match inst {
            Inst::Load(view) | Inst::Gather { view, .. } => Some(&mut view.strides),
            Inst::Index { strides, .. } => Some(strides),
            _ => None,
        });
        reads.chain(self.outputs.iter_mut().map(|output| &mut output.view.strides))
    }
}

impl Output {
    /// Whether it combines the rows along this axis.
    pub fn combines(&self, axis: usize) -> bool {
        self.across_rows.is_some() && self.view.strides[axis] == 0
    }
}

impl Kernel {
    /// The same kernel without dead values, reductions of one value, and axes of extent 1. It may be left
    /// with no row axis.
    pub fn simplified(mut self) -> Self {
        if self.row_length() == 1 {
            let mut sources: Vec<usize> = Vec::new();
            for (at, inst) in self.body.iter_mut().enumerate() {
                inst.map_operands(|operand| sources[operand]);
                sources.push(if let Inst::ReduceRow(_, of) = inst { of.index() } else { at });
            }
            self.outputs
                .iter_mut()
                .for_each(|output| output.value = Value(sources[output.value.index()] as u32));
        }
        let positions = keep_live(&mut self.body, self.outputs.iter().map(|output| output.value.index()));
        self.keep_axes(&(0..self.extents.len()).filter(|&axis| self.extents[axis] > 1).collect::<Vec<_>>());
        for output in &mut self.outputs {
            output.value = Value(positions[output.value.index()] as u32);
            output.across_rows =
                output.across_rows.filter(|_| (0..self.row_axis).any(|axis| output.combines(axis)));
        }
        self
    }
}
