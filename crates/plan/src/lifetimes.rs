//! When each buffer is in use.

use anfora_program::{BufferId, Program, Step};

/// The first and the last time at which something is in use.
pub type Lifetime = (usize, usize);

/// The first and last time at which each buffer is in use, counting nested steps too.
#[derive(Default)]
pub struct Lifetimes<'p> {
    pub spans: Vec<Option<Lifetime>>,
    /// The steps that have a kernel, with their times.
    pub kernels: Vec<(usize, &'p Step)>,
    touched: Vec<BufferId>,
    now: usize,
}

impl<'p> Lifetimes<'p> {
    pub fn of(program: &'p Program) -> Self {
        let mut lifetimes = Self { spans: vec![None; program.buffers.len()], ..Self::default() };
        lifetimes.visit(&program.steps);
        lifetimes
    }

    fn touch(&mut self, buffer: BufferId) {
        self.spans[buffer.index()].get_or_insert((self.now, self.now)).1 = self.now;
        self.touched.push(buffer);
    }

    fn visit(&mut self, steps: &'p [Step]) {
        for step in steps {
            self.now += 1;
            let (start, first_touch) = (self.now, self.touched.len());
            step.reads().into_iter().chain(step.writes()).for_each(|view| self.touch(view.buffer));
            if let Step::Repeat { inductions, .. } = step {
                inductions.iter().for_each(|induction| self.touch(induction.base));
            }
            self.kernels.extend(step.kernel().map(|_| (start, step)));
            for block in step.blocks() {
                self.visit(block);
                self.now += 1;
            }
            // A buffer that is live when a loop starts stays live through all its iterations.
            for buffer in &self.touched[first_touch..] {
                if let Some((first, last)) = &mut self.spans[buffer.index()]
                    && *first <= start
                {
                    *last = self.now;
                }
            }
        }
    }
}
