//! `torch.cond` and `while_loop`, whose functions the recorder has traced.

use anfora_ir::Val;

use crate::import::TapeImporter;
use crate::tape::{CallRecord, TapeArgument, TapeBody};

/// With the arguments `given`, the condition; `shared`, which both bodies take; and the two bodies.
pub const COND: &str = "control.cond";
/// With `given`, the carried values; `shared`, which the bodies take after those; and the test and the body.
pub const WHILE: &str = "control.while_loop";

impl<'g> TapeImporter<'_, 'g> {
    pub fn control(&mut self, record: &CallRecord) -> Vec<Val<'g>> {
        let b = self.b;
        let [_, _, (_, TapeArgument::Body { body: first }), (_, TapeArgument::Body { body: second })] =
            &record.arguments[..]
        else {
            return vec![b.fail("a branch or a loop needs two bodies")];
        };
        let [given, shared] = [0, 1].map(|position| {
            let values = self.read_all(record, position).into_iter();
            values
                .map(|x| if record.grad || !x.dtype().is_float() { x } else { x.stop_gradient() })
                .collect::<Vec<_>>()
        });
        let this = std::cell::RefCell::new(self);
        let run = |body: &TapeBody, own: &[Val<'g>]| this.borrow_mut().body(body, &[own, &shared].concat());
        let condition = |values: &[Val<'g>]| match values {
            [x] => x.reshape(&[]).cast(anfora_ir::DType::Bool),
            _ => b.fail("a condition must be one tensor"),
        };
        match record.operator.as_str() {
            COND => b.branch(condition(&given), || run(first, &[]), || run(second, &[])),
            _ => b.repeat_while(&given, |now| condition(&run(first, now)), |now| run(second, now)),
        }
    }

    /// Its assertions hold only where it runs.
    fn body(&mut self, body: &TapeBody, arguments: &[Val<'g>]) -> Vec<Val<'g>> {
        let outer = std::mem::take(&mut self.assertions);
        body.parameters.iter().zip(arguments).for_each(|(&id, &x)| self.memory.define(id, x));
        self.run(&body.calls);
        if body.parameters.iter().any(|&id| self.memory.writes(id) > 0) {
            self.b.fail("a branch or a loop that writes to a tensor from outside it is not supported");
        }
        let checks = std::mem::replace(&mut self.assertions, outer);
        let results = body.results.iter().flatten().map(|&id| self.memory.read(id));
        results.map(|y| checks.iter().fold(y, |y, &check| y.depend(check))).collect()
    }
}
