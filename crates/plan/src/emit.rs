//! Writes the steps of each block, and gives buffers to the values that pass between them.

use anfora_ir::Origin;
use anfora_program::{
    BufferId, Check, Collective, CollectiveHalf, InductionPointer, Inst, Kernel, Output, Place, Program,
    Role, Scatter, Step, Value, View,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Options;
use crate::cluster::Clusters;
use crate::graph::{Array, ArrayGraph, Control, Kind, OpId, Region};
use crate::kernel::kernel_step;
use crate::layout::Layout;
use crate::schedule::schedule;

pub struct Emitted {
    /// Its arena is not laid out yet.
    pub program: Program,
    /// Those of each outermost step.
    pub origins: Vec<Vec<Origin>>,
    /// The buffers that the decoders of quantised weights write.
    pub decoded: FxHashSet<BufferId>,
}

pub fn emit(graph: &ArrayGraph, entry: &Region, arguments: &[(OpId, Role)], options: Options) -> Emitted {
    let mut emitter = Emitter { graph, options, program: Program::default(), buffers: FxHashMap::default() };
    arguments.iter().for_each(|&(node, role)| _ = emitter.place(node, Place::Argument(role)));
    let starts =
        graph.nodes.iter().filter(|node| matches!(node.kind, Kind::Collective(_, CollectiveHalf::Start)));
    starts.for_each(|send| _ = emitter.place(send.home, Place::Bucket));
    let (steps, origins) = emitter.block(entry).into_iter().unzip();
    let decoded = graph.decoded.keys().filter_map(|node| emitter.buffers.get(node)).copied().collect();
    Emitted { program: Program { steps, ..emitter.program }, origins, decoded }
}

pub struct Emitter<'a> {
    graph: &'a ArrayGraph,
    options: Options,
    program: Program,
    /// By home, and by staged store.
    buffers: FxHashMap<OpId, BufferId>,
}

pub fn view(buffer: BufferId, layout: &Layout) -> View {
    View { buffer, offset: layout.offset as usize, strides: layout.strides.clone() }
}

impl Emitter<'_> {
    fn place(&mut self, id: OpId, place: Place) -> BufferId {
        let node = &self.graph[id];
        *self.buffers.entry(id).or_insert_with(|| self.program.add_buffer(node.dtype, node.len(), place))
    }

    /// The buffer that a node is read from, or that it writes.
    pub fn buffer(&mut self, id: OpId) -> BufferId {
        let home = if self.buffers.contains_key(&id) { id } else { self.graph[id].home };
        match &self.graph[home].kind {
            Kind::Constant(tensor) => self.place(home, Place::Constant(tensor.clone())),
            _ => self.place(home, Place::Arena(0)),
        }
    }

    fn view(&mut self, array: &Array) -> View {
        view(self.buffer(array.node), &array.layout)
    }

    fn block(&mut self, block: &Region) -> Vec<(Step, Vec<Origin>)> {
        let graph = self.graph;
        let mut clusters = Clusters::new(graph, block, self.options);
        if let Some(least_points) = self.options.library_epilogues_from.filter(|_| self.options.epilogues) {
            clusters.extend_library_epilogues(least_points);
        }
        let schedule = schedule(&clusters);
        let (mut steps, mut copies) = (Vec::new(), Vec::new());
        for group in schedule.order.iter().map(|&group| &clusters.groups[group]) {
            for &store in group.members.iter().filter(|member| schedule.staged.contains(member)) {
                copies.extend(self.stage(store).map(|copy| (copy, vec![graph[store].origin.clone()])));
            }
            let step = match &group.domain {
                Some(domain) => Some(kernel_step(self, &clusters, &group.members, domain)),
                None => self.single(group.members[0]),
            };
            let mut origins = Vec::new();
            for origin in group.members.iter().map(|&member| &graph[member].origin) {
                if !origins.contains(origin) {
                    origins.push(origin.clone());
                }
            }
            steps.extend(step.map(|step| (step, origins)));
        }
        steps.extend(copies);
        steps
    }

    /// Gives a store a buffer of its own, and returns the copy that completes it.
    fn stage(&mut self, store: OpId) -> Option<Step> {
        let Kind::Store { target, into } = &self.graph[store].kind else { return None };
        let mut extents = target.coalesced().shape;
        extents.resize(extents.len().max(1), 1);
        let layout = target.reshape(&extents)?;
        let (aside, home) = (self.place(store, Place::Arena(0)), self.buffer(*into));
        let outputs = vec![Output { view: view(home, &layout), value: Value(0), across_rows: None }];
        let body = vec![Inst::Load(view(aside, &layout))];
        Some(Step::Kernel(Kernel { row_axis: extents.len() - 1, extents, body, outputs }))
    }

    fn nested(&mut self, block: &Region) -> Vec<Step> {
        self.block(block).into_iter().map(|(step, _)| step).collect()
    }

    /// The step of a node that is no kernel or matmul.
    fn single(&mut self, id: OpId) -> Option<Step> {
        let (graph, operands) = (self.graph, &self.graph[id].operands);
        Some(match (&graph[id].kind, &operands[..]) {
            (&Kind::Check { id, low, high }, [values]) => Step::Check(Check {
                id,
                len: values.layout.count(),
                values: self.view(values),
                allowed: low..high,
            }),
            (&Kind::Scatter(how), [target, indices, updates]) => Step::Scatter(Scatter {
                how,
                outer: target.shape()[0],
                extent: target.shape()[1],
                inner: target.shape()[2],
                count: indices.layout.count(),
                target: self.view(target),
                indices: self.view(indices),
                updates: self.view(updates),
            }),
            (&Kind::Collective(kind, half), _) => Step::Collective(Collective {
                kind,
                half,
                bucket: view(self.buffer(id), &Layout::row_major(&[])),
            }),
            (&Kind::Claimed(index), _) => {
                let mut step = graph.claimed[index].clone();
                step.views_mut().into_iter().for_each(|view| view.buffer = self.buffer(view.buffer.index()));
                step
            }
            (&Kind::Control(index), _) => match &graph.controls[index] {
                Control::If { condition, then, otherwise } => Step::If {
                    condition: self.view(condition),
                    then: self.nested(then),
                    otherwise: self.nested(otherwise),
                },
                Control::While { test, condition, body } => Step::While {
                    test: self.nested(test),
                    condition: self.view(&graph.whole(*condition)),
                    body: self.nested(body),
                },
                Control::Repeat { count, inductions, body } => {
                    let inductions = inductions.iter().map(|induction| InductionPointer {
                        buffer: self.place(induction.pointer, Place::Induction),
                        base: self.buffer(induction.base),
                        start: induction.start,
                        advance: induction.advance,
                    });
                    Step::Repeat {
                        count: *count,
                        inductions: inductions.collect(),
                        body: self.nested(body),
                        independent: false,
                    }
                }
            },
            _ => return None,
        })
    }
}
