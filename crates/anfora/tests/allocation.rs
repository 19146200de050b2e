//! A binary of its own, because it counts every allocation of the process.

use anfora::{DType, Loss, Model, Optimizer, Options, Tensor, Trainer};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;

#[test]
fn a_steady_step_allocates_nothing() {
    let text = "
        weight table: f32[500, 64] = normal(0, 1);
        weight gamma: f32[64] = 1;
        weight beta: f32[64] = 0;
        weight mix: f32[64, 64] = normal(0, 0.1);
        fn main(ids: i64[batch, length]) {
          x = layer_norm(gather(table, ids), gamma, beta)[0];
          gelu(attention(x @ mix, x, x, causal=true)) @ transpose(table, axes=[1, 0])
        }";
    let model = Model::parse(text, &Options::default()).unwrap();
    let mut trainer = Trainer::new(&model, Loss::CrossEntropy, Optimizer::new("adamw").unwrap()).unwrap();
    let ids = |rows| Tensor::from_fn(DType::I64, &[rows, 32], |at| (at as i64 * 7 % 500).into()).unwrap();
    let batches = [[ids(8), ids(8)], [ids(3), ids(3)]];
    let mut epoch = || batches.iter().for_each(|batch| assert!(trainer.step(batch).unwrap() > 0.0));
    epoch();
    let region = Region::new(ALLOCATOR);
    epoch();
    epoch();
    assert_eq!((region.change().allocations, region.change().reallocations), (0, 0));
}
