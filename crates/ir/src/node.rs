//! Nodes are small and lie side by side, since a pass's time goes on fetching them. What is bulky,
//! the operator and the type, is shared by all the nodes that are alike.

use std::fmt;
use std::hash::BuildHasher;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use cranelift_entity::entity_impl;
use rustc_hash::FxBuildHasher;

use crate::{Graph, Op, Origin, Type};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Node(u32);
entity_impl!(Node, "node");

/// An operator applied to other nodes of the same graph. Parameters and constants are operators
/// with no inputs. The fields `op` and `ty` are those of its [`Operation`].
#[derive(Clone, Debug)]
pub struct NodeData {
    pub inputs: Inputs,
    pub graph: Graph,
    pub origin: Origin,
    pub(crate) operation: Arc<Operation>,
}

impl Deref for NodeData {
    type Target = Operation;

    #[inline]
    fn deref(&self) -> &Operation {
        &self.operation
    }
}

/// An operator, and the type of its result.
#[derive(Debug)]
pub struct Operation {
    pub op: Op,
    pub ty: Type,
    name: &'static str,
    op_hash: u64,
    pub(crate) type_hash: u64,
}

impl Operation {
    pub(crate) fn new(op: Op, ty: Type) -> Arc<Self> {
        let (op_hash, type_hash) = (FxBuildHasher.hash_one(&op), FxBuildHasher.hash_one(&ty));
        Arc::new(Self { name: op.name(), op, ty, op_hash, type_hash })
    }

    /// The operator's name, without the cost of asking it.
    #[inline]
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// A hash of the operator, likewise.
    #[inline]
    pub fn op_hash(&self) -> u64 {
        self.op_hash
    }

    #[inline]
    pub fn has_op_of(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.op_hash == other.op_hash && self.op == other.op
    }

    #[inline]
    pub fn has_type_of(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.type_hash == other.type_hash && self.ty == other.ty
    }
}

/// A node's operands, as a slice that is cheap to clone.
#[derive(Clone)]
pub struct Inputs(InputStorage);

const FEW: usize = 3;

#[derive(Clone)]
enum InputStorage {
    Few(u8, [Node; FEW]),
    Many(Arc<Vec<Node>>),
}

impl FromIterator<Node> for Inputs {
    fn from_iter<I: IntoIterator<Item = Node>>(nodes: I) -> Self {
        let (mut nodes, mut few, mut count) = (nodes.into_iter(), [Node(0); FEW], 0);
        while let Some(node) = nodes.next() {
            if count == FEW {
                return Self(InputStorage::Many(Arc::new(
                    few.into_iter().chain([node]).chain(nodes).collect(),
                )));
            }
            (few[count], count) = (node, count + 1);
        }
        Self(InputStorage::Few(count as u8, few))
    }
}

impl Deref for Inputs {
    type Target = [Node];

    #[inline]
    fn deref(&self) -> &[Node] {
        match &self.0 {
            InputStorage::Few(count, nodes) => &nodes[..usize::from(*count)],
            InputStorage::Many(nodes) => nodes,
        }
    }
}

impl DerefMut for Inputs {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Node] {
        match &mut self.0 {
            InputStorage::Few(count, nodes) => &mut nodes[..usize::from(*count)],
            InputStorage::Many(nodes) => Arc::make_mut(nodes).as_mut_slice(),
        }
    }
}

impl<'a> IntoIterator for &'a Inputs {
    type Item = &'a Node;
    type IntoIter = std::slice::Iter<'a, Node>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl PartialEq for Inputs {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self[..] == other[..]
    }
}

impl fmt::Debug for Inputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
