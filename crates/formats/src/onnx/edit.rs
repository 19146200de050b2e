//! Changes to a model's main graph. They are made on the wire, so all else in the file stays.

use prost::bytes::Bytes;
use prost::{DecodeError, Message};
use rustc_hash::{FxHashMap, FxHashSet};

use super::proto;
use super::wire::{Field, Pieces, fields};

const GRAPH: u32 = 7;
const METADATA: u32 = 14;
const NODE: u32 = 1;
const INITIALIZER: u32 = 5;
const INPUT: u32 = 11;
const OUTPUT: u32 = 12;
const VALUE: u32 = 13;
const NODE_INPUT: u32 = 1;
const NODE_OUTPUT: u32 = 2;
const ATTRIBUTE: u32 = 5;
const SUBGRAPH: u32 = 6;
const VALUE_NAME: u32 = 1;

#[derive(Default)]
pub struct Edits {
    /// The new inputs of nodes, by their positions.
    pub rewired: FxHashMap<usize, Vec<String>>,
    pub dropped_nodes: FxHashSet<usize>,
    /// By a node's position: a new name for its first output, and nodes that come right after it.
    pub followed: FxHashMap<usize, (String, Vec<proto::Node>)>,
    /// Nodes that go before all others, and after them.
    pub first: Vec<proto::Node>,
    pub last: Vec<proto::Node>,
    pub added: Vec<proto::Tensor>,
    /// The initializers to remove.
    pub dropped: FxHashSet<String>,
    /// New names for what the file's own nodes compute.
    pub renamed: FxHashMap<String, String>,
    /// New outputs for the graph. With none, it keeps its own.
    pub outputs: Vec<proto::ValueInfo>,
    /// Each replaces the model's entry of its key.
    pub metadata: Vec<proto::Entry>,
}

impl Edits {
    pub fn is_empty(&self) -> bool {
        self.rewired.is_empty()
            && self.first.is_empty()
            && self.added.is_empty()
            && self.outputs.is_empty()
            && self.metadata.is_empty()
    }

    /// `bytes` with these changes. `model` is what they decode to, so their nesting is bounded.
    pub fn apply(&self, bytes: Bytes, model: &proto::Model) -> Result<Bytes, DecodeError> {
        if self.is_empty() {
            return Ok(bytes);
        }
        let mut copy = Pieces::default();
        for Field { number, whole, contents } in fields(bytes)? {
            match (number, contents) {
                (GRAPH, Some(graph)) => copy.push_message(GRAPH, self.main(graph, model.version)?),
                (METADATA, Some(entry)) => {
                    let key = proto::Entry::decode(entry)?.key;
                    if proto::lookup(&self.metadata, &key).is_none() {
                        copy.push(whole);
                    }
                }
                _ => copy.push(whole),
            }
        }
        self.metadata.iter().for_each(|entry| copy.push_field(METADATA, entry.encode_to_vec()));
        Ok(copy.parts.concat().into())
    }

    fn main(&self, graph: Bytes, version: i64) -> Result<Pieces, DecodeError> {
        let (mut copy, mut positions) = (Pieces::default(), 0..);
        self.first.iter().for_each(|node| copy.push_field(NODE, node.encode_to_vec()));
        for Field { number, whole, contents } in fields(graph)? {
            match (number, contents) {
                (NODE, Some(node)) => {
                    if let Some(at) = positions.next().filter(|at| !self.dropped_nodes.contains(at)) {
                        let (output, after) = self.followed.get(&at).map(|(x, y)| (x, y)).unzip();
                        copy.push_message(NODE, self.node(node, self.rewired.get(&at), output)?);
                        after
                            .into_iter()
                            .flatten()
                            .for_each(|node| copy.push_field(NODE, node.encode_to_vec()));
                    }
                }
                (INITIALIZER, Some(tensor)) => {
                    if !self.dropped.contains(&proto::Tensor::decode(tensor)?.name) {
                        copy.push(whole);
                    }
                }
                (OUTPUT, _) if !self.outputs.is_empty() => {}
                (INPUT | VALUE, Some(value)) => {
                    let name = proto::ValueInfo::decode(value)?.name;
                    if !self.dropped.contains(&name) && !self.renamed.contains_key(&name) {
                        copy.push(whole);
                    }
                }
                _ => copy.push(whole),
            }
        }
        self.last.iter().for_each(|node| copy.push_field(NODE, node.encode_to_vec()));
        for tensor in &self.added {
            copy.push_field(INITIALIZER, tensor.encode_to_vec());
            // These versions of the format list every initializer among the inputs.
            if version < 4 {
                let dims = tensor.dims.iter().map(|&size| proto::Dimension::from(Some(size)));
                copy.push_field(
                    INPUT,
                    proto::ValueInfo::new(&tensor.name, tensor.data_type, dims).encode_to_vec(),
                );
            }
        }
        self.outputs.iter().for_each(|output| copy.push_field(OUTPUT, output.encode_to_vec()));
        Ok(copy)
    }

    fn node(
        &self,
        node: Bytes,
        inputs: Option<&Vec<String>>,
        mut output: Option<&String>,
    ) -> Result<Pieces, DecodeError> {
        let mut copy = Pieces::default();
        inputs
            .into_iter()
            .flatten()
            .for_each(|name| copy.push_field(NODE_INPUT, self.name(name.clone().into())));
        for Field { number, whole, contents } in fields(node)? {
            match (number, contents) {
                (NODE_INPUT, _) if inputs.is_some() => {}
                (NODE_OUTPUT, _) if let Some(name) = output.take() => copy.push_field(number, name.clone()),
                (NODE_INPUT | NODE_OUTPUT, Some(name)) => copy.push_field(number, self.name(name)),
                (ATTRIBUTE, Some(attribute)) => {
                    let graph = |graph| self.subgraph(graph);
                    copy.push_message(ATTRIBUTE, with_changed(attribute, SUBGRAPH, graph)?);
                }
                _ => copy.push(whole),
            }
        }
        Ok(copy)
    }

    /// A subgraph sees the values of the graphs around it, under their new names.
    fn subgraph(&self, graph: Bytes) -> Result<Pieces, DecodeError> {
        let mut copy = Pieces::default();
        for Field { number, whole, contents } in fields(graph)? {
            match (number, contents) {
                (NODE, Some(node)) => copy.push_message(NODE, self.node(node, None, None)?),
                (OUTPUT, Some(value)) => {
                    let name = |name| {
                        let mut new = Pieces::default();
                        new.push(self.name(name));
                        Ok(new)
                    };
                    copy.push_message(OUTPUT, with_changed(value, VALUE_NAME, name)?);
                }
                _ => copy.push(whole),
            }
        }
        Ok(copy)
    }

    fn name(&self, old: Bytes) -> Bytes {
        let new = str::from_utf8(&old).ok().and_then(|old| self.renamed.get(old));
        new.map_or(old, |new| new.clone().into())
    }
}

/// A message with the contents of one field changed.
fn with_changed(
    message: Bytes,
    number: u32,
    change: impl Fn(Bytes) -> Result<Pieces, DecodeError>,
) -> Result<Pieces, DecodeError> {
    let mut copy = Pieces::default();
    for field in fields(message)? {
        match field.contents.filter(|_| field.number == number) {
            Some(contents) => copy.push_message(number, change(contents)?),
            None => copy.push(field.whole),
        }
    }
    Ok(copy)
}
