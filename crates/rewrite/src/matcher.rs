//! Matches a pattern at a node, by backtracking. A match counts only if everything after it holds too:
//! types, attributes, guards, the result's type, and the users of what it would remove.

use anfora_ir::{Attr, DType, Node, Op, Scalar, Type, Val};
use rustc_hash::FxHashSet;

use crate::pattern::{Call, Name, PatternForm};
use crate::rule::{Matching, Replacement};
use crate::{Match, Pattern, Site};

/// How far the other outputs of a pattern are looked for, in users of users of its variables.
const MAX_OUTPUT_DISTANCE: usize = 8;

pub struct Matcher<'a, 'g> {
    rule: &'a Matching,
    site: &'a Site<'a, 'g>,
    found: Match<'g>,
    /// The patterns still to match, as a stack.
    goals: Vec<(&'a Pattern, Val<'g>)>,
    /// The pattern of each node in `found.calls`.
    calls: Vec<&'a Call>,
    /// The casts between those nodes that the match has passed over.
    roundings: Vec<Val<'g>>,
    typed: Vec<(&'a Name, &'a Type, Val<'g>)>,
    outputs: Vec<(&'a Pattern, Option<Val<'g>>)>,
    /// How far the attempt that got furthest had got, and why it failed.
    furthest: Option<(usize, String)>,
}

type Solved<'g> = Option<Replacement<'g>>;

impl<'a, 'g> Matcher<'a, 'g> {
    /// The reason for a failure is empty unless the site asks for one.
    pub fn run(rule: &'a Matching, site: &'a Site<'a, 'g>) -> Result<Replacement<'g>, String> {
        let (goals, calls, roundings, typed, outputs, furthest) = Default::default();
        let mut matcher = Self {
            rule,
            site,
            found: Match::new(site.root),
            goals,
            calls,
            roundings,
            typed,
            outputs,
            furthest,
        };
        let solved = if let PatternForm::Outputs(outputs) = &*rule.source.0 {
            matcher.outputs = outputs.iter().map(|output| (output, None)).collect();
            (0..outputs.len()).rev().find_map(|at| matcher.output(at, site.root))
        } else {
            matcher.goal(&rule.source, site.root)
        };
        solved.ok_or_else(|| matcher.furthest.map(|(_, why)| why).unwrap_or_default())
    }

    /// `step` counts the checks passed after the shape of the pattern has matched.
    fn fail(&mut self, step: usize, why: impl FnOnce() -> String) -> Solved<'g> {
        let progress = (step << 20) + self.calls.len() + self.found.values.len();
        if self.site.explains && self.furthest.as_ref().is_none_or(|(best, _)| progress > *best) {
            self.furthest = Some((progress, why()));
        }
        None
    }

    fn solve(&mut self) -> Solved<'g> {
        let Some((pattern, value)) = self.goals.pop() else { return self.next_output() };
        let solved = self.goal(pattern, value);
        self.goals.push((pattern, value));
        solved
    }

    /// Matches `pattern` at `value`, and then the other goals.
    fn goal(&mut self, pattern: &'a Pattern, value: Val<'g>) -> Solved<'g> {
        let outer = self.site.captured.get(&value.node()).filter(|_| self.rule.crosses_graphs);
        let value = outer.map_or(value, |&outer| self.site.b.val(outer));
        if self.rule.crosses_roundings && passes_over(pattern, value) {
            let before = self.roundings.len();
            self.roundings.extend(matches!(*pattern.0, PatternForm::Call(_)).then_some(value));
            let solved = self.goal(pattern, value.input(0));
            self.roundings.truncate(before);
            return solved;
        }
        match &*pattern.0 {
            PatternForm::Variable { name, condition: Some(holds), .. } if !holds(value) => {
                self.fail(0, || format!("the condition on `{name}` does not hold for {}", describe(value)))
            }
            PatternForm::Variable { name, ty, .. } => {
                self.typed.push((name, ty, value));
                let solved = self.bind(name, value, Self::solve);
                self.typed.pop();
                solved
            }
            PatternForm::Named(name, inner) => self.bind(name, value, |this| this.goal(inner, value)),
            PatternForm::Number(number) if is_number(value, *number) => self.solve(),
            PatternForm::Number(number) => {
                self.fail(0, || format!("expected the scalar {number}, found {}", describe(value)))
            }
            PatternForm::Either(alternatives) => {
                alternatives.iter().find_map(|alternative| self.goal(alternative, value))
            }
            PatternForm::Call(call) => self.call(call, value),
            PatternForm::Sequence(_) | PatternForm::Outputs(_) | PatternForm::Built(_) => None,
        }
    }

    fn bind(
        &mut self,
        name: &Name,
        value: Val<'g>,
        first_time: impl FnOnce(&mut Self) -> Solved<'g>,
    ) -> Solved<'g> {
        match self.found.get(name).filter(|_| **name != *"_") {
            Some(bound) if is_same(bound, value) => self.solve(),
            Some(bound) => self.fail(0, || {
                format!(
                    "`{name}` is {} in one place, and another node, {}, in the next",
                    describe(bound),
                    describe(value)
                )
            }),
            None => {
                self.found.values.push((name.clone(), value));
                let solved = first_time(self);
                self.found.values.pop();
                solved
            }
        }
    }

    fn call(&mut self, call: &'a Call, value: Val<'g>) -> Solved<'g> {
        if self.site.b.module()[value.node()].name() != call.operator {
            return self.fail(0, || format!("expected `{}`, found {}", call.operator, describe(value)));
        }
        let mut operands = value.inputs();
        let sequence = call.operands.iter().enumerate().find_map(|(at, operand)| match &*operand.0 {
            PatternForm::Sequence(name) => Some((at, name)),
            _ => None,
        });
        let (wanted, given) = (call.operands.len() - usize::from(sequence.is_some()), operands.len());
        if given < wanted || given > wanted && sequence.is_none() {
            return self.fail(0, || {
                format!("`{}` has {given} operands, and the pattern has {wanted}", call.operator)
            });
        }
        let (goals, sequences) = (self.goals.len(), self.found.sequences.len());
        if let Some((at, name)) = sequence {
            let run: Vec<_> = operands.drain(at..at + given - wanted).collect();
            if **name != *"_" && self.found.sequence(name).is_some_and(|bound| bound != run) {
                return self.fail(0, || format!("`{name}` is two different sequences"));
            }
            self.found.sequences.push((name.clone(), run));
        }
        self.calls.push(call);
        self.found.calls.push(value);
        let commutes = !call.is_ordered
            && wanted == 2
            && matches!(self.site.b.module()[value.node()].op, Op::Binary(function) if function.is_commutative());
        let solved = (0..=usize::from(commutes)).find_map(|_| {
            let single =
                call.operands.iter().rev().filter(|operand| !matches!(*operand.0, PatternForm::Sequence(_)));
            self.goals.extend(single.zip(operands.iter().rev().copied()));
            let solved = self.solve();
            self.goals.truncate(goals);
            operands.reverse();
            solved
        });
        self.calls.pop();
        self.found.calls.pop();
        self.found.sequences.truncate(sequences);
        solved
    }

    fn output(&mut self, at: usize, value: Val<'g>) -> Solved<'g> {
        self.outputs[at].1 = Some(value);
        let solved = self.goal(self.outputs[at].0, value);
        self.outputs[at].1 = None;
        solved
    }

    /// Looks for the next output among the nodes, visited before this one, that use the variables.
    fn next_output(&mut self) -> Solved<'g> {
        let Some(at) = self.outputs.iter().position(|(_, value)| value.is_none()) else {
            return self.finish();
        };
        let variables = self.found.values.iter().filter(|(_, value)| value.as_uniform().is_none());
        let mut layer: Vec<_> = variables.map(|(_, value)| value.node()).collect();
        let mut seen: FxHashSet<_> =
            self.outputs.iter().filter_map(|(_, value)| value.map(Val::node)).collect();
        for _ in 0..depth(self.outputs[at].0, MAX_OUTPUT_DISTANCE) {
            let users = layer.iter().filter_map(|node| self.site.users.get(node)).flatten();
            layer = users.copied().filter(|&user| seen.insert(user)).collect();
            if let Some(solved) = layer.iter().find_map(|&user| self.output(at, self.site.b.val(user))) {
                return Some(solved);
            }
        }
        self.fail(0, || format!("no earlier node matches output {at}"))
    }

    fn finish(&mut self) -> Solved<'g> {
        self.complete().map_err(|(step, why)| self.fail(step, || why)).ok()
    }

    fn complete(&self) -> Result<Replacement<'g>, (usize, String)> {
        let (b, mut found) = (self.site.b, self.found.clone());
        self.bind_types(&mut found).map_err(|why| (1, why))?;
        let calls = || self.calls.iter().zip(self.found.calls.iter().copied());
        calls().for_each(|(call, node)| call.bind_attributes(node, &mut found));
        calls().try_for_each(|(call, node)| call.check_attributes(node, &found)).map_err(|why| (2, why))?;
        if !self.rule.guards.iter().all(|holds| holds(&found)) {
            return Err((3, "the guard does not hold".into()));
        }
        let first_new = b.module().node_count();
        let built = found.build(&self.rule.target);
        b.check().map_err(|fault| (4, format!("the result cannot be built: {}", fault.message)))?;
        let built = built.map_err(|why| (4, why))?;
        let old: Vec<_> = self.outputs.iter().filter_map(|(_, value)| *value).collect();
        let (old, new) =
            if old.is_empty() { (vec![self.site.root], vec![built]) } else { (old, built.items()) };
        let replacement = Replacement::new(&old, &new).map_err(|why| (5, why))?;
        if !self.rule.allows_sharing {
            self.check_users(&replacement, first_new).map_err(|why| (6, why))?;
        }
        Ok(replacement)
    }

    fn bind_types(&self, found: &mut Match<'g>) -> Result<(), String> {
        let typed: Vec<_> = self.typed.iter().filter(|(_, ty, _)| **ty != Type::Unknown).collect();
        let (declared, given): (Vec<_>, Vec<_>) =
            typed.iter().map(|(_, ty, value)| ((*ty).clone(), value.ty())).unzip();
        let sizes = Type::match_symbols(&declared, &given);
        for ((name, declared, _), given) in typed.into_iter().zip(&given) {
            if declared.substitute(&sizes) != *given {
                return Err(format!("`{name}` must be {}, but is {given}", declared.substitute(&sizes)));
            }
        }
        for symbol in crate::compare::symbols(&declared) {
            let size = sizes.get(&symbol).cloned().unwrap_or_else(|| (*symbol).into());
            found.attributes.push((symbol, Attr::Int(size)));
        }
        Ok(())
    }

    /// A matched node that something else still needs would be computed as well as its replacement.
    fn check_users(&self, replacement: &Replacement<'g>, first_new: usize) -> Result<(), String> {
        let module = self.site.b.module();
        let mut inner: Vec<Node> =
            self.found.calls.iter().chain(&self.roundings).map(|call| call.node()).collect();
        inner.sort_unstable();
        inner.dedup();
        let follows = |node: Node| node.as_u32() as usize >= first_new || inner.contains(&node);
        let mut exempt = module.post_order(replacement.0.iter().map(|(_, new)| new.node()), follows);
        exempt.extend(replacement.0.iter().map(|(old, _)| old.node()));
        for &node in inner.iter().filter(|node| !exempt.contains(node)) {
            let (data, graph) = (&module[node], module[self.site.root.node()].graph);
            let inside =
                inner.iter().flat_map(|&user| &module[user].inputs).filter(|&&input| input == node).count();
            if data.graph == graph && !data.inputs.is_empty() && self.site.uses[node] as usize > inside {
                return Err(format!("{} is also used outside the match", describe(self.site.b.val(node))));
            }
        }
        Ok(())
    }
}

/// Whether a value only widens a half float, or rounds what must be a call to one.
fn passes_over(pattern: &Pattern, value: Val<'_>) -> bool {
    let is_cast = matches!(value.builder().module()[value.node()].op, Op::Cast(_));
    is_cast
        && match (&*pattern.0, value.input(0).dtype(), value.dtype()) {
            (PatternForm::Call(_) | PatternForm::Variable { .. }, from, DType::F32) => from.is_half(),
            (PatternForm::Call(_), DType::F32, to) => to.is_half(),
            _ => false,
        }
}

fn depth(pattern: &Pattern, limit: usize) -> usize {
    let own = usize::from(matches!(*pattern.0, PatternForm::Call(_)));
    if limit == 0 {
        0
    } else {
        own + pattern.parts().iter().map(|part| depth(part, limit - own)).max().unwrap_or(0)
    }
}

/// A constant with axes could change the shape of what it meets, so it is not a number.
fn is_number(value: Val<'_>, number: Scalar) -> bool {
    value.as_uniform().is_some_and(|uniform| {
        let rounded = if value.dtype().is_float() { number.cast(value.dtype()) } else { number };
        value.rank() == 0 && uniform.as_f64() == rounded.as_f64()
    })
}

fn is_same(a: Val<'_>, b: Val<'_>) -> bool {
    let module = a.builder().module();
    let (a_data, b_data) = (&module[a.node()], &module[b.node()]);
    a == b
        || a_data.inputs.is_empty()
            && b_data.inputs.is_empty()
            && !a_data.op.is_unique()
            && a_data.op == b_data.op
}

fn describe(value: Val<'_>) -> String {
    let data = value.data();
    match (&data.op, value.as_uniform()) {
        (Op::Parameter(parameter), _) if !parameter.name.is_empty() => {
            format!("the parameter `{}`", parameter.name)
        }
        (Op::Constant(_) | Op::Literal(_), Some(uniform)) => format!("the constant {}{{{uniform}}}", data.ty),
        (op, _) => format!("the `{}` at {}", op.name(), data.origin),
    }
}
