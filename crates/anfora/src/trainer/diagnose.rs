//! Finds where a loss or a weight that is not finite comes from.
//!
//! The graph is compiled once more, with a test on every value. The search then goes back from
//! the loss, so an infinity that does no harm, such as an attention mask's, is never blamed.

use std::collections::HashMap;

use anfora_ir::{Builder, Class, DType, Module, Node, Op, Val};

use super::Trainer;
use crate::engine::{Compiled, Ownership, StepSpec, owned_step};
use crate::rebuild::{builder_with, rebuild};
use crate::{Error, Tensor};

/// Whether a tensor is all finite, holds an infinity, or holds a NaN.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Worst {
    Finite,
    Infinity,
    Nan,
}

impl Trainer {
    /// Names the first operator that makes the loss on this batch infinite or NaN, or the input or the
    /// weight that is so already. If the loss is finite, it does the same for the weights that a step
    /// would leave, and gives `None` if they are too. It compiles for the purpose, and changes nothing.
    pub fn why_not_finite(&self, batch: &[Tensor]) -> Result<Option<String>, Error> {
        let (objective, inputs) = self.fitted(batch)?;
        let (module, mut inputs) = (Self::with_loss(&self.model, objective)?, inputs.into_owned());
        if let Some(cause) = self.search(&module, &inputs)?.cause(module[module.entry].result) {
            return Ok(Some(cause));
        }
        let hyper: Vec<_> = self.method.hyper_values(self.updates(), self.first_step()).collect();
        inputs.push(Tensor::new(&[hyper.len()], &hyper)?);
        let spec = StepSpec { requires_finite_loss: false, ..self.method.spec() };
        let ownership = Ownership { weighs: false, ..self.method.ownership() };
        let step = owned_step(module, &spec, ownership, &self.model.definition.compiler)?.0.update;
        let writes = step
            .body(step.entry)
            .into_iter()
            .filter(|&node| matches!(step[node].op.class(), Class::Updates(_)));
        Ok(self.search(&step, &inputs)?.cause(writes))
    }

    /// Runs a module that has the model's weights, and perhaps the slots, on copies of them.
    fn search<'m>(&self, module: &'m Module, inputs: &[Tensor]) -> Result<Search<'m>, Error> {
        let ((tested, nodes), mut compiler) = (with_tests(module)?, self.model.definition.compiler.clone());
        compiler.plan.memory_budget = None;
        let mut state = self.model.weights()?;
        if module.weights.len() > state.len() {
            state.extend(self.slot_values()?);
        }
        let state = state.into_iter().take(module.weights.len());
        let mut copies =
            state.map(|(_, value)| compiler.device.store(value)).collect::<Result<Vec<_>, _>>()?;
        let mut compiled = Compiled::new(tested, &compiler)?;
        let program = compiled.bind(inputs.iter().map(|input| (input.dtype(), input.shape())))?;
        let mut levels = program.new_outputs()?;
        program.run_on(inputs.iter(), &mut levels, copies.iter_mut())?;
        let worst = |level: &Tensor| {
            [Worst::Finite, Worst::Infinity, Worst::Nan][level.get(0).as_f64().clamp(0.0, 2.0) as usize]
        };
        Ok(Search { module, worst: nodes.into_iter().zip(levels.iter().map(worst)).collect() })
    }
}

/// The module that gives a [`Worst`] for each of these nodes of the entry graph.
fn with_tests(old: &Module) -> Result<(Module, Vec<Node>), Error> {
    fn level<'g>(b: &'g Builder, value: Val<'g>) -> Option<Val<'g>> {
        let floats = value.leaves().into_iter().filter(|leaf| !leaf.is_weight() && leaf.dtype().is_float());
        let levels = floats.map(|x| {
            let [is_finite, is_number] = [x.abs().less(f64::INFINITY), x.abs().at_most(f64::INFINITY)];
            (2.0 - is_finite.cast(DType::F32) - is_number.cast(DType::F32)).amax(0..x.rank(), false)
        });
        levels.reduce(Val::max).map(|level| level.max(b.scalar(DType::F32, 0)))
    }
    let (b, body, mut copies) = (builder_with(old.weights.values()), old.body(old.entry), HashMap::new());
    let entry = rebuild(old, &b, |data, inputs| {
        copies.extend(data.inputs.iter().copied().zip(inputs.iter().copied()));
        None
    });
    copies.extend(old[old.entry].result.zip(b.module()[entry].result.map(|result| b.val(result))));
    let (nodes, result) = b.within(entry, || {
        let tested = body.into_iter().filter_map(|node| Some((node, level(&b, *copies.get(&node)?)?)));
        let (nodes, levels): (Vec<_>, Vec<_>) = tested.unzip();
        (nodes, b.tuple(&levels).node())
    });
    b.module_mut()[entry].result = Some(result);
    Ok((b.finish()?.compact(), nodes))
}

struct Search<'m> {
    module: &'m Module,
    worst: HashMap<Node, Worst>,
}

impl Search<'_> {
    /// Describes the origin of the first of these nodes that is not finite.
    fn cause(&self, nodes: impl IntoIterator<Item = Node>) -> Option<String> {
        let maker = self.source(nodes.into_iter().find(|&node| self.worst(node) > Worst::Finite)?);
        let earlier =
            self.worst_operand(maker).map(|operand| self.account(self.source(operand)) + ", and then ");
        Some(earlier.unwrap_or_default() + &self.account(maker))
    }

    fn worst(&self, node: Node) -> Worst {
        self.worst.get(&node).copied().unwrap_or(Worst::Finite)
    }

    /// The first of the operands that are furthest from finite, since masks tend to come last.
    fn worst_operand(&self, node: Node) -> Option<Node> {
        let operands =
            self.module[node].inputs.iter().copied().filter(|&input| self.worst(input) > Worst::Finite);
        operands.reduce(|first, other| if self.worst(other) > self.worst(first) { other } else { first })
    }

    /// The node that makes what `node` holds from operands that are not as bad.
    fn source(&self, mut node: Node) -> Node {
        while let Some(operand) =
            self.worst_operand(node).filter(|&operand| self.worst(operand) >= self.worst(node))
        {
            node = operand;
        }
        node
    }

    fn account(&self, node: Node) -> String {
        let (data, what) =
            (&self.module[node], if self.worst(node) == Worst::Nan { "NaN" } else { "an infinity" });
        let weight = data.inputs.first().and_then(|&input| self.module.referent(input));
        match (&data.op, weight) {
            (Op::Parameter(parameter), _) => format!("the input `{}` holds {what}", parameter.name),
            (Op::Load(_), Some(weight)) => format!("the weight `{}` holds {what}", self.module[weight].name),
            (op, _) => format!("`{}` at {} makes {what}", op.name(), data.origin),
        }
    }
}
