//! A step that runs on external buffers, which PyTorch owns, made into a trainer that owns all it needs.

use anfora_ir::{Module, Op, Origin, Val, Weight, WeightData};

use crate::additions::Additions;
use crate::rebuild::{builder_with, rebuild};
use crate::recipe::{Method, ParameterSet};
use crate::saved::parse_attribute;
use crate::{DType, Error, Loss, Model, Optimizer, Options, Schedule, Tensor, Trainer};

/// The weight that random numbers are drawn from, as in imported models.
const RANDOM_STATE: &str = "anfora.random_state";

/// A module whose inputs are a batch, then `borrowed`, then a random key if it takes one. Its results
/// end with the new value of each input that it writes.
pub struct ExternalGraph {
    pub module: Module,
    /// For each of its weights, the step's weight that it is, and that one's axes in the module's order.
    pub weights: Vec<(Weight, Vec<usize>)>,
    /// The step's weights that it takes as inputs.
    pub borrowed: Vec<Weight>,
    pub takes_key: bool,
    pub written_inputs: Vec<usize>,
    /// The guards on its sizes: each in words, and as a size in the text form that must not
    /// be negative.
    pub guards: Vec<(String, String)>,
}

/// Parameters that share an optimizer, by its position, and have had equally many updates.
pub struct ExternalPart {
    pub weights: Vec<Weight>,
    pub optimizer: usize,
    pub updates: u64,
}

pub struct ExternalStep {
    /// Its first result is the loss.
    pub training: ExternalGraph,
    pub inference: Option<ExternalGraph>,
    pub input_names: Vec<String>,
    pub weights: Vec<WeightData>,
    pub random_key: i64,
    pub optimizers: Vec<Optimizer>,
    pub parts: Vec<ExternalPart>,
    /// The optimizer's state, as far as it has any, under names like `weight.exp_avg`.
    pub state: Vec<(String, Tensor)>,
    pub accumulate: usize,
    /// How many micro-batches of the next update have been added up.
    pub pending: u64,
}

impl ExternalStep {
    pub fn into_trainer(mut self) -> Result<Trainer, Error> {
        if self.inference.iter().chain([&self.training]).any(|graph| graph.takes_key) {
            self.weights.push(WeightData::new(
                RANDOM_STATE,
                Tensor::scalar(DType::I64, self.random_key),
                false,
            ));
        }
        let module = self.owned(&self.training)?;
        let inference = self.inference.as_ref().map(|graph| self.owned(graph)).transpose()?;
        let additions = Additions { inference, ..Additions::default() };
        if !additions.is_like(&module) {
            return Err(Error::Usage("the step takes or gives other tensors outside training".into()));
        }
        let model = Model::from_parts(module, None, additions, &Options::default())?;
        let updates = self.parts.iter().map(|part| part.updates).max().unwrap_or(0);
        let part = |part: ExternalPart| ParameterSet {
            weights: part.weights,
            optimizer: part.optimizer,
            decays: true,
            lag: updates - part.updates,
        };
        let method = Method {
            precision: crate::Precision::F32,
            loss: Loss::Output,
            class_axis: None,
            optimizers: self.optimizers,
            parts: self.parts.into_iter().map(part).collect(),
            schedule: Schedule::default(),
            accumulate: self.accumulate,
        };
        let mut trainer = Trainer::from_method(&model, method)?;
        trainer.adopt(&self.state, updates * self.accumulate as u64 + self.pending)?;
        Ok(trainer)
    }

    /// The module that takes a batch alone, and has the step's weights in their own shapes.
    fn owned(&self, graph: &ExternalGraph) -> Result<Module, Error> {
        let (old, b) = (&graph.module, builder_with(&self.weights));
        let own = |weight: Weight| &graph.weights[weight.as_u32() as usize];
        let body = rebuild(old, &b, |data, inputs| {
            let order = || Some(&own(old.referent(data.inputs[0])?).1);
            match &data.op {
                Op::WeightRef(reference) => Some(b.weight(own(reference.weight).0)),
                Op::Load(_) => {
                    Some(b.apply_exact(data.op.clone(), inputs).transpose(order()?.iter().copied()))
                }
                Op::Assign(_) => {
                    let (order, mut inputs) = (order()?, inputs.to_vec());
                    let mut inverse: Vec<_> = (0..order.len()).collect();
                    inverse.sort_by_key(|&axis| order[axis]);
                    inputs[1] = inputs[1].transpose(inverse);
                    Some(b.apply_exact(data.op.clone(), &inputs))
                }
                _ => None,
            }
        });
        let margins = graph.guards.iter().map(|(words, margin)| {
            let values = [("values", parse_attribute(margin).map_err(Error::Usage)?)];
            Ok((words, Op::from_name("dims", &values).map_err(Error::Usage)?))
        });
        let margins = margins.collect::<Result<Vec<_>, Error>>()?;
        let types = old.parameters(old.entry).map(|(_, ty)| ty.clone());
        let parameters: Vec<_> = self.input_names.iter().map(String::as_str).zip(types).collect();
        let entry = b.with_origin(Origin::new("the model"), || {
            b.main(&parameters, |batch| {
                let mut arguments = batch.to_vec();
                arguments.extend(graph.borrowed.iter().map(|&weight| b.weight(weight).loaded()));
                if graph.takes_key {
                    let state = b.weight(Weight::from_u32(self.weights.len() as u32 - 1));
                    arguments.push(state + 1);
                    state.assign(arguments[arguments.len() - 1]);
                }
                let mut results = b.inline(b.function(body), &arguments).items();
                let written: Vec<Val<'_>> = results.split_off(results.len() - graph.written_inputs.len());
                for (at, value) in graph.written_inputs.iter().zip(written) {
                    if let Some(at) = at.checked_sub(batch.len()) {
                        b.weight(graph.borrowed[at]).assign(value);
                    }
                }
                results[0] = results[0].reshape(&[]);
                for (words, margin) in margins {
                    let what = format!("the export assumes {words}, but its margin");
                    results[0] = results[0].depend(b.apply(margin, &[]).check_range(0, i32::MAX, &what));
                }
                b.tuple(&results)
            })
        });
        let mut module = b.finish()?;
        module[entry].result_names = vec!["loss".into()];
        Ok(module.compact())
    }
}
