//! Attention, forward and backward, for the back ends that claim it.

use anfora_core::DType::{self, BF16, Bool, F16, F32, I64};
use anfora_core::{Scalar, Tensor, contiguous_strides};
use anfora_program::{Attention, AttentionGradients, Dropout, Role, Step, View};

use crate::{Case, ProgramBuilder, Rng};

const LENGTHS: [[usize; 4]; 2] = [[1, 7, 48, 65], [97, 200, 331, 530]];

/// Strides for a dense array, usually with its last axis innermost and the others in any order.
fn shuffled_strides(rng: &mut Rng, extents: &[usize]) -> Vec<isize> {
    let mut order: Vec<_> = (0..extents.len()).collect();
    let moving = order.len() - usize::from(!rng.one_in(5));
    (1..moving).for_each(|at| order.swap(at, rng.below(at + 1)));
    let stored = contiguous_strides(&order.iter().map(|&axis| extents[axis]).collect::<Vec<_>>());
    let mut strides = vec![0; extents.len()];
    order.into_iter().zip(stored).for_each(|(axis, stride)| strides[axis] = stride);
    strides
}

fn array(builder: &mut ProgramBuilder, role: Role, dtype: DType, extents: &[usize]) -> View {
    let strides = shuffled_strides(&mut builder.rng, extents);
    builder.strided(role, dtype, extents, &strides)
}

/// A mask that repeats along some axes, and hides scattered scores, whole rows, or whole blocks.
fn mask(builder: &mut ProgramBuilder, float: DType, extents: &[usize]) -> View {
    let rng = &mut builder.rng;
    let own: Vec<_> = extents.iter().map(|&extent| if rng.one_in(3) { 1 } else { extent }).collect();
    let (dtype, pattern, reach) = (rng.pick(&[Bool, float]), rng.below(4), 1 + rng.below(100));
    let (hidden, strides) =
        (rng.pick(&[f64::NEG_INFINITY, f64::NEG_INFINITY, -1e30]), shuffled_strides(rng, &own));
    let element = |at: usize| {
        let [query, key] = [2, 1].map(|back| at / strides[own.len() - back] as usize % own[own.len() - back]);
        let is_visible = match pattern {
            0 => !rng.one_in(3),
            1 => key < reach,
            2 => query.abs_diff(key) < reach,
            _ => query % 7 != 3 && key >= reach / 2,
        };
        match (dtype, is_visible) {
            (Bool, _) => is_visible.into(),
            (_, true) if pattern == 0 => rng.element(F32),
            _ => Scalar::Float(if is_visible { 0.0 } else { hidden }),
        }
    };
    let tensor = Tensor::from_fn(dtype, &[own.iter().product()], element).expect("a small tensor");
    let strides = own.iter().zip(&strides).map(|(&extent, &stride)| if extent == 1 { 0 } else { stride });
    View { buffer: builder.argument(Role::Input, tensor), offset: 0, strides: strides.collect() }
}

/// A forward step and its backward step, with random sizes, types, layouts, masks and dropout.
pub fn random(seed: u64) -> Case {
    with_sizes(seed, F32, LENGTHS, [[3, 16, 40, 67], [1, 5, 8, 16]])
}

/// The same, with half floats throughout.
pub fn random_halves(seed: u64) -> Case {
    let dtype = if seed.is_multiple_of(3) { F16 } else { BF16 };
    with_sizes(seed, dtype, LENGTHS, [[3, 64, 72, 128], [8, 8, 16, 24]])
}

/// The same with wide heads.
pub fn random_wide_halves(seed: u64) -> Case {
    let dtype = if seed.is_multiple_of(3) { F16 } else { BF16 };
    with_sizes(seed, dtype, [[7, 48, 65, 130]; 2], [[64, 131, 192, 256]; 2])
}

/// The same with `F32` throughout.
pub fn random_floats() -> impl Iterator<Item = Case> {
    let cases = (0..).map(|seed| with_sizes(seed, F32, LENGTHS, [[3, 64, 72, 128], [8, 12, 32, 40]]));
    cases.filter(|case| case.arguments[0].dtype() == F32)
}

/// The same with results of this type. The sizes are those to choose from for short sequences, and for long ones.
pub fn with_sizes(seed: u64, dtype: DType, lengths: [[usize; 4]; 2], widths: [[usize; 4]; 2]) -> Case {
    let mut builder = ProgramBuilder { rng: Rng(seed), ..ProgramBuilder::default() };
    let rng = &mut builder.rng;
    let is_long = rng.one_in(6);
    let lengths = lengths[usize::from(is_long)];
    let (queries, keys) = (rng.pick(&lengths) + rng.below(2), rng.pick(&lengths) + rng.below(2));
    let widths = widths[usize::from(is_long)];
    let (width, value_width, group) = (rng.pick(&widths), rng.pick(&widths), rng.pick(&[1, 1, 2]));
    let batch: Vec<_> = (0..rng.below(if is_long { 2 } else { 3 })).map(|_| 1 + rng.below(3)).collect();
    let rows = [&batch[..], &[group, queries]].concat();
    let extents = [
        (&rows[..], width),
        (&[&batch[..], &[keys]].concat(), width),
        (&[&batch[..], &[keys]].concat(), value_width),
    ]
    .map(|(outer, last)| [outer, &[last]].concat());
    let of_output = [&rows[..], &[value_width]].concat();
    let (causal, has_mask, has_dropout) = (rng.one_in(2), rng.one_in(2), rng.one_in(3));
    let input = if dtype == F32 { rng.pick(&[F32, F32, BF16, F16]) } else { dtype };
    let scale = rng.pick(&[1.0, 1.0, 4.0, -1.0]) / (width as f64).sqrt();

    let [query, key, value] =
        extents.each_ref().map(|extents| array(&mut builder, Role::Input, input, extents));
    let forward = Attention {
        mask: has_mask.then(|| {
            mask(
                &mut builder,
                if seed.is_multiple_of(2) { dtype } else { F32 },
                &[&rows[..], &[keys]].concat(),
            )
        }),
        dropout: has_dropout.then(|| Dropout {
            key: builder.dense(Role::Input, I64, &[]),
            site: seed as i64,
            ratio: 0.3,
        }),
        output: array(&mut builder, Role::Output, dtype, &of_output),
        log_sum_exp: [(); 2].map(|()| array(&mut builder, Role::Output, F32, &rows)),
        gradients: None,
        zero_if_masked: true,
        batch,
        group,
        queries,
        keys,
        width,
        value_width,
        scale,
        causal,
        query,
        key,
        value,
    };
    let [query, key, value] =
        extents.each_ref().map(|extents| array(&mut builder, Role::State, dtype, extents));
    let gradients =
        AttentionGradients { output: array(&mut builder, Role::Input, input, &of_output), query, key, value };
    let backward = Attention { gradients: Some(gradients), ..forward.clone() };
    let steps = Vec::from([forward, backward].map(|step| Step::Attention(Box::new(step))));
    let name = format!("seed {seed}: {}", steps[0].summary());
    // A key's gradient sums a term for each query, and that term one for each element of a value.
    let terms = scale.abs() * ((group * queries * value_width) as f64).sqrt();
    // The keys share each query's weight. A half float's tolerance would hide a wrong term if that were left out.
    builder.finish(name, if dtype == F32 { 2.0 + terms } else { 0.25 + terms / (keys as f64).sqrt() }, steps)
}

/// Attention as transformers lay it out, with the heads inside the rows, and no mask but a causal one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlainCase {
    pub dtype: DType,
    /// Of the queries, and of the keys.
    pub lengths: [usize; 2],
    /// Of the keys, and of the values.
    pub widths: [usize; 2],
    pub causal: bool,
    pub group: usize,
    pub has_backward: bool,
    /// Whether it gives only the sum of the log-sum-exp's terms, for a library that splits it otherwise.
    pub sums_terms: bool,
}

impl PlainCase {
    /// A forward step, with two heads of queries to each of keys.
    pub fn new(dtype: DType, lengths: [usize; 2], widths: [usize; 2], causal: bool) -> Self {
        Self { dtype, lengths, widths, causal, group: 2, has_backward: false, sums_terms: false }
    }

    pub fn with_backward(self) -> Self {
        Self { has_backward: true, ..self }
    }

    /// It gives the log-sum-exp in its own type, since a library's exponentials may be no more exact than that.
    pub fn build(self) -> Case {
        let Self {
            dtype,
            lengths: [queries, keys],
            widths: [width, value_width],
            causal,
            group,
            has_backward,
            sums_terms,
        } = self;
        let (mut builder, batch) = (ProgramBuilder::default(), vec![2, 2]);
        let mut array = |role: Role, group: Option<usize>, length: usize, width: usize| {
            let extents =
                Vec::from_iter([batch[0], length, batch[1]].into_iter().chain(group).chain([width]));
            let mut view = builder.dense(role, dtype, &extents);
            view.strides[1..extents.len() - 1].rotate_left(1);
            view
        };
        let query = array(Role::Input, Some(group), queries, width);
        let [key, value] = [width, value_width].map(|width| array(Role::Input, None, keys, width));
        let output = array(Role::Output, Some(group), queries, value_width);
        let rows = [&batch[..], &[group, queries]].concat();
        let log_sum_exp = [(); 2].map(|()| View {
            buffer: builder.temporary(F32, rows.iter().product()),
            offset: 0,
            strides: contiguous_strides(&rows),
        });
        let places = Vec::from_iter(
            (0..2 - usize::from(sums_terms)).map(|_| builder.dense(Role::Output, dtype, &rows)),
        );
        let round = builder.kernel(&rows, rows.len() - 1, |k| {
            let [largest, rest] = log_sum_exp.each_ref().map(|term| k.load(term));
            let given = if sums_terms { vec![largest + rest] } else { vec![largest, rest] };
            given.into_iter().zip(&places).for_each(|(it, place)| it.cast(dtype).write(place, None));
        });
        let forward = Attention {
            // Large scores leave few keys with much weight, so that no error is averaged away.
            scale: 8.0 / (width as f64).sqrt(),
            zero_if_masked: true,
            mask: None,
            dropout: None,
            gradients: None,
            batch,
            group,
            queries,
            keys,
            width,
            value_width,
            causal,
            query,
            key,
            value,
            output,
            log_sum_exp,
        };
        let mut steps = vec![Step::Attention(Box::new(forward.clone())), Step::Kernel(round)];
        if has_backward {
            // These are row-major, so a library that takes a gradient to lie as its namesake does is found out.
            let output = builder.dense(Role::Input, dtype, &forward.rows_by(&[value_width]));
            let [query, key, value] =
                [forward.rows_by(&[width]), forward.keys_by(width), forward.keys_by(value_width)]
                    .map(|extents| builder.dense(Role::Output, dtype, &extents));
            let gradients = Some(AttentionGradients { output, query, key, value });
            steps.push(Step::Attention(Box::new(Attention { gradients, ..forward })));
        }
        // Gradients reach 7, and take errors of up to 3 roundings from weights that are half floats. A score of 14 that is
        // summed by tensor cores may be off by several of its own.
        let scale = match (dtype, has_backward) {
            (F32, _) => 256.0,
            (_, true) => 12.0,
            (_, false) => 1.0,
        };
        builder.finish(format!("{self:?}"), scale, steps)
    }
}
