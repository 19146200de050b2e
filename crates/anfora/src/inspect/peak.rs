//! The most that a device has been seen to do, against which each kernel is judged.

use std::time::Duration;

use anfora_program::{Destination, Device, Matmul, Place, Program, RunError, Step, View};

use crate::{DType, Tensor};

/// A matmul is doubled in size until it takes this long.
const ENOUGH: Duration = Duration::from_millis(2);
const RUNS: usize = 3;

/// The operations in a second of a large matmul, in the type in which the program's are quickest.
pub fn measure(device: &dyn Device, program: &Program) -> Result<f64, RunError> {
    let target = device.target();
    let is_used = |dtype: DType| program.buffers.iter().any(|buffer| buffer.dtype == dtype);
    let quicker = target.matrix.iter().filter(|unit| unit.speed > 1 && is_used(unit.operand));
    let dtype = quicker.max_by_key(|unit| unit.speed).map_or(DType::F32, |unit| unit.operand);
    let mut best = 0.0_f64;
    for side in [384, 768, 1536, 3072, 6144] {
        let mut executable = device.load(square_matmul(dtype, side)?)?;
        let times = (0..RUNS).map(|_| Ok(executable.profile(&mut std::iter::empty())?.into_iter().sum()));
        let least: Duration =
            times.collect::<Result<Vec<_>, RunError>>()?.into_iter().min().unwrap_or(ENOUGH);
        best = best.max(2.0 * (side as f64).powi(3) / least.as_secs_f64());
        if least >= ENOUGH {
            break;
        }
    }
    Ok(best)
}

fn square_matmul(dtype: DType, side: usize) -> Result<Program, RunError> {
    let (len, mut program) = (side * side, Program::default());
    let zeros =
        Tensor::zeros(dtype, &[len]).map_err(|_| RunError::OutOfMemory { bytes: len * dtype.size() })?;
    let mut matrix = |dtype, place| View {
        buffer: program.add_buffer(dtype, len, place),
        offset: 0,
        strides: vec![side as isize, 1],
    };
    let (a, sums) = (matrix(dtype, Place::Constant(zeros)), matrix(DType::F32, Place::Arena(0)));
    let (b, destination) = (a.clone(), Destination::Store(sums));
    let matmul = Matmul {
        batch: Vec::new(),
        m: side,
        n: side,
        k: side,
        a,
        b,
        ragged: None,
        precision: DType::F32,
        accumulator: DType::F32,
        destination,
    };
    Ok(Program { steps: vec![Step::Matmul(matmul)], arena_bytes: 4 * len, ..program })
}
