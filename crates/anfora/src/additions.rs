//! What heads, LoRA and a model's file add to its graph and weights.

use anfora_formats::onnx::{Branch, Head};
use anfora_ir::{Module, Weight};

use crate::lora::Adapter;
use crate::{Error, Model};

/// What a model has besides its graph and weights.
#[derive(Clone, Default)]
pub(crate) struct Additions {
    /// The graph outside training, where that is another. It has the same inputs and weights.
    pub inference: Option<Module>,
    pub adapters: Vec<Adapter>,
    /// LoRA on quantised matrices.
    pub branches: Vec<Branch>,
    /// Weights that were added to a pretrained model, and so are trained whichever others are.
    pub fresh: Vec<Weight>,
    /// Whether a plain call runs the graph of training all the same, as its file says.
    pub calls_as_stated: bool,
    /// What has been put after the outputs of the model's file. Their modules have the model's weights.
    pub heads: Vec<Head>,
    /// Weights that may be constants, and so are trained only where a pattern asks for them.
    pub doubtful: Vec<Weight>,
    /// Each parameter that an exporter had merged with an equal one, and the name of that one.
    pub parted: Vec<(String, String)>,
    /// Whether the graph was imported by a release that did not yet undo the ONNX exporter's merges.
    pub is_unrepaired: bool,
    pub warnings: Vec<String>,
    /// The [layout](Model::layout) that the model starts with.
    pub layout: Option<String>,
}

impl Additions {
    pub fn has_lora(&self) -> bool {
        !(self.adapters.is_empty() && self.branches.is_empty())
    }

    /// Whether the graph outside training takes and gives what `module` does.
    pub fn is_like(&self, module: &Module) -> bool {
        let types = |module: &Module| {
            let signature = module.signature(module.entry);
            (signature.parameters, signature.result)
        };
        self.inference.as_ref().is_none_or(|other| types(other) == types(module))
    }
}

impl Model {
    /// The graph with its calls inlined and the weights' current values.
    pub(crate) fn specialised(&self) -> Result<Module, Error> {
        Ok(anfora_passes::run_until(self.module()?, "specialise", &self.definition.compiler.passes)?)
    }

    /// The additions of a model made from this one, whose graph outside training has had `change`.
    pub(crate) fn additions_after(
        &self,
        change: impl Fn(Module) -> Result<Module, Error>,
    ) -> Result<Additions, Error> {
        let mut additions = Additions { layout: self.layout(), ..self.definition.additions.clone() };
        let changed = |module| {
            change(anfora_passes::run_until(module, "specialise", &self.definition.compiler.passes)?)
        };
        additions.inference = additions.inference.map(changed).transpose()?;
        Ok(additions)
    }
}
