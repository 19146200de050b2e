//! The file that holds a trainer: a checkpoint, or a step to ship. docs/runs.md describes it.
//!
//! Invariant: it holds no machine code and no offset, and nothing in it is trusted. The graph is built
//! again through the builder, which checks each operator, and is compiled on the machine that loads it.

mod graph;
mod records;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anfora_formats::onnx::{Branch, Head};
use anfora_formats::{Named, file, safetensors};
use anfora_ir::{Module, WeightData};
pub(crate) use graph::parse_attribute;
use graph::{NodeTables, SavedProgram};
use records::{AdapterRecord, FileRecord, ModelRecord, SavedContents};
pub(crate) use records::{Exact, Kept, MethodRecord, Progress};

use crate::additions::Additions;
use crate::{DType, Error, Model, Options, Tensor};

const VERSION: u32 = 2;
const VERSION_KEY: &str = "anfora.version";
const CONTENTS_KEY: &str = "anfora.contents";
const CHECKSUM_KEY: &str = "anfora.checksum";

/// The folders that the tensors' names start with.
pub(crate) const WEIGHT: &str = "weight/";
pub(crate) const STATE: &str = "state/";
pub(crate) const BEST: &str = "best/";
const LAST: &str = "last/";
const CONSTANT: &str = "constant/";

/// Whether the name is one that a saved trainer may have.
pub(crate) fn has_extension(path: &Path) -> bool {
    matches!(file::extension(path).as_str(), "anfora" | "safetensors")
}

/// Whether a file is a saved trainer, and not mere tensors.
pub(crate) fn is_saved(path: &Path) -> bool {
    file::extension(path) == "anfora"
        || has_extension(path)
            && safetensors::read_notes(path).is_ok_and(|notes| notes.contains_key(VERSION_KEY))
}

/// A saved trainer's version and notes. No tensor is read, and nothing is checked.
pub(crate) fn peek(path: &Path) -> Option<(u32, BTreeMap<String, String>)> {
    let notes = safetensors::read_notes(path).ok()?;
    let contents: serde_json::Value = serde_json::from_str(notes.get(CONTENTS_KEY)?).ok()?;
    let own = serde_json::from_value(contents.get("progress")?.get("notes")?.clone()).ok()?;
    Some((notes.get(VERSION_KEY)?.parse().ok()?, own))
}

pub(crate) struct Saved<'p> {
    pub version: u32,
    path: &'p Path,
    contents: SavedContents,
    tensors: HashMap<String, Tensor>,
}

fn checksum(contents: &str, tensors: &Named) -> String {
    let (mut sum, mut sorted) = (crc32fast::Hasher::new(), tensors.iter().collect::<Vec<_>>());
    sorted.sort_by_key(|(name, _)| name);
    sum.update(contents.as_bytes());
    for (name, tensor) in sorted {
        sum.update(format!("{name}:{}{:?}", tensor.dtype(), tensor.shape()).as_bytes());
        sum.update(tensor.bytes());
    }
    format!("{:08x}", sum.finalize())
}

/// A model's graphs, and the constants that they name.
fn describe(model: &Model) -> (ModelRecord, NodeTables) {
    let (module, additions, mut table) =
        (&model.definition.module, &model.definition.additions, NodeTables::default());
    let numbers = |weights: &[anfora_ir::Weight]| weights.iter().map(|weight| weight.as_u32()).collect();
    let record = ModelRecord {
        weights: module.weights.values().map(|weight| (weight.name.clone(), weight.trainable)).collect(),
        training: table.describe(module),
        inference: additions.inference.as_ref().map(|module| table.describe(module)),
        adapters: additions.adapters.iter().map(AdapterRecord::of).collect(),
        fresh: numbers(&additions.fresh),
        file: Some(FileRecord {
            calls_as_stated: additions.calls_as_stated,
            heads: additions
                .heads
                .iter()
                .map(|head| (table.describe(&head.module), numbers(&head.weights)))
                .collect(),
            branches: additions
                .branches
                .iter()
                .map(|x| (x.matrix.clone(), x.scale, x.dtype.to_string()))
                .collect(),
            doubtful: numbers(&additions.doubtful),
            parted: additions.parted.clone(),
            is_unrepaired: additions.is_unrepaired,
            warnings: additions.warnings.clone(),
            layout: model.layout(),
        }),
    };
    (record, table)
}

/// Replaces the file, once all of the new one is on the disk. `tensors` are named with their folders.
pub(crate) fn write(
    path: &Path,
    model: &Model,
    method: MethodRecord,
    progress: Progress,
    mut tensors: Named,
) -> Result<(), Error> {
    let (model, table) = describe(model);
    tensors.extend(
        table.constants.into_iter().enumerate().map(|(at, value)| (format!("{CONSTANT}{at}"), value)),
    );
    write_contents(path, &SavedContents { model, origins: table.origins, method, progress }, tensors)
}

fn write_contents(path: &Path, contents: &SavedContents, mut tensors: Named) -> Result<(), Error> {
    tensors.sort_by(|(a, _), (b, _)| a.cmp(b));
    let tensors = &tensors;
    let contents =
        serde_json::to_string(contents).map_err(|why| Error::File(format!("{}: {why}", path.display())))?;
    let notes = BTreeMap::from([
        (VERSION_KEY.into(), VERSION.to_string()),
        (CHECKSUM_KEY.into(), checksum(&contents, tensors)),
        (CONTENTS_KEY.into(), contents),
    ]);
    Ok(safetensors::write_noted(path, tensors, &notes)?)
}

impl<'p> Saved<'p> {
    pub fn read(path: &'p Path) -> Result<Self, Error> {
        let fail = |why: String| Error::File(format!("{}: {why}", path.display()));
        let notes = safetensors::read_notes(path)?;
        let note = |key: &str| notes.get(key).map_or("", String::as_str);
        let version = match (note(VERSION_KEY), note(VERSION_KEY).parse()) {
            ("", _) => return Err(fail("it holds only tensors, and is no checkpoint or saved step".into())),
            (_, Ok(version @ 1..=VERSION)) => version,
            (version, _) => {
                let advice = "it needs a newer release of Anfora";
                return Err(fail(format!(
                    "its format has version {version}, and this reads {VERSION}: {advice}"
                )));
            }
        };
        let tensors = safetensors::read(path)?;
        if checksum(note(CONTENTS_KEY), &tensors) != note(CHECKSUM_KEY) {
            return Err(fail("it is damaged: its checksum does not match".into()));
        }
        let contents: SavedContents =
            serde_json::from_str(note(CONTENTS_KEY)).map_err(|why| fail(format!("it is damaged: {why}")))?;
        let Progress { steps, examples, stalled, accumulation, .. } = contents.progress;
        if i64::try_from(steps.saturating_add(accumulation.skipped).max(examples).max(stalled)).is_err() {
            return Err(fail("it is damaged: it counts more than any run could".into()));
        }
        Ok(Self { version, path, contents, tensors: tensors.into_iter().collect() })
    }

    pub fn fault(&self, why: impl std::fmt::Display) -> Error {
        Error::File(format!("{}: {why}", self.path.display()))
    }

    pub fn damaged(&self, why: impl std::fmt::Display) -> Error {
        self.fault(format!("it is damaged: {why}"))
    }

    pub fn find(&self, folder: &str, name: &str) -> Option<&Tensor> {
        self.tensors.get(&format!("{folder}{name}"))
    }

    pub fn tensor(&self, folder: &str, name: &str) -> Result<Tensor, Error> {
        self.find(folder, name)
            .cloned()
            .ok_or_else(|| self.damaged(format!("it has no tensor `{folder}{name}`")))
    }

    pub fn method(&self) -> &MethodRecord {
        &self.contents.method
    }

    pub fn progress(&self) -> &Progress {
        &self.contents.progress
    }

    pub fn layout(&self) -> Option<String> {
        self.contents.model.file.as_ref()?.layout.clone()
    }

    /// A weight of the file's model.
    fn kept(&self, kept: Kept, name: &str) -> Result<Tensor, Error> {
        let folder = match kept {
            Kept::Current => WEIGHT,
            Kept::Best => BEST,
            Kept::Last => LAST,
        };
        self.find(folder, name).cloned().map_or_else(|| self.tensor(WEIGHT, name), Ok)
    }

    /// Writes the file again so that its model has these weights, unless it has them already.
    pub fn keep(mut self, weights: Named) -> Result<(), Error> {
        let is_same = |&kept: &Kept| {
            weights.iter().all(|(name, value)| self.kept(kept, name).is_ok_and(|own| own == *value))
        };
        let kept = [self.progress().kept, Kept::Current, Kept::Best].into_iter().find(is_same);
        if kept == Some(self.progress().kept) {
            return Ok(());
        }
        self.tensors.retain(|name, _| !name.starts_with(LAST));
        let changed =
            weights.iter().filter(|(name, value)| kept.is_none() && self.find(WEIGHT, name) != Some(value));
        let mut tensors: Named =
            changed.map(|(name, value)| (format!("{LAST}{name}"), value.clone())).collect();
        tensors.extend(self.tensors);
        self.contents.progress.kept = kept.unwrap_or(Kept::Last);
        write_contents(self.path, &self.contents, tensors)
    }

    fn constants(&self) -> Vec<Tensor> {
        (0..).map_while(|at: usize| self.find(CONSTANT, &at.to_string()).cloned()).collect()
    }

    /// The graph with the weights' values, and the rest of the model.
    pub fn parts(&self) -> Result<(Module, Additions), Error> {
        let record = &self.contents.model;
        let weight = |(name, trainable): &(String, bool)| {
            Ok(WeightData::new(name, self.kept(self.progress().kept, name)?, *trainable))
        };
        let weights = record.weights.iter().map(weight).collect::<Result<Vec<_>, Error>>()?;
        let table = NodeTables {
            constants: self.constants(),
            origins: self.contents.origins.clone(),
            ..NodeTables::default()
        };
        let build = |program: &SavedProgram| table.build(program, &weights).map_err(|why| self.damaged(why));
        let module = build(&record.training)?;
        let first_release = FileRecord { is_unrepaired: true, ..FileRecord::default() };
        let file = record.file.as_ref().unwrap_or(&first_release);
        let handles = |numbers: &[u32]| numbers.iter().copied().map(records::weight).collect::<Vec<_>>();
        let head = |(program, own): &(SavedProgram, Vec<u32>)| match own
            .iter()
            .all(|&at| (at as usize) < weights.len())
        {
            true => Ok(Head { module: build(program)?, weights: handles(own) }),
            false => Err(self.damaged("a head has a weight that the model lacks")),
        };
        let branch = |(matrix, scale, dtype): &(String, f64, String)| match DType::from_name(dtype) {
            Some(dtype) => Ok(Branch { matrix: matrix.clone(), scale: *scale, dtype }),
            None => Err(self.damaged("LoRA has an unknown type")),
        };
        let additions = Additions {
            calls_as_stated: file.calls_as_stated,
            heads: file.heads.iter().map(head).collect::<Result<_, _>>()?,
            branches: file.branches.iter().map(branch).collect::<Result<_, _>>()?,
            doubtful: handles(&file.doubtful),
            parted: file.parted.clone(),
            is_unrepaired: file.is_unrepaired,
            warnings: file.warnings.clone(),
            layout: file.layout.clone(),
            inference: record.inference.as_ref().map(build).transpose()?,
            adapters: record.adapters.iter().map(AdapterRecord::adapter).collect(),
            fresh: handles(&record.fresh),
        };
        if !additions.is_like(&module) {
            return Err(self.damaged("its two graphs take or give different tensors"));
        }
        if !additions.adapters.iter().all(|adapter| adapter.fits(&module)) {
            return Err(self.damaged("LoRA's factors do not fit their weight"));
        }
        Ok((module, additions))
    }

    pub fn model(&self, options: &Options) -> Result<Model, Error> {
        let (module, additions) = self.parts()?;
        Model::from_parts(module, None, additions, options)
    }

    /// Refuses a model that differs from the saved one in more than the values of its weights.
    pub fn require_model(&self, model: &Model) -> Result<(), Error> {
        let ((ours, table), theirs) = (describe(model), &self.contents.model);
        let other = |why: String| Err(self.fault(format!("it was saved from another model: {why}")));
        for weight in model.definition.module.weights.values() {
            let (name, ty) = (&weight.name, &weight.ty);
            match self.find(WEIGHT, name).map(anfora_ir::TensorType::of) {
                None => return other(format!("it has no weight `{name}`")),
                Some(saved) if saved != *ty => {
                    return other(format!("its `{name}` is {saved}, and not {ty}"));
                }
                Some(_) => {}
            }
        }
        let is_same = ours.weights == theirs.weights
            && ours.training.graphs == theirs.training.graphs
            && ours.adapters == theirs.adapters
            // Those of the graph of training come first, and version 1 may lack the others.
            && table.constants.iter().zip(self.constants()).all(|(ours, theirs)| *ours == theirs);
        if is_same { Ok(()) } else { other("the graph differs".into()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Trainer;

    /// Loads the stored checkpoint with one piece of its contents replaced, and the checksum made right.
    fn load_edited(old: &str, new: &str) -> Result<Trainer, Error> {
        let stored =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/saved/v1/checkpoint.safetensors");
        let (mut notes, tensors) = (safetensors::read_notes(&stored)?, safetensors::read(&stored)?);
        assert!(notes[CONTENTS_KEY].contains(old));
        let contents = notes[CONTENTS_KEY].replacen(old, new, 1);
        notes.extend([(CHECKSUM_KEY.into(), checksum(&contents, &tensors)), (CONTENTS_KEY.into(), contents)]);
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("edited.anfora");
        safetensors::write_noted(&path, &tensors, &notes)?;
        Trainer::load(path, &Options::default())
    }

    #[test]
    fn the_largest_numbers_are_errors() {
        let refusal = |old: &str, new: String| load_edited(old, &new).err().unwrap().to_string();
        assert!(refusal("\"steps\":5,\"ex", format!("\"steps\":{},\"ex", u64::MAX)).contains("counts more"));
        assert!(refusal("\"base\":0", format!("\"base\":{}", u32::MAX)).contains("LoRA's factors"));
    }
}
