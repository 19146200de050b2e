//! Convolutions and their gradients, for the back ends that claim them.

use anfora_core::{DType, contiguous_strides};
use anfora_program::{Conv, ConvAxis, ConvResult, Role, Step};

use crate::{Case, ProgramBuilder, Rng};

/// One step with random sizes. Its arrays have their channels first, or last, or a gap after each row.
pub fn random(seed: u64) -> Case {
    let mut builder = ProgramBuilder { rng: Rng(seed), ..ProgramBuilder::default() };
    let rng = &mut builder.rng;
    let result = rng.pick(&[ConvResult::Y, ConvResult::InputGradient, ConvResult::WeightGradient]);
    let (dtype, rank) = (rng.pick(&[DType::F32, DType::BF16, DType::F16]), rng.pick(&[1, 2, 2, 3]));
    let (batch, groups) = (1 + rng.below(3), rng.pick(&[1, 1, 2, 8]));
    let [inputs, outputs] = [(); 2].map(|()| rng.pick(if groups > 2 { &[1, 1, 2] } else { &[1, 3, 8, 16] }));
    let axis = |_| {
        let (taps, stride, dilation, pad) =
            (1 + rng.below(3), 1 + rng.below(2), 1 + rng.below(2), rng.below(3));
        let reach = dilation * (taps - 1) + 1;
        let input = reach + rng.below(12 / (rank * rank));
        ConvAxis {
            input,
            taps,
            output: (input + 2 * pad - reach) / stride + 1,
            stride,
            dilation,
            pad: pad as isize,
        }
    };
    let (axes, unset) = ((0..rank).map(axis).collect(), builder.dense(Role::Frozen, dtype, &[]));
    let [x, weight, y] = [(); 3].map(|()| unset.clone());
    let mut conv = Conv { result, batch, groups, inputs, outputs, axes, x, weight, y };
    let (extents, layout) = (conv.extents(), builder.rng.below(3));
    let view = |at: usize| {
        let (mut stored, first_channel) = (extents[at].clone(), if at == 1 { 2 } else { 1 });
        let turn = if layout == 0 { 3 - first_channel } else { 0 };
        stored[first_channel..].rotate_left(turn);
        stored[rank + 2] += usize::from(layout == 1);
        let mut strides = contiguous_strides(&stored);
        strides[first_channel..].rotate_right(turn);
        let role = if at == conv.result_position() { Role::State } else { Role::Frozen };
        builder.strided(role, dtype, &extents[at], &strides)
    };
    [conv.x, conv.weight, conv.y] = [0, 1, 2].map(view);
    let terms = conv.operations() / extents[conv.result_position()].iter().product::<usize>() as f64;
    let step = Step::Conv(Box::new(conv));
    let scale = if dtype == DType::F32 { 1.0 + terms.sqrt() } else { 0.1 };
    builder.finish(format!("seed {seed}: {dtype} {}", step.summary()), scale, vec![step])
}
