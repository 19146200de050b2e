//! Which of the files in a folder a run has written. A name proves nothing: users call their own `model.onnx` too.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anfora::Trainer;
use anfora_formats::{LAYOUT_KEY, onnx, safetensors};

use super::folder::{
    CHECKPOINT, CLASSES, CURVE, METRICS, METRICS_BYTES, NEW_CHECKPOINT, NEW_METRICS, ONNX, WEIGHTS,
};
use crate::dataset::LAYOUT;

/// The first bytes of a file, which are enough to tell whether a run wrote it.
fn start(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(512).read_to_end(&mut bytes)).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// A run that died may have written any part of its first line.
fn is_metrics(text: &str) -> bool {
    let Some((line, _)) = text.split_once('\n') else {
        return "{\"epoch\":".starts_with(text.get(..9).unwrap_or(text));
    };
    let record: serde_json::Value = serde_json::from_str(line).unwrap_or_default();
    !line.contains(' ') && ["step", "epoch", "loss"].iter().all(|key| record.get(key).is_some())
}

/// Empty unless the folder has a run's metrics or its checkpoint.
pub fn written_by_a_run(folder: &Path) -> Vec<&'static str> {
    let (path, has) = (
        |name| folder.join(name),
        |name, test: fn(&str) -> bool| start(&folder.join(name)).is_some_and(|text| test(&text)),
    );
    let mut own: Vec<_> = [METRICS, NEW_METRICS].into_iter().filter(|&name| has(name, is_metrics)).collect();
    let has_metrics = !own.is_empty();
    own.extend([CHECKPOINT, NEW_CHECKPOINT].into_iter().filter(|&name| match Trainer::peek(&path(name)) {
        Some((_, notes)) => notes.contains_key(METRICS_BYTES),
        // A damaged checkpoint counts as the run's. A valid file of plain tensors is the user's.
        None => has_metrics && path(name).is_file() && safetensors::read_notes(&path(name)).is_err(),
    }));
    if own.is_empty() {
        return own;
    }
    let has_curve = has(CURVE, |text| text.contains("<title>Loss by step</title>"));
    // The first release put no layout in its weights and models, and wrote the curve right after the weights.
    let has_weights = safetensors::read_notes(&path(WEIGHTS))
        .is_ok_and(|notes| notes.contains_key(LAYOUT_KEY) || has_curve && notes.is_empty());
    let has_model = || {
        let weights = safetensors::read(&path(WEIGHTS)).ok().filter(|_| has_weights).unwrap_or_default();
        let names: Vec<_> = weights.iter().map(|(name, _)| name.as_str()).collect();
        onnx::peek(&path(ONNX), &names).is_ok_and(|(stored, layout)| {
            layout.is_some() || !stored.is_empty() && stored.iter().all(|pair| weights.contains(pair))
        })
    };
    let has_classes = fs::read_to_string(path(CLASSES)).is_ok_and(|text| {
        serde_json::from_str::<Vec<String>>(&text)
            .is_ok_and(|names| text == format!("{}\n", serde_json::json!(names)))
    });
    let results = [
        (WEIGHTS, has_weights),
        (ONNX, path(ONNX).exists() && has_model()),
        (CLASSES, has_classes),
        (CURVE, has_curve),
        (LAYOUT, has(LAYOUT, |text| text.contains("anfora_layout"))),
    ];
    own.extend(results.into_iter().filter(|(_, is_own)| *is_own).map(|(name, _)| name));
    own
}
