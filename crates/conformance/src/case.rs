//! Running a case and judging the result.

use anfora_core::{DType, Tensor};
use anfora_program::{Device, Program, Role, RunError, Storage, reference};

/// A program with its arguments.
#[derive(Clone, Debug)]
pub struct Case {
    pub name: String,
    pub program: Program,
    pub arguments: Vec<Tensor>,
    /// A float may be off by a few roundings of its own size plus this one: the size of the terms
    /// that may have cancelled in it.
    pub scale: f64,
}

/// How a run ended, and the arguments after it.
#[derive(Clone, Debug, PartialEq)]
pub struct RunResult {
    pub result: Result<(), RunError>,
    pub arguments: Vec<Tensor>,
}

/// The error allowed, relative to a value's size plus the case's scale.
fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 8e-3,
        DType::F16 => 1e-3,
        DType::F32 => 2e-6,
        _ => 1e-13,
    }
}

impl Case {
    pub fn expected(&self) -> RunResult {
        let mut arguments = self.arguments.clone();
        RunResult { result: reference::run(&self.program, &mut arguments), arguments }
    }

    /// Loads the program and runs it twice on fresh arguments: both runs must give the same bits.
    pub fn run(&self, device: &dyn Device) -> Result<RunResult, String> {
        let failed = |error: RunError| format!("{}: {error}", self.name);
        let mut executable = device.load(self.program.clone()).map_err(failed)?;
        let mut once = || {
            let mut held: Vec<(Box<dyn Storage>, Role)> = Vec::new();
            for ((_, role), tensor) in self.program.arguments().zip(self.arguments.iter().cloned()) {
                let on_host = matches!(role, Role::Input | Role::Output);
                held.push((if on_host { Box::new(tensor) } else { device.store(tensor)? }, role));
            }
            let result = executable.run(&mut held.iter_mut().map(|(storage, role)| storage.argument(*role)));
            let arguments = held.iter().map(|(storage, _)| storage.to_tensor()).collect::<Result<_, _>>()?;
            Ok(RunResult { result, arguments })
        };
        let (first, second) = (once().map_err(failed)?, once().map_err(failed)?);
        if first == second { Ok(first) } else { Err(format!("{}: two runs differ", self.name)) }
    }

    /// Names the first difference that rounding does not explain.
    pub fn compare(&self, found: &RunResult, expected: &RunResult) -> Result<(), String> {
        let name = &self.name;
        if found.result != expected.result {
            return Err(format!("{name}: ended with {:?}, not {:?}", found.result, expected.result));
        }
        let failed = found.result.is_err();
        let pairs = found.arguments.iter().zip(&expected.arguments);
        for ((id, role), (found, expected)) in self.program.arguments().zip(pairs) {
            if found == expected || role == Role::Output && failed {
                continue;
            }
            let dtype = found.dtype();
            for (at, (got, want)) in found.scalars().zip(expected.scalars()).enumerate() {
                let (x, y) = (got.as_f64(), want.as_f64());
                // A back end may flush what is too small to be a normal f32.
                let allowed = tolerance(dtype) * (y.abs() + self.scale) + f64::from(f32::MIN_POSITIVE);
                let close = y.is_finite() && (x - y).abs() <= allowed || x.is_nan() && y.is_nan();
                if got != want && !(dtype.is_float() && close) {
                    return Err(format!("{name}: element {at} of b{} is {got}, not {want}", id.0));
                }
            }
        }
        Ok(())
    }

    pub fn check(&self, device: &dyn Device) -> Result<(), String> {
        self.compare(&self.run(device)?, &self.expected())
    }
}
