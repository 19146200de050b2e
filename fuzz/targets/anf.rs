#![no_main]

use anfora_ir::text::parse;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(module) = parse("fuzz.anf", text) {
        _ = module.to_string();
        // Calls and gradients have their meaning, and their limits, only here.
        _ = anfora_passes::prepare(module, &Default::default());
    }
});
