use anfora::engine::{Algorithm, Group, StepSpec, Team, split_gradient, training_step};
use anfora::ir::Weight;
use anfora_aten::Imported;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::device::TorchDevice;
use super::program::TorchProgram;
use crate::error;

/// A recorded forward pass.
#[pyclass(frozen, module = "anfora._native")]
pub struct TorchModel(pub(super) Imported);

/// The positions of a group's weights, its algorithm's name, and the switches that are on.
pub(super) type GroupSpec = (Vec<u32>, String, Vec<String>);

/// The update, what the other micro-batches run, the weight and the name of each slot, and the weights
/// that get a gradient.
type Training = (TorchProgram, Option<TorchProgram>, Vec<(u32, &'static str)>, Vec<u32>);

#[pymethods]
impl TorchModel {
    #[new]
    fn new(py: Python<'_>, tape: &str, constants: Vec<PyBackedBytes>) -> PyResult<Self> {
        let constants: Vec<&[u8]> = constants.iter().map(AsRef::as_ref).collect();
        py.detach(|| anfora_aten::import(tape, &constants))
            .map(Self)
            .map_err(|faults| error(faults.join("\n")))
    }

    #[getter]
    fn takes_key(&self) -> bool {
        self.0.takes_key
    }

    #[getter]
    fn written_inputs(&self) -> Vec<usize> {
        self.0.written_inputs.clone()
    }

    #[getter]
    fn written_weights(&self) -> Vec<usize> {
        self.0.written_weights.clone()
    }

    fn evaluation(&self, py: Python<'_>, device: &TorchDevice) -> PyResult<TorchProgram> {
        py.detach(|| TorchProgram::new(self.0.module.clone(), device)).map_err(error)
    }

    fn training(
        &self,
        py: Python<'_>,
        device: &TorchDevice,
        groups: Vec<GroupSpec>,
        clips: bool,
        micro_batches: usize,
        rank: Option<usize>,
    ) -> PyResult<Training> {
        let groups = groups.into_iter().map(group).collect::<PyResult<_>>()?;
        let spec = StepSpec { groups, clips, micro_batches, requires_finite_loss: false, rank };
        let mut device = device.clone();
        if rank.is_some() {
            device.target = Team::target(&device.target);
        }
        let build = || -> Result<Training, anfora::Error> {
            let step = training_step(self.0.module.clone(), &spec, &device.target)?;
            let program =
                |module| Ok::<_, anfora::Error>(TorchProgram::new(module, &device)?.known_as(step.digest));
            Ok((
                program(step.update)?,
                step.accumulate.map(program).transpose()?,
                step.slots.iter().map(|slot| (slot.of.as_u32(), slot.name)).collect(),
                step.trained.iter().map(|weight| weight.as_u32()).collect(),
            ))
        };
        py.detach(build).map_err(error)
    }

    /// The forward and the backward program, which inputs the latter reads, and which variables get a
    /// gradient.
    fn split(
        &self,
        py: Python<'_>,
        device: &TorchDevice,
        results: Vec<usize>,
        variables: Vec<usize>,
    ) -> PyResult<(TorchProgram, TorchProgram, Vec<bool>, Vec<bool>)> {
        let Imported { module, written_inputs, .. } = &self.0;
        let build = || -> Result<_, anfora::Error> {
            let split = split_gradient(module.clone(), &results, &variables, written_inputs, &device.target)?;
            let [forward, backward] =
                [split.forward, split.backward].map(|half| TorchProgram::new(half, device));
            Ok((forward?, backward?, split.reads_input, split.has_gradient))
        };
        py.detach(build).map_err(error)
    }
}

pub(super) fn group((weights, name, switches): GroupSpec) -> PyResult<Group> {
    let is_on = |switch: &str| switches.iter().any(|on| on == switch);
    let algorithm = match name.as_str() {
        "sgd" if is_on("momentum") => Algorithm::Momentum { nesterov: is_on("nesterov") },
        "sgd" => Algorithm::Sgd,
        "rmsprop" => {
            Algorithm::RmsProp { centered: is_on("centered"), momentum: is_on("momentum"), pytorch: true }
        }
        "adam" => Algorithm::Adam { amsgrad: is_on("amsgrad") },
        "adagrad" => Algorithm::Adagrad,
        "ftrl" => Algorithm::Ftrl,
        _ => return Err(error(format!("there is no optimizer `{name}`"))),
    };
    Ok(Group {
        weights: weights.into_iter().map(Weight::from_u32).collect(),
        algorithm,
        decays: is_on("weight_decay"),
        dampens: is_on("dampening"),
        maximize: is_on("maximize"),
    })
}
