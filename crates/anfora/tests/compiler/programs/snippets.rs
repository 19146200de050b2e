//! Small functions for programs to call: the cases of `operators.anf`, which use every operator, and those
//! of the passes' tests, which fire every rule and just miss it.

use std::sync::LazyLock;

use anfora_ir::eval::Evaluator;
use anfora_ir::{Bindings, DType, Module, text};
use anfora_passes::{Options, Pipeline};

use crate::operators::{cases, try_gradients};
use crate::support::{Random, values};

/// Each with whether it can be differentiated.
pub static SNIPPETS: LazyLock<Vec<(Module, bool)>> = LazyLock::new(|| {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../passes/tests/ir");
    let mut files: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let texts: Vec<_> = files.iter().map(|path| std::fs::read_to_string(path).unwrap()).collect();
    let sources = texts.iter().flat_map(|text| text.split("// case:").skip(1));
    let of_passes: Vec<_> = sources.filter_map(|source| usable(&format!("//{source}"))).collect();
    assert!(of_passes.len() > 50, "only {} of the passes' cases can be called", of_passes.len());
    cases().into_iter().map(|(_, module)| (module, true)).chain(of_passes).collect()
});

/// The case with its sizes bound, if it is small and computes in no half type.
fn usable(source: &str) -> Option<(Module, bool)> {
    let module = text::parse("case", source).ok()?;
    let required = Pipeline::stages("specialise", "differentiate").unwrap().required();
    let module = required.run(module, &Options::default()).ok()?;
    let types =
        module.parameters(module.entry).map(|(_, ty)| ty.as_tensor().ok()).collect::<Option<Vec<_>>>()?;
    let symbols = types.iter().flat_map(|ty| ty.shape.iter()).filter_map(|dim| dim.as_symbol());
    let module = module.bind(&symbols.map(|symbol| (symbol.clone(), 3.into())).collect::<Bindings>()).ok()?;
    let is_small = |(_, ty): (_, &anfora_ir::Type)| {
        ty.as_tensor().is_ok_and(|ty| ty.count().size().is_some_and(|count| count <= 200))
    };
    if !module.parameters(module.entry).all(is_small) || module.to_string().contains("f16") {
        return None;
    }
    let runs = |module: &Module| Evaluator::new(module).run(&values(&Random(0).inputs(module))).is_ok();
    let has_gradient =
        module.weights.is_empty() && try_gradients(&module, DType::F64).is_some_and(|it| runs(&it));
    runs(&module).then_some((module, has_gradient))
}
