//! One walk over a module, from the leaves up.
//!
//! A sweep visits each node once, after its operands, and goes straight on into a replacement. A node
//! whose operands changed is linked to the new ones, so a sweep is linear in the nodes and the firings.

use std::rc::Rc;

use anfora_ir::{Builder, Error, Graph, Inputs, Node, Op, Type, Val};
use cranelift_entity::SecondaryMap;
use cranelift_entity::packed_option::PackedOption;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::computation::Computations;
use crate::driver::no_fixed_point;
use crate::pattern::PatternForm;
use crate::{Attempt, Rewriter, Site, Survey, Trace};

enum Task {
    Visit(Node),
    /// The first node becomes whatever the second has become.
    Follow(Node, Node),
}

pub struct GraphSweep<'a, 'g> {
    b: &'g Builder,
    rewriter: &'a Rewriter,
    survey: &'a Survey,
    trace: &'a mut Trace,
    pub budget: usize,
    /// Whether another sweep would find nothing to do.
    pub is_final: bool,
    /// Whether the survey is out of date.
    pub has_changed: bool,
    /// If present, rules only say what they would do.
    pub attempts: Option<Vec<Attempt>>,
    /// The rules whose patterns have no operator that the module lacks.
    awake: Vec<usize>,
    /// For each operator met so far, by the address of its name, the rules that are offered it.
    index: FxHashMap<*const str, Rc<[usize]>>,
    /// For each operator of the survey, whether its nodes need a visit while nothing has changed.
    is_wanted: Vec<bool>,
    /// The operands of the node being visited.
    operands: Vec<Val<'g>>,
    uses: SecondaryMap<Node, u32>,
    /// What each visited node has become.
    normal: SecondaryMap<Node, PackedOption<Node>>,
    /// The tuples whose replacements have their type. Comparing again for each item would be quadratic.
    same_tuples: FxHashSet<Node>,
    computed: Computations,
    keeps_users: bool,
    users: FxHashMap<Node, Vec<Node>>,
    crosses_graphs: bool,
    captured: FxHashMap<Node, Node>,
    swept: FxHashSet<Graph>,
}

impl<'a, 'g> GraphSweep<'a, 'g> {
    pub fn new(
        b: &'g Builder,
        rewriter: &'a Rewriter,
        survey: &'a Survey,
        trace: &'a mut Trace,
        budget: usize,
    ) -> Self {
        let patterns = || rewriter.rules.iter().filter_map(|rule| rule.matching());
        Self {
            b,
            rewriter,
            survey,
            trace,
            budget,
            is_final: true,
            has_changed: false,
            attempts: None,
            awake: Vec::new(),
            index: FxHashMap::default(),
            is_wanted: Vec::new(),
            operands: Vec::new(),
            uses: SecondaryMap::new(),
            normal: SecondaryMap::new(),
            same_tuples: FxHashSet::default(),
            computed: Computations::default(),
            keeps_users: patterns().any(|matching| matches!(*matching.source.0, PatternForm::Outputs(_))),
            users: FxHashMap::default(),
            crosses_graphs: patterns().any(|matching| matching.crosses_graphs),
            captured: FxHashMap::default(),
            swept: FxHashSet::default(),
        }
    }

    pub fn run(&mut self) -> Result<(), Error> {
        let (b, survey, rules) = (self.b, self.survey, &self.rewriter.rules);
        // A firing may bring in an operator that was missing, but it also brings another sweep.
        let present = survey.operators.iter().copied().collect();
        self.awake = (0..rules.len())
            .filter(|&at| self.attempts.is_some() || rules[at].could_match(&present))
            .collect();
        let is_wanted = |&name| self.rewriter.cse || name == "identity" || !self.offered(name).is_empty();
        self.is_wanted = survey.operators.iter().map(is_wanted).collect();
        if !self.is_wanted.contains(&true) {
            return Ok(());
        }
        if self.keeps_users || self.crosses_graphs {
            self.is_wanted.fill(true);
        }
        self.uses.clone_from(&survey.uses);
        self.normal.resize(b.module().node_count());
        survey.graphs.iter().try_for_each(|&graph| b.within(graph, || self.graph(graph)))
    }

    fn offered(&mut self, name: &'static str) -> &Rc<[usize]> {
        let (rules, awake) = (&self.rewriter.rules, &self.awake);
        let offered = || awake.iter().copied().filter(|&at| rules[at].is_offered(name)).collect();
        self.index.entry(name).or_insert_with(offered)
    }

    /// Whether some rule may fire at a node. In most passes few can, and this is quick.
    fn is_promising(&mut self, node: Node) -> bool {
        let (module, rules, explains) = (self.b.module(), &self.rewriter.rules, self.attempts.is_some());
        self.offered(module[node].name()).iter().any(|&at| explains || rules[at].resembles(&module, node))
    }

    fn graph(&mut self, graph: Graph) -> Result<(), Error> {
        let Some(body) = self.survey.bodies.get(&graph).filter(|_| self.swept.insert(graph)) else {
            return Ok(());
        };
        self.computed.reserve(if self.rewriter.cse { body.len() } else { 0 });
        let mut tasks = Vec::new();
        for &node in body {
            if !self.has_changed && !self.is_wanted[usize::from(self.survey.kinds[node])] {
                self.normal[node] = node.into();
            } else if self.normal[node].is_none() {
                self.visit(node, &mut tasks)?;
            }
            while let Some(task) = tasks.pop() {
                match task {
                    Task::Visit(node) if self.normal[node].is_none() => self.visit(node, &mut tasks)?,
                    Task::Visit(_) => {}
                    Task::Follow(node, leader) => self.normal[node] = self.normal[leader],
                }
            }
        }
        self.b.module_mut()[graph].result = body.last().and_then(|&result| self.normal[result].expand());
        Ok(())
    }

    fn visit(&mut self, node: Node, tasks: &mut Vec<Task>) -> Result<(), Error> {
        let (b, uses) = (self.b, self.uses[node]);
        let module = b.module();
        let data = &module[node];
        if data.inputs.iter().any(|&input| self.normal[input].is_none()) {
            tasks.push(Task::Visit(node));
            tasks.extend(data.inputs.iter().rev().map(|&input| Task::Visit(input)));
            return Ok(());
        }
        let mut inputs = data.inputs.clone();
        for (at, &old) in data.inputs.iter().enumerate() {
            if let Some(new) = self.normal[old].expand().filter(|&new| new != old) {
                inputs[at] = new;
            }
        }
        if let Op::Identity(_) = data.op {
            self.uses[inputs[0]] += uses.saturating_sub(1);
            (self.normal[node], self.has_changed) = (inputs[0].into(), true);
            return Ok(());
        }
        let (is_closure, is_unique) = (matches!(data.op, Op::Partial(_)), data.op.is_unique());
        drop(module);
        if is_closure && self.crosses_graphs {
            self.enter_closure(&mut inputs)?;
        }
        let current = self.with_operands(node, inputs)?;
        if self.rewriter.cse
            && !is_unique
            && let Some(twin) = self.computed.twin(&b.module(), current)
        {
            let twin = self.normal[twin].expand().unwrap_or(twin);
            self.uses[twin] += uses.max(1);
            (self.normal[node], self.has_changed) = (twin.into(), true);
            // The operands now have fewer users than were counted, which a pattern minds.
            self.is_final &= self.rewriter.rules.iter().all(|rule| rule.matching().is_none());
            return Ok(());
        }
        // Until its replacement is ready the node stands for itself, so the replacement may use it.
        (self.normal[node], self.normal[current], self.uses[current]) =
            (current.into(), current.into(), uses);
        if self.is_promising(current)
            && let Some(new) = self.fire(b.val(current))?
        {
            let was_operand = self.normal[new].is_some();
            self.uses[new] += uses.saturating_sub(was_operand.into());
            tasks.extend([Task::Follow(node, new), Task::Follow(current, new), Task::Visit(new)]);
        } else if self.keeps_users {
            b.module()[current]
                .inputs
                .iter()
                .for_each(|&input| self.users.entry(input).or_default().push(current));
        }
        Ok(())
    }

    /// Sweeps the graph of a closure that is made in one place, while what it captures is known.
    fn enter_closure(&mut self, inputs: &mut Inputs) -> Result<(), Error> {
        let operands: Vec<_> = inputs.iter().map(|&input| self.b.val(input)).collect();
        let (b, function) = (self.b, operands[0]);
        let Op::Function(anfora_ir::ops::Function { graph }) = function.data().op else { return Ok(()) };
        let parameters = b.parameters(graph);
        let is_plain = parameters.len() >= operands.len() - 1
            && parameters
                .iter()
                .zip(&operands[1..])
                .all(|(parameter, value)| parameter.ty() == value.ty() && value.ty().is_decided());
        if !is_plain || self.survey.mentions.get(&graph) != Some(&1) || self.uses[function.node()] != 1 {
            return Ok(());
        }
        let mut captured: Vec<_> = operands[1..].iter().map(|value| value.node()).collect();
        let inner = parameters.iter().map(|parameter| parameter.node()).zip(captured.clone()).collect();
        let outer = std::mem::replace(&mut self.captured, inner);
        b.within_closure(graph, &mut captured, || self.graph(graph))?;
        self.captured = outer;
        if captured.len() >= operands.len() {
            self.has_changed = true;
            *inputs = [b.function(graph).node()].into_iter().chain(captured).collect();
        }
        Ok(())
    }

    /// The node on these operands: itself, unless their types call for another.
    fn with_operands(&mut self, node: Node, inputs: Inputs) -> Result<Node, Error> {
        let (b, module) = (self.b, self.b.module());
        let old = &module[node].inputs;
        if *old == inputs {
            return Ok(node);
        }
        let has_same_type = |(&old, &new): (&Node, &Node)| {
            let is_same = || module[old].has_type_of(&module[new]);
            old == new
                || match module[old].ty {
                    Type::Tuple(_) => {
                        self.same_tuples.contains(&old) || is_same() && self.same_tuples.insert(old)
                    }
                    _ => is_same(),
                }
        };
        let keeps_type = old.len() == inputs.len() && old.iter().zip(&inputs).all(has_same_type);
        drop(module);
        if keeps_type {
            b.relink(node, inputs);
            return Ok(node);
        }
        let (old, inputs): (_, Vec<_>) =
            (b.val(node).data(), inputs.iter().map(|&input| b.val(input)).collect());
        let new = b.with_origin(old.origin.clone(), || b.apply_exact(old.op.clone(), &inputs));
        b.check().map(|()| new.node())
    }

    /// The replacement that the first willing rule gives.
    fn fire(&mut self, root: Val<'g>) -> Result<Option<Node>, Error> {
        let (b, data, explains) = (self.b, root.data(), self.attempts.is_some());
        let offered = self.offered(data.name()).clone();
        self.operands.clear();
        self.operands.extend(data.inputs.iter().map(|&input| b.val(input)));
        let Self { operands: inputs, uses, users, captured, .. } = self;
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
                (self.is_final, self.has_changed) = (false, true);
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
