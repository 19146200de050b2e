//! Turns tail recursion into loops, and refuses the rest.
//!
//! A call is inlined on trust. If it meets itself again, it starts over as a loop whose iteration ends
//! either with the next arguments or with some other way out.

use std::collections::BTreeMap;
use std::rc::Rc;

use anfora_ir::{Bindings, Builder, DType, Graph, Val, ops};

use super::{PartialValue, Specialised, Specialiser, Stop, Time};

const MAX_DEPTH: usize = 100;

/// Inlining can double a program at each level. Beyond this it would only exhaust the memory, or
/// take for ever over calls that build nothing.
const MAX_NODES: usize = 10_000_000;

pub struct Frame<'g> {
    graph: Graph,
    arguments: PartialValue<'g>,
    is_loop: bool,
}

/// 0 to return, or one more than the depth of the frame to call again.
type Exit = usize;

/// The ways in which a computation may end, each with its result or its arguments.
pub struct Flow<'g> {
    pub exits: BTreeMap<Exit, PartialValue<'g>>,
    /// Which one it was, if there are several.
    pub taken: Option<Val<'g>>,
}

impl<'g> Flow<'g> {
    pub fn returning(value: PartialValue<'g>) -> Self {
        Self { exits: [(0, value)].into(), taken: None }
    }

    /// The result of a computation that can only return.
    pub fn returned(mut self) -> PartialValue<'g> {
        self.exits.remove(&0).unwrap_or_else(|| PartialValue::tuple(Vec::new()))
    }

    pub fn selector(&self, b: &'g Builder) -> Val<'g> {
        self.taken.unwrap_or_else(|| b.scalar(DType::I32, self.exits.keys().sum::<Exit>() as i64))
    }

    pub fn leaves(&self) -> Vec<Val<'g>> {
        self.exits.values().flat_map(PartialValue::leaves).collect()
    }

    pub fn refill(&mut self, leaves: &mut dyn Iterator<Item = Val<'g>>) {
        self.exits.values_mut().for_each(|value| *value = value.refill(leaves));
    }
}

impl<'g> Specialiser<'g> {
    pub(super) fn enter(
        &mut self,
        callee: (Graph, &Rc<Bindings>),
        arguments: Vec<PartialValue<'g>>,
        time: Time,
        tail: usize,
    ) -> Specialised<Flow<'g>> {
        let (graph, arguments, depth) = (callee.0, PartialValue::tuple(arguments), self.frames.len());
        let name = &self.source[graph].name;
        self.b.check()?;
        arguments.check_nesting().or_else(|why| self.fault(why))?;
        let is_same = |frame: &Frame<'g>| frame.graph == graph && frame.arguments.has_form_of(&arguments);
        match self.frames.iter().rposition(is_same) {
            Some(at) if at < tail => {
                return self.fault(format!(
                    "`{name}` is recursive, and has work left after the call; only tail recursion can be compiled"
                ));
            }
            Some(at) if self.frames[at].is_loop => {
                return Ok(Flow { exits: [(at + 1, arguments)].into(), taken: None });
            }
            Some(at) => return Err(Stop::Recursion(at)),
            None if depth == MAX_DEPTH => {
                return self.fault(format!(
                    "calls nest more than {MAX_DEPTH} deep at `{name}`; a recursion must keep the types of its arguments"
                ));
            }
            None if self.inlined > MAX_NODES => {
                return self.fault(format!("inlining `{name}` takes the program past {MAX_NODES} nodes"));
            }
            None => {}
        }
        self.frames.push(Frame { graph, arguments: arguments.clone(), is_loop: false });
        let mark = self.memory.mark();
        let mut flow = self.body(callee, arguments.items(), time, tail);
        if matches!(flow, Err(Stop::Recursion(at)) if at == depth) {
            self.memory.rewind(mark);
            self.frames[depth].is_loop = true;
            flow = self.as_loop(callee, &arguments, time, tail);
        }
        self.frames.pop();
        flow
    }

    /// The loop carries the written weights, the exit taken, the arguments and the other exits' values.
    fn as_loop(
        &mut self,
        callee: (Graph, &Rc<Bindings>),
        arguments: &PartialValue<'g>,
        time: Time,
        tail: usize,
    ) -> Specialised<Flow<'g>> {
        let (b, again, first) = (self.b, self.frames.len(), arguments.leaves());
        let types: Vec<_> = first.iter().map(|leaf| leaf.ty()).collect();
        let name = &self.source[callee.0].name;
        let (iteration, weights, mut flow) = self.iteration(name, &types, time, |this, now, time| {
            let arguments = arguments.refill(&mut now.iter().copied());
            let mut flow = this.body(callee, arguments.items(), time, tail)?;
            let selector = flow.selector(b);
            let next = flow.exits.remove(&again).unwrap_or(arguments);
            Ok(([vec![selector], next.leaves(), flow.leaves()].concat(), flow))
        })?;
        if flow.exits.is_empty() {
            return self.fault(format!("`{name}` always calls itself, and so never returns"));
        }
        let (selector, results) = (weights.len(), weights.len() + 1 + first.len());
        let start = [
            self.memory.latest(&weights),
            vec![b.scalar(DType::I32, again as i64)],
            first,
            flow.leaves().into_iter().map(Val::zeros_like).collect(),
        ]
        .concat();
        let types: Vec<_> = start.iter().map(|value| value.ty()).collect();
        let test = b.lambda("test", &types, |now| now[selector].equal(again as i64));
        let body = b.lambda(name, &types, |now| {
            b.inline(iteration, &[&now[..selector], &now[selector + 1..results]].concat())
        });
        let last = b.apply_exact(ops::While {}, &[&[test, body], &start[..]].concat()).items();
        b.check()?;
        self.memory.assign(&weights, &last);
        flow.refill(&mut last[results..].iter().copied());
        flow.taken = (flow.exits.len() > 1).then_some(last[selector]);
        Ok(flow)
    }
}
