use anfora::engine::{Compiled, Compiler};
use anfora::{DType, Options, Scalar, Tensor};
use anfora_ir::eval::{Evaluator, ExactArray, ExactValue};
use anfora_ir::{Module, TensorType};
use anfora_plan::Blocks;
use anfora_program::Program;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        (anfora_core::split_mix_next(&mut self.0) % bound as u64) as usize
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    /// Floats between -1 and 1, integers from 0 to 2.
    pub fn tensor(&mut self, ty: &TensorType) -> Tensor {
        let element = |_| match ty.dtype {
            DType::Bool => Scalar::Int(self.below(2) as i64),
            DType::I32 | DType::I64 => Scalar::Int(self.below(3) as i64),
            _ => Scalar::Float(self.below(1 << 24) as f64 / f64::from(1 << 23) - 1.0),
        };
        Tensor::from_fn(ty.dtype, &ty.sizes().unwrap(), element).unwrap()
    }

    pub fn inputs(&mut self, module: &Module) -> Vec<Tensor> {
        module.parameters(module.entry).map(|(_, ty)| self.tensor(ty.as_tensor().unwrap())).collect()
    }
}

pub fn values(tensors: &[Tensor]) -> Vec<ExactValue> {
    tensors.iter().map(ExactValue::from).collect()
}

pub fn options(disable: &[&str]) -> Options {
    let mut options = Options::default();
    options.disable = disable.iter().map(ToString::to_string).collect();
    options
}

/// Each error is measured against the largest finite value of its array, and 1, and may be a `share` of the
/// tolerance.
pub fn compare(got: &Tensor, expected: &ExactArray, share: f64) -> Result<(), String> {
    if TensorType::of(got) != expected.ty() {
        return Err(format!("got {}, expected {}", TensorType::of(got), expected.ty()));
    }
    let tolerance = match got.dtype() {
        DType::F64 => 1e-10,
        DType::F32 => 5e-5,
        DType::F16 | DType::BF16 => 2e-2,
        _ => 0.0,
    };
    let expected = expected.to_f64();
    let scale = expected.iter().filter(|x| x.is_finite()).fold(1f64, |scale, x| scale.max(x.abs()));
    let agree =
        |a: f64, b: f64| a == b || (a - b).abs() <= share * tolerance * scale || a.is_nan() && b.is_nan();
    match got.scalars().zip(&expected).position(|(a, &b)| !agree(a.as_f64(), b)) {
        Some(at) => Err(format!("element {at} is {}, expected {}", got.get(at), expected[at])),
        None => Ok(()),
    }
}

/// Has even the smallest steps run in blocks and skip rows, and the shortest attention stay whole.
pub fn in_tiny_blocks(mut compiler: Compiler) -> Compiler {
    for claim in &mut compiler.passes.target.claims {
        if let anfora_program::Claim::Attention { min_length: least, .. }
        | anfora_program::Claim::LiveRows { min_work: least, .. } = claim
        {
            *least = 1;
        }
    }
    compiler.plan.rematerialise_from.iter_mut().for_each(|points| *points = 2);
    compiler.plan.huge_mask = 12;
    compiler.plan.blocks = Some(Blocks {
        cached_bytes: 16,
        least_bytes: 4,
        most_bytes: 8192,
        huge_bytes: 8,
        least_rows: 2,
        least_run: 1,
        narrow_bytes: 1024,
        weight_bytes: 8192,
        least_reuse: 1,
        most_plain_matmuls: 3,
    });
    compiler
}

/// A second run starts from what the first has written.
fn runs(module: &Module) -> usize {
    if module.weights.is_empty() { 1 } else { 2 }
}

/// A module's program, and what came of running it.
pub struct Planned {
    pub program: Program,
    /// For each run, its results and then the weights.
    pub outputs: Vec<Vec<Tensor>>,
    /// Whether the program serves other sizes of the inputs too.
    pub is_padded: bool,
}

impl Planned {
    pub fn new(module: &Module, inputs: &[Tensor], compiler: &Compiler) -> Result<Self, String> {
        let mut compiled = Compiled::new(module.clone(), compiler).map_err(|error| error.to_string())?;
        Self::bound(&mut compiled, module, inputs, compiler)
    }

    /// The same for a module that has been compiled, and may have run at other sizes.
    pub fn bound(
        compiled: &mut Compiled,
        module: &Module,
        inputs: &[Tensor],
        compiler: &Compiler,
    ) -> Result<Self, String> {
        let mut attempt = || -> Result<Self, anfora::Error> {
            let bound = compiled.bind(inputs.iter().map(|x| (x.dtype(), x.shape())))?;
            let initial = module
                .weights
                .values()
                .map(|weight| compiler.device.store(weight.initial_value(0).unwrap()).unwrap());
            let (mut weights, mut outputs): (Vec<_>, _) = (initial.collect(), Vec::new());
            for _ in 0..runs(module) {
                let mut results = bound.new_outputs()?;
                bound.run_on(inputs.iter(), &mut results, weights.iter_mut())?;
                results.extend(weights.iter().map(|weight| weight.to_tensor().unwrap()));
                outputs.push(results);
            }
            let program = bound.plan().program.clone();
            let is_padded =
                program.arguments().filter(|it| it.1 == anfora_program::Role::Input).count() > inputs.len();
            Ok(Self { program, outputs, is_padded })
        };
        attempt().map_err(|error| error.to_string())
    }
}

/// What the reference evaluator gives for [`Planned::outputs`]. With `rounds`, it rounds as the types do.
pub fn expected(module: &Module, inputs: &[Tensor], rounds: bool) -> Result<Vec<Vec<ExactArray>>, String> {
    let mut evaluator = Evaluator::new(module);
    evaluator.rounds = rounds;
    let run = |_| {
        let results = evaluator.run(&values(inputs)).map_err(|error| format!("reference: {error}"))?;
        let weights = module.weights.keys().map(|weight| evaluator.weight(weight));
        results.arrays().into_iter().cloned().map(Ok).chain(weights).collect()
    };
    (0..runs(module)).map(run).collect()
}

/// Runs a module compiled and on the reference evaluator, and compares results and weights.
pub fn check_planned(module: &Module, inputs: &[Tensor], compiler: &Compiler) -> Result<Planned, String> {
    check_outputs(Planned::new(module, inputs, compiler)?, module, inputs)
}

pub fn check_outputs(planned: Planned, module: &Module, inputs: &[Tensor]) -> Result<Planned, String> {
    for (run, (outputs, expected)) in planned.outputs.iter().zip(expected(module, inputs, false)?).enumerate()
    {
        assert_eq!(outputs.len(), expected.len());
        for (at, (got, expected)) in outputs.iter().zip(&expected).enumerate() {
            compare(got, expected, 1.0).map_err(|why| format!("run {run}, output {at}: {why}"))?;
        }
    }
    Ok(planned)
}

pub fn check_compiled(module: &Module, inputs: &[Tensor], options: &Options) -> Result<(), String> {
    check_planned(module, inputs, &options.compiler().unwrap()).map(drop)
}
