//! What cuBLASLt and cuDNN do with the descriptions that they are given.

use anfora_core::{DType, Scalar};
use anfora_program::ConvResult;

use crate::lower::{BlasGemm, BlasMatrix, DenseConv, DnnCall};

pub const DNN_WORKSPACE_BYTES: usize = 1000;

/// # Safety
/// The element must be valid, and have no other user.
pub unsafe fn element<'a>(start: u64, dtype: DType, at: usize) -> &'a mut [u8] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut((start as *mut u8).add(at * dtype.size()), dtype.size()) }
}

/// # Safety
/// The pointers must be valid for the matrices.
pub unsafe fn multiply(gemm: BlasGemm, pointers: &[u64]) {
    let BlasGemm { dtype, result, has_bias, adds, batch, a, b, c, .. } = gemm;
    let shape = |m: BlasMatrix| if m.transposed { (m.columns, m.rows) } else { (m.rows, m.columns) };
    let depth = shape(a).1;
    assert_eq!((shape(a), shape(b)), ((c.rows, depth), (depth, c.columns)));
    assert!(
        !c.transposed
            && [dtype, dtype.computed_as()].contains(&result)
            && [a, b, c].iter().all(|m| m.leading >= m.rows)
    );
    assert!(pointers[3].is_multiple_of(256), "the workspace is not aligned");
    let of_matrix = |operand: usize, item: usize, row: usize, column: usize| {
        let (matrix, dtype) = [(a, dtype), (b, dtype), (c, result)][operand];
        let (row, column) = if matrix.transposed { (column, row) } else { (row, column) };
        // SAFETY: the caller's promise.
        unsafe {
            element(pointers[operand], dtype, item * matrix.batch_stride + column * matrix.leading + row)
        }
    };
    // SAFETY: the caller's promise.
    let of_bias = |row| unsafe { element(pointers[4], result, row) };
    let bias = |row| if has_bias { Scalar::read(result, of_bias(row)).as_f64() } else { 0.0 };
    for item in 0..batch {
        let get = |operand, row, column| Scalar::read(dtype, of_matrix(operand, item, row, column)).as_f64();
        let left: Vec<_> = (0..depth * c.rows).map(|at| get(0, at % c.rows, at / c.rows)).collect();
        for column in 0..c.columns {
            let old =
                |row| if adds { Scalar::read(result, of_matrix(2, item, row, column)).as_f64() } else { 0.0 };
            let mut sums: Vec<_> = (0..c.rows).map(|row| bias(row) + old(row)).collect();
            for (k, terms) in left.chunks_exact(c.rows).enumerate() {
                let factor = get(1, k, column);
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term * factor);
            }
            for (row, sum) in sums.into_iter().enumerate() {
                Scalar::Float(sum).write(result, of_matrix(2, item, row, column));
            }
        }
    }
}

/// # Safety
/// The pointers must be valid for the arrays and the workspace.
pub unsafe fn run_cudnn(call: &DnnCall, pointers: &[u64]) {
    assert!(pointers.iter().all(|pointer| pointer.is_multiple_of(16)), "an array is not aligned");
    // SAFETY: the caller's promise.
    unsafe {
        (pointers[pointers.len() - 1] as *mut u8).write_bytes(0xff, DNN_WORKSPACE_BYTES);
        match call {
            DnnCall::Conv(conv) => convolve(conv, pointers),
            DnnCall::Attention(attention) => {
                super::attention::attend(attention, &pointers[..pointers.len() - 1])
            }
        }
    }
}

/// # Safety
/// The pointers must be valid for the arrays.
unsafe fn convolve(conv: &DenseConv, pointers: &[u64]) {
    // SAFETY: the caller's promise.
    let of_array = |array: usize, at: usize| unsafe { element(pointers[array], conv.dtype, at) };
    let arrays = conv.arrays();
    let stride = |array: usize, axis: usize| arrays[array].1[axis] as usize;
    // The offsets in the three arrays of each spatial term.
    let mut terms = vec![[0; 3]];
    for (at, axis) in conv.axes().iter().enumerate() {
        let along = (0..axis.output * axis.taps).filter_map(|term| {
            let (output, tap) = (term / axis.taps, term % axis.taps);
            let input = (output * axis.stride + tap * axis.dilation).checked_add_signed(-axis.pad)?;
            (input < axis.input).then_some([input, tap, output])
        });
        let with = |step: [usize; 3]| {
            terms.iter().map(move |term| [0, 1, 2].map(|k| term[k] + step[k] * stride(k, 2 + at)))
        };
        terms = along.flat_map(with).collect();
    }
    let result = match conv.result {
        ConvResult::InputGradient => 0,
        ConvResult::WeightGradient => 1,
        ConvResult::Y => 2,
    };
    let mut values = [0, 1, 2].map(|array| {
        let read =
            |at| if array == result { 0.0 } else { Scalar::read(conv.dtype, of_array(array, at)).as_f64() };
        Vec::from_iter((0..arrays[array].0.iter().product()).map(read))
    });
    let (first, second) = ((result + 1) % 3, (result + 2) % 3);
    for item in 0..conv.batch {
        for output in 0..conv.groups * conv.outputs {
            for input in 0..conv.inputs {
                let places =
                    [(item, output / conv.outputs * conv.inputs + input), (output, input), (item, output)];
                let starts = [0, 1, 2].map(|k| places[k].0 * stride(k, 0) + places[k].1 * stride(k, 1));
                for term in &terms {
                    values[result][starts[result] + term[result]] += values[first]
                        [starts[first] + term[first]]
                        * values[second][starts[second] + term[second]];
                }
            }
        }
    }
    values[result]
        .iter()
        .enumerate()
        .for_each(|(at, &sum)| Scalar::Float(sum).write(conv.dtype, of_array(result, at)));
}
