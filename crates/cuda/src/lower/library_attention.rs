//! Attention by cuDNN, or by a framework's kernels. The generated kernels serve where neither takes it. Only they
//! skip what a mask hides, and draw dropout from the step's own key.

use anfora_core::{Binary, DType, Scalar, Unary};
use anfora_program::{Attention, Inst, StepOperand, Value};

use super::{DnnCall, HostStep, LaunchLowerer, LibraryCall, Limits, PlainAttention};
use crate::memory::PACK_BYTES;
use crate::source::TILE;

/// With fewer operations, the GPU would wait for the host to make its call.
const MIN_HOST_OPERATIONS: f64 = 8e9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionLibrary {
    Cudnn,
    /// See [`HostKernels`](crate::HostKernels).
    Host,
}

impl Limits {
    /// On Hopper, the generated kernels are faster for narrow heads.
    fn offers_to_cudnn(&self, attention: &Attention, dtype: DType) -> bool {
        let &Attention { queries, keys, width, value_width, .. } = attention;
        self.cudnn_attends[usize::from(attention.gradients.is_some())]
            && dtype.is_half()
            && self.is_ampere
            && [queries, keys].iter().all(|length| length.is_multiple_of(self.tuning.cudnn_lengths))
            && !(self.is_hopper && width.max(value_width) <= TILE)
    }

    /// PyTorch's kernels do without Hopper's instructions, and without TF32. To sum in a fixed order, their backward pass
    /// gives each head to one block. It has five matmuls for our seven, and gains only if its waves are as full as that.
    fn offers_to_host(&self, attention: &Attention, dtype: DType) -> bool {
        let heads = attention.batch.iter().product::<usize>() * attention.group;
        let fills_waves = 7 * heads >= 5 * heads.next_multiple_of(self.multiprocessors);
        let should_gain = !(if dtype.is_half() { self.is_hopper } else { self.tf32 })
            && attention.operations() >= MIN_HOST_OPERATIONS
            && (attention.gradients.is_none() || fills_waves);
        should_gain || self.tuning.always_calls_host
    }
}

impl LaunchLowerer<'_> {
    /// `None` if no library takes the step.
    pub(super) fn attend_by_library(&mut self, attention: &Attention) -> Option<()> {
        if self.program.saves_memory {
            return None;
        }
        let (dtype, mut operands) = (self.memory.dtype(attention.query.buffer), attention.operands());
        operands.retain(|it| !attention.log_sum_exp.iter().any(|term| std::ptr::eq(term, it.view)));
        let suits = |&StepOperand { view, is_written, .. }: &StepOperand| {
            self.memory.dtype(view.buffer) == dtype
                && self.memory.is_aligned(view, PACK_BYTES)
                && !(is_written && self.memory.is_guarded(view))
        };
        let plain =
            PlainAttention::new(attention, dtype, &operands).filter(|_| operands.iter().all(suits))?;
        let ask = |is_offered: bool, call| is_offered.then(|| (self.workspace_bytes)(&call)).flatten();
        let (by_cudnn, by_host) = (DnnCall::Attention(plain), LibraryCall::Host(plain));
        // A framework's call can fail, and a step that fails must have changed nothing.
        let may_call_host = !self.has_committed && self.limits.offers_to_host(attention, dtype);
        let (library, workspace_bytes) =
            match ask(self.limits.offers_to_cudnn(attention, dtype), LibraryCall::Cudnn(by_cudnn)) {
                Some(bytes) => (AttentionLibrary::Cudnn, bytes),
                None => (AttentionLibrary::Host, ask(may_call_host, by_host)?),
            };
        self.schedule.attentions.push((library, plain));

        // Only cuDNN's forward pass has the log-sum-exp in two parts: the largest score, and the sum of exponentials.
        let (rows, terms) = (attention.rows_by(&[]), &attention.log_sum_exp);
        let count = if library == AttentionLibrary::Cudnn && !plain.is_backward { 2 } else { 1 };
        let statistics = Vec::from_iter((0..count).map(|_| self.memory.scratch(DType::F32, &rows)));
        if plain.is_backward {
            let [first, second] = terms.clone().map(Inst::Load);
            let body = vec![first, second, Inst::Binary(Binary::Add, Value(0), Value(1))];
            self.store(&rows, body, &statistics);
        }
        let is_written = !plain.is_backward;
        operands.extend(statistics.iter().map(|view| StepOperand {
            view,
            extents: rows.clone(),
            is_written,
        }));
        match library {
            AttentionLibrary::Cudnn => self.call_cudnn(by_cudnn, &operands, workspace_bytes),
            AttentionLibrary::Host => self.call_host(plain, &operands, workspace_bytes),
        }
        if !plain.is_backward {
            let first = Inst::Load(statistics[0].clone());
            let body = match statistics.get(1) {
                Some(sum) => vec![Inst::Load(sum.clone()), first, Inst::Unary(Unary::Log, Value(0))],
                None => vec![first, Inst::Const(DType::F32, Scalar::Float(0.0))],
            };
            self.store(&rows, body, terms);
        }
        Some(())
    }

    fn call_host(&mut self, attention: PlainAttention, operands: &[StepOperand], workspace_bytes: usize) {
        self.flush();
        let pointers = operands.iter().map(|it| self.memory.address(it.view)).collect();
        self.schedule.control.push(HostStep::Attend { attention: Box::new(attention), pointers });
        self.schedule.host_bytes = self.schedule.host_bytes.max(workspace_bytes);
    }
}
