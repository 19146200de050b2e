//! What stands in the way of importing a model, gathered for one message.

use std::path::Path;

use rustc_hash::FxHashMap;

use super::proto::{self, Functions, Key};
use super::{is_standard, ops};
use crate::error::{Fallible, ensure};
use crate::{FormatError, lower};

/// How deeply subgraphs and calls of functions may nest.
const MAX_DEPTH: usize = 64;
/// The nodes of a model once every call is replaced by its function.
const MAX_NODES: u64 = 5_000_000;
/// How many different faults a message names.
const NAMED: usize = 20;

/// A walk over the nodes that a model can reach.
pub struct SupportSurvey<'a, 'm> {
    functions: &'a Functions<'m>,
    /// The nodes and the depth of each function that has been walked.
    extents: FxHashMap<Key<'m>, (u64, usize)>,
    missing: Vec<(String, &'m str)>,
}

impl<'a, 'm> SupportSurvey<'a, 'm> {
    /// The operators that cannot be imported, each with a node that uses it.
    pub fn missing(
        graph: &'m proto::Graph,
        functions: &'a Functions<'m>,
    ) -> Fallible<Vec<(String, &'m str)>> {
        let mut survey = Self { functions, extents: FxHashMap::default(), missing: Vec::new() };
        survey.walk(&graph.nodes, 0)?;
        Ok(survey.missing)
    }

    fn walk(&mut self, nodes: &'m [proto::Node], above: usize) -> Fallible<(u64, usize)> {
        let too_deep = "its subgraphs and functions nest more than 64 deep, or a function calls itself";
        ensure!(above <= MAX_DEPTH, "{too_deep}");
        let (mut count, mut depth) = (nodes.len() as u64, 0);
        for node in nodes {
            let inner = node.subgraphs().map(|graph| self.walk(&graph.nodes, above + 1));
            let mut inner = inner.collect::<Fallible<Vec<_>>>()?;
            if let Some(function) = self.functions.get(&node.key()) {
                let known = self.extents.get(&node.key()).copied();
                let extent = known.map_or_else(|| self.walk(&function.nodes, above + 1), Ok)?;
                self.extents.insert(node.key(), extent);
                inner.push(extent);
            } else if ops::lookup(&node.domain, &node.op_type).is_none() {
                let domain =
                    if is_standard(&node.domain) { String::new() } else { format!("{}.", node.domain) };
                self.missing.push((domain + &node.op_type, node.label()));
            }
            for (inner_count, inner_depth) in inner {
                (count, depth) = (count + inner_count, depth.max(inner_depth + 1));
            }
            ensure!(above + depth <= MAX_DEPTH, "{too_deep}");
            ensure!(count <= MAX_NODES, "it has more than {MAX_NODES} nodes once its functions are inlined");
        }
        Ok((count, depth))
    }
}

/// Whether a complaint would hold whatever the operands' shapes were.
pub fn is_about_a_setting(complaint: &str) -> bool {
    complaint.ends_with("not supported") || complaint.contains("` cannot be `")
}

/// One error for all of the `missing` operators and other `faults`, if there are any.
pub fn refuse(
    path: &Path,
    missing: Vec<(String, &str)>,
    mut faults: Vec<FormatError>,
) -> Result<(), FormatError> {
    let mut parts: Vec<_> = lower::refuse_unsupported(missing).err().into_iter().collect();
    if parts.is_empty() && faults.len() <= 1 {
        return faults.pop().map_or(Ok(()), Err);
    }
    let (mut counts, mut lines) = (FxHashMap::<_, usize>::default(), String::new());
    faults.iter().for_each(|fault| *counts.entry(&fault.message).or_default() += 1);
    let firsts = faults.iter().filter_map(|fault| Some((fault, counts.remove(&fault.message)?)));
    for (at, (FormatError { place, message }, count)) in firsts.take(NAMED + 1).enumerate() {
        let place = place.trim_start_matches(&path.display().to_string()).trim_start_matches(", ");
        lines += &match (place, count) {
            _ if at == NAMED => "\n  ...".into(),
            ("", _) => format!("\n  {message}"),
            (_, 1) => format!("\n  {place}: {message}"),
            _ => format!("\n  {place} and {} more: {message}", count - 1),
        };
    }
    parts.extend((!lines.is_empty()).then(|| format!("these parts cannot be imported:{lines}")));
    Err(FormatError::new(path, parts.join("\n")))
}
