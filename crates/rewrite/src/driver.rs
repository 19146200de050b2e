//! Applies rules from the leaves up, until none fires.
//!
//! A sweep visits each node once, after its operands, and goes straight on into a replacement. Nodes
//! are never edited: one whose operands changed is built again. So a sweep is linear in the nodes and
//! the firings, and needs no lists of users.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::hash::{Hash, Hasher};
use std::rc::Rc;
use std::sync::Arc;

use anfora_ir::{Builder, Error, Graph, Module, Node, NodeData, Op, Type, Val};
use cranelift_entity::SecondaryMap;
use cranelift_entity::packed_option::PackedOption;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Rule, Site, Trace};

/// Rules that still fire after this many sweeps are taken to undo each other.
const MAX_SWEEPS: usize = 100;

/// A list of rules and how to run it. At each node, the first rule that gives a replacement wins.
#[derive(Clone, Debug, Default)]
pub struct Rewriter {
    rules: Vec<Rule>,
    cse: bool,
    budget: Option<usize>,
}

impl Rewriter {
    pub fn new(rules: impl IntoIterator<Item = Rule>) -> Self {
        Self { rules: rules.into_iter().collect(), ..Self::default() }
    }

    /// Whether to merge nodes that apply the same operator to the same operands.
    pub fn with_cse(self, cse: bool) -> Self {
        Self { cse, ..self }
    }

    /// The most firings allowed. By default it is 10,000, and 20 more for each node.
    pub fn with_budget(self, firings: usize) -> Self {
        Self { budget: Some(firings), ..self }
    }

    /// Rewrites every live graph to a fixed point. Replaced nodes stay until [`Module::compact`].
    pub fn run(&self, module: Module, trace: &mut Trace) -> Result<Module, Error> {
        if self.rules.is_empty() && !self.cse {
            return Ok(module);
        }
        let mut budget = self.budget.unwrap_or(10_000 + 20 * module.node_count());
        let (b, mut index) = (Builder::new(module), FxHashMap::default());
        for _ in 0..MAX_SWEEPS {
            let mut sweep = Sweep {
                b: &b,
                rewriter: self,
                index: &mut index,
                trace,
                budget,
                uses: SecondaryMap::with_capacity(b.module().node_count()),
                normal: SecondaryMap::new(),
                shared: FxHashMap::default(),
            };
            sweep.run()?;
            if sweep.budget == budget {
                return b.finish();
            }
            budget = sweep.budget;
        }
        Err(no_fixed_point(trace))
    }
}

fn no_fixed_point(trace: &Trace) -> Error {
    let rules: BTreeSet<_> = trace.recent().map(|(rule, _)| format!("`{rule}`")).collect();
    let at = trace.recent().next_back().map(|(_, at)| at.clone()).unwrap_or_default();
    let rules = rules.into_iter().collect::<Vec<_>>().join(", ");
    Error::new(&at, format!("the rewrites do not end; these rules keep firing: {rules}"))
}

/// A node, compared by what it computes.
struct Computation(Arc<NodeData>);

impl Computation {
    /// The operands of a commutative operator in one order.
    fn sorted_pair(&self) -> Option<[Node; 2]> {
        match (&self.0.op, &self.0.inputs[..]) {
            (Op::Binary(function), &[a, b]) if function.is_commutative() => Some([a.min(b), a.max(b)]),
            _ => None,
        }
    }
}

impl Hash for Computation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.graph, &self.0.op).hash(state);
        self.sorted_pair().as_ref().map_or(&self.0.inputs[..], |pair| pair).hash(state);
    }
}

impl PartialEq for Computation {
    fn eq(&self, other: &Self) -> bool {
        let has_same_inputs = match self.sorted_pair() {
            None => self.0.inputs == other.0.inputs,
            pair => pair == other.sorted_pair(),
        };
        has_same_inputs && self.0.graph == other.0.graph && self.0.op == other.0.op
    }
}

impl Eq for Computation {}

enum Task {
    Visit(Node),
    /// The first node becomes whatever the second has become.
    Follow(Node, Node),
}

struct Sweep<'a, 'g> {
    b: &'g Builder,
    rewriter: &'a Rewriter,
    /// For each operator met so far, the rules that are offered it.
    index: &'a mut FxHashMap<&'static str, Rc<[usize]>>,
    trace: &'a mut Trace,
    budget: usize,
    uses: SecondaryMap<Node, u32>,
    /// What each visited node has become.
    normal: SecondaryMap<Node, PackedOption<Node>>,
    shared: FxHashMap<Computation, Node>,
}

impl<'g> Sweep<'_, 'g> {
    fn run(&mut self) -> Result<(), Error> {
        self.survey().into_iter().try_for_each(|graph| self.graph(graph))
    }

    /// Counts uses, and gives the graphs in which there may be something to do.
    fn survey(&mut self) -> Vec<Graph> {
        let module = self.b.module();
        let (mut graphs, mut seen) = (vec![module.entry], FxHashSet::from_iter([module.entry]));
        let (mut busy, mut stack) = (Vec::new(), Vec::new());
        while let Some(graph) = graphs.pop() {
            let mut is_busy = self.rewriter.cse;
            stack.extend(module[graph].result);
            while let Some(node) = stack.pop() {
                self.uses[node] += 1;
                if self.uses[node] == 1 {
                    let data = &module[node];
                    stack.extend(&data.inputs);
                    is_busy =
                        is_busy || matches!(data.op, Op::Identity(_)) || !self.offered(&data.op).is_empty();
                    if let Op::Function(function) = &data.op {
                        graphs.extend(seen.insert(function.graph).then_some(function.graph));
                    }
                }
            }
            busy.extend(is_busy.then_some(graph));
        }
        busy
    }

    fn offered(&mut self, op: &Op) -> &Rc<[usize]> {
        let (name, rules) = (op.name(), &self.rewriter.rules);
        self.index
            .entry(name)
            .or_insert_with(|| (0..rules.len()).filter(|&at| rules[at].is_offered(name)).collect())
    }

    fn graph(&mut self, graph: Graph) -> Result<(), Error> {
        let b = self.b;
        let Some(result) = b.module()[graph].result else { return Ok(()) };
        let mut tasks = vec![Task::Visit(result)];
        b.within(graph, || {
            while let Some(task) = tasks.pop() {
                match task {
                    Task::Visit(node) if self.normal[node].is_none() => self.visit(node, &mut tasks)?,
                    Task::Visit(_) => {}
                    Task::Follow(node, leader) => self.normal[node] = self.normal[leader],
                }
            }
            Ok(())
        })?;
        b.module_mut()[graph].result = self.normal[result].expand();
        Ok(())
    }

    fn visit(&mut self, node: Node, tasks: &mut Vec<Task>) -> Result<(), Error> {
        let (b, old) = (self.b, self.b.val(node).data());
        if old.inputs.iter().any(|&input| self.normal[input].is_none()) {
            tasks.push(Task::Visit(node));
            tasks.extend(old.inputs.iter().rev().map(|&input| Task::Visit(input)));
            return Ok(());
        }
        let inputs: Vec<_> = old.inputs.iter().map(|&input| b.val(self.normal[input].unwrap())).collect();
        if let Op::Identity(_) = old.op {
            self.uses[inputs[0].node()] += self.uses[node].saturating_sub(1);
            self.normal[node] = inputs[0].node().into();
            return Ok(());
        }
        let root = self.rebuilt(node, &old, &inputs)?;
        let (current, data, uses) = (root.node(), root.data(), self.uses[node]);
        if self.rewriter.cse && !data.op.is_unique() {
            match self.shared.entry(Computation(data.clone())) {
                Entry::Occupied(twin) => {
                    let twin = self.normal[*twin.get()].unwrap();
                    self.uses[twin] += uses.max(1);
                    self.normal[node] = twin.into();
                    return Ok(());
                }
                Entry::Vacant(place) => _ = place.insert(current),
            }
        }
        // Until its replacement is ready the node stands for itself, so the replacement may use it.
        (self.normal[node], self.normal[current], self.uses[current]) =
            (current.into(), current.into(), uses);
        let inputs = if data.inputs.iter().copied().eq(inputs.iter().map(|input| input.node())) {
            inputs
        } else {
            root.inputs()
        };
        if let Some(new) = self.fire(root, &data, &inputs)? {
            let was_operand = self.normal[new].is_some();
            self.uses[new] += uses.saturating_sub(was_operand.into());
            tasks.extend([Task::Follow(node, new), Task::Follow(current, new), Task::Visit(new)]);
        }
        Ok(())
    }

    fn rebuilt(&self, node: Node, old: &NodeData, inputs: &[Val<'g>]) -> Result<Val<'g>, Error> {
        let b = self.b;
        let mut changed = old.inputs.iter().zip(inputs).filter(|(old, new)| **old != new.node()).peekable();
        if changed.peek().is_none() {
            return Ok(b.val(node));
        }
        if changed.all(|(&old, new)| b.module()[old].ty == b.module()[new.node()].ty) {
            return Ok(b.reapply(old, inputs));
        }
        let new = b.with_origin(old.origin.clone(), || b.apply_exact(old.op.clone(), inputs));
        b.check().map(|()| new)
    }

    /// The replacement that the first willing rule gives.
    fn fire(&mut self, root: Val<'g>, data: &NodeData, inputs: &[Val<'g>]) -> Result<Option<Node>, Error> {
        let (b, offered) = (self.b, self.offered(&data.op).clone());
        let site = Site { b, root, op: &data.op, inputs, uses: &self.uses };
        for rule in offered.iter().map(|&at| &self.rewriter.rules[at]) {
            let first_new = b.module().node_count();
            let new = (rule.visit)(&site);
            if b.module().node_count() > first_new {
                b.stamp(first_new, &data.origin.rewritten_by(rule.name.clone()));
                b.check().map_err(|fault| {
                    Error::new(&data.origin, format!("rule `{}`: {}", rule.name, fault.message))
                })?;
            }
            let Some(new) = new.filter(|&new| new != root && keeps_type(&data.ty, &new.ty())) else {
                continue;
            };
            self.trace.record(&rule.name, &data.origin);
            self.budget = self.budget.checked_sub(1).ok_or_else(|| no_fixed_point(self.trace))?;
            return Ok(Some(new.node()));
        }
        Ok(None)
    }
}

fn keeps_type(old: &Type, new: &Type) -> bool {
    match (old, new) {
        (Type::Tuple(old), Type::Tuple(new)) => {
            old.len() == new.len() && old.iter().zip(new.iter()).all(|(old, new)| keeps_type(old, new))
        }
        (Type::Function(_) | Type::Unknown, _) => old.may_equal(new),
        _ => old == new,
    }
}
