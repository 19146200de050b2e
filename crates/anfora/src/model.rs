use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anfora_ir::{Class, Initializer, Module, Op, TensorType, Type};

use crate::additions::Additions;
use crate::engine::{Compiled, Compiler, Storage};
use crate::error::unknown;
use crate::pattern::live_nodes;
use crate::{Error, Options, Tensor};

/// An input or an output of a model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Port {
    pub name: String,
    pub ty: TensorType,
}

/// A graph and the current values of its weights. Clones share them, and so do a model's trainers.
#[derive(Clone)]
pub struct Model {
    pub(crate) definition: Arc<Definition>,
    state: Arc<Mutex<ModelState>>,
}

pub(crate) struct Definition {
    /// As it was given, but with no weight values.
    pub module: Module,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub options: Options,
    pub compiler: Compiler,
    /// The ONNX file that it was read from.
    pub onnx: Option<PathBuf>,
    pub additions: Additions,
}

pub(crate) struct ModelState {
    pub weights: Vec<Box<dyn Storage>>,
    /// How often weights have been replaced, other than by a step.
    pub edits: u64,
    forward: Option<Compiled>,
    pub evaluation: Option<Compiled>,
    layout: Option<String>,
}

impl Model {
    pub fn new(module: Module, options: &Options) -> Result<Self, Error> {
        Self::from_parts(module, None, Additions::default(), options)
    }

    /// Reads a model in the text form.
    pub fn parse(text: &str, options: &Options) -> Result<Self, Error> {
        Self::new(anfora_ir::text::parse("<text>", text)?, options)
    }

    pub(crate) fn from_parts(
        mut module: Module,
        onnx: Option<PathBuf>,
        mut additions: Additions,
        options: &Options,
    ) -> Result<Self, Error> {
        module.verify()?;
        let (compiler, mut weights) = (options.compiler()?, Vec::new());
        for weight in module.weights.values_mut() {
            let value = weight.initial_value(options.seed).map_err(Error::Usage)?;
            weight.initial = Initializer::External;
            weights.push(compiler.device.store(value)?);
        }
        additions.inference.iter_mut().for_each(|other| other.weights.clone_from(&module.weights));
        let input = |(name, ty): (&str, &Type)| match ty {
            Type::Tensor(ty) => Ok(Port { name: name.into(), ty: ty.clone() }),
            _ => Err(Error::Usage(format!("the model's input `{name}` needs a tensor type"))),
        };
        let inputs = module.parameters(module.entry).map(input).collect::<Result<_, _>>()?;
        let layout = additions.layout.take();
        let definition = Definition {
            inputs,
            outputs: outputs(&module, &compiler)?,
            module,
            options: options.clone(),
            compiler,
            onnx,
            additions,
        };
        Ok(Self {
            definition: Arc::new(definition),
            state: Arc::new(Mutex::new(ModelState {
                weights,
                edits: 0,
                forward: None,
                evaluation: None,
                layout,
            })),
        })
    }

    pub fn inputs(&self) -> &[Port] {
        &self.definition.inputs
    }

    pub fn outputs(&self) -> &[Port] {
        &self.definition.outputs
    }

    /// Whether the graph applies an optimizer itself, as one that MindSpore exports for training does.
    pub fn is_step(&self) -> bool {
        let module = &self.definition.module;
        live_nodes(module).map(|node| &module[node]).any(|data| {
            matches!(data.op.class(), Class::Updates(_))
                && !matches!(data.op, Op::Assign(_))
                && !matches!(module[data.inputs[0]].ty, Type::Tensor(_))
        })
    }

    /// Computes the outputs. What the graph writes to its weights lasts.
    ///
    /// An input of another element type is converted, unless that would change an integer's value.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        let inputs = conform(inputs, self.inputs())?;
        let ModelState { weights, forward, .. } = &mut *self.lock();
        let forward = match forward {
            Some(forward) => forward,
            None => {
                let Definition { module, additions, compiler, .. } = &*self.definition;
                let other = additions.inference.as_ref().filter(|_| !additions.calls_as_stated);
                forward.insert(Compiled::new(other.unwrap_or(module).clone(), compiler)?)
            }
        };
        let program = forward.bind(inputs.iter().map(|input| (input.dtype(), input.shape())))?;
        let mut outputs = program.new_outputs()?;
        program.run_on(inputs.iter(), &mut outputs, weights.iter_mut())?;
        Ok(outputs)
    }

    /// A JSON object on how data became this model's inputs and classes, if `anfora train` has made it.
    /// It is saved with the model, with its weights, and with its trainers.
    pub fn layout(&self) -> Option<String> {
        self.lock().layout.clone()
    }

    #[doc(hidden)]
    pub fn set_layout(&self, layout: String) {
        self.lock().layout = Some(layout);
    }

    pub fn weight_names(&self) -> impl Iterator<Item = &str> {
        self.definition.module.weights.values().map(|weight| weight.name.as_str())
    }

    /// A weight's value now. Later steps do not change the tensor.
    pub fn weight(&self, name: &str) -> Result<Tensor, Error> {
        Ok(self.lock().weights[self.position(name)?].to_tensor()?)
    }

    /// Every weight's name and value, all from one moment.
    pub fn weights(&self) -> Result<Vec<(String, Tensor)>, Error> {
        let state = self.lock();
        self.weight_names()
            .zip(&state.weights)
            .map(|(name, weight)| Ok((name.into(), weight.to_tensor()?)))
            .collect()
    }

    /// Replaces weights by name: all of these, or if one does not fit, none.
    pub fn set_weights(&self, weights: &[(String, Tensor)]) -> Result<(), Error> {
        let stored = weights.iter().map(|(name, value)| {
            let position = self.position(name)?;
            let ty = &self.definition.module.weights.values().as_slice()[position].ty;
            if ty.sizes().as_deref() != Some(value.shape()) {
                return Err(Error::Usage(format!(
                    "weight `{name}` is {ty}, but the value is {}",
                    TensorType::of(value)
                )));
            }
            Ok((position, self.definition.compiler.device.store(convert(value, name, ty)?)?))
        });
        let (stored, mut state) = (stored.collect::<Result<Vec<_>, _>>()?, self.lock());
        stored.into_iter().for_each(|(position, storage)| state.weights[position] = storage);
        state.edits += 1;
        Ok(())
    }

    /// The graph, with the weights' current values.
    pub fn module(&self) -> Result<Module, Error> {
        let mut module = self.definition.module.clone();
        for (weight, (_, value)) in module.weights.values_mut().zip(self.weights()?) {
            weight.initial = Initializer::Value(value);
        }
        Ok(module)
    }

    fn position(&self, name: &str) -> Result<usize, Error> {
        self.weight_names()
            .position(|known| known == name)
            .ok_or_else(|| unknown("weight", name, self.weight_names()))
    }

    /// A step either finishes or changes nothing, so a panic elsewhere leaves the weights whole.
    pub(crate) fn lock(&self) -> MutexGuard<'_, ModelState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) fn outputs(module: &Module, compiler: &Compiler) -> Result<Vec<Port>, Error> {
    fn flatten(ty: &Type, tensors: &mut Vec<TensorType>) -> Result<(), String> {
        match ty {
            Type::Tuple(items) => items.iter().try_for_each(|item| flatten(item, tensors)),
            _ => ty.as_tensor().map(|tensor| tensors.push(tensor.clone())),
        }
    }
    let mut result = module.signature(module.entry).result;
    if !result.is_decided() {
        let prepared = anfora_passes::prepare(module.clone(), &compiler.passes)?;
        result = prepared.signature(prepared.entry).result;
    }
    let mut types = Vec::new();
    flatten(&result, &mut types).map_err(|why| Error::Usage(format!("in the model's result: {why}")))?;
    let (names, is_alone) = (&module[module.entry].result_names, types.len() == 1);
    let name = |at: usize| {
        names
            .get(at)
            .cloned()
            .unwrap_or_else(|| if is_alone { "output".into() } else { format!("output{at}") })
    };
    Ok(types.into_iter().enumerate().map(|(at, ty)| Port { name: name(at), ty }).collect())
}

/// The inputs in the element types of their ports. If they have them already, nothing is allocated.
pub(crate) fn conform<'t>(inputs: &'t [Tensor], ports: &[Port]) -> Result<Cow<'t, [Tensor]>, Error> {
    if inputs.len() != ports.len() {
        let names: Vec<_> = ports.iter().map(|port| port.name.as_str()).collect();
        return Err(Error::Usage(format!(
            "expected {} arrays ({}), but got {}",
            ports.len(),
            names.join(", "),
            inputs.len()
        )));
    }
    let mut conformed = Cow::Borrowed(inputs);
    for (at, port) in ports.iter().enumerate().filter(|(at, port)| inputs[*at].dtype() != port.ty.dtype) {
        conformed.to_mut()[at] = convert(&inputs[at], &port.name, &port.ty)?;
    }
    Ok(conformed)
}

fn convert(tensor: &Tensor, name: &str, ty: &TensorType) -> Result<Tensor, Error> {
    let dtype = ty.dtype;
    let is_lost = |value: &crate::Scalar| {
        !dtype.is_float() && value.cast(dtype).cast(tensor.dtype()).as_f64() != value.as_f64()
    };
    match tensor.scalars().enumerate().find(|(_, value)| is_lost(value)) {
        Some((at, value)) => Err(Error::Usage(format!(
            "`{name}` must hold values of type {dtype}, but element {at} is {value}"
        ))),
        None => Ok(tensor.cast(dtype)?),
    }
}
