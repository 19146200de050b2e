//! Models from and to files.

use std::io::Write;
use std::path::Path;

use anfora_formats::file::{self, extension};
use anfora_formats::{ImportOptions, LAYOUT_KEY, Named, Statistics, mindir, onnx, safetensors};
use anfora_ir::{Module, Op, Weight};

use crate::additions::Additions;
use crate::pattern::live_nodes;
use crate::saved::{self, Saved};
use crate::{Error, Model, Options};

/// Reads a model's graph and weights, in the format that its extension names.
pub fn read_module(path: &Path) -> Result<Module, Error> {
    Ok(read_parts(path, &ImportOptions::default())?.0)
}

fn read_parts(path: &Path, import: &ImportOptions) -> Result<(Module, Additions), Error> {
    let fail = |why: &dyn std::fmt::Display| Error::File(format!("{}: {why}", path.display()));
    let module = match extension(path).as_str() {
        "onnx" => {
            let onnx::ImportedOnnx { module, evaluation, doubtful, parted, warnings, layout } =
                onnx::read_with(path, import)?;
            if evaluation.as_ref().is_some_and(|other| !has_same_weights(&module, other)) {
                return Err(fail(&"it has other weights in training than outside it"));
            }
            let (inference, calls_as_stated) = (evaluation, import.statistics == Statistics::AsStated);
            let additions = Additions {
                inference,
                calls_as_stated,
                doubtful,
                parted,
                warnings,
                layout,
                ..Additions::default()
            };
            return Ok((module, additions));
        }
        _ if import.statistics != Statistics::AsStated => {
            return Err(Error::Usage("only an ONNX model's batch norms can be switched to training".into()));
        }
        "anf" => {
            let text = std::fs::read_to_string(path).map_err(|why| fail(&why))?;
            anfora_ir::text::parse(&path.display().to_string(), &text)?
        }
        "mindir" => {
            let module = mindir::read_with(path, import)?;
            let has_modes = live_nodes(&module).any(|node| matches!(module[node].op, Op::BatchNorm(_)));
            let running = ImportOptions { statistics: Statistics::Running, ..import.clone() };
            let inference = has_modes.then(|| mindir::read_with(path, &running)).transpose()?;
            let inference = inference.filter(|other| has_same_weights(&module, other));
            return Ok((module, Additions { inference, calls_as_stated: true, ..Additions::default() }));
        }
        _ if saved::has_extension(path) => return Saved::read(path)?.parts(),
        _ => return Err(fail(&"a model's name must end in .onnx, .mindir, .anf or .anfora")),
    };
    Ok((module, Additions::default()))
}

fn has_same_weights(a: &Module, b: &Module) -> bool {
    a.weights.values().map(|weight| &weight.name).eq(b.weights.values().map(|weight| &weight.name))
}

/// Whether a weight is Anfora's own, such as the state of random numbers, and no part of the user's model.
pub(crate) fn is_internal(name: &str) -> bool {
    name.starts_with("anfora.")
}

impl Model {
    /// Reads a model, in the format that its extension names. Of a saved [`Trainer`](crate::Trainer),
    /// it reads the model.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        Self::import(path.as_ref(), &ImportOptions::default(), options)
    }

    /// Reads an ONNX model, whatever mode it was exported in, so that its batch norms do as PyTorch's:
    /// a training step uses the batch's statistics and updates the running ones, and all else uses those.
    pub fn load_updating_batch_norm(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        Self::import(
            path.as_ref(),
            &ImportOptions { statistics: Statistics::OfBatch, ..ImportOptions::default() },
            options,
        )
    }

    #[doc(hidden)]
    pub fn import(path: &Path, import: &ImportOptions, options: &Options) -> Result<Self, Error> {
        let onnx =
            (extension(path) == "onnx").then(|| std::path::absolute(path).unwrap_or_else(|_| path.into()));
        let (module, additions) = read_parts(path, import)?;
        Self::from_parts(module, onnx, additions, options)
    }

    /// Whether the model was read from an ONNX file, and so can be saved as one.
    pub fn is_onnx(&self) -> bool {
        self.definition.onnx.is_some()
    }

    /// What to know before training an ONNX model, such as that its exporter has folded batch norms away.
    pub fn warnings(&self) -> Vec<String> {
        self.definition.additions.warnings.clone()
    }

    /// Writes the weights alone to a `.safetensors` file, the model with them to an `.anf` file, or
    /// the ONNX file that the model came from, with them, to an `.onnx` file. In the first and the
    /// last, LoRA is merged into the weights that it adapts, unless those are quantised.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        let fail = |why: &str| Err(Error::Usage(format!("{}: {why}", path.display())));
        match (extension(path).as_str(), &self.definition.onnx) {
            ("safetensors", _) => {
                let notes = self.layout().map(|layout| (LAYOUT_KEY.to_owned(), layout)).into_iter().collect();
                Ok(safetensors::write_noted(path, &self.merged_weights()?, &notes)?)
            }
            ("anf", _) => {
                let module = self.module()?;
                Ok(file::write(path, |file| write!(file, "{module}"))?)
            }
            ("onnx", Some(source)) => self.save_onnx(source, path),
            ("onnx", None) => {
                fail("a model that was not read from an ONNX file needs the original to be saved as one")
            }
            _ => fail("the name must end in .safetensors, .onnx or .anf"),
        }
    }

    /// Writes the ONNX file `original` again, with this model's weights in its initializers of the
    /// same names, and with any head after it. This is the way back from a saved step.
    pub fn save_onnx(&self, original: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<(), Error> {
        let (original, path) = (original.as_ref(), path.as_ref());
        if !self.definition.additions.heads.is_empty() && file::is_same(original, path) {
            let why = "it is the model without the head, and would be lost: choose another name";
            return Err(Error::Usage(format!("{}: {why}", path.display())));
        }
        self.with_changes(|changes| onnx::write(original, changes, path))
    }

    /// Whether [`save_onnx`](Self::save_onnx) could write this model's heads.
    #[doc(hidden)]
    pub fn check_heads(&self, original: &Path) -> Result<(), Error> {
        let has_heads = !self.definition.additions.heads.is_empty();
        if has_heads { self.with_changes(|changes| onnx::check_heads(original, changes)) } else { Ok(()) }
    }

    fn with_changes(
        &self,
        call: impl FnOnce(onnx::Changes<'_>) -> Result<(), anfora_formats::FormatError>,
    ) -> Result<(), Error> {
        let (Additions { heads, branches, is_unrepaired, .. }, layout) =
            (&self.definition.additions, self.layout());
        let weights = &self.merged_weights()?;
        Ok(call(onnx::Changes {
            weights,
            is_unrepaired: *is_unrepaired,
            heads,
            branches,
            layout: layout.as_deref(),
        })?)
    }

    /// The weights as the user's own model has them.
    fn merged_weights(&self) -> Result<Named, Error> {
        let (mut weights, adapters) = (self.weights()?, &self.definition.additions.adapters);
        for adapter in adapters {
            weights[adapter.base.as_u32() as usize].1 = adapter.merged(&weights)?;
        }
        let is_factor = |weight| adapters.iter().any(|adapter| adapter.a == weight || adapter.b == weight);
        let numbered = (0..).map(Weight::from_u32).zip(weights);
        Ok(numbered
            .filter(|(weight, (name, _))| !is_factor(*weight) && !is_internal(name))
            .map(|(_, named)| named)
            .collect())
    }

    /// Replaces weights by those of the same names in a `.safetensors`, `.npz` or `.ckpt` file, or in
    /// a saved [`Trainer`](crate::Trainer), whose LoRA is merged unless this model has its own. If the
    /// file has a name or a shape that the model lacks, nothing changes. A [layout](Self::layout) comes along.
    pub fn load_weights(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        let (mut weights, layout) = if saved::is_saved(path) {
            let other = Saved::read(path)?.model(&Options::default())?;
            let merges = !self.definition.additions.has_lora();
            (if merges { other.merged_weights() } else { other.weights() }?, other.layout())
        } else if extension(path) == "safetensors" {
            (safetensors::read(path)?, safetensors::read_notes(path)?.remove(LAYOUT_KEY))
        } else {
            (anfora_formats::read_tensors(path)?, None)
        };
        // A file that lacks all the parted weights is of the model as its exporter merged it.
        let (parted, find) =
            (&self.definition.additions.parted, |name: &str| weights.iter().find(|(known, _)| known == name));
        let copies = parted.iter().filter(|(copy, _)| self.weight_names().any(|name| name == copy));
        let copies = copies.map(|(copy, source)| {
            find(source).filter(|_| find(copy).is_none()).map(|(_, x)| (copy.clone(), x.clone()))
        });
        let copies = copies.collect::<Option<Vec<_>>>();
        weights.extend(copies.into_iter().flatten());
        self.set_weights(&weights).map_err(|why| Error::File(format!("{}: {why}", path.display())))?;
        layout.into_iter().for_each(|layout| self.set_layout(layout));
        Ok(())
    }
}
