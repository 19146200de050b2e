//! Timing in turns.

use std::time::{Duration, Instant};

use anfora_conformance::{Case, RunResult};
use anfora_core::Tensor;
use anfora_cpu::{Cpu, Options};
use anfora_program::{Device, Role, Storage};

/// A turn lasts at least this long, which hides the clock and lets a rival's idle threads go to sleep.
const TURN: Duration = Duration::from_millis(4);

/// Does a case's work on its arguments.
pub type Runner<'a> = Box<dyn FnMut(&mut [Tensor]) + 'a>;

pub struct Race {
    pub options: Options,
    pub seconds: f64,
    pub best: bool,
}

pub fn runner(case: &Case, options: Options) -> Runner<'static> {
    let mut executable = Cpu::new(options).load(case.program.clone()).expect("a valid program");
    let roles: Vec<Role> = case.program.arguments().map(|(_, role)| role).collect();
    Box::new(move |tensors| {
        let mut arguments = tensors.iter_mut().zip(&roles).map(|(tensor, &role)| tensor.argument(role));
        executable.run(&mut arguments).expect("a run without checks");
    })
}

impl Race {
    /// The seconds that each runner takes for one case. They must agree on its result.
    pub fn rivals<const N: usize>(&self, case: &Case, mut runners: [Runner; N]) -> [f64; N] {
        let outcomes = runners.each_mut().map(|runner| {
            let mut arguments = case.arguments.clone();
            runner(&mut arguments);
            RunResult { result: Ok(()), arguments }
        });
        outcomes.iter().for_each(|outcome| case.compare(outcome, &outcomes[0]).expect("rivals agree"));
        let mut arguments = case.arguments.clone();
        self.time(|at| runners[at](&mut arguments))
    }

    /// The seconds that `run` takes for each number below `N`.
    pub fn time<const N: usize>(&self, mut run: impl FnMut(usize)) -> [f64; N] {
        let (start, mut times) = (Instant::now(), [const { Vec::new() }; N]);
        while times[0].len() < 5 || start.elapsed().as_secs_f64() < self.seconds {
            for (at, times) in times.iter_mut().enumerate() {
                let (turn, mut calls) = (Instant::now(), Vec::new());
                while turn.elapsed() < TURN {
                    let call = Instant::now();
                    run(at);
                    calls.push(call.elapsed().as_secs_f64());
                }
                times.push(self.typical(calls));
            }
        }
        // The machine's speed drifts, so each rival is measured against the first in the same iteration.
        let first = self.typical(times[0].clone());
        times
            .each_ref()
            .map(|own| first * median(own.iter().zip(&times[0]).map(|(own, first)| own / first).collect()))
    }

    fn typical(&self, times: Vec<f64>) -> f64 {
        if self.best { times.into_iter().fold(f64::INFINITY, f64::min) } else { median(times) }
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
