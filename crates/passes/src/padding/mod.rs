//! Gives sizes that are known only at run time a bound, as XLA's dynamic padder does.
//!
//! Each tensor gets room for the bounds of its sizes. The elements beyond its real sizes are *dead*, and may hold
//! anything. An operator that would mix them with live ones, such as a sum, first replaces them by its identity.
//! What is left has fixed sizes, and `live_rows` then lets its matmuls skip the dead rows.
//!
//! A size comes from a `length` in the graph, or from the caller, so that one program serves a range of inputs.

mod axes;
mod control;
mod layers;
mod layout;
mod operators;
mod sizes;

use std::sync::Arc;

use anfora_ir::{Builder, DType, Dim, Error, Module, Node, Type, Val, ops};
use layout::Padded;
use rustc_hash::FxHashMap;
pub use sizes::Complaint;
use sizes::Sizes;

/// A module with fixed sizes that stands for one with symbols.
///
/// An input or a result whose size varies lies dense at the start of its buffer.
pub struct PaddedModule {
    /// If symbols were given bounds, its last input is an `i64` vector of their values. If there are `lengths`,
    /// its last result is one of theirs.
    pub module: Module,
    /// The results' symbols that come from data.
    pub lengths: Vec<Arc<str>>,
    /// It holds only where none of these sizes is negative.
    pub assumptions: Vec<Dim>,
    /// What the checks that it has gained say. [`Complaint::of`] finds a check's.
    pub complaints: Vec<Complaint>,
}

struct Padder<'g> {
    b: &'g Builder,
    sizes: Sizes<'g>,
    values: FxHashMap<Node, Padded<'g>>,
}

/// `bounds` has the most that each symbol of the inputs may be. The least is 1.
pub fn pad(module: Module, bounds: &[(Arc<str>, usize)]) -> Result<PaddedModule, Error> {
    let (old, b) = (module.entry, Builder::new(module));
    let mut padder = Padder { b: &b, sizes: Sizes::new(&b), values: FxHashMap::default() };
    let result = b.val(b.module()[old].result.ok_or_else(|| Error::new(&b.origin(), "there is no body"))?);
    let mut lengths = Vec::new();
    let entry = b.with_origin(result.data().origin.clone(), || {
        b.main(&[], |_| {
            padder.take_inputs(&b.parameters(old), bounds);
            let results = padder.body(old).leaves();
            let mut results: Vec<_> = results.iter().map(|y| padder.as_rows(y).val).collect();
            lengths = padder.sizes.lengths_in(&result.ty());
            if !lengths.is_empty() {
                let values: Vec<_> =
                    lengths.iter().map(|name| padder.sizes.value(&Dim::symbol(name.clone()))).collect();
                results.push(b.stack(&values, 0));
            }
            let whole = b.tuple(&results).depend(padder.values[&result.node()].val);
            padder.sizes.after_checks(whole)
        })
    });
    let (assumptions, complaints) = padder.sizes.finish();
    let mut module = b.finish()?;
    module.entry = entry;
    Ok(PaddedModule { module: module.compact(), lengths, assumptions, complaints })
}

impl<'g> Padder<'g> {
    fn take_inputs(&mut self, parameters: &[Val<'g>], bounds: &[(Arc<str>, usize)]) {
        let b = self.b;
        if !bounds.is_empty() {
            let values = b.add_parameter("sizes", &Type::tensor(DType::I64, [bounds.len()]));
            for (at, (name, bound)) in bounds.iter().enumerate() {
                self.sizes.define(name, [1, *bound as i64], values.index(0, at), false);
            }
        }
        for old in parameters {
            let (shape, data) = (old.shape(), old.data());
            let rows = layout::rows_of(&shape);
            let name =
                if let anfora_ir::Op::Parameter(ops::Parameter { name }) = &data.op { &name[..] } else { "" };
            let ty = old.tensor_type().with_shape(rows.iter().map(|dim| self.sizes.extent(dim)));
            let given = self.dense(b.add_parameter(name, &ty.into()), &rows);
            let value = self.reshaped(&given, &shape);
            self.values.insert(old.node(), value);
        }
        let entry = b.graph();
        b.module_mut()[entry].parameters.rotate_left(usize::from(!bounds.is_empty()));
    }

    /// The result of a graph whose parameters have their values.
    fn body(&mut self, graph: anfora_ir::Graph) -> Padded<'g> {
        let nodes = self.b.module().body_by_sizes(graph);
        self.translate(&nodes)
    }

    /// The value of the last of these nodes, each of which comes after its operands.
    fn translate(&mut self, nodes: &[Node]) -> Padded<'g> {
        let b = self.b;
        for old in nodes.iter().map(|&node| b.val(node)) {
            if !matches!(old.data().op, anfora_ir::Op::Parameter(_)) {
                let value = match b.has_failed() {
                    true => self.stand_in(&old.ty()),
                    false => b.with_origin(old.data().origin.clone(), || self.node(old)),
                };
                self.values.insert(old.node(), value);
            }
        }
        self.values[&nodes[nodes.len() - 1]].clone()
    }

    fn value(&self, old: Val<'g>) -> Padded<'g> {
        self.values[&old.node()].clone()
    }

    /// What takes the place of a value after a fault.
    fn stand_in(&mut self, ty: &Type) -> Padded<'g> {
        self.typed(self.b.fail("an operand is faulty"), ty)
    }
}
