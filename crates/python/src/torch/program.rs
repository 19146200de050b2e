use anfora::engine::{Argument, Bound as Program, Compiled, Digest, Hyper, Proposal, Role, Step};
use anfora::ir::Module;
use anfora::{DType, Error};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;

use super::device::TorchDevice;
use super::team::TorchTeam;
use crate::error;

/// A compiled module that runs on PyTorch's memory. Its inputs are tensors, then a random key if it
/// takes one, then the hyper-parameters if it trains.
#[pyclass(module = "anfora._native")]
pub struct TorchProgram(std::sync::Mutex<State>);

struct State {
    compiled: Compiled,
    device: TorchDevice,
    input_types: Vec<DType>,
    /// The shape of each input that holds no symbol, as the key and the hyper-parameters do not.
    fixed_shapes: Vec<Vec<usize>>,
    /// The address and the size in bytes of each weight.
    weights: Vec<(usize, usize)>,
    digest: Digest,
}

/// A call among other ranks: their team, the number of earlier calls, the rows of this rank's batch, and a
/// digest of what its capture depends on besides the tensors' types.
type Among<'py> = (PyRef<'py, TorchTeam>, u64, u64, u64);

fn bytes(dtype: DType, shape: &[usize]) -> usize {
    dtype.size() * shape.iter().product::<usize>()
}

impl TorchProgram {
    pub fn new(module: Module, device: &TorchDevice) -> Result<Self, Error> {
        let inputs = module.parameters(module.entry).filter_map(|(_, ty)| ty.as_tensor().ok());
        let (input_types, fixed_shapes) = inputs.map(|ty| (ty.dtype, ty.sizes().unwrap_or_default())).unzip();
        let weights = module.weights.values().map(|weight| &weight.ty);
        let weights = weights.map(|ty| (0, bytes(ty.dtype, &ty.sizes().unwrap_or_default()))).collect();
        let compiled = Compiled::new(module, &device.target)?;
        Ok(Self(
            State {
                compiled,
                device: device.clone(),
                input_types,
                fixed_shapes,
                weights,
                digest: Digest::default(),
            }
            .into(),
        ))
    }

    pub fn known_as(mut self, digest: Digest) -> Self {
        self.state().digest = digest;
        self
    }

    fn state(&mut self) -> &mut State {
        self.0.get_mut().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

fn bind<'c>(
    compiled: &'c mut Compiled,
    types: &[DType],
    fixed_shapes: &[Vec<usize>],
    shapes: &[Vec<usize>],
) -> Result<&'c mut Program, Error> {
    let shapes = shapes.iter().chain(fixed_shapes.iter().skip(shapes.len()));
    compiled.bind(types.iter().copied().zip(shapes.map(Vec::as_slice)))
}

#[pymethods]
impl TorchProgram {
    /// Compiles for input tensors of these shapes, and gives the shape and element type of each output.
    fn plan(&mut self, py: Python<'_>, shapes: Vec<Vec<usize>>) -> PyResult<Vec<(Vec<usize>, &'static str)>> {
        let State { compiled, input_types, fixed_shapes, .. } = self.state();
        let program = py.detach(|| bind(compiled, input_types, fixed_shapes, &shapes)).map_err(error)?;
        Ok(program.outputs().iter().map(|(dtype, shape)| (shape.clone(), dtype.name())).collect())
    }

    /// The bytes of temporaries for these shapes.
    fn peak_memory(&mut self, py: Python<'_>, shapes: Vec<Vec<usize>>) -> PyResult<usize> {
        let State { compiled, input_types, fixed_shapes, .. } = self.state();
        let program = py.detach(|| bind(compiled, input_types, fixed_shapes, &shapes)).map_err(error)?;
        Ok(program.plan().program.arena_bytes)
    }

    /// The optimised module, and its program for these shapes.
    fn explain(&mut self, shapes: Vec<Vec<usize>>) -> PyResult<(String, String)> {
        let State { compiled, input_types, fixed_shapes, .. } = self.state();
        let program =
            bind(compiled, input_types, fixed_shapes, &shapes).map_err(error)?.plan().program.to_string();
        Ok((compiled.module().to_string(), program))
    }

    /// Compiles for a GPU of this compute capability, which need not be there, and counts the kernels.
    fn compile_for_gpu(&mut self, shapes: Vec<Vec<usize>>, capability: u32) -> PyResult<usize> {
        let State { compiled, input_types, fixed_shapes, .. } = self.state();
        let program = &bind(compiled, input_types, fixed_shapes, &shapes).map_err(error)?.plan().program;
        anfora_cuda::compile(std::slice::from_ref(program), capability).map_err(error)
    }

    /// Takes the address of each weight, for all later runs.
    fn lend(&mut self, addresses: Vec<usize>) -> PyResult<()> {
        let weights = &mut self.state().weights;
        if addresses.len() != weights.len() {
            return Err(error(format!("the program has {} weights", weights.len())));
        }
        weights.iter_mut().zip(addresses).for_each(|(weight, address)| weight.0 = address);
        Ok(())
    }

    /// Runs on contiguous tensors of the planned types. `hyper` has the settings of each group of
    /// weights, and the largest norm of the gradients. If it fails, the other ranks have been told.
    #[allow(clippy::too_many_arguments)] // A class to hold them would cost each step a microsecond.
    fn run(
        &mut self,
        py: Python<'_>,
        shapes: Vec<Vec<usize>>,
        inputs: Vec<usize>,
        outputs: Vec<usize>,
        key: Option<i64>,
        hyper: Option<(Vec<Bound<'_, PyDict>>, f64)>,
        stream: usize,
        among: Option<Among<'_>>,
    ) -> PyResult<()> {
        let among = among.as_ref().map(|(team, steps, rows, context)| (&**team, *steps, *rows, *context));
        let refuse = |why: &dyn std::fmt::Display| {
            among.map(|(team, ..)| team.with(|team| team.refuse(&why.to_string())))
        };
        let hyper = hyper.map(|(groups, max_grad_norm)| hyper_values(&groups, max_grad_norm)).transpose();
        let mut hyper = hyper.inspect_err(|why| _ = py.detach(|| refuse(why)))?;
        let State { compiled, device, input_types, fixed_shapes, weights, digest } = self.state();
        let lay_out = || {
            let program = bind(compiled, input_types, fixed_shapes, &shapes)?;
            let input_bytes = input_types.iter().zip(&shapes).map(|(&dtype, shape)| bytes(dtype, shape));
            let inputs: Vec<_> =
                inputs.into_iter().zip(input_bytes).map(|memory| (memory, Role::Input)).collect();
            let output_bytes = program.outputs().iter().map(|(dtype, shape)| bytes(*dtype, shape));
            let outputs = outputs.into_iter().zip(output_bytes).map(|memory| (memory, Role::Output));
            let rest: Vec<_> =
                outputs.chain(weights.iter().copied().zip(program.weight_roles().iter().copied())).collect();
            let overlaps = |a: (usize, usize), b: (usize, usize)| a.0.max(b.0) < (a.0 + a.1).min(b.0 + b.1);
            for (at, &(input, _)) in inputs.iter().enumerate() {
                if rest.iter().any(|&(weight, role)| role == Role::State && overlaps(input, weight)) {
                    let why = format!(
                        "input tensor {at} shares memory with one that the step updates: pass a copy"
                    );
                    return Err(Error::Usage(why));
                }
            }
            Ok((program, inputs, rest))
        };
        let run = || {
            let (program, inputs, rest) = lay_out().inspect_err(|why| _ = refuse(why))?;
            if let Some(((team, steps, rows, context), hyper)) = among.zip(hyper.as_mut()) {
                let digest = Digest { inputs: digest.inputs ^ context, ..*digest };
                let proposal = Proposal { digest, steps, hyper, rows, is_edited: false };
                let agreement = team.with(|team| team.agree(&proposal, program))?;
                hyper.extend(agreement.share.into_values());
            }
            // SAFETY: `anfora.torch` keeps these tensors alive through the call, has checked that they
            // have the planned types and device, and that weights which are written overlap no other.
            // The outputs are new, and the inputs were checked above.
            let lent =
                |&((address, bytes), role): &(_, Role)| unsafe { device.argument(address, bytes, role) };
            let key = key.as_ref().map(|key| Argument::Read(bytemuck::bytes_of(key)));
            let hyper = hyper.as_ref().map(|values| Argument::Read(bytemuck::cast_slice(values)));
            // SAFETY: `anfora.torch` passes PyTorch's current stream.
            let _turn = unsafe { device.use_stream(stream)? };
            let arguments = &mut inputs.iter().map(lent).chain(key).chain(hyper).chain(rest.iter().map(lent));
            match among {
                Some((team, ..)) => team.with(|team| team.run(program, arguments)),
                None => program.run(arguments),
            }
        };
        py.detach(run).map_err(error)
    }
}

pub(super) fn hyper_values(groups: &[Bound<'_, PyDict>], max_grad_norm: f64) -> PyResult<Vec<f64>> {
    let read = |settings: &Bound<'_, PyDict>| {
        let mut hyper = Hyper::default();
        for (name, value) in settings {
            let name: PyBackedStr = name.extract()?;
            *hyper.field(&name).ok_or_else(|| error(format!("there is no setting `{name}`")))? =
                value.extract()?;
        }
        Ok(hyper)
    };
    Ok(Step::hyper_values(groups.iter().map(read).collect::<PyResult<Vec<_>>>()?, max_grad_norm).collect())
}
