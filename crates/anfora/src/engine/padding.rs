//! Passes tensors of their real sizes to a program that has room for larger ones.

use std::sync::Arc;

use anfora_ir::ops::CheckRange;
use anfora_ir::{Bindings, Module, TensorType, Type};
use anfora_passes::Complaint;
use anfora_program::{Argument, Arguments, Program, Role, RunError};

use super::bound::Shapes;
use crate::Error;

/// For each argument, a buffer that takes its place if it is too small.
pub type Staging = Vec<Vec<u64>>;

pub struct Padding {
    assumptions: Vec<anfora_ir::Dim>,
    complaints: Vec<Complaint>,
    results: Vec<TensorType>,
    /// The symbols whose values the program takes, and those whose values it gives.
    given: Vec<Arc<str>>,
    found: Vec<Arc<str>>,
    /// For the latest inputs.
    bindings: Bindings,
    lengths: Vec<i64>,
    pub staging: Staging,
}

fn tensors(ty: &Type) -> Vec<TensorType> {
    match ty {
        Type::Tuple(items) => items.iter().flat_map(tensors).collect(),
        other => other.as_tensor().into_iter().cloned().collect(),
    }
}

impl Padding {
    /// The module with fixed sizes, and how to call it if it is another.
    pub fn of(module: Module, bounds: &[(Arc<str>, usize)]) -> Result<(Module, Option<Self>), Error> {
        if bounds.is_empty() && !module.has_lengths() {
            return Ok((module, None));
        }
        let results = tensors(&module.signature(module.entry).result);
        let padded = anfora_passes::pad(module, bounds)?;
        let padding = Self {
            assumptions: padded.assumptions,
            complaints: padded.complaints,
            results,
            given: bounds.iter().map(|(name, _)| name.clone()).collect(),
            lengths: vec![0; padded.lengths.len()],
            found: padded.lengths,
            bindings: Bindings::new(),
            staging: Vec::new(),
        };
        Ok((padded.module, Some(padding)))
    }

    /// Takes the symbols' values, and gives the outputs for them, if the program holds for them.
    pub fn fit(&mut self, bindings: &Bindings, planned: &[TensorType]) -> Option<Shapes> {
        self.bindings.clone_from(bindings);
        let output = |(ty, planned): (&TensorType, &TensorType)| {
            Some((ty.dtype, ty.substitute(bindings).sizes().or_else(|| planned.sizes())?))
        };
        let holds = self.assumptions.iter().all(|margin| margin.substitute(bindings).size().is_some());
        holds.then(|| self.results.iter().zip(planned).map(output).collect())?
    }

    pub fn cut_outputs(&self) -> Vec<(usize, Vec<usize>)> {
        let lengths = self.found.iter().cloned().zip(self.lengths.iter().map(Into::into)).collect();
        let open = self.results.iter().map(|ty| ty.substitute(&self.bindings)).enumerate();
        let cut = |(at, ty): (usize, TensorType)| {
            (at, ty.substitute(&lengths).shape.iter().map(|dim| dim.size().unwrap_or(0)).collect())
        };
        open.filter(|(_, ty)| !self.found.is_empty() && ty.sizes().is_none()).map(cut).collect()
    }

    /// For a check that padding has added.
    pub fn complaint(&self, check: &CheckRange, value: i64) -> Option<(Complaint, i64)> {
        let (complaint, value) = Complaint::of(&self.complaints, check, value)?;
        let mut complaint = complaint.clone();
        if let Complaint::Range(check) = &mut complaint {
            anfora_ir::Declaration::substitute(check, &self.bindings);
        }
        Some((complaint, value))
    }

    /// Gives `run` the program's arguments, for the caller's.
    pub fn run<T>(
        &mut self,
        program: &Program,
        arguments: Arguments<'_, '_>,
        run: impl FnOnce(Arguments<'_, '_>) -> Result<T, RunError>,
    ) -> Result<T, RunError> {
        let value = |name: &Arc<str>| self.bindings.get(name).and_then(|dim| dim.known()).unwrap_or(0);
        let values: Vec<_> = self.given.iter().map(value).collect();
        let inputs = program.arguments().filter(|(_, role)| *role == Role::Input).count();
        let mut all: Vec<Argument<'_>> = arguments.map(|argument| argument as Argument<'_>).collect();
        if !values.is_empty() {
            all.insert((inputs - 1).min(all.len()), Argument::Read(bytemuck::cast_slice(&values)));
        }
        if !self.lengths.is_empty() {
            let at = (inputs + self.results.len()).min(all.len());
            all.insert(at, Argument::Write(bytemuck::cast_slice_mut(&mut self.lengths)));
        }
        self.staging.resize_with(inputs + self.results.len(), Vec::new);
        let (mut stages, mut buffers) = (self.staging.iter_mut(), program.arguments());
        let staged = |argument| {
            let bytes = buffers.next().map_or(0, |(id, _)| program.buffer(id).bytes());
            Ok(match (argument, stages.next()) {
                (&mut Argument::Read(own), Some(stage)) if own.len() < bytes => {
                    let whole = room(stage, bytes)?;
                    whole[..own.len()].copy_from_slice(own);
                    whole[own.len()..].fill(0);
                    Argument::Read(whole)
                }
                (Argument::Write(own), Some(stage)) if own.len() < bytes => {
                    Argument::Write(room(stage, bytes)?)
                }
                (other, _) => std::mem::replace(other, Argument::Read(&[])),
            })
        };
        let outcome =
            run(&mut all.iter_mut().map(staged).collect::<Result<Vec<_>, RunError>>()?.into_iter())?;
        for (argument, stage) in all.into_iter().zip(&self.staging) {
            if let Argument::Write(own) = argument {
                own.copy_from_slice(&bytemuck::cast_slice(stage)[..own.len()]);
            }
        }
        Ok(outcome)
    }
}

fn room(stage: &mut Vec<u64>, bytes: usize) -> Result<&mut [u8], RunError> {
    let words = bytes.div_ceil(size_of::<u64>()).max(stage.len());
    stage.try_reserve_exact(words - stage.len()).map_err(|_| RunError::OutOfMemory { bytes })?;
    stage.resize(words, 0);
    Ok(&mut bytemuck::cast_slice_mut(stage)[..bytes])
}
