//! Attention as models write it, and the fused forward and backward forms that a target may claim.

use super::{Dropout, Softmax};
use crate::error::ensure;
use crate::operator::{operator, tensors};
use crate::{
    Axis, Backward, Builder, DType, Dim, Gradients, Operator, Real, TensorType, Type, Val, broadcast_shapes,
};

operator! {
    /// `softmax(scale · query @ keyᵀ + mask) @ value`. A `bool` mask hides the keys where it is false.
    Attention = "attention"("query, key, value, mask?") {
        /// By default, one over the root of the queries' width.
        scale: Option<Real> = None,
        /// Whether query `i` sees only the keys up to `i`.
        causal: bool = false,
        /// Whether a query that sees no key gives zeros and not NaN.
        zero_if_masked: bool = true,
    }
}

impl Attention {
    fn scores<'g>(&self, query: Val<'g>, key: Val<'g>, mask: Option<Val<'g>>) -> Val<'g> {
        let (b, query, key, mask) = (query.builder(), query.widened(), key.widened(), mask.map(Val::widened));
        let scale = match self.scale {
            Some(Real(scale)) => b.scalar(query.dtype(), scale),
            None => b.size(query.dtype(), &query.dim(-1)).rsqrt(),
        };
        let (mut scores, hidden) =
            (query.matmul(key.t()) * scale, b.scalar(query.dtype(), f64::NEG_INFINITY));
        if let Some(mask) = mask {
            scores = scores + if mask.dtype() == DType::Bool { mask.select(0, hidden) } else { mask };
        }
        if self.causal {
            let visible = scores.coordinates(-1, DType::I32).at_most(scores.coordinates(-2, DType::I32));
            scores = scores + visible.select(0, hidden);
        }
        scores
    }

    /// The weights of the values: the softmax of the masked scores. Those of half floats are `f32`.
    pub fn probabilities<'g>(&self, query: Val<'g>, key: Val<'g>, mask: Option<Val<'g>>) -> Val<'g> {
        self.scores(query, key, mask).apply(Softmax { axis: Axis::LAST, zero_if_masked: self.zero_if_masked })
    }

    /// This attention on `inputs`, with a dropout of its probabilities if one is given, with its key.
    pub fn with_dropout<'g>(&self, inputs: &[Val<'g>], dropout: Option<(&Dropout, Val<'g>)>) -> Val<'g> {
        let (b, mask) = (inputs[0].builder(), inputs.get(3).copied());
        // Written out, it checks the operands and broadcasts them.
        let probabilities = self.probabilities(inputs[0], inputs[1], mask);
        let dropped = dropout.map_or(probabilities, |(op, key)| b.apply(op.clone(), &[probabilities, key]));
        let plain = dropped.matmul(inputs[2].widened()).cast(inputs[2].dtype());
        let (scores, shape) = (probabilities.shape(), plain.shape());
        let are_matrices = inputs[..3].iter().all(|x| x.rank() >= 2) && inputs[0].dtype().is_float();
        // Where the values or the mask add heads or keys, several would share one score or one random number.
        if b.has_failed()
            || !are_matrices
            || scores[..scores.len() - 1] != shape[..shape.len() - 1]
            || inputs[1].dim(-2) != probabilities.dim(-1)
        {
            return plain;
        }
        let (rank, is_shared) = (shape.len(), |x: &Val<'g>| x.rank() == 2 || x.dim(-3) == 1);
        let has_group = rank > 2 && inputs[1..3].iter().all(is_shared);
        let in_groups = |x: Val<'g>| if has_group || x.rank() < 2 { x } else { x.unsqueeze(-3) };
        let query = in_groups(inputs[0].broadcast(&[&shape[..rank - 1], &[inputs[0].dim(-1)]].concat()));
        let [key, value] = [inputs[1], inputs[2]].map(|x| {
            let x = if has_group && x.rank() > 2 { x.squeeze(-3) } else { x };
            x.broadcast(&[&query.shape()[..query.rank() - 3], &x.shape()[x.rank() - 2..]].concat())
        });
        let mask = mask.map_or_else(|| b.scalar(DType::Bool, true), in_groups);
        let (ratio, site) = dropout.map_or((Real(0.0), 0), |(op, _)| (op.ratio, op.site));
        let random_key = dropout.map_or_else(|| b.scalar(DType::I64, 0), |(_, key)| key);
        let Self { scale, causal, zero_if_masked } = *self;
        let fused = FusedAttention { scale, causal, zero_if_masked, ratio, site };
        b.apply(fused, &[query, key, value, mask, random_key]).get(0).reshape(&shape)
    }
}

impl Operator for Attention {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(self.with_dropout(inputs, None))
    }
}

/// Calls `attend` on attention's operands, whose heads are their third axis from the end, so that each head of
/// keys and values serves a run of the queries' heads.
pub fn with_grouped_heads<'g>(inputs: &[Val<'g>], attend: impl FnOnce(&[Val<'g>]) -> Val<'g>) -> Val<'g> {
    let (heads, shared) = (inputs[0].dim(-3), inputs[1].dim(-3));
    if heads == shared {
        return attend(inputs);
    }
    let split = |&x: &Val<'g>| match x.rank().checked_sub(3) {
        Some(axis) if x.dim(axis) == heads => {
            x.reshape_axes(axis..axis + 1, &[shared.clone(), &heads / &shared])
        }
        Some(axis) => x.unsqueeze(axis + 1),
        None => x,
    };
    let grouped = attend(&inputs.iter().map(split).collect::<Vec<_>>());
    grouped.flatten(grouped.rank().saturating_sub(4)..grouped.rank().saturating_sub(2))
}

operator! {
    /// Attention of a `query` of shape `[batch..., group, queries, width]` on a `key` and a `value` of shape
    /// `[batch..., keys, width]`. Gives the result, and each row's log-sum-exp as its largest score and the rest.
    /// Those two terms have no gradient.
    FusedAttention = "fused_attention"("query, key, value, mask, random_key"),
    /// Gives `(dquery, dkey, dvalue)`. The last three operands must be the forward results, and only save work.
    FusedAttentionGrad = "fused_attention_grad"("query, key, value, mask, random_key, dy, y, largest, rest")
    sharing {
        scale: Option<Real> = None,
        causal: bool = false,
        zero_if_masked: bool = true,
        /// The share of the probabilities that dropout zeroes.
        ratio: Real = Real(0.0),
        site: i64 = 0,
    }
}

/// Whether a mask is known to do nothing.
pub fn hides_nothing(mask: Val<'_>) -> bool {
    mask.as_uniform().is_some_and(|all| all.is_true() == (mask.dtype() == DType::Bool))
}

impl FusedAttention {
    pub fn gradient(&self) -> FusedAttentionGrad {
        let Self { scale, causal, zero_if_masked, ratio, site } = *self;
        FusedAttentionGrad { scale, causal, zero_if_masked, ratio, site }
    }

    /// The scores and the result. If these scores are a part of others, dropout needs their `positions` there.
    fn written_out<'g>(&self, inputs: &[Val<'g>], positions: Option<Val<'g>>) -> (Val<'g>, Val<'g>) {
        let Self { scale, causal, zero_if_masked, ratio, site } = *self;
        let mask = Some(inputs[3]).filter(|&mask| !hides_nothing(mask) || mask.dtype() != DType::Bool);
        let scores =
            Attention { scale, causal, zero_if_masked }.scores(inputs[0], inputs[1].unsqueeze(-3), mask);
        let mut probabilities = scores.apply(Softmax { axis: Axis::LAST, zero_if_masked });
        if ratio.0 != 0.0 {
            let dropout = Dropout { ratio, site };
            probabilities = match positions {
                Some(positions) => dropout.at(probabilities, inputs[4], positions),
                None => scores.builder().apply(dropout, &[probabilities, inputs[4]]),
            };
        }
        (scores, probabilities.matmul(inputs[2].widened().unsqueeze(-3)).cast(inputs[2].dtype()))
    }

    /// The gradients by the first `count` operands. The probabilities are computed again, and so never kept.
    fn recomputed_gradients<'g>(
        &self,
        inputs: &[Val<'g>],
        positions: Option<Val<'g>>,
        dy: Val<'g>,
        count: usize,
    ) -> Gradients<'g> {
        dy.builder().vjp(&inputs[..5], |at| at < count, |inputs| (self.written_out(inputs, positions).1, dy))
    }

    /// Its three results, or with the operands of its gradient those of that.
    pub fn expansion<'g>(&self, inputs: &[Val<'g>], positions: Option<Val<'g>>) -> [Val<'g>; 3] {
        if let Some(&dy) = inputs.get(5) {
            let gradients = self.recomputed_gradients(inputs, positions, dy, 3);
            return [0, 1, 2].map(|at| gradients[at].unwrap_or_else(|| inputs[at].zeros_like()));
        }
        let (scores, y) = self.written_out(inputs, positions);
        let scores = scores.stop_gradient();
        let largest = scores.amax([-1], true);
        let unless_masked = |term: Val<'g>| {
            if self.zero_if_masked { largest.equal(f64::NEG_INFINITY).select(0, term) } else { term }
        };
        let rest = (scores - largest).exp().sum([-1], true).log();
        [y, unless_masked(largest), unless_masked(rest)]
    }
}

impl Operator for FusedAttention {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let [query, key, value, mask, random_key] = tensors(inputs)?[..] else { return Ok(Type::Unknown) };
        ensure!(
            query.dtype.is_float() && query.rank() >= 3,
            "the query must be a float with three axes or more"
        );
        let (batch, rank) = (&query.shape[..query.rank() - 3], query.rank());
        let [keys, value_width] = [(key, 2), (value, 1)]
            .map(|(x, back)| x.rank().checked_sub(back).map_or(Dim::ONE, |axis| x.shape[axis].clone()));
        let fits =
            |x: &TensorType, width: &Dim| x.may_equal(&query.with_shape(batch.iter().chain([&keys, width])));
        ensure!(
            fits(key, &query.shape[rank - 1]) && fits(value, &value_width),
            "the key {key} and the value {value} do not fit the query {query}"
        );
        let rows_by = |last: &Dim| query.with_shape(query.shape[..rank - 1].iter().chain([last]));
        let scores = rows_by(&keys);
        ensure!(
            [DType::Bool, query.dtype, query.dtype.computed_as()].contains(&mask.dtype)
                && scores.may_equal(&scores.with_shape(broadcast_shapes(&scores.shape, &mask.shape)?)),
            "the mask {mask} does not fit the scores {scores}"
        );
        ensure!(*random_key == TensorType::scalar(DType::I64), "the random key must be an i64 scalar");
        ensure!((0.0..=1.0).contains(&self.ratio.0), "the ratio must lie between 0 and 1");
        let term = rows_by(&Dim::ONE).with_dtype(query.dtype.computed_as());
        Ok(Type::tuple([rows_by(&value_width), term.clone(), term]))
    }

    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(b.tuple(&self.expansion(inputs, None)))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let Some(dy) = call.dy_item(0) else { return Some(Vec::new()) };
        if call.wants(call.inputs[3]) {
            // The mask's gradient is that of the scores, which the fused form never has whole.
            return Some(self.recomputed_gradients(call.inputs, None, dy, 4));
        }
        let all = call.b.apply(self.gradient(), &[call.inputs, &[dy], &call.y.items()].concat());
        Some((0..3).map(|at| call.of(at, || all.get(at))).collect())
    }
}

impl FusedAttentionGrad {
    /// The attention that this is the gradient of.
    pub fn forward(&self) -> FusedAttention {
        let Self { scale, causal, zero_if_masked, ratio, site } = *self;
        FusedAttention { scale, causal, zero_if_masked, ratio, site }
    }
}

impl Operator for FusedAttentionGrad {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let results = self.forward().infer(&inputs[..5])?;
        ensure!(
            results.may_equal(&Type::Tuple(inputs[6..].into())) && inputs[5].may_equal(&inputs[6]),
            "the last three operands must be {results}, and `dy` like the first of them"
        );
        Ok(Type::Tuple(inputs[..3].into()))
    }

    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(b.tuple(&self.forward().expansion(inputs, None)))
    }
}
