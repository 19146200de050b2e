//! Saved steps and checkpoints. An input is JSON: a file's contents, and the name, type and shape of each
//! tensor. The target seals it with the right checksum, so every mutation reaches the reader proper.
#![no_main]

use std::collections::BTreeMap;

use anfora::{DType, Options, Tensor, Trainer};
use anfora_formats::safetensors;
use serde_json::{Value, json};

const MOST_ELEMENTS: usize = 1 << 12;

fn ones(dtype: DType, shape: &[usize]) -> Option<Tensor> {
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))?;
    (count <= MOST_ELEMENTS).then(|| Tensor::from_fn(dtype, shape, |_| 1.into()).ok())?
}

fn seal(input: &[u8], path: &std::path::Path) -> Option<()> {
    let (contents, kinds): (Value, Vec<(String, String, Vec<usize>)>) = serde_json::from_slice(input).ok()?;
    let tensor =
        |(name, dtype, shape): (_, String, Vec<_>)| Some((name, ones(DType::from_name(&dtype)?, &shape)?));
    let tensors: BTreeMap<String, _> = kinds.into_iter().map(tensor).collect::<Option<_>>()?;
    let (contents, mut sum) = (contents.to_string(), crc32fast::Hasher::new());
    sum.update(contents.as_bytes());
    for (name, tensor) in &tensors {
        sum.update(format!("{name}:{}{:?}", tensor.dtype(), tensor.shape()).as_bytes());
        sum.update(tensor.bytes());
    }
    let notes =
        [("version", "1".into()), ("checksum", format!("{:08x}", sum.finalize())), ("contents", contents)];
    let notes = notes.map(|(key, text)| (format!("anfora.{key}"), text)).into();
    safetensors::write_noted(path, &Vec::from_iter(tensors), &notes).ok()
}

/// Uses each part of what was read.
fn exercise(mut trainer: Trainer, path: &std::path::Path) -> Option<()> {
    _ = (trainer.summary(), trainer.curve(), trainer.restore(path), trainer.restore_best());
    _ = trainer.model().save(path.with_extension("safetensors"));
    let batch = trainer.batch().iter().map(|port| {
        ones(port.ty.dtype, &port.ty.shape.iter().map(|dim| dim.size().unwrap_or(2)).collect::<Vec<_>>())
    });
    let batch: Vec<_> = batch.collect::<Option<_>>()?;
    trainer.peak_memory(&batch).ok().filter(|&bytes| bytes < 1 << 20)?;
    trainer.step(&batch).ok().map(drop)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    anfora_fuzz::as_file("step.anfora", &[], |path| {
        let mut options = Options::default();
        options.threads = Some(1);
        match seal(input, path).map(|()| Trainer::load(path, &options)) {
            Some(Ok(trainer)) => _ = exercise(trainer, path),
            Some(Err(why)) => assert!(!why.to_string().ends_with("its checksum does not match")),
            None => {}
        }
    });
});

/// The JSON pointer of every value.
fn places(value: &Value, place: String, all: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            items.iter().zip(0..).for_each(|(item, at)| places(item, format!("{place}/{at}"), all))
        }
        Value::Object(items) => {
            items.iter().for_each(|(key, item)| places(item, format!("{place}/{key}"), all))
        }
        _ => {}
    }
    all.push(place);
}

/// Changes one value, and keeps its kind: changed bytes would seldom get past the JSON parser.
fn mutate(root: &mut Value, random: &mut fastrand::Rng) -> Option<()> {
    let mut all = Vec::new();
    places(root, String::new(), &mut all);
    let place = random.choice(&all)?;
    let kind = std::mem::discriminant(root.pointer(place)?);
    let others = (0..20).filter_map(|_| root.pointer(random.choice(&all)?));
    let other = others.into_iter().find(|&other| std::mem::discriminant(other) == kind).cloned();
    let extreme = random.choice([0, 1, 2, 3, 99, u32::MAX.into(), 1 << 40, i64::MAX as u64, u64::MAX])?;
    match (root.pointer_mut(place)?, random.u8(..4)) {
        (Value::Bool(flag), _) => *flag ^= true,
        (value, 0) => *value = other?,
        (Value::Array(items), 1) => items.push(random.choice(&*items).cloned().unwrap_or(json!(0))),
        (Value::Array(items), _) => _ = items.remove(random.choice(0..items.len())?),
        (Value::String(text), 1) => {
            let digit = random.choice(text.match_indices(char::is_numeric).collect::<Vec<_>>())?;
            *text = text.replacen(digit.1, &extreme.to_string(), 1);
        }
        (Value::String(text), 2) => *text = random.choice(anfora::ir::Op::names())?.into(),
        (Value::String(text), _) => {
            let mut bytes = [text.as_bytes(), &[0; 16]].concat();
            let size = libfuzzer_sys::fuzzer_mutate(&mut bytes, text.len(), text.len() + 16);
            *text = String::from_utf8_lossy(&bytes[..size]).into();
        }
        (value, 1) => *value = json!(extreme),
        (value, _) => *value = json!(random.u8(..12)),
    }
    Some(())
}

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    let mut root = serde_json::from_slice(&data[..size]).unwrap_or(Value::Null);
    match mutate(&mut root, &mut fastrand::Rng::with_seed(seed.into())).map(|()| root.to_string()) {
        Some(text) if text.len() <= most => {
            data[..text.len()].copy_from_slice(text.as_bytes());
            text.len()
        }
        _ => size.min(most),
    }
});
