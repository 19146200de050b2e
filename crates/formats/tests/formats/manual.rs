#[test]
fn the_manual_lists_the_onnx_operators() {
    let page = include_str!("../../../../docs/onnx.md").replace('\n', " ");
    let names = anfora_formats::onnx::operator_names().join(", ");
    assert!(page.contains(&format!(":  {names}.")), "docs/onnx.md must list: {names}");
}
