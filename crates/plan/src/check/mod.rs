//! Proves a finished memory plan from the program alone, sharing nothing with the code that made it. The
//! program's own verifier then proves every access in bounds.

mod iterations;

use std::collections::BTreeMap;

use anfora_program::{BufferId, Footprint, Inst, Place, Program, Role, Step, View};

#[derive(Clone, Copy, PartialEq)]
enum Contents {
    /// An output or a temporary before its first write, or a weight before its update.
    First,
    Written,
    /// Another buffer has been written over it.
    Lost(BufferId),
}

/// No temporary is read before it is written or after another has taken its room, every output is written,
/// a weight's old value is not read once its new one is stored, and iterations that run side by side share
/// nothing that they write.
pub fn check_memory(program: &Program) -> Result<(), String> {
    let contents = vec![Contents::First; program.buffers.len()];
    let mut checker = Checker { program, contents, tenants: BTreeMap::new() };
    for (at, step) in program.steps.iter().enumerate() {
        checker.outermost(step).map_err(|why| format!("step {at} ({}) {why}", step.summary()))?;
    }
    let is_missing = |&(id, role): &(BufferId, Role)| {
        role == Role::Output && program.buffer(id).len > 0 && checker.contents[id.index()] == Contents::First
    };
    program.arguments().find(is_missing).map_or(Ok(()), |(id, _)| Err(format!("b{} is never written", id.0)))
}

struct Checker<'p> {
    program: &'p Program,
    contents: Vec<Contents>,
    /// The temporaries that hold their values, by their first bytes. None overlap.
    tenants: BTreeMap<usize, BufferId>,
}

impl Checker<'_> {
    fn outermost(&mut self, step: &Step) -> Result<(), String> {
        let is_updated = |id: &BufferId| {
            matches!(self.program.buffer(*id).place, Place::Argument(Role::State))
                && self.contents[id.index()] == Contents::Written
        };
        match step.footprint().reads.into_iter().find(is_updated) {
            Some(id) => Err(format!("reads b{} after its update", id.0)),
            None => self.step(step, &[]),
        }
    }

    /// `inductions` pairs those of the enclosing loops with the buffers that they move over.
    fn step(&mut self, step: &Step, inductions: &[(BufferId, BufferId)]) -> Result<(), String> {
        let home = |id: BufferId| {
            inductions.iter().find(|induction| induction.0 == id).map_or(id, |induction| induction.1)
        };
        if step.blocks().is_empty() {
            let reads = step.reads();
            reads.iter().try_for_each(|view| self.read(home(view.buffer)))?;
            step.writes().iter().try_for_each(|view| self.write(home(view.buffer)))?;
            // A step's results must not take the room of its operands either.
            step.footprint().buffers().try_for_each(|id| self.read(home(id)))?;
            return in_step(step);
        }
        let mut inner = inductions.to_vec();
        if let Step::Repeat { inductions, .. } = step {
            inner.extend(inductions.iter().map(|induction| (induction.buffer, home(induction.base))));
        }
        let private = match step {
            Step::Repeat { count, inductions, body, independent: true } => {
                iterations::check_apart(*count, inductions, body, home)?
            }
            _ => Vec::new(),
        };
        if let Some(id) = private.iter().find(|id| self.contents[id.index()] == Contents::Written) {
            return Err(format!("gives each iteration its own b{}, which already holds a value", id.0));
        }
        let Footprint { reads, writes, .. } = step.footprint();
        let found = reads
            .into_iter()
            .chain(writes)
            .map(home)
            .filter(|id| self.contents[id.index()] == Contents::Written);
        // What a loop finds there, and what it fills iteration by iteration, must last through every iteration.
        let lasting: Vec<_> = found.chain(inner.iter().map(|induction| induction.1)).collect();
        for (at, block) in step.blocks().into_iter().enumerate() {
            // An `if` reads its condition first, and a `while` after its test.
            if at == usize::from(matches!(step, Step::While { .. })) {
                step.reads().iter().try_for_each(|view| self.read(home(view.buffer)))?;
            }
            block.iter().try_for_each(|step| self.step(step, &inner))?;
        }
        lasting
            .into_iter()
            .filter(|id| self.contents[id.index()] != Contents::First)
            .try_for_each(|id| self.read(id))?;
        private.into_iter().for_each(|id| self.forget(id));
        Ok(())
    }

    /// Marks a buffer as unwritten, since an iteration's own copy of it ends with that iteration.
    fn forget(&mut self, id: BufferId) {
        let was = std::mem::replace(&mut self.contents[id.index()], Contents::First);
        if let (Contents::Written, Place::Arena(start)) = (was, &self.program.buffer(id).place) {
            self.tenants.remove(start);
        }
    }

    fn read(&self, id: BufferId) -> Result<(), String> {
        match (self.contents[id.index()], &self.program.buffer(id).place) {
            (Contents::Lost(to), _) => Err(format!("needs b{}, whose room b{} has taken", id.0, to.0)),
            (Contents::First, Place::Arena(_) | Place::Bucket | Place::Argument(Role::Output)) => {
                Err(format!("reads b{} before it is written", id.0))
            }
            _ => Ok(()),
        }
    }

    fn write(&mut self, id: BufferId) -> Result<(), String> {
        if self.contents[id.index()] != Contents::First {
            return self.read(id);
        }
        self.contents[id.index()] = Contents::Written;
        let buffer = self.program.buffer(id);
        let Place::Arena(start) = buffer.place else { return Ok(()) };
        while let Some((&from, &tenant)) =
            self.tenants.range(..start.saturating_add(buffer.bytes())).next_back()
            && from.saturating_add(self.program.buffer(tenant).bytes()) > start
        {
            self.tenants.remove(&from);
            self.contents[tenant.index()] = Contents::Lost(id);
        }
        self.tenants.insert(start, id);
        Ok(())
    }
}

/// A kernel that writes a buffer which it also reads must load each element at the point that stores it.
fn in_step(step: &Step) -> Result<(), String> {
    let writes = step.writes();
    let is_written = |view: &View| writes.iter().any(|write| write.buffer == view.buffer);
    let is_out_of_step = |inst: &Inst| match inst {
        Inst::Load(view) => is_written(view) && !writes.contains(&view),
        other => other.view().is_some_and(is_written),
    };
    let overwrites_operand = matches!(step, Step::Matmul(matmul) if matmul.operands().any(is_written));
    if overwrites_operand || step.kernel().is_some_and(|kernel| kernel.body.iter().any(is_out_of_step)) {
        return Err("overwrites an operand that it has yet to read".into());
    }
    Ok(())
}

#[cfg(test)]
pub mod tests {
    use anfora_core::DType;
    use anfora_program::{InductionPointer, Kernel, Output, Value};

    use super::*;

    const INPUT: u32 = 0;
    const OUTPUT: u32 = 1;
    const WEIGHT: u32 = 2;

    pub fn copy(from: u32, to: u32) -> Step {
        let view = |id| View { buffer: BufferId(id), offset: 0, strides: vec![1] };
        let outputs = vec![Output { view: view(to), value: Value(0), across_rows: None }];
        Step::Kernel(Kernel { extents: vec![32], row_axis: 0, body: vec![Inst::Load(view(from))], outputs })
    }

    /// The temporaries 3 and 4 start at 0 and at `second`, and 5 is an induction pointer.
    fn complaint(second: usize, steps: Vec<Step>) -> Option<String> {
        let mut program = Program { steps, ..Program::default() };
        let arguments = [Role::Input, Role::Output, Role::State].map(Place::Argument);
        for place in arguments.into_iter().chain([Place::Arena(0), Place::Arena(second), Place::Induction]) {
            program.add_buffer(DType::F32, 32, place);
        }
        check_memory(&program).err()
    }

    #[test]
    fn live_buffers_must_not_overlap() {
        let steps = || vec![copy(INPUT, 3), copy(INPUT, 4), copy(3, OUTPUT)];
        assert_eq!(complaint(128, steps()), None);
        assert!(complaint(64, steps()).unwrap().ends_with("needs b3, whose room b4 has taken"));
        assert!(complaint(0, vec![copy(INPUT, 3), copy(3, 4), copy(4, OUTPUT)]).is_some());
    }

    #[test]
    fn what_a_loop_reads_must_outlast_it() {
        let body = vec![copy(3, OUTPUT), copy(INPUT, 4)];
        let steps = || {
            vec![
                copy(INPUT, 3),
                Step::Repeat { count: 2, inductions: Vec::new(), body: body.clone(), independent: false },
            ]
        };
        assert_eq!(complaint(128, steps()), None);
        assert!(complaint(0, steps()).is_some());
    }

    #[test]
    fn iterations_that_run_side_by_side_must_write_apart() {
        const WINDOW: u32 = 5;
        let iterations = |advance, body| {
            let inductions = vec![InductionPointer {
                buffer: BufferId(WINDOW),
                base: BufferId(OUTPUT),
                start: 0,
                advance,
            }];
            Step::Repeat { count: 2, inductions, body, independent: true }
        };
        let meet = |advance, body| {
            complaint(128, vec![iterations(advance, body)]).is_some_and(|why| why.ends_with("may meet in b1"))
        };
        let (write, reread) = (|| vec![copy(INPUT, WINDOW)], || vec![copy(INPUT, WINDOW), copy(WINDOW, 3)]);
        assert_eq!(complaint(128, vec![iterations(32, write()), iterations(32, reread())]), None);
        assert!(meet(31, write()) && meet(31, reread()));
        assert!(meet(32, vec![copy(INPUT, WINDOW), copy(OUTPUT, 3)]));
        // An iteration's own buffer is no way in or out of the loop.
        let after = complaint(128, vec![iterations(32, reread()), copy(3, 4)]);
        assert!(after.unwrap().ends_with("reads b3 before it is written"));
        let before = complaint(128, vec![copy(INPUT, 3), iterations(32, reread())]);
        assert!(before.unwrap().ends_with("already holds a value"));
    }

    #[test]
    fn reads_must_follow_writes_and_precede_updates() {
        assert!(complaint(128, vec![copy(3, OUTPUT)]).unwrap().ends_with("reads b3 before it is written"));
        assert!(complaint(128, vec![copy(INPUT, 3)]).unwrap().ends_with("b1 is never written"));
        assert_eq!(complaint(128, vec![copy(WEIGHT, OUTPUT), copy(INPUT, WEIGHT)]), None);
        assert!(
            complaint(128, vec![copy(INPUT, WEIGHT), copy(WEIGHT, OUTPUT)])
                .unwrap()
                .ends_with("after its update")
        );
    }
}
