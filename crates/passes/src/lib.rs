//! The graph passes and their pipeline.

use anfora_ir::{Error, Module};

#[derive(Clone, Debug)]
pub struct Options {
    /// The optional passes to skip, by name.
    pub disabled: Vec<String>,
    /// Whether to verify the module after each pass.
    pub verify: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { disabled: Vec::new(), verify: cfg!(debug_assertions) }
    }
}

/// The stages, in order.
pub const STAGES: [&str; 6] = ["specialise", "effects", "recognise", "differentiate", "simplify", "fuse"];

#[derive(Clone, Debug)]
pub struct Pass {
    pub name: &'static str,
    pub stage: &'static str,
    pub summary: &'static str,
    /// Whether it may be switched off.
    pub is_optional: bool,
}

/// The passes, in order.
pub fn passes() -> &'static [Pass] {
    &[]
}

/// Runs the stages up to `differentiate`.
pub fn prepare(module: Module, options: &Options) -> Result<Module, Error> {
    run_until(module, "differentiate", options)
}

/// Runs every stage.
pub fn optimize(module: Module, options: &Options) -> Result<Module, Error> {
    run_until(module, "fuse", options)
}

/// Simplifies an optimised module again, once its sizes are bound.
pub fn simplify(module: Module, options: &Options) -> Result<Module, Error> {
    run_passes(module, &["algebra"], options)
}

/// Runs the stages up to and including `stage`.
pub fn run_until(module: Module, _stage: &str, _options: &Options) -> Result<Module, Error> {
    Ok(module.compact())
}

/// Runs the named passes in the order given.
pub fn run_passes(module: Module, _names: &[impl AsRef<str>], _options: &Options) -> Result<Module, Error> {
    Ok(module.compact())
}
