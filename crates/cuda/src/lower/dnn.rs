//! Calls of cuDNN.

use anfora_core::DType;
use anfora_program::StepOperand;

use super::{DenseConv, DeviceOp, DeviceWork, LaunchLowerer, PlainAttention};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DnnCall {
    /// Its arrays are `x`, the weight and `y`.
    Conv(DenseConv),
    /// Its arrays are those of [`PlainAttention::arrays`], and then statistics. The forward pass writes each query's
    /// largest score and its sum of exponentials, and the backward pass reads its log-sum-exp.
    Attention(PlainAttention),
}

impl LaunchLowerer<'_> {
    pub(super) fn call_cudnn(&mut self, call: DnnCall, operands: &[StepOperand], workspace_bytes: usize) {
        let extents = vec![workspace_bytes.max(1)];
        let workspace =
            StepOperand { view: &self.memory.scratch(DType::Bool, &extents), extents, is_written: true };
        let locate = |StepOperand { view, extents, is_written }: &StepOperand| {
            (self.memory.address(view), self.memory.access(view, extents, *is_written))
        };
        let (pointers, accesses) = operands.iter().chain([&workspace]).map(locate).unzip();
        self.pending.push(DeviceOp { work: DeviceWork::Dnn(call), pointers, accesses });
    }
}
