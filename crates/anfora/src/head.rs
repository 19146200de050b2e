use anfora_ir::{Builder, Origin};

use crate::error::unknown;
use crate::{Error, Model};

impl Model {
    /// A new model that runs this one and then `head`, which is written in the text form. Each of the
    /// head's parameters names an output or an input of this model. The new model has this one's
    /// inputs, the head's outputs, and copies of the weights of both.
    pub fn with_head(&self, head: &str) -> Result<Self, Error> {
        let head = anfora_ir::text::parse("<head>", head)?;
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

        let mut module =
            anfora_passes::run_until(self.module()?, "specialise", &self.definition.target.passes)?;
        let (body, top) = (module.entry, module.absorb(&head));
        let b = Builder::new(module);
        let parameters: Vec<_> =
            self.inputs().iter().map(|port| (port.name.as_str(), port.ty.clone().into())).collect();
        let entry = b.with_origin(Origin::new("<head>"), || {
            b.main(&parameters, |inputs| {
                let available = [&b.inline(b.function(body), inputs).leaves(), inputs].concat();
                b.inline(b.function(top), &sources.iter().map(|&at| available[at]).collect::<Vec<_>>())
            })
        });
        let mut module = b.finish()?;
        module[entry].result_names = module[top].result_names.clone();
        Self::new(module.compact(), &self.definition.options)
    }
}
