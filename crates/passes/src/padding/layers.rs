//! The composites that stay whole, as a target may claim them or has a faster form of them.

use anfora_ir::{DType, Dim, Op, Reduction, Val, ops};

use super::Padder;
use super::layout::{Padded, resized};

impl<'g> Padder<'g> {
    pub fn layer(&mut self, old: Val<'g>, inputs: &[Padded<'g>]) -> Option<Padded<'g>> {
        let data = old.data();
        let inputs: Vec<_> = inputs.iter().map(|x| self.all_dense(x)).collect();
        let varies_past_rows = |x: &Padded<'g>| (1..x.axes.len()).any(|axis| x.varies(axis));
        let operands = match &data.op {
            op if !op.symbols().is_empty() => return None,
            Op::FusedAttention(op) => self.attention(op, &inputs)?,
            Op::FusedAttentionGrad(op) => self.attention(&op.forward(), &inputs)?,
            Op::Conv(_) | Op::SumPool(_) | Op::MaxPool(_) => self.sliding(&data.op, &inputs, None)?,
            Op::ConvGrad(op) => self.sliding(&op.forward().into(), &inputs[..2], inputs.get(2))?,
            Op::MaxPoolGrad(ops::MaxPoolGrad { sizes, strides, dilations, pads }) => {
                let [sizes, strides, dilations] = [sizes, strides, dilations].map(Vec::clone);
                let forward = ops::MaxPool { sizes, strides, dilations, pads: pads.clone() };
                self.sliding(&forward.into(), &inputs[..1], inputs.get(1))?
            }
            Op::GroupedMatMul(_) | Op::GroupedMatMulGrad(_) if !inputs.iter().any(varies_past_rows) => {
                inputs.iter().map(|x| self.cleared(x).val).collect()
            }
            _ => return None,
        };
        Some(self.typed(self.b.apply_exact(data.op.clone(), &operands), &data.ty))
    }

    /// Beyond the end of a spatial axis lies what the operator would pad it with.
    fn sliding(
        &mut self,
        forward: &Op,
        inputs: &[Padded<'g>],
        dy: Option<&Padded<'g>>,
    ) -> Option<Vec<Val<'g>>> {
        let (x, rank) = (&inputs[0], inputs[0].axes.len());
        if x.varies(1) || inputs[1..].iter().any(|weight| (0..rank).any(|axis| weight.varies(axis))) {
            return None;
        }
        let how = if let Op::MaxPool(_) = forward { Reduction::Max } else { Reduction::Sum };
        let filled =
            self.filled(x, if dy.is_some() { 0..rank } else { 2..rank }, how.identity(x.val.dtype()));
        let mut operands: Vec<_> = [&filled].into_iter().chain(&inputs[1..]).map(|x| x.val).collect();
        if let Some(dy) = dy {
            let y = self.b.apply_exact(forward.clone(), &operands).tensor_type().sizes()?;
            operands.push(
                y.into_iter().enumerate().fold(self.cleared(dy).val, |dy, (at, size)| resized(dy, at, size)),
            );
        }
        Some(operands)
    }

    /// The mask hides the dead keys. A dead query adds nothing to a gradient, as its own is zero.
    fn attention(&mut self, op: &ops::FusedAttention, inputs: &[Padded<'g>]) -> Option<Vec<Val<'g>>> {
        let (query, rank) = (&inputs[0], inputs[0].axes.len());
        let keys = inputs[1].dim(rank - 3);
        let scores = [&query.shape()[..rank - 1], std::slice::from_ref(&keys)].concat();
        // Dropout is keyed by the position of a score, and a softmax of no keys at all is not NaN.
        if op.ratio.0 != 0.0 && scores[1..].iter().any(|dim| dim.known().is_none())
            || !op.zero_if_masked && self.sizes.range(&keys)[0] < 1
            || query.varies(rank - 1)
            || inputs[2].varies(rank - 2)
        {
            return None;
        }
        let mut fitted = |x: &Padded<'g>, shape: &[Dim]| {
            let leading = shape.iter().enumerate();
            let x = leading.fold(x.clone(), |x, (axis, dim)| self.moved(&x, axis, std::slice::from_ref(dim)));
            self.cleared(&x).val
        };
        let of_keys = [&scores[..rank - 3], std::slice::from_ref(&keys)].concat();
        let [key, value] = [1, 2].map(|at| fitted(&inputs[at], &of_keys));
        let by_query: Vec<_> = inputs[5..].iter().map(|x| fitted(x, &scores[..rank - 1])).collect();
        let query = if by_query.is_empty() { query.val } else { fitted(query, &[]) };
        let mut mask = [inputs[3].clone()];
        let axes = self.unify(&mut mask, &scores, 0);
        let mask = self.cleared(&mask[0]).val;
        let mask = match self.live(&Padded::tensor(mask, axes), [rank - 1]) {
            Some(live) if mask.dtype() == DType::Bool => mask & live,
            Some(live) => live.select(mask, f64::NEG_INFINITY),
            None => mask,
        };
        Some([&[query, key, value, mask, inputs[4].val], &by_query[..]].concat())
    }
}
