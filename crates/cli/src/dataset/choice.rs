//! Which column is the target when none is named: only one whose name or place leaves no doubt.

use std::path::Path;

use anfora::Error;
use anfora_formats::table::{DataTable, folded};

use super::{DataLayout, abridged};
use crate::fault;

/// `features` are the input's columns if those are settled, and `is_input` says whether others could be.
pub fn certain_target(
    path: &Path,
    table: &DataTable,
    earlier: Option<&DataLayout>,
    features: &[usize],
    is_input: impl Fn(&[usize]) -> bool,
) -> Result<Vec<usize>, Error> {
    let left: Vec<_> = table.columns().filter(|column| !features.contains(column)).collect();
    let called = |names: &[&str]| -> Vec<_> {
        left.iter().copied().filter(|&column| names.contains(&&*folded(&table.name(column)))).collect()
    };
    let doubt = |why: &str| {
        let names: Vec<_> = left.iter().map(|&column| table.name(column)).collect();
        Err(fault(path.display(), format!("{why}: name it with --target, from {}", abridged(&names))))
    };
    let Some((&last, others)) = left.split_last() else {
        return Err(fault(path.display(), "no column is left to be the target"));
    };
    let recorded = earlier
        .filter(|layout| layout.has_header && table.has_header())
        .map_or(&[][..], |layout| &layout.target);
    let found: Option<Vec<_>> = recorded.iter().map(|name| table.find(name).ok()).collect();
    if let Some(found) = found.filter(|found| !found.is_empty()) {
        return Ok(found);
    }
    // `y` may be a coordinate and `class` a feature, so these two yield to any rival.
    let has_rival = |column: usize| {
        let rest: Vec<_> = left.iter().copied().filter(|&other| other != column).collect();
        let is_coordinate = called(&["y"]) == [column] && column != last && !called(&["x", "z"]).is_empty();
        is_coordinate || !(rest.is_empty() || features.is_empty() && is_input(&rest))
    };
    match (&called(&["target", "targets", "label", "labels"])[..], &called(&["class", "y"])[..]) {
        (&[column], _) => Ok(vec![column]),
        ([], &[.., column]) if column == last && called(&["class"]) == [last] => Ok(vec![last]),
        ([], &[column]) if !has_rival(column) => Ok(vec![column]),
        ([], []) if !recorded.is_empty() && !features.is_empty() => {
            doubt(&format!("it has no column `{}`, which was the model's target", recorded.join("`, `")))
        }
        ([], []) if is_remark(table, last) => {
            doubt(&format!("`{}` holds remarks, and no classes, so the target is in doubt", table.name(last)))
        }
        ([], []) if others.is_empty() && !features.is_empty() || features.is_empty() && is_input(others) => {
            Ok(vec![last])
        }
        _ => doubt("more than one column could be the target"),
    }
}

/// Whether a column's words have gaps, or hardly repeat.
fn is_remark(table: &DataTable, column: usize) -> bool {
    let (rows, has_gaps) = (table.cells(column).count(), table.cells(column).any(str::is_empty));
    table.class_names(column).is_some_and(|names| has_gaps || names.len() > (rows / 2).max(2))
}
