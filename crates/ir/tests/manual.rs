//! Keeps docs/operators.md equal to the operators' declarations. `ANFORA_BLESS=1` rewrites it.

use anfora_ir::ops::{ManualEntry, manual};

const HEADING: &str = "# Operators

Generated from their declarations; [language.md](language.md) says how to call them. `x?` is an optional
operand and `x...` any number of them. An attribute is shown with its default, or with `=` alone where it
must be given.

| Operator | Notes |
|---|---|
";

fn row(ManualEntry { name, operands, attributes, note }: &ManualEntry) -> String {
    let settings = attributes.iter().map(|(name, default, _)| {
        format!("{name}={}", default.as_ref().map_or(String::new(), ToString::to_string))
    });
    let arguments: Vec<_> = operands.split_terminator(", ").map(String::from).chain(settings).collect();
    let notes = attributes
        .iter()
        .filter(|(.., note)| !note.is_empty())
        .map(|(name, _, note)| format!(" `{name}`:{note}"));
    let notes = format!("{note}{}", notes.collect::<String>()).replace('|', "\\|");
    format!("| `{name}({})` |{notes} |\n", arguments.join(", "))
}

#[test]
fn the_manual_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operators.md");
    let expected = format!("{HEADING}{}", manual().iter().map(row).collect::<String>());
    if std::env::var_os("ANFORA_BLESS").is_some() {
        std::fs::write(path, &expected).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == expected,
        "run `ANFORA_BLESS=1 cargo test -p anfora-ir`"
    );
}
