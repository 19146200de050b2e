//! Copies, fills, ranges and random numbers.

use std::f64::consts::TAU;

use anfora_ir::ops::{Dropout, RandomUniform};
use anfora_ir::{DType, Dim, Real, Val};

use super::AtenTable;
use crate::call::AtenCall;

pub const TABLE: AtenTable = &[
    ("clone to _to_copy type_as lift_fresh_copy prims.clone prims.convert_element_type", |c| c.stored(0)),
    ("copy fill", |c| filled(c, 1)),
    ("zero zeros zeros_like new_zeros", |c| constant(c, 0)),
    ("empty empty_like empty_strided empty_permuted new_empty new_empty_strided", |c| constant(c, 0)),
    ("ones ones_like new_ones", |c| constant(c, 1)),
    ("full full_like new_full", |c| filled(c, "fill_value")),
    ("scalar_tensor", |c| filled(c, 0)),
    ("arange prims.iota", range),
    ("dropout", |c| if c.flag("train") { dropout(c, c.tensor(0), "p") } else { c.tensor(0) }),
    ("rand rand_like", |c| unit_interval(c)),
    ("uniform", |c| unit_interval(c) * (c.number("to") - c.number("from")) + c.number("from")),
    ("randn randn_like", |c| normal(c)),
    ("normal", |c| c.scaled(normal(c), "std") + c.number("mean")),
    ("bernoulli", |c| {
        let probability = if c.has("p") { c.operand("p", DType::F32) } else { c.operand(0, DType::F32) };
        uniform(c, c.shape()).less(probability)
    }),
    ("exponential", |c| -open_interval(c).log() / c.number("lambd")),
    ("randint randint_like", |c| {
        let low = if c.has("low") { c.operand("low", DType::I64) } else { c.b.scalar(DType::I64, 0) };
        let digits = || (uniform(c, c.shape()) * f64::from(1 << 24)).cast(DType::I64);
        let bits = ((digits() << 48) ^ (digits() << 24) ^ digits()) >> 1;
        bits % (c.operand("high", DType::I64) - low) + low
    }),
    ("multinomial", |c| {
        // Each class waits for a time that is exponential at its rate, and the earliest is drawn.
        let (rates, count) = (c.operand(0, DType::F32), c.dim("num_samples"));
        let wait = |shape: &[Dim]| -uniform(c, shape).max(0.5_f64.powi(25)).log();
        if !c.flag("replacement") && count != 1 {
            return (rates / wait(&rates.shape())).sort_order(-1, true, &count);
        }
        (rates.unsqueeze(-2) / wait(&[c.shape(), &[rates.dim(-1)]].concat())).argmax(-1, false)
    }),
    ("rrelu_with_noise", |c| {
        let share = if c.flag("training") { unit_interval(c) } else { c.b.scalar(c.dtype(), 0.5) };
        c.number(0).leaky_relu(share * (c.number("upper") - c.number("lower")) + c.number("lower"))
    }),
    ("randperm", |c| {
        let draw = || uniform(c, c.shape()).cast(DType::F64);
        (draw() + draw() * 0.5_f64.powi(24)).sort_order(0, false, &c.shape()[0])
    }),
];

fn constant<'g>(c: &AtenCall<'_, 'g>, value: i64) -> Val<'g> {
    c.b.full(c.results[0].dtype, c.shape(), value)
}

fn filled<'g>(c: &AtenCall<'_, 'g>, value: impl crate::call::Key) -> Val<'g> {
    c.operand(value, c.results[0].dtype).broadcast(c.shape())
}

fn range<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let is_whole = |key| c.constant(key).is_none_or(|value| value.fract() == 0.0);
    let dtype = if !c.dtype().is_float() {
        c.dtype()
    } else if is_whole("start") && is_whole("step") {
        DType::I64
    } else {
        DType::F64
    };
    let steps = c.scaled(c.b.iota(dtype, &c.shape()[0]), "step");
    if !c.has("start") || c.constant("start") == Some(0.0) {
        steps
    } else {
        steps + c.operand("start", dtype)
    }
}

/// `ratio` names the argument that gives the share to drop.
pub fn dropout<'g>(c: &AtenCall<'_, 'g>, x: Val<'g>, ratio: &str) -> Val<'g> {
    match c.literal(ratio) {
        Some(0.0) => x,
        Some(ratio) => {
            let (key, site) = c.random_site();
            c.b.apply(Dropout { ratio: Real(ratio), site }, &[x, key])
        }
        None => {
            let ratio = c.operand(ratio, DType::F64);
            let scale = ratio.less(1).select(1.0 / (1.0 - ratio), 0).cast(x.dtype());
            x * uniform(c, &x.shape()).less(ratio.cast(DType::F32)).select(0, scale)
        }
    }
}

fn uniform<'g>(c: &AtenCall<'_, 'g>, shape: &[Dim]) -> Val<'g> {
    let (key, site) = c.random_site();
    key.apply(RandomUniform { shape: shape.to_vec(), site, dtype: DType::F32 })
}

/// Numbers that stay below 1 when they are rounded to the result's type.
fn unit_interval<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let draw = uniform(c, c.shape()).cast(c.dtype());
    match c.results[0].dtype {
        DType::F16 => (draw * 2048).floor() / 2048,
        DType::BF16 => (draw * 256).floor() / 256,
        _ => draw,
    }
}

/// Numbers strictly between 0 and 1.
fn open_interval<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    uniform(c, c.shape()).max(0.5_f64.powi(25)).cast(c.dtype())
}

/// The Box-Muller transform.
fn normal<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    (open_interval(c).log() * -2.0).sqrt() * (open_interval(c) * TAU).cos()
}
