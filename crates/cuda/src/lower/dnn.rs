//! Calls of cuDNN.

use anfora_core::DType;
use anfora_program::View;

use super::{DenseConv, DeviceOp, DeviceWork, DnnAttention, LaunchLowerer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DnnCall {
    /// Its arrays are `x`, the weight and `y`.
    Conv(DenseConv),
    /// Its arrays are those of [`DnnAttention::arrays`].
    Attention(DnnAttention),
}

/// An array with its extents, and whether it is written.
pub type DnnOperand = (View, Vec<usize>, bool);

impl LaunchLowerer<'_> {
    pub(super) fn call_cudnn(
        &mut self,
        call: DnnCall,
        mut operands: Vec<DnnOperand>,
        workspace_bytes: usize,
    ) {
        let bytes = vec![workspace_bytes.max(1)];
        operands.push((self.memory.scratch(DType::Bool, &bytes), bytes, true));
        let locate = |(view, extents, writes): &DnnOperand| {
            (self.memory.address(view), self.memory.access(view, extents, *writes))
        };
        let (pointers, accesses) = operands.iter().map(locate).unzip();
        self.pending.push(DeviceOp { work: DeviceWork::Dnn(call), pointers, accesses });
    }
}
