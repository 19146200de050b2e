//! Skipped rows hold zeros, from which these steps compute NaN. None of it may reach a result.

use anfora_program::{Matmul, Step};

use crate::blocks::{compiler, gradients};
use crate::support::{check_planned, in_tiny_blocks};

fn skipping(steps: &[Step]) -> usize {
    let own = |step: &Step| usize::from(matches!(step, Step::Matmul(Matmul { ragged: Some(_), .. })));
    steps.iter().map(|step| own(step) + step.blocks().into_iter().map(skipping).sum::<usize>()).sum()
}

#[test]
fn what_is_computed_from_a_skipped_row_stays_out_of_the_results() {
    for body in [
        "h * cast(live, to=f32)",
        "select(live, h @ v, 0)",
        "select(live, concat(h, h * h, axis=2) @ concat(v, v, axis=0), 0)",
        "cast(live, to=f32) / (h + 2)",
        "select(live, layer_norm(y + stop_gradient(h), sum(v, axes=[0]), sum(v, axes=[1]))[0], 0)",
        "select(live, attention(h, h, h @ v, transpose(live, axes=[0, 2, 1])), 0)",
        "select(live, attention(h, h, h, select(transpose(live, axes=[0, 2, 1]), f32{0}, -1e30)), 0)",
        "slice(h @ v, axis=1, start=3, size=2)",
    ] {
        let (module, inputs) = gradients(&format!(
            "fn main(x: f32[3, 40, 24], w: f32[24, 24], v: f32[24, 24], live: bool[3, 40, 1]) {{
               y = x @ w;
               h = y / sqrt(sum(y * y, axes=[2], keep=true));
               {body}
             }}"
        ));
        // Slices would otherwise move up by themselves.
        let planned =
            check_planned(&module, &inputs, &in_tiny_blocks(compiler(&["push_slices", "blocks"], 2)));
        let count = skipping(&planned.unwrap_or_else(|why| panic!("{body}: {why}")).program.steps);
        assert!(count >= 3, "{body}: {count} matmuls skip rows");
    }
}
