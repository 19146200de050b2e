use std::sync::{Mutex, MutexGuard, PoisonError};

use anfora::engine::{Argument, Bound as Program, Compiled, Digest, Proposal, Role};
use anfora::ir::{Module, TensorType};
use anfora::{DType, Error};
use pyo3::prelude::*;

use super::device::TorchDevice;
use super::process_group::TorchProcessGroup;
use crate::error;

/// A compiled module that runs on PyTorch's memory. Its inputs are Python's numbers, an empty tensor whose
/// last axes are the symbols, and then tensors.
#[pyclass(frozen, module = "anfora._native")]
pub struct TorchProgram(Mutex<ProgramState>);

struct ProgramState {
    compiled: Compiled,
    device: TorchDevice,
    inputs: Vec<TensorType>,
    weight_bytes: Vec<usize>,
    /// The latest values of the symbols, and the inputs' shapes for them.
    bound: Option<(Vec<usize>, Vec<Vec<usize>>)>,
}

/// A run among other ranks.
#[derive(FromPyObject)]
pub struct Among<'py> {
    process_group: PyRef<'py, TorchProcessGroup>,
    /// Where this rank's share goes among the numbers.
    share: usize,
    steps: u64,
    rows: u64,
    /// Of what is trained and how, of what the graph may vary with, and of the graph.
    digests: (u64, u64, u64),
    hyper: Vec<f64>,
}

fn bytes(dtype: DType, shape: &[usize]) -> usize {
    dtype.size() * shape.iter().product::<usize>()
}

impl TorchProgram {
    pub fn new(module: Module, device: &TorchDevice) -> Result<Self, Error> {
        let inputs =
            module.parameters(module.entry).filter_map(|(_, ty)| ty.as_tensor().ok().cloned()).collect();
        let weights = module.weights.values().map(|weight| &weight.ty);
        let weight_bytes = weights.map(|ty| bytes(ty.dtype, &ty.sizes().unwrap_or_default())).collect();
        let compiled = Compiled::new(module, &device.compiler)?;
        Ok(Self(ProgramState { compiled, device: device.clone(), inputs, weight_bytes, bound: None }.into()))
    }

    /// Must be called without the interpreter's lock, which a run among ranks takes.
    fn state(&self) -> MutexGuard<'_, ProgramState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn inspect<T: Send>(
        &self,
        py: Python<'_>,
        sizes: Vec<usize>,
        look: impl FnOnce(&Program) -> T + Send,
    ) -> PyResult<T> {
        let inspect = || {
            let ProgramState { compiled, inputs, bound, .. } = &mut *self.state();
            bind(compiled, inputs, bound, sizes).map(|(program, _)| look(program))
        };
        py.detach(inspect).map_err(error)
    }
}

/// The shapes of `types`, where the symbols that the second of them ends with have these values.
pub(super) fn shapes(types: &[TensorType], sizes: &[usize]) -> Vec<Vec<usize>> {
    let symbols =
        types.iter().skip(1).take(1).flat_map(|ty| ty.shape.iter().filter_map(|dim| dim.as_symbol()));
    let bindings = symbols.zip(sizes).map(|(symbol, size)| (symbol.clone(), size.into())).collect();
    let shape =
        |ty: &TensorType| ty.shape.iter().map(|dim| dim.substitute(&bindings).size().unwrap_or(0)).collect();
    types.iter().map(shape).collect()
}

fn bind<'s>(
    compiled: &'s mut Compiled,
    types: &[TensorType],
    bound: &'s mut Option<(Vec<usize>, Vec<Vec<usize>>)>,
    sizes: Vec<usize>,
) -> Result<(&'s mut Program, &'s [Vec<usize>]), Error> {
    bound.take_if(|(latest, _)| *latest != sizes);
    let (_, shapes) = &*bound.get_or_insert_with(|| (sizes.clone(), shapes(types, &sizes)));
    Ok((compiled.bind(types.iter().map(|ty| ty.dtype).zip(shapes.iter().map(Vec::as_slice)))?, shapes))
}

#[pymethods]
impl TorchProgram {
    /// Compiles for these values of the symbols. For each output it gives the shape, the element type, and whether
    /// that shape is only the room for a size that comes from data.
    fn plan(&self, py: Python<'_>, sizes: Vec<usize>) -> PyResult<Vec<(Vec<usize>, &'static str, bool)>> {
        self.inspect(py, sizes, |program| {
            let (cut, outputs) = (program.cut_outputs(), program.outputs().iter().enumerate());
            outputs
                .map(|(at, (dtype, shape))| (shape.clone(), dtype.name(), cut.iter().any(|it| it.0 == at)))
                .collect()
        })
    }

    /// The bytes of temporaries.
    fn peak_memory(&self, py: Python<'_>, sizes: Vec<usize>) -> PyResult<usize> {
        self.inspect(py, sizes, Program::peak_memory)?.map_err(error)
    }

    /// The optimised module, and its program.
    fn explain(&self, py: Python<'_>, sizes: Vec<usize>) -> PyResult<(String, String)> {
        let program = self.inspect(py, sizes, |program| program.plan().program.to_string())?;
        Ok((py.detach(|| self.state().compiled.module().to_string()), program))
    }

    /// Compiles for a GPU of this compute capability, which need not be there, and counts the kernels.
    fn compile_for_gpu(&self, py: Python<'_>, sizes: Vec<usize>, capability: u32) -> PyResult<usize> {
        let compile =
            |bound: &Program| anfora_cuda::compile(std::slice::from_ref(&bound.plan().program), capability);
        self.inspect(py, sizes, compile)?.map_err(error)
    }

    /// Runs on the dense tensors at `addresses`: the inputs, the weights and then the outputs. If it
    /// fails, the other ranks have been told. It gives the position and shape of each output whose size comes from data.
    fn run(
        &self,
        py: Python<'_>,
        mut numbers: Vec<f64>,
        sizes: Vec<usize>,
        addresses: Vec<usize>,
        stream: usize,
        among: Option<Among<'_>>,
    ) -> PyResult<Vec<(usize, Vec<usize>)>> {
        let among = among.as_ref().map(|Among { process_group, share, steps, rows, digests, hyper }| {
            let digest = Digest { update: digests.0, inputs: digests.1, graph: digests.2 };
            (
                &**process_group,
                *share,
                Proposal { digest, steps: *steps, hyper, rows: *rows, is_edited: false },
            )
        });
        let run = || {
            let ProgramState { compiled, device, inputs, weight_bytes, bound } = &mut *self.state();
            let (first_weight, first_output) = (inputs.len() - 2, inputs.len() - 2 + weight_bytes.len());
            let ready = bind(compiled, inputs, bound, sizes).and_then(|(program, shapes)| {
                let fits = addresses.len() == first_output + program.outputs().len()
                    && among.as_ref().is_none_or(|(_, share, _)| share + 2 <= numbers.len());
                fits.then_some((program, shapes))
                    .ok_or_else(|| Error::Usage("the program has other arguments".into()))
            });
            let refuse = |why: &Error| {
                among.iter().for_each(|(process_group, ..)| {
                    process_group.with(|process_group| process_group.refuse(&why.to_string()))
                })
            };
            let (program, shapes) = ready.inspect_err(refuse)?;
            if let Some((process_group, share, proposal)) = &among {
                let agreement = process_group.with(|process_group| process_group.agree(proposal, program))?;
                numbers[*share..][..2].copy_from_slice(&agreement.share.into_values());
            }
            // A backward program that reads no number takes an empty tensor for them.
            numbers.truncate(shapes[0].iter().product());
            let inputs =
                inputs.iter().zip(shapes).skip(2).map(|(ty, shape)| (bytes(ty.dtype, shape), Role::Input));
            let outputs = program.outputs().iter().map(|(dtype, shape)| (bytes(*dtype, shape), Role::Output));
            let weights = weight_bytes.iter().copied().zip(program.weight_roles().iter().copied());
            let tensors = (inputs.zip(&addresses))
                .chain(outputs.zip(&addresses[first_output..]))
                .chain(weights.zip(&addresses[first_weight..]));
            // SAFETY: `anfora.torch` keeps these tensors alive through the call, and has checked that they
            // have the planned types and device, and that weights which are written overlap no other
            // tensor. The outputs are new.
            let borrow = |((bytes, role), &address)| unsafe { device.argument(address, bytes, role) };
            let tensors: Vec<_> = tensors.map(borrow).collect();
            let first = [Argument::Read(bytemuck::cast_slice(&numbers)), Argument::Read(&[])];
            let arguments = &mut first.into_iter().chain(tensors);
            let run = || match &among {
                Some((process_group, ..)) => {
                    process_group.with(|process_group| process_group.run(program, arguments))
                }
                None => program.run(arguments),
            };
            // SAFETY: `anfora.torch` passes PyTorch's current stream.
            unsafe { device.on_stream(stream, run) }?;
            Ok::<_, Error>(program.cut_outputs())
        };
        py.detach(run).map_err(error)
    }
}
