//! Translates a group of operations into a kernel, or into a matmul with its epilogue.

use anfora_core::Reduction;
use anfora_program::{Destination, Inst, Kernel, Matmul, Output, Ragged, Step, Value, View};
use rustc_hash::FxHashMap;

use crate::cluster::Clusters;
use crate::domain::Domain;
use crate::emit::{Emitter, view};
use crate::graph::{Array, ArrayGraph, ArrayOp, Kind, Map, OpId, Raggedness};
use crate::layout::Layout;

pub fn kernel_step(
    emitter: &mut Emitter<'_>,
    clusters: &Clusters<'_>,
    members: &[OpId],
    domain: &Domain,
) -> Step {
    let (graph, (extents, row_axis)) = (clusters.graph, domain.extents());
    let kernel = Kernel { extents, row_axis, body: Vec::new(), outputs: Vec::new() };
    let mut writer =
        KernelWriter { emitter, graph, kernel, values: FxHashMap::default(), known: FxHashMap::default() };
    members.iter().for_each(|&member| writer.member(member, clusters.escapes(member)));
    let kernel = writer.kernel;

    let Some(matmul @ &ArrayOp { kind: Kind::Matmul { ragged, precision }, .. }) =
        members.iter().map(|&member| &graph[member]).find(|node| node.is_matmul())
    else {
        return Step::Kernel(kernel);
    };
    let (batch, matrix) = kernel.extents.split_at(row_axis - 1);
    let (m, n, k) = (matrix[0], matrix[1], matmul.operands[0].shape()[matmul.shape.len() - 1]);
    let [a, b] = [(0, [m, k]), (1, [k, n])].map(|(at, matrix)| {
        let operand = &matmul.operands[at];
        view(emitter.buffer(operand.node), &refine(&operand.layout, &[batch, &matrix].concat()))
    });
    let ragged = match (ragged, &matmul.operands[..]) {
        (Some(raggedness), [_, _, rows]) => {
            let mut over = |extents: &[usize]| {
                view(emitter.buffer(rows.node), &refine(&rows.layout, &[batch, extents].concat()))
            };
            Some(match raggedness {
                Raggedness::Live => Ragged::Live(over(&[m, k])),
                Raggedness::Groups { stride } => {
                    Ragged::Groups { ends: over(rows.shape()), count: rows.shape()[0], stride }
                }
                Raggedness::Ranges => Ragged::Ranges(over(&[2])),
            })
        }
        _ => None,
    };
    let batch = batch.to_vec();
    let destination = match (&kernel.body[..], &kernel.outputs[..]) {
        ([_], [only]) => Destination::Store(only.view.clone()),
        _ => Destination::Epilogue(kernel),
    };
    Step::Matmul(Matmul { batch, m, n, k, a, b, ragged, precision, accumulator: matmul.dtype, destination })
}

/// A layout over a domain's axes, which have all of its cuts.
fn refine(layout: &Layout, extents: &[usize]) -> Layout {
    layout.reshape(extents).expect("a domain has the cuts of every layout in it")
}

struct KernelWriter<'a, 'e> {
    emitter: &'a mut Emitter<'e>,
    graph: &'a ArrayGraph,
    kernel: Kernel,
    values: FxHashMap<OpId, Value>,
    known: FxHashMap<Inst, Value>,
}

impl KernelWriter<'_, '_> {
    fn push(&mut self, inst: Inst) -> Value {
        *self.known.entry(inst).or_insert_with_key(|inst| {
            self.kernel.body.push(inst.clone());
            Value(self.kernel.body.len() as u32 - 1)
        })
    }

    /// `layout` has an element for each point of the kernel, or for each row.
    fn spread(&self, layout: &Layout) -> Layout {
        let Kernel { extents, row_axis, .. } = &self.kernel;
        if layout.count() == extents.iter().product() {
            return refine(layout, extents);
        }
        refine(layout, &extents[..*row_axis])
            .splice(*row_axis..*row_axis, extents[*row_axis..].iter().map(|&size| (size, 0)))
    }

    fn view(&mut self, node: OpId, layout: &Layout) -> View {
        view(self.emitter.buffer(node), &self.spread(layout))
    }

    fn operand(&mut self, Array { node, layout }: &Array) -> Value {
        if let Some(&value) = self.values.get(node) {
            return value;
        }
        let dtype = self.graph[*node].dtype;
        let inst = match self.graph[*node].kind {
            Kind::Scalar(value) => Inst::Const(dtype, value),
            Kind::Iota => {
                Inst::Index { dtype, start: layout.offset as i64, strides: self.spread(layout).strides }
            }
            _ => Inst::Load(self.view(*node, layout)),
        };
        self.push(inst)
    }

    fn output(&mut self, node: OpId, layout: &Layout, value: Value, across_rows: Option<Reduction>) {
        let view = self.view(node, layout);
        self.kernel.outputs.push(Output { view, value, across_rows });
    }

    fn member(&mut self, id: OpId, escapes: bool) {
        let node = &self.graph[id];
        let mut operand = |at: usize| self.operand(&node.operands[at]);
        let inst = match node.kind {
            Kind::Store { ref target, .. } => {
                let value = operand(0);
                return self.output(id, target, value, None);
            }
            Kind::ReduceColumns { how, ref target, .. } => {
                let value = operand(0);
                return self.output(id, target, value, Some(how));
            }
            Kind::ReduceRows { how, .. } => Inst::ReduceRow(how, operand(0)),
            Kind::Map(Map::Unary(function)) => Inst::Unary(function, operand(0)),
            Kind::Map(Map::Binary(function)) => Inst::Binary(function, operand(0), operand(1)),
            Kind::Map(Map::Select) => Inst::Select(operand(0), operand(1), operand(2)),
            Kind::Map(Map::Cast) => Inst::Cast(node.dtype, operand(0)),
            Kind::Map(Map::Gather { extent, stride }) => {
                let (index, rows) = (operand(1), &node.operands[0]);
                Inst::Gather { view: self.view(rows.node, &rows.layout), index, extent, stride }
            }
            _ => Inst::Matmul(node.dtype),
        };
        let value = self.push(inst);
        self.values.insert(id, value);
        if escapes {
            self.output(id, &Layout::row_major(&node.shape), value, None);
        }
    }
}
