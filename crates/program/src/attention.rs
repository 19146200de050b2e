//! Attention as one step, so that a back end need never hold all its scores.

use crate::{StepOperand, View};

/// `dropout(softmax(scale · query @ keyᵀ + mask)) @ value`, or its gradients.
///
/// Below, *rows* are the axes `batch..., group, queries`. All floats have one type, but the log-sum-exp of half
/// floats is `F32`, and so may their mask be. No extent is zero, and nothing that is written overlaps another operand.
/// A back end may leave out the keys that are hidden, so an infinity or a NaN in one need not reach the results.
/// In half floats, it may round the probabilities and their gradient.
#[derive(Clone, Debug)]
pub struct Attention {
    pub batch: Vec<usize>,
    /// The heads of queries that share one head of keys and values.
    pub group: usize,
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    pub value_width: usize,
    pub scale: f64,
    /// Whether query `i` sees only the keys up to `i`.
    pub causal: bool,
    /// Whether a query that sees no key gives zeros. Otherwise it gives NaN.
    pub zero_if_masked: bool,
    /// Axes: the rows, `width`.
    pub query: View,
    /// Axes: the batch, `keys`, `width`.
    pub key: View,
    /// Axes: the batch, `keys`, `value_width`.
    pub value: View,
    /// Axes: the rows, `keys`. A float is added to the score, and a false `Bool` hides the key.
    pub mask: Option<View>,
    pub dropout: Option<Dropout>,
    /// Axes: the rows, `value_width`. The forward pass writes it, and the backward pass reads it.
    pub output: View,
    /// Likewise, each row's log-sum-exp, in two terms: its largest score, and the rest. A mask such as -1e9
    /// would round the rest away in a sum. A row that gives zeros has zeros. With no `mask`, a back end may split it otherwise.
    pub log_sum_exp: [View; 2],
    /// Present in the backward pass.
    pub gradients: Option<AttentionGradients>,
}

/// Drops the probabilities whose [`anfora_core::uniform`] number, by row-major position, is below `ratio`.
#[derive(Clone, Debug, PartialEq)]
pub struct Dropout {
    /// One `I64`, a view with no axes.
    pub key: View,
    pub site: i64,
    pub ratio: f64,
}

impl Dropout {
    /// The factor for the probabilities that are not dropped.
    pub fn scale(&self) -> f64 {
        if self.ratio < 1.0 { 1.0 / (1.0 - self.ratio) } else { 0.0 }
    }
}

/// Each has the axes of its namesake. The first is read, and the others are written.
#[derive(Clone, Debug)]
pub struct AttentionGradients {
    pub output: View,
    pub query: View,
    pub key: View,
    pub value: View,
}

impl Attention {
    /// The extents of the rows, and then `last`.
    pub fn rows_by(&self, last: &[usize]) -> Vec<usize> {
        [&self.batch[..], &[self.group, self.queries], last].concat()
    }

    /// The extents of the keys or values.
    pub fn keys_by(&self, width: usize) -> Vec<usize> {
        [&self.batch[..], &[self.keys, width]].concat()
    }

    /// In the order of [`views_mut`](Self::views_mut).
    pub fn operands(&self) -> Vec<StepOperand<'_>> {
        let (is_forward, gradients) = (self.gradients.is_none(), self.gradients.as_ref());
        let inputs = [self.rows_by(&[self.width]), self.keys_by(self.width), self.keys_by(self.value_width)];
        let output = self.rows_by(&[self.value_width]);
        let read = |view, extents| StepOperand { view, extents, is_written: false };
        let written = |view, extents| StepOperand { view, extents, is_written: true };
        let saved = |view, extents| StepOperand { view, extents, is_written: is_forward };

        let mut all: Vec<_> = [&self.query, &self.key, &self.value]
            .into_iter()
            .zip(inputs.clone())
            .map(|(x, e)| read(x, e))
            .collect();
        all.extend(self.mask.as_ref().map(|mask| read(mask, self.rows_by(&[self.keys]))));
        all.extend(self.dropout.as_ref().map(|dropout| read(&dropout.key, Vec::new())));
        all.push(saved(&self.output, output.clone()));
        all.extend(self.log_sum_exp.iter().map(|term| saved(term, self.rows_by(&[]))));
        if let Some(AttentionGradients { output: dy, query, key, value }) = gradients {
            all.push(read(dy, output));
            all.extend([query, key, value].into_iter().zip(inputs).map(|(x, extents)| written(x, extents)));
        }
        all
    }

    /// One of the results that have the step's own type.
    pub fn result(&self) -> &View {
        self.gradients.as_ref().map_or(&self.output, |it| &it.query)
    }

    /// The inputs that it multiplies. They may be half floats where the results are `F32`.
    pub fn multiplied(&self) -> impl Iterator<Item = &View> {
        let of_backward = self.gradients.iter().flat_map(|it| [&it.output, &self.output]);
        [&self.query, &self.key, &self.value].into_iter().chain(of_backward)
    }

    /// The views read, and then those written.
    pub fn views_mut(&mut self) -> Vec<&mut View> {
        let mut all = vec![&mut self.query, &mut self.key, &mut self.value];
        all.extend(self.mask.iter_mut().chain(self.dropout.as_mut().map(|dropout| &mut dropout.key)));
        all.extend([&mut self.output].into_iter().chain(&mut self.log_sum_exp));
        if let Some(AttentionGradients { output, query, key, value }) = &mut self.gradients {
            all.extend([output, query, key, value]);
        }
        all
    }

    /// The multiplications and additions of its matmuls, less those that a causal mask hides.
    pub fn operations(&self) -> f64 {
        let (queries, keys, square) =
            (self.queries as f64, self.keys as f64, self.queries.min(self.keys) as f64);
        let scores = if self.causal {
            square * (square + 1.0) / 2.0 + (queries - square) * keys
        } else {
            queries * keys
        };
        let heads = self.batch.iter().map(|&extent| extent as f64).product::<f64>() * self.group as f64;
        let [by_width, by_value_width] = if self.gradients.is_some() { [3, 2] } else { [1, 1] };
        2.0 * heads * scores * (by_width * self.width + by_value_width * self.value_width) as f64
    }
}
