//! The C interface. `include/anfora.h` describes each function, and what its caller promises.
//!
//! It sits on top of the pipeline, as a wrapper of the `anfora` crate's trainer for a saved step.
//!
//! Invariant: no panic crosses it, and a null pointer is an error. A result is written through a
//! pointer that may be null, and whose target may be uninitialised.

#![allow(unsafe_code)] // A binding.
#![allow(clippy::missing_safety_doc)] // The header is the documentation.

mod boundary;

use std::cell::Cell;
use std::ffi::{CString, c_char};

use anfora::{DType, Error, Options, Port, Tensor, Trainer};
use boundary::{
    CResult, CTensor, Failure, INTERNAL_ERROR, NON_FINITE_LOSS, Status, bad, c_string, guarded, path,
    tensors, text,
};

/// `anfora_step`. It owns the names, shapes and outputs that C borrows.
pub struct CStep {
    trainer: Trainer,
    batch: Vec<(CString, DType, Vec<i64>)>,
    layout: CString,
    output_names: Vec<CString>,
    outputs: Vec<(Tensor, Vec<i64>)>,
    has_panicked: Cell<bool>,
}

impl CStep {
    fn new(trainer: Trainer) -> Self {
        let sizes = |port: &Port| port.ty.shape.iter().map(|size| size.known().unwrap_or(-1)).collect();
        Self {
            batch: trainer
                .batch()
                .iter()
                .map(|port| (c_string(&port.name), port.ty.dtype, sizes(port)))
                .collect(),
            layout: c_string(trainer.model().layout().as_deref().unwrap_or("{}")),
            output_names: trainer.model().outputs().iter().map(|port| c_string(&port.name)).collect(),
            outputs: Vec::new(),
            has_panicked: false.into(),
            trainer,
        }
    }

    fn keep(&mut self, outputs: Vec<Tensor>) {
        let sizes = |output: &Tensor| output.shape().iter().map(|&size| size as i64).collect();
        self.outputs = outputs.into_iter().map(|output| (output.clone(), sizes(&output))).collect();
    }

    fn group(&self, group: i32) -> CResult<usize> {
        let count = self.trainer.optimizers().len();
        usize::try_from(group)
            .ok()
            .filter(|&at| at < count)
            .ok_or_else(|| bad(format!("there is no group {group} among {count}")))
    }
}

/// Runs `call` on a step, unless an earlier call has panicked and so may have left it torn.
fn with<S: std::borrow::Borrow<CStep>>(step: Option<S>, call: impl FnOnce(&mut S) -> CResult) -> Status {
    let Some(mut step) = step else { return guarded(|| Err(bad("`step` is NULL"))) };
    let status = guarded(|| match step.borrow().has_panicked.get() {
        true => {
            Err(Failure(INTERNAL_ERROR, "the step has met a fault in Anfora, and can only be freed".into()))
        }
        false => call(&mut step),
    });
    step.borrow().has_panicked.set(status == INTERNAL_ERROR);
    status
}

/// Where a result goes.
type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

fn give<T>(out: Out<'_, T>, value: T) {
    out.map(|out| out.write(value));
}

#[unsafe(no_mangle)]
pub extern "C" fn anfora_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn anfora_last_error() -> *const c_char {
    boundary::last_error()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anfora_load(
    file: *const c_char,
    device: *const c_char,
    threads: usize,
    step: Out<'_, Option<Box<CStep>>>,
) -> Status {
    guarded(|| {
        let step = step.ok_or_else(|| bad("`step` is NULL"))?.write(None);
        // SAFETY: the caller passes strings, or null.
        let (file, device) = unsafe { (text(file, "path")?, text(device, "device").unwrap_or(c"cpu")) };
        let mut options = Options::default();
        (options.device, options.threads) =
            (device.to_string_lossy().parse()?, (threads > 0).then_some(threads));
        *step = Some(Box::new(CStep::new(Trainer::load(path(file)?, &options)?)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anfora_free(step: Option<Box<CStep>>) {
    guarded(|| {
        drop(step);
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn anfora_batch_count(step: Option<&CStep>) -> usize {
    step.map_or(0, |step| step.batch.len())
}

#[unsafe(no_mangle)]
pub extern "C" fn anfora_batch_type(
    step: Option<&CStep>,
    index: usize,
    name: Out<'_, *const c_char>,
    ty: Out<'_, CTensor>,
) -> Status {
    with(step, |step| {
        let (own_name, dtype, shape) =
            step.batch.get(index).ok_or_else(|| bad(format!("a batch has no tensor {index}")))?;
        give(name, own_name.as_ptr());
        give(ty, CTensor::new(*dtype, shape, std::ptr::null()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anfora_layout(step: Option<&CStep>) -> *const c_char {
    step.map_or(c"{}", |step| &step.layout).as_ptr()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anfora_train(
    step: Option<&mut CStep>,
    batch: *const CTensor,
    count: usize,
    loss: Out<'_, f64>,
) -> Status {
    with(step, |step| {
        // SAFETY: the caller passes that many tensors.
        let batch = unsafe { tensors(batch, count) }?;
        let value = step.trainer.step(&batch).map_err(|error| match error {
            Error::NonFiniteLoss | Error::NonFiniteGradient => {
                let cause =
                    step.trainer.why_not_finite(&batch).ok().flatten().map(|cause| format!(": {cause}"));
                Failure(NON_FINITE_LOSS, format!("{error}{}", cause.unwrap_or_default()))
            }
            other => other.into(),
        })?;
        give(loss, value);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anfora_flush(step: Option<&mut CStep>) -> Status {
    with(step, |step| Ok(step.trainer.flush()?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anfora_evaluate(
    step: Option<&mut CStep>,
    batch: *const CTensor,
    count: usize,
    loss: Out<'_, f64>,
) -> Status {
    with(step, |step| {
        // SAFETY: the caller passes that many tensors.
        let (scores, outputs) = step.trainer.evaluate(&unsafe { tensors(batch, count) }?)?;
        step.keep(outputs);
        give(loss, scores.loss);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anfora_predict(
    step: Option<&mut CStep>,
    inputs: *const CTensor,
    count: usize,
) -> Status {
    with(step, |step| {
        // SAFETY: the caller passes that many tensors.
        let outputs = step.trainer.model().predict(&unsafe { tensors(inputs, count) }?, None)?;
        step.keep(outputs);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anfora_output_count(step: Option<&CStep>) -> usize {
    step.map_or(0, |step| step.output_names.len())
}

#[unsafe(no_mangle)]
pub extern "C" fn anfora_output(
    step: Option<&CStep>,
    index: usize,
    name: Out<'_, *const c_char>,
    output: Out<'_, CTensor>,
) -> Status {
    with(step, |step| {
        let own_name =
            step.output_names.get(index).ok_or_else(|| bad(format!("the model has no output {index}")))?;
        let (value, shape) =
            step.outputs.get(index).ok_or_else(|| bad("nothing has been evaluated or predicted yet"))?;
        give(name, own_name.as_ptr());
        give(output, CTensor::new(value.dtype(), shape, value.bytes().as_ptr()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anfora_group_count(step: Option<&CStep>) -> usize {
    step.map_or(0, |step| step.trainer.optimizers().len())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anfora_get(
    step: Option<&CStep>,
    group: i32,
    setting: *const c_char,
    value: Out<'_, f64>,
) -> Status {
    with(step, |step| {
        // SAFETY: the caller passes a string, or null.
        let setting = unsafe { text(setting, "setting") }?.to_string_lossy();
        let optimizer = &step.trainer.optimizers()[step.group(group)?];
        give(
            value,
            optimizer.get(&setting).ok_or_else(|| bad(format!("{optimizer} has no setting `{setting}`")))?,
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anfora_set(
    step: Option<&mut CStep>,
    group: i32,
    setting: *const c_char,
    value: f64,
) -> Status {
    const ALL_GROUPS: i32 = -1;
    with(step, |step| {
        // SAFETY: the caller passes a string, or null.
        let setting = unsafe { text(setting, "setting") }?.to_string_lossy();
        let chosen = (group != ALL_GROUPS).then(|| step.group(group)).transpose()?;
        let optimizers = step.trainer.optimizers().iter().cloned().enumerate().map(|(at, optimizer)| {
            if chosen.is_none_or(|chosen| chosen == at) {
                optimizer.with(&setting, value)
            } else {
                Ok(optimizer)
            }
        });
        let optimizers = optimizers.collect::<Result<_, _>>()?;
        Ok(step.trainer.set_optimizers(optimizers)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anfora_steps(step: Option<&CStep>) -> u64 {
    step.map_or(0, |step| step.trainer.steps())
}

#[unsafe(no_mangle)]
pub extern "C" fn anfora_examples(step: Option<&CStep>) -> u64 {
    step.map_or(0, |step| step.trainer.examples())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anfora_save(step: Option<&CStep>, file: *const c_char) -> Status {
    // SAFETY: the caller passes a string, or null.
    with(step, |step| Ok(step.trainer.save(path(unsafe { text(file, "path") }?)?)?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anfora_save_weights(
    step: Option<&CStep>,
    file: *const c_char,
    original: *const c_char,
) -> Status {
    with(step, |step| {
        // SAFETY: the caller passes strings, or null.
        let (file, original) = unsafe { (text(file, "path")?, text(original, "original").ok()) };
        let (model, file) = (step.trainer.model(), path(file)?);
        Ok(match original {
            Some(original) => model.save_onnx(path(original)?, file),
            None => model.save(file),
        }?)
    })
}
