#![no_main]

use anfora_formats::onnx;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    anfora_fuzz::as_file("model.onnx", bytes, |path| {
        _ = onnx::read(path);
    });
});
