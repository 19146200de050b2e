//! Small cases that a GPU must pass before it runs a program on its tensor cores or through a library. Those paths
//! differ with each architecture and each version of the libraries, and few of those have been tested.

use anfora_conformance::attention::PlainCase;
use anfora_conformance::matmuls::MatmulCase;
use anfora_conformance::{Case, attention, conv, ragged};
use anfora_core::{DType, Reduction};
use anfora_program::{ConvResult, Destination, Device, Matmul, Program, RunError, Step, View};
use rustc_hash::FxHashSet;

use crate::lower::{AttentionLibrary, Limits, Matmuls, PIPELINE_POINTS, PlainAttention, Tuning};
use crate::runtime::in_parallel;
use crate::source::{Skips, TILE, widest_head};

/// TF32 keeps 13 bits fewer than `f32`.
pub const TF32_SLACK: f64 = 512.0;
/// From this length on, cuDNN has one kernel for all its multiples.
const CUDNN_LENGTH: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Path {
    Matmul(DType),
    /// A matmul that Hopper may run in a pipeline. The lines of both operands run along `k`, or across it.
    Pipeline {
        dtype: DType,
        along_k: bool,
    },
    /// A pipeline that skips dead tiles.
    Padded(DType, Skips),
    Attention {
        dtype: DType,
        /// How many tiles of columns a head has.
        panels: usize,
    },
    LibraryAttention(AttentionLibrary, PlainCase),
    Conv(DType, ConvResult),
}

fn paths(program: &Program, steps: &[Step], limits: &Limits, found: &mut FxHashSet<Path>) {
    let dtype = |view: &View| program.buffer(view.buffer).dtype;
    for step in steps {
        match step {
            Step::Matmul(matmul @ Matmul { a, m, n, destination, .. }) if dtype(a).is_half() => {
                let dtype = dtype(a);
                found.insert(Path::Matmul(dtype));
                if limits.is_hopper {
                    if matches!(destination, Destination::Epilogue(_)) && m * n >= PIPELINE_POINTS {
                        found.extend([true, false].map(|along_k| Path::Pipeline { dtype, along_k }));
                    }
                    found.extend(Skips::of(matmul).map(|skips| Path::Padded(dtype, skips)));
                }
            }
            Step::Attention(it) => {
                let panels = it.width.max(it.value_width).div_ceil(TILE);
                found.insert(Path::Attention { dtype: dtype(&it.query), panels });
            }
            Step::Conv(conv) => _ = found.insert(Path::Conv(dtype(&conv.x), conv.result)),
            _ => {}
        }
        step.blocks().into_iter().for_each(|block| paths(program, block, limits, found));
    }
}

/// Those that show before the program is lowered.
pub fn paths_of(program: &Program, limits: &Limits) -> FxHashSet<Path> {
    let mut found = FxHashSet::default();
    paths(program, &program.steps, limits, &mut found);
    found
}

impl Path {
    pub fn of_library(&(library, attention): &(AttentionLibrary, PlainAttention)) -> Self {
        let PlainAttention { dtype, causal, is_backward, .. } = attention;
        let [[_, heads, _, width], [_, key_heads, _, value_width]] =
            [0, 2].map(|at| attention.arrays()[at].0);
        let case = PlainCase::new(dtype, [CUDNN_LENGTH; 2], [width, value_width], causal);
        let (group, sums_terms) = ((heads / key_heads).min(2), library == AttentionLibrary::Host);
        Self::LibraryAttention(library, PlainCase { group, has_backward: is_backward, sums_terms, ..case })
    }

    /// Those with which its case takes this path.
    fn limits(self, limits: Limits) -> Limits {
        let (mut cudnn_attends, mut tuning) =
            ([false; 2], Tuning { matmuls: Matmuls::Fastest, always_calls_host: false, ..limits.tuning });
        match self {
            Self::Pipeline { .. } | Self::Padded(..) => tuning.matmuls = Matmuls::Pipeline(256),
            Self::LibraryAttention(AttentionLibrary::Host, _) => tuning.always_calls_host = true,
            Self::LibraryAttention(AttentionLibrary::Cudnn, _) => {
                (cudnn_attends, tuning.cudnn_lengths) = (limits.cudnn_attends, CUDNN_LENGTH);
            }
            _ => {}
        }
        Limits { cudnn_attends, tuning, ..limits }
    }

    fn case(self, limits: &Limits) -> Option<Case> {
        let is_thorough = |case: &Case| match &case.program.steps[0] {
            Step::Attention(it) => it.batch.is_empty() && it.group > 1 && it.dropout.is_some(),
            Step::Conv(conv) => {
                let is_plain = conv.groups == 1 && conv.axes.iter().all(|axis| axis.dilation == 1);
                is_plain && conv.inputs.min(conv.outputs) >= 8 && conv.axes.len() == 2
            }
            _ => false,
        };
        let first = |random: &dyn Fn(u64) -> Case| {
            let fits = |case: &Case| limits.target().accept(&case.program).is_ok();
            (0..10_000).map(random).find(|case| {
                is_thorough(case) && fits(case) && paths_of(&case.program, limits).contains(&self)
            })
        };
        match self {
            Self::Attention { dtype, panels } => {
                let width = widest_head(dtype, limits.shared_bytes).min(TILE * panels);
                let [lengths, widths] = [TILE + 20, width].map(|size| [[size; 4]; 2]);
                let case = first(&|seed| attention::with_sizes(seed, dtype, lengths, widths))?;
                let slack = if dtype == DType::F32 && limits.tf32 { TF32_SLACK } else { 1.0 };
                Some(Case { scale: case.scale * slack, ..case })
            }
            Self::LibraryAttention(_, case) => Some(case.build()),
            // An engine may round more than a plain sum does, by TF32 or in Winograd's transforms.
            Self::Conv(dtype, _) => {
                let slack = if dtype == DType::F32 { TF32_SLACK } else { 16.0 };
                first(&conv::random).map(|case| Case { scale: case.scale * slack, ..case })
            }
            Self::Pipeline { dtype, along_k } => Some(with_totals(&MatmulCase {
                operands: [dtype; 2],
                ..MatmulCase::new(DType::F32, &[], [136, 136, 264], [!along_k, along_k, false])
            })),
            Self::Padded(dtype, skips) => {
                let by_rows = skips == Skips::Rows;
                let mnk = if by_rows { [648, 136, 264] } else { [136, 136, 648] };
                Some(ragged::masked([dtype; 2], mnk, [!by_rows, by_rows, false], by_rows, |at| {
                    at % 256 == 130
                }))
            }
            Self::Matmul(half) => {
                let shape = MatmulCase {
                    operands: [half; 2],
                    ..MatmulCase::new(DType::F32, &[], [72, 64, 48], [false, true, false])
                };
                Some(shape.with_epilogue("biased", |k, sums| {
                    (sums + k.input(half, &k.per_column()).cast(DType::F32)).cast(half).output();
                }))
            }
        }
    }
}

/// An epilogue that loads each kind of operand, and reduces across rows. Its totals are of integers, and so exact.
pub fn with_totals(shape: &MatmulCase) -> Case {
    shape.with_epilogue("totals", |k, sums| {
        let (half, by_columns) = (shape.operands[0], k.per_column());
        let biased = (sums + k.input(half, &by_columns).cast(DType::F32)).cast(half);
        let scaled = biased.cast(DType::F32) * k.input(DType::F32, &k.per_row());
        (scaled + k.input(DType::F32, &by_columns)).cast(half).output();
        (k.floats() * 8.0).cast(DType::I32).accumulate(Reduction::Sum, &by_columns);
        k.index(DType::I32, 0, &k.per_point()).accumulate(Reduction::Max, &by_columns);
    })
}

/// Tries the paths that have not `passed` yet.
pub fn try_paths<D: Device>(
    device: impl Fn(Limits) -> D + Sync,
    limits: Limits,
    paths: &FxHashSet<Path>,
    passed: &mut FxHashSet<Path>,
) -> Result<(), RunError> {
    let new: Vec<_> = paths.difference(passed).copied().collect();
    in_parallel(&new, |path| {
        let case = path.case(&limits).ok_or_else(|| RunError::Invalid(format!("{path:?} has no trial")))?;
        let advice = match path {
            Path::Matmul(_) => "`f32` does without it",
            Path::Pipeline { .. } => "disabling `epilogues` does without it",
            Path::Padded(..) => "disabling `live_rows` does without it",
            Path::LibraryAttention(AttentionLibrary::Host, _) => {
                "`torch.backends.cuda` can turn that kernel off"
            }
            _ => "disabling `claims` does without it",
        };
        case.check(&device(path.limits(limits))).map_err(|why| {
            RunError::Device(format!(
                "this GPU has failed the trial of {path:?}, so the step was not run: {why}; {advice}"
            ))
        })
    })?;
    passed.extend(new);
    Ok(())
}

#[cfg(test)]
mod tests {
    use anfora_core::Tensor;
    use anfora_program::{Executable, Storage, Target};

    use super::*;
    use crate::emulator::Emulator;
    use crate::runtime::CudaExecutable;
    use crate::tests::libraries::Framework;

    /// A device that scales its scores wrongly, in the last attention of a program.
    struct Faulty<D>(D);

    impl<D: Device> Device for Faulty<D> {
        fn target(&self) -> Target {
            self.0.target()
        }

        fn store(&self, tensor: Tensor) -> Result<Box<dyn Storage>, RunError> {
            self.0.store(tensor)
        }

        fn load(&self, mut program: Program) -> Result<Box<dyn Executable>, RunError> {
            let last = program.steps.iter_mut().rfind(|step| matches!(step, Step::Attention(_)));
            if let Some(Step::Attention(attention)) = last {
                attention.scale *= 1.2;
            }
            self.0.load(program)
        }
    }

    fn hopper() -> Limits {
        Limits::hopper(false, Tuning::default())
    }

    fn passed_for(program: &Program, limits: Limits) -> FxHashSet<Path> {
        let mut passed = FxHashSet::default();
        try_paths(Emulator::with_limits, limits, &paths_of(program, &limits), &mut passed).unwrap();
        passed
    }

    #[test]
    fn every_path_has_a_trial() {
        for dtype in [DType::F16, DType::BF16, DType::F32] {
            let convs = [ConvResult::Y, ConvResult::InputGradient, ConvResult::WeightGradient]
                .map(|it| Path::Conv(dtype, it));
            let attentions =
                [1, 2, if dtype.is_half() { 4 } else { 2 }].map(|panels| Path::Attention { dtype, panels });
            let matmul = dtype.is_half().then_some(Path::Matmul(dtype));
            for path in attentions.into_iter().chain(convs).chain(matmul) {
                for limits in [hopper(), Limits::of_capability(80, false)] {
                    assert!(paths_of(&path.case(&limits).unwrap().program, &limits).contains(&path));
                }
            }
        }
    }

    #[test]
    fn turing_passes_the_trials_of_its_paths() {
        let (limits, cases) = (Limits::of_capability(75, false), crate::tests::planned::on_turing());
        let passed = passed_for(&cases[0].program, limits);
        let dtype = DType::F16;
        let paths =
            [Path::Matmul(dtype), Path::Conv(dtype, ConvResult::Y), Path::Attention { dtype, panels: 1 }];
        assert!(paths.iter().all(|path| passed.contains(path)), "{passed:?}");
    }

    #[test]
    fn a_pipeline_is_tried_only_where_one_may_run() {
        let shape = MatmulCase::new(DType::F32, &[], [2048, 2048, 8], [false; 3]);
        let shape = MatmulCase { operands: [DType::BF16; 2], ..shape };
        let fused = shape.with_epilogue("rounded", |_, sums| sums.cast(DType::BF16).output());
        let trials =
            |case: &Case, is_hopper: bool| passed_for(&case.program, Limits { is_hopper, ..hopper() }).len();
        assert_eq!(trials(&fused, true), 3);
        // With `epilogues` disabled, every matmul only stores its sums.
        assert_eq!([trials(&shape.stored(), true), trials(&fused, false)], [1, 1]);
    }

    #[test]
    fn skipping_is_tried_where_a_matmul_has_a_mask() {
        for path in [Path::Padded(DType::BF16, Skips::Rows), Path::Padded(DType::F16, Skips::Terms)] {
            assert!(passed_for(&path.case(&hopper()).unwrap().program, hopper()).contains(&path));
        }
    }

    fn by_libraries() -> impl Iterator<Item = Path> {
        let of = |dtype, causal| PlainCase::new(dtype, [CUDNN_LENGTH; 2], [16; 2], causal);
        let paths = [
            (AttentionLibrary::Cudnn, of(DType::BF16, true)),
            (AttentionLibrary::Host, PlainCase { sums_terms: true, ..of(DType::F16, false) }),
            (AttentionLibrary::Host, PlainCase { group: 1, sums_terms: true, ..of(DType::F32, true) }),
        ];
        paths
            .into_iter()
            .flat_map(|(library, it)| [it, it.with_backward()].map(|it| Path::LibraryAttention(library, it)))
    }

    #[test]
    fn a_librarys_trial_reaches_that_library() {
        for path in by_libraries() {
            let device = Framework::default().device(path.limits(Limits { is_hopper: false, ..hopper() })).0;
            let executable =
                CudaExecutable::new(&device, path.case(&device.limits).unwrap().program).unwrap();
            assert_eq!(executable.library_attentions().last().map(Path::of_library), Some(path));
        }
    }

    #[test]
    fn a_wrong_result_stops_the_step() {
        let (limits, sound) =
            (Limits { is_hopper: false, ..hopper() }, |it| Framework::default().device(it).0);
        let generated = [DType::BF16, DType::F32].map(|dtype| Path::Attention { dtype, panels: 1 });
        for path in generated.into_iter().chain(by_libraries()) {
            let (paths, mut passed) = (FxHashSet::from_iter([path]), FxHashSet::default());
            let why = try_paths(|it| Faulty(sound(it)), limits, &paths, &mut passed).unwrap_err().to_string();
            assert!(why.contains(&format!("failed the trial of {path:?}")) && passed.is_empty(), "{why}");
            try_paths(sound, limits, &paths, &mut passed).unwrap();
            try_paths(|it| Faulty(sound(it)), limits, &paths, &mut passed).unwrap();
        }
    }
}
