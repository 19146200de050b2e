//! Collectives, which the host queues between graphs. It never waits for one: the fault record goes out in a bucket's
//! flag, and takes in what comes back, so no rank writes state if any has failed a check.

use anfora_core::{Binary, DType, Scalar};
use anfora_program::{Collective, CollectiveHalf, Inst, Value, View};

use super::{HostStep, LaunchLowerer};
use crate::memory::ABANDONED;

impl LaunchLowerer<'_> {
    pub(super) fn collective(&mut self, &Collective { kind, half, ref bucket }: &Collective) {
        let (buffer, has_flag) = (self.program.buffer(bucket.buffer), kind.flags() > 0);
        let flag = View { buffer: bucket.buffer, offset: buffer.len, strides: vec![0] };
        let fault = View { strides: vec![0], ..self.memory.fault() };
        let is_set = |view: &View| vec![Inst::Load(view.clone()), Inst::Cast(DType::Bool, Value(0))];
        if half == CollectiveHalf::Start {
            if has_flag {
                self.store_scalar([is_set(&fault), vec![Inst::Cast(buffer.dtype, Value(1))]].concat(), flag);
            }
            self.flush();
            let (bucket, len) = (self.memory.address(bucket), buffer.len + kind.flags());
            return self.schedule.control.push(HostStep::Start { kind, dtype: buffer.dtype, bucket, len });
        }
        self.flush();
        self.schedule.control.push(HostStep::Wait);
        if has_flag {
            let note = vec![
                Inst::Load(fault.clone()),
                Inst::Const(DType::I64, Scalar::Int(ABANDONED as i64)),
                Inst::Binary(Binary::Or, Value(2), Value(3)),
                Inst::Select(Value(1), Value(4), Value(2)),
            ];
            self.store_scalar([is_set(&flag), note].concat(), fault);
            self.memory.may_have_failed = true;
        }
    }
}
