//! One walk over a module, from the leaves up.
//!
//! A sweep visits each node once, after its operands, and goes straight on into a replacement. A node
//! whose operands changed is built again, so a sweep is linear in the nodes and the firings.

use std::collections::hash_map::Entry;
use std::rc::Rc;

use anfora_ir::{Builder, Error, Graph, Module, Node, NodeData, Op, Val};
use cranelift_entity::SecondaryMap;
use cranelift_entity::packed_option::PackedOption;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::computation::Computation;
use crate::driver::no_fixed_point;
use crate::pattern::Form;
use crate::{Attempt, Rewriter, Site, Trace};

enum Task {
    Visit(Node),
    /// The first node becomes whatever the second has become.
    Follow(Node, Node),
}

pub struct Sweep<'a, 'g> {
    b: &'g Builder,
    rewriter: &'a Rewriter,
    trace: &'a mut Trace,
    pub budget: usize,
    /// Whether another sweep would find nothing to do.
    pub is_final: bool,
    /// If present, rules only say what they would do.
    pub attempts: Option<Vec<Attempt>>,
    /// The rules whose patterns have no operator that the module lacks.
    awake: Vec<usize>,
    /// For each operator met so far, the rules that are offered it.
    index: FxHashMap<&'static str, Rc<[usize]>>,
    uses: SecondaryMap<Node, u32>,
    /// What each visited node has become.
    normal: SecondaryMap<Node, PackedOption<Node>>,
    computed: FxHashMap<Computation, Node>,
    keeps_users: bool,
    users: FxHashMap<Node, Vec<Node>>,
    crosses_graphs: bool,
    /// How often each graph is named.
    mentions: FxHashMap<Graph, u32>,
    captured: FxHashMap<Node, Node>,
    swept: FxHashSet<Graph>,
}

impl<'a, 'g> Sweep<'a, 'g> {
    pub fn new(b: &'g Builder, rewriter: &'a Rewriter, trace: &'a mut Trace, budget: usize) -> Self {
        let patterns = || rewriter.rules.iter().filter_map(|rule| rule.matching());
        let (awake, index, uses, normal, computed, users, mentions, captured, swept) = Default::default();
        let keeps_users = patterns().any(|matching| matches!(*matching.source.0, Form::Outputs(_)));
        let crosses_graphs = patterns().any(|matching| matching.crosses_graphs);
        let (is_final, attempts) = (true, None);
        Self {
            b,
            rewriter,
            trace,
            budget,
            is_final,
            attempts,
            awake,
            index,
            uses,
            normal,
            computed,
            keeps_users,
            users,
            crosses_graphs,
            mentions,
            captured,
            swept,
        }
    }

    pub fn run(&mut self) -> Result<(), Error> {
        let b = self.b;
        self.survey().into_iter().try_for_each(|graph| b.within(graph, || self.graph(graph)))
    }

    /// Counts uses, and finds the rules worth offering. Gives the graphs, callers first, unless there is
    /// nothing to do in any.
    fn survey(&mut self) -> Vec<Graph> {
        let module = self.b.module();
        self.uses.resize(module.node_count());
        let (mut graphs, mut next, mut stack) = (vec![module.entry], 0, Vec::new());
        let mut present = FxHashSet::default();
        self.mentions.insert(module.entry, 1);
        while let Some(&graph) = graphs.get(next) {
            next += 1;
            stack.extend(module[graph].result);
            while let Some(node) = stack.pop() {
                self.uses[node] += 1;
                if self.uses[node] == 1 {
                    let data = &module[node];
                    stack.extend(&data.inputs);
                    present.insert(data.op.name());
                    if let Op::Function(function) = &data.op {
                        let mentions = self.mentions.entry(function.graph).or_default();
                        *mentions += 1;
                        graphs.extend((*mentions == 1).then_some(function.graph));
                    }
                }
            }
        }
        // A firing may bring in an operator that was missing, but it also brings another sweep.
        let rules = &self.rewriter.rules;
        self.awake = (0..rules.len())
            .filter(|&at| self.attempts.is_some() || rules[at].could_match(&present))
            .collect();
        let is_offered = |&at: &usize| present.iter().any(|name| rules[at].is_offered(name));
        let is_busy = self.rewriter.cse || present.contains("identity") || self.awake.iter().any(is_offered);
        if is_busy { graphs } else { Vec::new() }
    }

    fn offered(&mut self, op: &Op) -> &Rc<[usize]> {
        let (name, rules, awake) = (op.name(), &self.rewriter.rules, &self.awake);
        let offered = || awake.iter().copied().filter(|&at| rules[at].is_offered(name)).collect();
        self.index.entry(name).or_insert_with(offered)
    }

    /// Whether a node stays as it is for certain. In most passes nearly all do, and this is quick.
    fn is_settled(&mut self, module: &Module, node: Node) -> bool {
        let (data, rules) = (&module[node], &self.rewriter.rules);
        let watches_all =
            self.rewriter.cse || self.keeps_users || self.crosses_graphs || self.attempts.is_some();
        !watches_all
            && !matches!(data.op, Op::Identity(_))
            && data.inputs.iter().all(|&input| self.normal[input] == input.into())
            && !self.offered(&data.op).iter().any(|&at| rules[at].resembles(module, node))
    }

    fn graph(&mut self, graph: Graph) -> Result<(), Error> {
        let Some(result) = self.b.module()[graph].result.filter(|_| self.swept.insert(graph)) else {
            return Ok(());
        };
        let mut tasks = vec![Task::Visit(result)];
        while let Some(task) = tasks.pop() {
            match task {
                Task::Visit(node) if self.normal[node].is_none() => self.visit(node, &mut tasks)?,
                Task::Visit(_) => {}
                Task::Follow(node, leader) => self.normal[node] = self.normal[leader],
            }
        }
        self.b.module_mut()[graph].result = self.normal[result].expand();
        Ok(())
    }

    fn visit(&mut self, node: Node, tasks: &mut Vec<Task>) -> Result<(), Error> {
        let b = self.b;
        {
            let module = b.module();
            let inputs = &module[node].inputs;
            if inputs.iter().any(|&input| self.normal[input].is_none()) {
                tasks.push(Task::Visit(node));
                tasks.extend(inputs.iter().rev().map(|&input| Task::Visit(input)));
                return Ok(());
            }
            if self.is_settled(&module, node) {
                self.normal[node] = node.into();
                return Ok(());
            }
        }
        let (mut root, uses) = (b.val(node), self.uses[node]);
        let mut data = root.data();
        let mut inputs: Vec<_> =
            data.inputs.iter().filter_map(|&input| self.normal[input].map(|new| b.val(new))).collect();
        match data.op {
            Op::Identity(_) => {
                self.uses[inputs[0].node()] += uses.saturating_sub(1);
                self.normal[node] = inputs[0].node().into();
                return Ok(());
            }
            Op::Partial(_) if self.crosses_graphs => self.enter_closure(&mut inputs)?,
            _ => {}
        }
        if !data.inputs.iter().copied().eq(inputs.iter().map(|input| input.node())) {
            root = self.rebuilt(&data, &inputs)?;
            data = root.data();
            inputs.iter_mut().zip(&data.inputs).for_each(|(input, &settled)| *input = b.val(settled));
        }
        let current = root.node();
        if self.rewriter.cse && !data.op.is_unique() {
            match self.computed.entry(Computation(data.clone())) {
                Entry::Occupied(twin) => {
                    let twin = self.normal[*twin.get()].expand().unwrap_or(*twin.get());
                    self.uses[twin] += uses.max(1);
                    self.normal[node] = twin.into();
                    // The operands now have fewer users than were counted, which a pattern minds.
                    self.is_final &= self.rewriter.rules.iter().all(|rule| rule.matching().is_none());
                    return Ok(());
                }
                Entry::Vacant(place) => _ = place.insert(current),
            }
        }
        // Until its replacement is ready the node stands for itself, so the replacement may use it.
        (self.normal[node], self.normal[current], self.uses[current]) =
            (current.into(), current.into(), uses);
        if let Some(new) = self.fire(root, &data, &inputs)? {
            let was_operand = self.normal[new].is_some();
            self.uses[new] += uses.saturating_sub(was_operand.into());
            tasks.extend([Task::Follow(node, new), Task::Follow(current, new), Task::Visit(new)]);
        } else if self.keeps_users {
            data.inputs.iter().for_each(|&input| self.users.entry(input).or_default().push(current));
        }
        Ok(())
    }

    /// Sweeps the graph of a closure that is made in one place, while what it captures is known.
    fn enter_closure(&mut self, operands: &mut Vec<Val<'g>>) -> Result<(), Error> {
        let (b, function) = (self.b, operands[0]);
        let Op::Function(anfora_ir::ops::Function { graph }) = function.data().op else { return Ok(()) };
        let parameters = b.parameters(graph);
        let is_plain = parameters.len() >= operands.len() - 1
            && parameters
                .iter()
                .zip(&operands[1..])
                .all(|(parameter, value)| parameter.ty() == value.ty() && value.ty().is_decided());
        if !is_plain || self.mentions.get(&graph) != Some(&1) || self.uses[function.node()] != 1 {
            return Ok(());
        }
        let mut captured: Vec<_> = operands[1..].iter().map(|value| value.node()).collect();
        let inner = parameters.iter().map(|parameter| parameter.node()).zip(captured.clone()).collect();
        let outer = std::mem::replace(&mut self.captured, inner);
        b.within_closure(graph, &mut captured, || self.graph(graph))?;
        self.captured = outer;
        if captured.len() >= operands.len() {
            *operands =
                [b.function(graph)].into_iter().chain(captured.into_iter().map(|node| b.val(node))).collect();
        }
        Ok(())
    }

    fn rebuilt(&self, old: &NodeData, inputs: &[Val<'g>]) -> Result<Val<'g>, Error> {
        let b = self.b;
        let has_same_type = |(&old, new): (&Node, &Val<'g>)| {
            old == new.node() || b.module()[old].ty == b.module()[new.node()].ty
        };
        if old.inputs.len() == inputs.len() && old.inputs.iter().zip(inputs).all(has_same_type) {
            return Ok(b.reapply(old, inputs));
        }
        let new = b.with_origin(old.origin.clone(), || b.apply_exact(old.op.clone(), inputs));
        b.check().map(|()| new)
    }

    /// The replacement that the first willing rule gives.
    fn fire(&mut self, root: Val<'g>, data: &NodeData, inputs: &[Val<'g>]) -> Result<Option<Node>, Error> {
        let (b, offered, explains) = (self.b, self.offered(&data.op).clone(), self.attempts.is_some());
        let Self { uses, users, captured, .. } = self;
        let site = Site { b, root, op: &data.op, inputs, uses, users, captured, explains };
        for rule in offered.iter().map(|&at| &self.rewriter.rules[at]) {
            if !explains && !rule.resembles(&b.module(), root.node()) {
                continue;
            }
            let first_new = b.module().node_count();
            let answer = rule.offer(&site);
            if b.module().node_count() > first_new {
                let blame = |fault: Error| {
                    Error::new(&data.origin, format!("rule `{}`: {}", rule.name, fault.message))
                };
                b.check().map_err(blame)?;
                b.stamp(first_new, &data.origin.rewritten_by(rule.name.clone()));
            }
            if let Some(attempts) = &mut self.attempts {
                let (operator, origin) = (data.op.name(), data.origin.clone());
                attempts.push(Attempt { rule: rule.name().into(), operator, origin, obstacle: answer.err() });
            } else if let Ok(replacement) = answer {
                self.trace.record(&rule.name, &data.origin);
                self.budget = self.budget.checked_sub(1).ok_or_else(|| no_fixed_point(self.trace))?;
                self.is_final = false;
                let mut own = None;
                for (old, new) in replacement.0 {
                    // Any other output has been visited, and its users with it.
                    if old == root {
                        own = Some(b.capture(new).node())
                    } else {
                        b.redirect(old, b.capture(new))
                    }
                }
                return Ok(own);
            }
        }
        Ok(None)
    }
}
