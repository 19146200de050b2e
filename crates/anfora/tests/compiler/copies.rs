//! The planner makes no copy of an array that saves nothing.

use anfora_ir::text;
use anfora_program::Step;

use crate::blocks::{compiler, gradients};
use crate::support::{Planned, Random, check_planned};

fn planned(source: &str) -> Planned {
    let module = text::parse("case.anf", source).unwrap();
    check_planned(&module, &Random(1).inputs(&module), &compiler(&["blocks"], 2)).unwrap()
}

#[test]
fn the_taps_of_a_window_share_one_copy_of_a_cheap_value() {
    let planned = planned("fn main(x: f32[2, 16, 300], w: f32[16, 1, 31]) { conv(x + 1.0, w, groups=16) }");
    assert!(planned.program.arena_bytes <= 3 * 4 * (2 * 16 * 300), "{}", planned.program);
}

#[test]
fn slices_widen_their_own_half_floats() {
    let planned = planned(
        "fn main(x: bf16[100, 96]) {
            wide = cast(x, to=f32);
            slice(wide, axis=1, start=0, size=48) * tanh(slice(wide, axis=1, start=48, size=48))
        }",
    );
    assert_eq!(planned.program.arena_bytes, 0, "{}", planned.program);
}

#[test]
fn a_cheap_table_stays_whole_for_a_single_index() {
    planned("fn main(x: f32[7, 5], at: i64[1]) { y = -x; (gather(y, at, axis=0), tanh(y)) }");
}

#[test]
fn a_filters_gradient_lies_as_the_filter_does() {
    let (module, inputs) = gradients("fn main(x: f32[4, 8, 9, 9], w: f32[12, 8, 3, 3]) { conv(x, w) }");
    check_planned(&module, &inputs, &compiler(&[], 2)).unwrap();
    let planned = planned(
        "fn main(x: f32[4, 8, 9, 9], w: f32[12, 8, 3, 3], dy: f32[4, 12, 7, 7], mean: f32[12, 8, 3, 3]) {
            g = conv_grad(x, w, dy)[1];
            w - (mean + g * g) * tanh(g)
        }",
    );
    let Some(Step::Kernel(update)) = planned.program.steps.last() else { panic!("{}", planned.program) };
    assert_eq!(update.extents, [12 * 8 * 9], "{}", planned.program);
}
