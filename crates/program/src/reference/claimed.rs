//! The meaning of the steps that only some targets claim.

use anfora_core::{DType, Scalar, contiguous_strides, random_stream, uniform};

use super::{Machine, offsets};
use crate::{Attention, Conv, View};

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(total: &mut [f64], factor: f64, term: &[f64]) {
    total.iter_mut().zip(term).for_each(|(total, term)| *total += factor * term);
}

/// The coordinates of the point at this row-major position.
fn coordinates(position: usize, extents: &[usize]) -> Vec<usize> {
    let strides = contiguous_strides(extents);
    extents.iter().zip(strides).map(|(extent, stride)| position / stride as usize % extent).collect()
}

impl Machine<'_> {
    fn floats(&self, view: &View, extents: &[usize]) -> Vec<f64> {
        self.load(view, extents).into_iter().map(Scalar::as_f64).collect()
    }

    fn store(&mut self, view: &View, extents: &[usize], values: &[f64]) {
        offsets(view, extents).zip(values).for_each(|(at, &value)| self.set(view.buffer, at, value.into()));
    }

    /// Each row's scores, with the masks added.
    fn scores(&self, step: &Attention, query: &[f64], key: &[f64]) -> Vec<Vec<f64>> {
        let &Attention { group, queries, keys, width, .. } = step;
        let mask = step.mask.as_ref().map(|mask| {
            let is_bool = self.program.buffer(mask.buffer).dtype == DType::Bool;
            let added = |x: f64| if is_bool { x.ln() } else { x };
            self.floats(mask, &step.rows_by(&[keys])).into_iter().map(added).collect::<Vec<_>>()
        });
        let of_row = |(row, query): (usize, &[f64])| {
            let own_keys = key.chunks(width).skip(row / (group * queries) * keys).take(keys);
            let score = |(at, key): (usize, &[f64])| match step.causal && at > row % queries {
                true => f64::NEG_INFINITY,
                false => {
                    step.scale * dot(query, key) + mask.as_ref().map_or(0.0, |mask| mask[row * keys + at])
                }
            };
            own_keys.enumerate().map(score).collect()
        };
        query.chunks(width).enumerate().map(of_row).collect()
    }

    pub(super) fn attention(&mut self, step: &Attention) {
        let &Attention { group, queries, keys, width, value_width, .. } = step;
        let extents = [step.rows_by(&[width]), step.keys_by(width), step.keys_by(value_width)];
        let views = [&step.query, &step.key, &step.value];
        let [query, key, value] = [0, 1, 2].map(|at| self.floats(views[at], &extents[at]));
        let dropout = step
            .dropout
            .as_ref()
            .map(|dropout| (random_stream(self.load(&dropout.key, &[])[0].as_i64(), dropout.site), dropout));
        let kept = |position: usize| match dropout {
            Some((stream, dropout)) if uniform(stream, position as u32) < dropout.ratio as f32 => 0.0,
            Some((_, dropout)) => dropout.scale(),
            None => 1.0,
        };
        let of_output = step.rows_by(&[value_width]);
        let dy = step.gradients.as_ref().map(|gradients| self.floats(&gradients.output, &of_output));
        let [mut d_query, mut d_key, mut d_value] = [&query, &key, &value].map(|x| vec![0.0; x.len()]);
        let (mut output, mut log_sum_exp) = (Vec::new(), [Vec::new(), Vec::new()]);

        for (row, scores) in self.scores(step, &query, &key).into_iter().enumerate() {
            let is_zero = step.zero_if_masked && scores.iter().all(|&score| score == f64::NEG_INFINITY);
            let largest =
                if is_zero { 0.0 } else { scores.iter().copied().fold(f64::NEG_INFINITY, f64::max) };
            let rest = if is_zero {
                0.0
            } else {
                scores.iter().map(|score| (score - largest).exp()).sum::<f64>().ln()
            };
            let of_key = |at: usize, width: usize| {
                let start = (row / (group * queries) * keys + at) * width;
                start..start + width
            };
            let probabilities = scores.iter().map(|score| (score - largest - rest).exp()).enumerate();
            let mut y = vec![0.0; value_width];
            for (at, probability) in probabilities.clone() {
                add_scaled(&mut y, probability * kept(row * keys + at), &value[of_key(at, value_width)]);
            }
            if let Some(dy) = dy.as_ref().map(|dy| &dy[row * value_width..][..value_width]) {
                let own = row * width..(row + 1) * width;
                for (at, probability) in probabilities {
                    let (kept, values) = (kept(row * keys + at), of_key(at, value_width));
                    let slope =
                        step.scale * probability * (kept * dot(dy, &value[values.clone()]) - dot(dy, &y));
                    add_scaled(&mut d_value[values], probability * kept, dy);
                    add_scaled(&mut d_key[of_key(at, width)], slope, &query[own.clone()]);
                    add_scaled(&mut d_query[own.clone()], slope, &key[of_key(at, width)]);
                }
            }
            output.extend(y);
            log_sum_exp[0].push(largest);
            log_sum_exp[1].push(rest);
        }
        if let Some(gradients) = &step.gradients {
            self.store(&gradients.query, &extents[0], &d_query);
            self.store(&gradients.key, &extents[1], &d_key);
            self.store(&gradients.value, &extents[2], &d_value);
        } else {
            self.store(&step.output, &of_output, &output);
            for (view, term) in step.log_sum_exp.iter().zip(log_sum_exp) {
                self.store(view, &step.rows_by(&[]), &term);
            }
        }
    }

    /// A convolution and its gradients visit the same triples of elements, and differ in which gets the
    /// product of the other two.
    pub(super) fn conv(&mut self, step: &Conv) {
        let (views, extents, result) =
            ([&step.x, &step.weight, &step.y], step.extents(), step.result_position());
        let mut arrays = [0, 1, 2].map(|at| self.floats(views[at], &extents[at]));
        arrays[result].fill(0.0);
        // Padding is multiplied like any zero, so a filter that is not finite shows there too.
        let padding = arrays[0].len();
        arrays[0].push(0.0);
        let (filter, x_strides) = (&extents[1][2..], contiguous_strides(&extents[0]));
        let filter_len: usize = filter.iter().product();
        for y in 0..arrays[2].len() {
            let point = coordinates(y, &extents[2]);
            for tap in 0..filter_len {
                let offset = coordinates(tap, filter);
                let spatial =
                    step.axes.iter().zip(point[3..].iter().zip(&offset[1..])).map(|(axis, (at, tap))| {
                        (at * axis.stride + tap * axis.dilation)
                            .checked_add_signed(-axis.pad)
                            .filter(|&at| at < axis.input)
                    });
                let source = [point[0], point[1], offset[0]].map(Some).into_iter().chain(spatial);
                let x = source
                    .zip(&x_strides)
                    .map(|(at, &stride)| Some(at? * stride as usize))
                    .sum::<Option<usize>>()
                    .unwrap_or(padding);
                let triple = [x, (point[1] * step.outputs + point[2]) * filter_len + tap, y];
                let [a, b] = [1, 2].map(|after| (result + after) % 3).map(|at| arrays[at][triple[at]]);
                arrays[result][triple[result]] += a * b;
            }
        }
        arrays[0].truncate(padding);
        self.store(views[result], &extents[result], &arrays[result]);
    }
}
