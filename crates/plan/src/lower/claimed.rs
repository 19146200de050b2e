//! The operators that a target has claimed, and that legalization has therefore left whole.

use anfora_core::DType;
use anfora_ir::ops::{self, FusedAttention};
use anfora_ir::{Error, Op, Val};
use anfora_program::{
    Attention, AttentionGradients, BufferId, Conv, ConvAxis, ConvResult, Dropout, Step, View,
};

use super::arrays::Arrays;
use super::primitive::unwidened;
use super::{LoweredValue, Lowerer, sizes};
use crate::emit::view;
use crate::graph::{Array, Kind};
use crate::layout::Layout;

/// A step under construction. Until it is emitted, its views name nodes in place of buffers.
struct ClaimedStep<'a> {
    arrays: &'a mut Arrays,
    operands: Vec<Array>,
    results: Vec<Array>,
}

impl ClaimedStep<'_> {
    fn read(&mut self, x: &Array, change: impl FnOnce(&Layout) -> Layout) -> View {
        let x = self.arrays.in_memory(x);
        self.operands.push(x.clone());
        view(BufferId(x.node as u32), &change(&x.layout))
    }

    /// A new array, whose axes lie in memory in `order`.
    fn write(
        &mut self,
        dtype: DType,
        shape: &[usize],
        order: &[usize],
        change: impl FnOnce(&Layout) -> Layout,
    ) -> View {
        let stored: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        let (node, layout) = (self.arrays.target(dtype, &stored), Layout::dense(shape, order));
        let view = view(BufferId(node as u32), &change(&layout));
        self.results.push(Array { node, layout });
        view
    }

    fn finish(self, step: Step) -> Vec<LoweredValue> {
        let Self { arrays, operands, results } = self;
        arrays.graph.claimed.push(step);
        let node = arrays.push(Kind::Claimed(arrays.graph.claimed.len() - 1), operands, DType::Bool, &[]);
        let done = arrays.graph.whole(node);
        let finished =
            |x: Array| Array { node: arrays.push_into(x.node, Kind::Join, vec![done.clone()]).node, ..x };
        results.into_iter().map(finished).map(LoweredValue::Array).collect()
    }
}

impl<'g> Lowerer<'g> {
    /// `None` for an operator that no target claims.
    pub(super) fn claimed(&mut self, val: Val<'g>, inputs: &[Array]) -> Result<Option<LoweredValue>, Error> {
        let operands = val.inputs();
        Ok(Some(match &val.data().op {
            Op::FusedAttention(op) => self.attention(op, operands[3], inputs),
            Op::FusedAttentionGrad(op) => self.attention(&op.forward(), operands[3], inputs),
            Op::Conv(op) => {
                let shape = sizes(&val.tensor_type()).map_err(|why| self.fail(why))?;
                self.conv(op, ConvResult::Y, inputs, &shape)
            }
            Op::ConvGrad(op) => LoweredValue::Tuple(Vec::from(
                [ConvResult::InputGradient, ConvResult::WeightGradient]
                    .map(|result| self.conv(&op.forward(), result, inputs, inputs[2].shape())),
            )),
            Op::SoftmaxGradExt(op) => {
                self.row_kernel(val, inputs, |axis| op.axes.iter().any(|it| it.index() == axis))?
            }
            Op::LayerNormXBackprop(op) => self.row_kernel(val, inputs, |axis| axis >= op.axis.index())?,
            Op::LayerNormBetaGammaBackprop(_) => {
                let stored: Vec<_> = operands.iter().map(|x| x.materialized()).collect();
                self.graph_kernel(&val.data().op, &stored)?
            }
            _ => return Ok(None),
        }))
    }

    fn step_builder(&mut self) -> ClaimedStep<'_> {
        ClaimedStep { arrays: &mut self.arrays, operands: Vec::new(), results: Vec::new() }
    }

    /// The backward pass has four more operands.
    fn attention(&mut self, op: &FusedAttention, mask: Val<'g>, inputs: &[Array]) -> LoweredValue {
        let mut multiplied = inputs.to_vec();
        for at in [0, 1, 2, 5, 6].into_iter().filter(|&at| at < inputs.len()) {
            multiplied[at] = unwidened(&self.arrays, &inputs[at], self.target);
        }
        let dtype = self.arrays.dtype(&inputs[0]);
        let (mut step, whole) = (self.step_builder(), Layout::clone);
        let (query, value, rank) = (&inputs[0], &inputs[2], inputs[0].shape().len());
        let (batch, rows) = (&query.shape()[..rank - 3], &query.shape()[..rank - 1]);
        let (width, keys, value_width) =
            (query.shape()[rank - 1], value.shape()[rank - 3], value.shape()[rank - 2]);
        let rows_by = |last: usize| [rows, &[last]].concat();
        let per_row = |layout: &Layout| layout.splice(rank - 1..rank, []);
        let (output, log_sum_exp, gradients) = match &inputs[5..] {
            [_, _, largest, rest] => {
                let like = |x: &Array| step.write(dtype, x.shape(), &x.layout.memory_order(), whole);
                let [query, key, value] = [query, &inputs[1], value].map(like);
                let gradients =
                    AttentionGradients { output: step.read(&multiplied[5], whole), query, key, value };
                (
                    step.read(&multiplied[6], whole),
                    [largest, rest].map(|term| step.read(term, per_row)),
                    Some(gradients),
                )
            }
            _ => {
                let output = step.write(dtype, &rows_by(value_width), &query.layout.memory_order(), whole);
                let term =
                    |()| step.write(dtype.computed_as(), &rows_by(1), &Vec::from_iter(0..rank), per_row);
                (output, [(); 2].map(term), None)
            }
        };
        let attention = Attention {
            batch: batch.to_vec(),
            group: rows[rank - 3],
            queries: rows[rank - 2],
            keys,
            width,
            value_width,
            scale: op.scale.map_or((width as f64).sqrt().recip(), |scale| scale.0),
            causal: op.causal,
            zero_if_masked: op.zero_if_masked,
            query: step.read(&multiplied[0], whole),
            key: step.read(&multiplied[1], whole),
            value: step.read(&multiplied[2], whole),
            mask: (!ops::hides_nothing(mask)).then(|| {
                // A mask that is broadcast stays so, even if it has to be computed.
                let distinct = inputs[3].view(Layout::without_repeats);
                step.read(&distinct, |layout| layout.broadcast(&rows_by(keys)))
            }),
            dropout: (op.ratio.0 != 0.0).then(|| Dropout {
                key: step.read(&inputs[4], whole),
                site: op.site,
                ratio: op.ratio.0,
            }),
            output,
            log_sum_exp,
            gradients,
        };
        LoweredValue::Tuple(step.finish(Step::Attention(Box::new(attention))))
    }

    /// `inputs` are `x`, the weight, and for a gradient `dy`.
    fn conv(
        &mut self,
        op: &ops::Conv,
        result: ConvResult,
        inputs: &[Array],
        y_shape: &[usize],
    ) -> LoweredValue {
        let (x, weight, dtype) = (&inputs[0], &inputs[1], self.arrays.dtype(&inputs[0]));
        let mut order = Vec::from_iter(0..y_shape.len());
        order[1..].rotate_left(usize::from(self.target.conv_layout(dtype) == Some(true)));
        let mut step = self.step_builder();
        let grouped = |axis: usize| {
            move |layout: &Layout| {
                let (size, stride) = (layout.shape[axis] / op.groups, layout.strides[axis]);
                layout.splice(axis..axis + 1, [(op.groups, size as isize * stride), (size, stride)])
            }
        };
        let mut operand = |role: ConvResult, at: usize, axis: usize| match role {
            _ if role != result => {
                let dense = step.arrays.dense_in_order(&inputs[at], &order);
                step.read(&dense, grouped(axis))
            }
            ConvResult::Y => step.write(dtype, y_shape, &order, grouped(axis)),
            _ => step.write(dtype, inputs[at].shape(), &order, grouped(axis)),
        };
        let axis = |at: usize| ConvAxis {
            input: x.shape()[2 + at],
            taps: weight.shape()[2 + at],
            output: y_shape[2 + at],
            stride: op.strides.get(at).copied().unwrap_or(1),
            dilation: op.dilations.get(at).copied().unwrap_or(1),
            pad: op.pads.get(at).and_then(|pad| pad.known()).unwrap_or(0) as isize,
        };
        let conv = Conv {
            result,
            batch: x.shape()[0],
            groups: op.groups,
            inputs: weight.shape()[1],
            outputs: weight.shape()[0] / op.groups,
            axes: (0..y_shape.len() - 2).map(axis).collect(),
            x: operand(ConvResult::InputGradient, 0, 1),
            weight: operand(ConvResult::WeightGradient, 1, 0),
            y: operand(ConvResult::Y, 2, 1),
        };
        step.finish(Step::Conv(Box::new(conv))).swap_remove(0)
    }

    /// Lowers an operator's definition as the body of its kernel.
    fn graph_kernel(&mut self, op: &Op, operands: &[Val<'g>]) -> Result<LoweredValue, Error> {
        let was_inside = std::mem::replace(&mut self.is_in_kernel, true);
        let body = self.body(op, operands);
        self.is_in_kernel = was_inside;
        body?.ok_or_else(|| self.fail("a claimed kernel has no definition"))
    }

    /// A reduction shares a kernel with its users only if its axes are the innermost that the kernel visits.
    /// Left to itself, fusion visits points in the order of memory.
    fn row_kernel(
        &mut self,
        val: Val<'g>,
        inputs: &[Array],
        is_reduced: impl Fn(usize) -> bool,
    ) -> Result<LoweredValue, Error> {
        let in_memory = self.arrays.memory_order(&inputs[..1]);
        let mut order = in_memory.clone();
        order.sort_by_key(|&axis| is_reduced(axis));
        let is_moved = (order.iter().filter(|&&axis| inputs[0].shape()[axis] > 1))
            .ne(in_memory.iter().filter(|&&axis| inputs[0].shape()[axis] > 1));
        self.arrays.visiting_order = Some(order);
        let results = self.graph_kernel(&val.data().op, &val.inputs());
        self.arrays.visiting_order = None;
        Ok(results?.map(&mut |x| match is_moved && x.shape().len() == in_memory.len() {
            true => self.arrays.stored_in_order(&x, &in_memory),
            false => x,
        }))
    }
}
