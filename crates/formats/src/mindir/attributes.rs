//! The attributes that a node may have although its lowering does not read them.

use super::call::MindirCall;
use crate::error::{Fallible, ensure};

/// They tell MindSpore's own compiler how to name, order, place or shard any operator.
const DIRECTIONS: &str = "input_names output_names side_effect_mem side_effect_hidden side_effect_propagate \
                          use_locking cust_aicpu primitive_target recompute in_strategy out_strategy stage";

const CONVOLUTIONS: &str = "Conv2D Conv2DBackpropFilter Conv2DBackpropInput Conv2DTranspose";

/// Operators, and attributes of theirs that follow from their operands and their other settings.
const DERIVED: &[(&str, &str)] =
    &[(CONVOLUTIONS, "kernel_size out_channel groups pad pad_list"), ("Stack Unstack", "N num")];

/// Operators, an attribute of theirs, and the value with which it changes nothing.
const NEUTRAL: &[(&str, &str, f64)] = &[
    (CONVOLUTIONS, "mode", 1.0),
    ("Exp Log", "base", -1.0),
    ("Exp Log", "scale", 1.0),
    ("Exp Log", "shift", 0.0),
    ("SparseSoftmaxCrossEntropyWithLogits", "sens", 1.0),
];

pub fn check_unread(n: &MindirCall<'_, '_>, operator: &str, name: &str) -> Fallible<()> {
    let has = |list: &str, word: &str| list.split(' ').any(|own| own == word);
    if let Some(&(_, name, neutral)) = NEUTRAL.iter().find(|row| has(row.0, operator) && row.1 == name) {
        ensure!(n.real(name)? == neutral, "its attribute `{name}` is supported only as {neutral}");
        return Ok(());
    }
    if name == "data_format" {
        return n.choice("data_format", &["NCHW"]).map(drop);
    }
    // A node that holds its operator's attributes itself has its type among them.
    let is_type = name == "shape";
    let is_derived = DERIVED.iter().any(|(operators, names)| has(operators, operator) && has(names, name));
    ensure!(is_type || is_derived || has(DIRECTIONS, name), "its attribute `{name}` is not supported");
    Ok(())
}
