//! A new head on a pretrained body.

use anfora_formats::onnx::Head;
use anfora_ir::{
    Binary, Builder, Dim, Initializer, Module, Node, Op, Origin, TensorType, Weight, WeightData,
};

use crate::error::unknown;
use crate::model::outputs;
use crate::pattern::{live_nodes, viewed_weight};
use crate::rebuild::{builder_with, rebuild};
use crate::{Error, Model, Port};

impl Model {
    /// A new model that runs this one and then `head`, which is written in the text form. Each of the
    /// head's parameters names an output or an input of this model. The new model has this one's
    /// inputs, the head's outputs, and copies of the weights of both.
    pub fn with_head(&self, head: &str) -> Result<Self, Error> {
        self.followed_by(&anfora_ir::text::parse("<head>", head)?)
    }

    fn followed_by(&self, head: &Module) -> Result<Self, Error> {
        if let Some(name) = self.weight_names().find(|name| head.weight_named(name).is_some()) {
            return Err(Error::Usage(format!("the model and the head both have a weight `{name}`")));
        }
        let names = self.outputs().iter().chain(self.inputs()).map(|port| port.name.as_str());
        let source = |(name, _)| {
            names
                .clone()
                .position(|known| known == name)
                .ok_or_else(|| unknown("output or input", name, names.clone()))
        };
        let sources = head.parameters(head.entry).map(source).collect::<Result<Vec<_>, _>>()?;
        fn typed(port: &Port) -> (&str, anfora_ir::Type) {
            (&port.name, port.ty.clone().into())
        }
        let parameters: Vec<_> = self.inputs().iter().map(typed).collect();

        let topped = |mut module: Module| {
            let (body, top) = (module.entry, module.absorb(head));
            let b = Builder::new(module);
            let entry = b.with_origin(Origin::new("<head>"), || {
                b.main(&parameters, |inputs| {
                    let available = [&b.inline(b.function(body), inputs).leaves(), inputs].concat();
                    b.inline(b.function(top), &sources.iter().map(|&at| available[at]).collect::<Vec<_>>())
                })
            });
            let mut module = b.finish()?;
            module[entry].result_names = module[top].result_names.clone();
            Ok(module.compact())
        };
        let (module, mut additions) = (topped(self.specialised()?)?, self.additions_after(topped)?);
        let weights: Vec<_> = module.weights.keys().skip(self.weight_names().count()).collect();
        additions.fresh.extend(&weights);

        // Writing an ONNX file needs the head apart from the body.
        let mut alone = self.definition.module.clone();
        let top = alone.absorb(head);
        let b = Builder::new(alone);
        b.main(&self.outputs().iter().chain(self.inputs()).map(typed).collect::<Vec<_>>(), |available| {
            let arguments: Vec<_> = sources.iter().map(|&at| available[at]).collect();
            b.tuple(&b.inline(b.function(top), &arguments).leaves())
        });
        let mut alone =
            anfora_passes::run_until(b.finish()?.compact(), "specialise", &self.definition.compiler.passes)?;
        let entry = alone.entry;
        alone[entry].result_names =
            outputs(&module, &self.definition.compiler)?.into_iter().map(|port| port.name).collect();
        additions.layout = additions.layout.as_deref().map(without_classes);
        additions.heads.push(Head { module: alone, weights });
        Self::from_parts(module, self.definition.onnx.clone(), additions, &self.definition.options)
    }

    /// A new model that takes the mean of an encoder's first output, `[batch, length, width]`, over the
    /// tokens that its attention mask keeps, and puts a fresh linear layer with this many outputs on that.
    pub fn with_pooled_head(&self, outputs: usize) -> Result<Self, Error> {
        let encoded = self.outputs().first().filter(|port| port.ty.dtype.is_float() && port.ty.rank() == 3);
        let (Some((encoded, width)), 1..) =
            (encoded.and_then(|port| Some((port, port.ty.shape[2].size()?))), outputs)
        else {
            return Err(Error::Usage(
                "a pooled head needs an output, and a first output [batch, length, width] to pool".into(),
            ));
        };
        let is_free = |layer: &&str| !self.weight_names().any(|name| name.starts_with(&format!("{layer}.")));
        let layer = ["classifier", "head"].into_iter().find(is_free).unwrap_or("pooled_head");
        let (b, dtype, bound) =
            (Builder::default(), encoded.ty.dtype.computed_as(), 1.0 / (width as f64).sqrt());
        let add = |name: &str, shape: &[usize]| {
            let (name, ty) = (format!("{layer}.{name}"), TensorType::new(dtype, shape));
            b.add_weight(WeightData {
                name,
                ty,
                trainable: true,
                initial: Initializer::Uniform { low: -bound, high: bound },
            })
        };
        let weights = [add("weight", &[outputs, width]), add("bias", &[outputs])];
        let ports = [encoded].into_iter().chain(self.attention_mask());
        let parameters: Vec<_> = ports.map(|port| (port.name.as_str(), port.ty.clone().into())).collect();
        let entry = b.with_origin(Origin::new("the new head"), || {
            b.main(&parameters, |given| {
                let x = given[0].cast(dtype);
                let pooled = given.get(1).map_or(x.mean([1], false), |mask| {
                    let mask = mask.cast(dtype).reshape(&[x.dim(0), x.dim(1), Dim::ONE]);
                    (x * mask).sum([1], false) / mask.sum([1], false).max(1)
                });
                pooled.matmul(b.weight(weights[0]).loaded().t()) + b.weight(weights[1])
            })
        });
        let mut head = b.finish()?;
        head[entry].result_names = vec!["logits".into()];
        self.followed_by(&head)
    }

    /// The input that is 1 for each token and 0 for padding.
    #[doc(hidden)]
    pub fn attention_mask(&self) -> Option<&Port> {
        self.inputs().iter().find(|port| port.ty.rank() == 2 && port.name.contains("mask"))
    }

    /// A new model whose last linear layer has this many outputs, and starts afresh as PyTorch's do.
    /// Its weights keep their names, and the others are copies of this model's. An encoder, which has no
    /// such layer, gets a [pooled head](Self::with_pooled_head).
    pub fn with_new_head(&self, outputs: usize) -> Result<Self, Error> {
        if outputs == 0 {
            return Err(Error::Usage("a head needs at least one output".into()));
        }
        let old = self.specialised()?;
        let Layer { matrix, output_axis, bias } = match Layer::last_of(&old) {
            Err(_) if self.outputs().first().is_some_and(|port| port.ty.rank() == 3) => {
                return self.with_pooled_head(outputs);
            }
            layer => layer?,
        };
        let replaced = [Some((matrix, output_axis)), bias.map(|bias| (bias, old[bias].ty.rank() - 1))];
        let bound = 1.0 / (old[matrix].ty.shape[1 - output_axis].size().unwrap_or(1) as f64).sqrt();
        let mut weights = old.weights.clone();
        for (weight, axis) in replaced.into_iter().flatten() {
            let data = &mut weights[weight];
            if self.definition.additions.adapters.iter().any(|adapter| adapter.base == weight)
                || users(&old, weight) > 1
            {
                let name = &data.name;
                return Err(Error::Usage(format!(
                    "the last layer cannot be replaced: `{name}` is used elsewhere too"
                )));
            }
            data.ty = data.ty.replace_axis(axis, &[outputs.into()]);
            (data.trainable, data.initial) = (true, Initializer::Uniform { low: -bound, high: bound });
        }
        let resized = |module: Module| {
            let b = builder_with(weights.values());
            rebuild(&module, &b, |_, _| None);
            Ok(b.finish()?)
        };
        let mut additions = self.additions_after(resized)?;
        for head in &mut additions.heads {
            head.module = resized(head.module.clone())?;
        }
        additions.fresh.extend([matrix].into_iter().chain(bias));
        additions.layout = additions.layout.as_deref().map(without_classes);
        Self::from_parts(resized(old)?, self.definition.onnx.clone(), additions, &self.definition.options)
    }
}

/// A layout without what it says of the outputs, which a new head replaces.
fn without_classes(layout: &str) -> String {
    let mut fields: serde_json::Map<_, _> = serde_json::from_str(layout).unwrap_or_default();
    fields.retain(|key, _| !matches!(key.as_str(), "classes" | "target" | "loss"));
    serde_json::Value::Object(fields).to_string()
}

/// How many operands, apart from views, are this weight's value.
fn users(module: &Module, weight: Weight) -> usize {
    let is_view =
        |&node: &Node| viewed_weight(module, node).is_some() || matches!(module[node].op, Op::UpdateState(_));
    let operands = live_nodes(module).filter(|node| !is_view(node)).flat_map(|node| &module[node].inputs);
    operands
        .filter(|&&operand| viewed_weight(module, operand).is_some_and(|(used, _)| used == weight))
        .count()
}

struct Layer {
    matrix: Weight,
    output_axis: usize,
    bias: Option<Weight>,
}

impl Layer {
    /// The matmul, perhaps with a bias, that gives a module's first output.
    fn last_of(module: &Module) -> Result<Self, Error> {
        let result =
            module[module.entry].result.ok_or_else(|| Error::Usage("the model has no output".into()))?;
        let (mut node, mut bias) = (result, None);
        let weight = |node: Node| viewed_weight(module, node);
        let offset =
            |node: Node| weight(node).map(|(bias, _)| bias).filter(|&bias| module[bias].ty.rank() > 0);
        loop {
            let data = &module[node];
            let (operand, output_axis) = match (&data.op, &data.inputs[..]) {
                (Op::Tuple(_) | Op::Depend(_) | Op::Identity(_) | Op::Cast(_), &[first, ..])
                | (Op::Softmax(_) | Op::LogSoftmax(_) | Op::Sigmoid(_), &[first]) => {
                    node = first;
                    continue;
                }
                (Op::Binary(Binary::Add), &[a, b]) if bias.is_none() && offset(a).or(offset(b)).is_some() => {
                    (node, bias) = if offset(b).is_some() { (a, offset(b)) } else { (b, offset(a)) };
                    continue;
                }
                (Op::MatMul(_), &[_, operand]) => (weight(operand), 1),
                (Op::Linear(_), &[_, operand, ref rest @ ..]) => {
                    bias = bias.or(rest.first().copied().and_then(offset));
                    (weight(operand), 0)
                }
                _ => (None, 0),
            };
            return match operand.filter(|&(matrix, _)| module[matrix].ty.rank() == 2) {
                Some((matrix, reversed)) => {
                    Ok(Self { matrix, output_axis: output_axis ^ usize::from(reversed), bias })
                }
                None => Err(Error::Usage(format!(
                    "a new head replaces a last linear layer, but the model ends in `{}` at {}",
                    data.op.name(),
                    data.origin
                ))),
            };
        }
    }
}
