//! Branches and loops, with pure bodies over flat lists of tensors.

use std::collections::{BTreeMap, BTreeSet};

use anfora_ir::{DType, TensorType, Type, Val, Weight, ops};
use rustc_hash::FxHashMap;

use super::{Flow, PartialValue, Specialised, Specialiser, Time};

/// What each branch gives for one output. A branch with nothing to give pads with zeros.
type BranchOutput<'g> = [Option<Val<'g>>; 2];

/// A branch that is built, before it is fitted to the other.
struct Arm<'g> {
    function: Val<'g>,
    /// The nodes that the function returns.
    results: Vec<Val<'g>>,
    flow: Flow<'g>,
    written: BTreeMap<Weight, Val<'g>>,
}

fn types(values: &[Val<'_>]) -> Vec<Type> {
    values.iter().map(|value| value.ty()).collect()
}

impl<'g> Specialiser<'g> {
    /// Builds a closure. Its writes are forgotten afterwards.
    pub(super) fn region<T>(
        &mut self,
        name: &str,
        parameters: &[Type],
        run: impl FnOnce(&mut Self, &[Val<'g>]) -> Specialised<(Val<'g>, T)>,
    ) -> Specialised<(Val<'g>, T)> {
        let (b, mark, mut outcome) = (self.b, self.memory.mark(), None);
        let function = b.lambda(name, parameters, |arguments| match outcome.insert(run(self, arguments)) {
            Ok((result, _)) => *result,
            Err(_) => b.tuple(&[]),
        });
        self.memory.rewind(mark);
        let (_, extra) = outcome.unwrap_or_else(|| self.fault("the function was not built"))?;
        b.check()?;
        Ok((function, extra))
    }

    /// Builds a loop's body. The weights that it writes come first, in its parameters and its result.
    pub(super) fn iteration<T>(
        &mut self,
        name: &str,
        parameters: &[Type],
        time: Time,
        mut run: impl FnMut(&mut Self, &[Val<'g>], Time) -> Specialised<(Vec<Val<'g>>, T)>,
    ) -> Specialised<(Val<'g>, Vec<Weight>, T)> {
        let (start, mut weights) = (self.memory.now(), Vec::new());
        loop {
            let all = [&types(&self.memory.latest(&weights)), parameters].concat();
            let (function, (written, extra)) = self.region(name, &all, |this, arguments| {
                let time = this.carry(&weights, arguments, time);
                let (results, extra) = run(this, &arguments[weights.len()..], time)?;
                let result = this.b.tuple(&[this.memory.latest(&weights), results].concat());
                Ok((result, (this.memory.written_since(start), extra)))
            })?;
            if written == weights {
                return Ok((function, weights, extra));
            }
            weights = written;
        }
    }

    /// Gives the carried weights their values for this iteration, and says when the iteration starts.
    fn carry(&mut self, weights: &[Weight], arguments: &[Val<'g>], time: Time) -> Time {
        self.memory.assign(weights, arguments);
        if weights.is_empty() { time } else { self.memory.now() }
    }

    pub(super) fn branch(
        &mut self,
        condition: Val<'g>,
        functions: [&PartialValue<'g>; 2],
        arguments: &[PartialValue<'g>],
        time: Time,
        tail: usize,
    ) -> Specialised<Flow<'g>> {
        let b = self.b;
        if !condition.ty().may_equal(&TensorType::scalar(DType::Bool).into()) {
            return self.fault(format!("the condition must be a bool scalar, but is {}", condition.ty()));
        }
        if let Some(known) = condition.as_uniform() {
            return self.tail_call(functions[usize::from(!known.is_true())], arguments.to_vec(), time, tail);
        }
        let arms =
            [self.arm(functions[0], arguments, time, tail)?, self.arm(functions[1], arguments, time, tail)?];

        let weights: BTreeSet<_> = arms.iter().flat_map(|arm| arm.written.keys().copied()).collect();
        let weights: Vec<_> = weights.into_iter().collect();
        let unchanged = weights.iter().zip(self.memory.latest(&weights));
        let mut outputs: Vec<BranchOutput<'g>> = unchanged
            .map(|(weight, old)| arms.each_ref().map(|arm| Some(*arm.written.get(weight).unwrap_or(&old))))
            .collect();
        let exits: BTreeSet<_> = arms.iter().flat_map(|arm| arm.flow.exits.keys().copied()).collect();
        let mut flow = Flow { exits: BTreeMap::new(), taken: None };
        for exit in exits {
            let values = arms.each_ref().map(|arm| arm.flow.exits.get(&exit));
            flow.exits.insert(exit, self.merge(condition, values, &mut outputs)?);
        }
        let has_selector = flow.exits.len() > 1;
        outputs.extend(has_selector.then(|| arms.each_ref().map(|arm| Some(arm.flow.selector(b)))));

        let fitted = |side: usize| {
            let Arm { function, results, .. } = &arms[side];
            let copies: FxHashMap<_, _> =
                results.iter().map(|old| old.node()).zip(b.inline(*function, &[]).items()).collect();
            let output = |output: &BranchOutput<'g>| match output[side] {
                Some(own) => Some(*copies.get(&own.node()).unwrap_or(&own)),
                None => output[1 - side].map(Val::zeros_like),
            };
            outputs.iter().filter_map(output).collect()
        };
        let results = b.branch(condition, || fitted(0), || fitted(1));
        b.check()?;
        self.memory.assign(&weights, &results);
        flow.refill(&mut results[weights.len()..].iter().copied());
        flow.taken = results.last().copied().filter(|_| has_selector);
        Ok(flow)
    }

    fn arm(
        &mut self,
        function: &PartialValue<'g>,
        arguments: &[PartialValue<'g>],
        time: Time,
        tail: usize,
    ) -> Specialised<Arm<'g>> {
        let start = self.memory.now();
        let (function, (results, flow, written)) = self.region("arm", &[], |this, _| {
            let flow = this.tail_call(function, arguments.to_vec(), time, tail)?;
            let weights = this.memory.written_since(start);
            let values = this.memory.latest(&weights);
            let results: Vec<_> = flow.leaves().into_iter().chain(flow.taken).chain(values.clone()).collect();
            Ok((this.b.tuple(&results), (results, flow, weights.into_iter().zip(values).collect())))
        })?;
        Ok(Arm { function, results, flow, written })
    }

    /// One value for what the two branches give. It adds an output for each of that value's tensors.
    fn merge(
        &self,
        condition: Val<'g>,
        values: [Option<&PartialValue<'g>>; 2],
        outputs: &mut Vec<BranchOutput<'g>>,
    ) -> Specialised<PartialValue<'g>> {
        match values {
            [Some(then), Some(otherwise)] if then.has_form_of(otherwise) => {
                outputs.extend(
                    then.leaves().into_iter().zip(otherwise.leaves()).map(|(a, b)| [Some(a), Some(b)]),
                );
                Ok(then.clone())
            }
            [Some(then), Some(otherwise)] if then.is_function() && otherwise.is_function() => {
                outputs.push([Some(condition); 2]);
                let then = self.merge(condition, [Some(then), None], outputs)?;
                let otherwise = self.merge(condition, [None, Some(otherwise)], outputs)?;
                Ok(PartialValue::held(ops::If {}, vec![PartialValue::Tensor(condition), then, otherwise]))
            }
            [Some(then), Some(otherwise)] => match (then.as_tuple(), otherwise.as_tuple()) {
                (Some(left), Some(right)) if left.len() == right.len() => {
                    let items = left
                        .iter()
                        .zip(right)
                        .map(|(a, b)| self.merge(condition, [Some(a), Some(b)], outputs));
                    items.collect::<Specialised<_>>().map(PartialValue::tuple)
                }
                _ => self.fault(format!(
                    "one branch gives {} and the other {}",
                    then.describe(),
                    otherwise.describe()
                )),
            },
            [then, otherwise] => {
                let only = then.or(otherwise).cloned().unwrap_or_else(|| PartialValue::tuple(Vec::new()));
                outputs.extend(only.leaves().into_iter().map(|leaf| values.map(|side| side.and(Some(leaf)))));
                Ok(only)
            }
        }
    }

    pub(super) fn while_loop(
        &mut self,
        inputs: &[PartialValue<'g>],
        time: Time,
    ) -> Specialised<PartialValue<'g>> {
        let (b, values) = (self.b, PartialValue::tuple(inputs[2..].to_vec()));
        let arguments = |now: &[Val<'g>]| values.refill(&mut now.iter().copied()).items().to_vec();
        let (body, weights, ()) =
            self.iteration("body", &types(&values.leaves()), time, |this, now, time| {
                let next = this.call(&inputs[1], arguments(now), time)?;
                if !next.has_form_of(&values) {
                    return this.fault(format!(
                        "while: the body must give {}, but gives {}",
                        values.ty(),
                        next.describe()
                    ));
                }
                Ok((next.leaves(), ()))
            })?;
        let first = [self.memory.latest(&weights), values.leaves()].concat();
        let (test, ()) = self.region("test", &types(&first), |this, now| {
            let (time, before) = (this.carry(&weights, now, time), this.memory.now());
            let holds = this.call(&inputs[0], arguments(&now[weights.len()..]), time)?;
            if this.memory.now() > before {
                return this.fault("while: the test may not write to a weight");
            }
            Ok((holds.build(b), ()))
        })?;
        let last = b.apply_exact(ops::While {}, &[&[test, body], &first[..]].concat()).items();
        b.check()?;
        self.memory.assign(&weights, &last);
        Ok(values.refill(&mut last[weights.len()..].iter().copied()))
    }

    pub(super) fn scan(
        &mut self,
        scan: &ops::Scan,
        inputs: &[PartialValue<'g>],
        time: Time,
    ) -> Specialised<PartialValue<'g>> {
        let Some((carried, sequences)) = inputs[1..].split_at_checked(scan.carried) else {
            return self.fault(format!("scan: there are fewer than {} values to carry", scan.carried));
        };
        let [values, carried, sequences] =
            [&inputs[1..], carried, sequences].map(|part| PartialValue::tuple(part.to_vec()));
        let (first, sequences) = (carried.leaves(), sequences.leaves());
        let items = sequences.iter().map(|sequence| sequence.tensor_type().replace_axis(0, &[]).into());
        let parameters: Vec<_> = types(&first).into_iter().chain(items).collect();
        let (body, weights, form) = self.iteration("iteration", &parameters, time, |this, now, time| {
            let result =
                this.call(&inputs[0], values.refill(&mut now.iter().copied()).items().to_vec(), time)?;
            let next = result.as_tuple().and_then(|items| items.get(..scan.carried));
            if !next.is_some_and(|next| PartialValue::tuple(next.to_vec()).has_form_of(&carried)) {
                let (wanted, found) = (carried.ty(), result.describe());
                return this.fault(format!(
                    "scan: the body must give a tuple that starts with {wanted}, but gives {found}"
                ));
            }
            Ok((result.leaves(), result))
        })?;
        let op = ops::Scan { carried: weights.len() + first.len(), ..scan.clone() };
        let operands = [vec![body], self.memory.latest(&weights), first, sequences].concat();
        let results = self.b.apply_exact(op, &operands).items();
        self.b.check()?;
        self.memory.assign(&weights, &results);
        Ok(form.refill(&mut results[weights.len()..].iter().copied()))
    }
}
