//! What a library does with the description of an attention.

use anfora_core::{DType, Scalar};

use super::libraries::element;
use crate::lower::PlainAttention;

type Matrix = Vec<Vec<f64>>;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_multiple(sums: &mut [f64], factor: f64, row: &[f64]) {
    sums.iter_mut().zip(row).for_each(|(sum, x)| *sum += factor * x);
}

/// After the arrays comes the log-sum-exp, or the largest scores and the sums of exponentials.
///
/// # Safety
/// The pointers must be valid for these.
pub unsafe fn attend(attention: &PlainAttention, pointers: &[u64]) {
    let (arrays, scale) = (attention.arrays(), f64::from(attention.scale()));
    let is_aligned = |[outer @ .., last]: [usize; 4]| last == 1 && outer.iter().all(|stride| stride % 8 == 0);
    assert!(arrays.iter().all(|&(_, strides)| is_aligned(strides)), "a stride is not aligned");
    let describe = |array: usize| match arrays.get(array) {
        Some(&layout) => (attention.dtype, layout),
        None => (DType::F32, attention.per_query()),
    };
    let place = |array: usize, index: [usize; 4]| {
        let (dtype, (_, strides)) = describe(array);
        // SAFETY: the caller's promise.
        (dtype, unsafe {
            element(pointers[array], dtype, index.iter().zip(strides).map(|(at, by)| at * by).sum())
        })
    };
    let ([batch, heads, ..], [_, key_heads, ..]) = (arrays[0].0, arrays[1].0);
    for (item, shared) in (0..batch * key_heads).map(|at| (at / key_heads, at % key_heads)) {
        let read = |array: usize, head: usize| -> Matrix {
            let (_, ([.., rows, columns], _)) = describe(array);
            let one = |(dtype, bytes): (DType, &mut [u8])| Scalar::read(dtype, bytes).as_f64();
            let line =
                |row| (0..columns).map(|column| one(place(array, [item, head, row, column]))).collect();
            (0..rows).map(line).collect()
        };
        let write = |array: usize, head: usize, row: usize, values: &[f64]| {
            for (column, &x) in values.iter().enumerate() {
                let (dtype, bytes) = place(array, [item, head, row, column]);
                Scalar::Float(x).write(dtype, bytes);
            }
        };
        let (keys, values) = (read(1, shared), read(2, shared));
        let [mut key_sums, mut value_sums] =
            [&keys, &values].map(|like| vec![vec![0.0; like[0].len()]; like.len()]);
        for head in shared * heads / key_heads..(shared + 1) * heads / key_heads {
            let saved = attention.is_backward.then(|| [3, 4, 8].map(|array| read(array, head)));
            for (row, query) in read(0, head).iter().enumerate() {
                let visible = keys.iter().take(if attention.causal { row + 1 } else { keys.len() });
                let scores = Vec::from_iter(visible.map(|key| dot(key, query) * scale));
                if let Some([outputs, seeds, log_sum_exp]) = &saved {
                    let (mut sums, mean) = (vec![0.0; query.len()], dot(&outputs[row], &seeds[row]));
                    for (at, score) in scores.iter().enumerate() {
                        let weight = (score - log_sum_exp[row][0]).exp();
                        let of_product = scale * weight * (dot(&values[at], &seeds[row]) - mean);
                        add_multiple(&mut sums, of_product, &keys[at]);
                        add_multiple(&mut key_sums[at], of_product, query);
                        add_multiple(&mut value_sums[at], weight, &seeds[row]);
                    }
                    write(5, head, row, &sums);
                    continue;
                }
                let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
                let weights = scores.iter().map(|score| (score - largest).exp());
                let (mut sums, sum) = (vec![0.0; values[0].len()], weights.clone().sum::<f64>());
                weights.zip(&values).for_each(|(weight, value)| add_multiple(&mut sums, weight / sum, value));
                write(3, head, row, &sums);
                let statistics =
                    if pointers.len() == 6 { &[largest, sum][..] } else { &[largest + sum.ln()] };
                statistics.iter().zip(4..).for_each(|(&x, array)| write(array, head, row, &[x]));
            }
        }
        for (sums, array) in [key_sums, value_sums].iter().zip(6..).filter(|_| attention.is_backward) {
            sums.iter().enumerate().for_each(|(row, sums)| write(array, shared, row, sums));
        }
    }
}
