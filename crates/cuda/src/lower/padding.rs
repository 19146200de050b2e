//! Asks whether a batch has enough padding to skip.
//!
//! Only a pipeline can skip tiles, and on a full batch the library is faster. So the steps from the first such matmul on are
//! lowered both ways, and the host picks one by that matmul's mask.

use anfora_core::{Binary, DType, Reduction, Scalar};
use anfora_program::{Inst, Kernel, Output, Step, Value, View};

use super::epilogue::SplitEpilogue;
use super::matmul::row_major;
use super::{LaunchLowerer, Test};

/// A batch is padded if no more than this share of its tiles is live. The cost model expects the second.
const MOST_LIVE_SHARE: f64 = 0.75;
pub const USUAL_LIVE_SHARE: f64 = 0.6;
/// Fewer multiplications take about as long as asking does.
pub const MIN_LIVE_WORK: usize = 1 << 32;

impl LaunchLowerer<'_> {
    /// `None` unless the step would skip its dead tiles.
    pub(super) fn test_for_padding(&mut self, step: &Step) -> Option<Test> {
        let Step::Matmul(matmul) = step else { return None };
        let (live, (matmul, epilogue)) = (matmul.ragged.as_ref()?.view(), row_major(matmul));
        let split = SplitEpilogue::new(&self.memory, &epilogue, self.memory.dtype(matmul.a.buffer));
        let [length, tile] = self.pipeline_for(&matmul, &split, true)?.tiling.skips?.lengths(&matmul);

        let (count, is_padded) =
            (self.memory.scratch(DType::I32, &[1]), self.memory.scratch(DType::Bool, &[1]));
        let total = View { strides: vec![0, 0], ..count.clone() };
        self.kernel(Kernel {
            extents: vec![length / tile, tile],
            row_axis: 1,
            body: vec![
                Inst::Load(View { strides: vec![tile as isize, 1], ..live.clone() }),
                Inst::Cast(DType::I32, Value(0)),
                Inst::ReduceRow(Reduction::Max, Value(1)),
            ],
            outputs: vec![Output { view: total, value: Value(2), across_rows: Some(Reduction::Sum) }],
        });
        let most = Scalar::Int(((length / tile) as f64 * MOST_LIVE_SHARE) as i64);
        let body = vec![
            Inst::Load(count),
            Inst::Const(DType::I32, most),
            Inst::Binary(Binary::Le, Value(0), Value(1)),
        ];
        self.store_scalar(body, is_padded.clone());
        // Other ranks learn of a failed check only if this one goes on to its collectives.
        Some(Test { ends_at_fault: false, ..self.test(&is_padded) })
    }
}
