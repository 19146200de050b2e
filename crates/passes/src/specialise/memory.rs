//! The values that weights have had, so that every read becomes the value last written.

use anfora_ir::{Builder, Effect, Graph, Op, Val, Weight, ops};
use rustc_hash::FxHashMap;

/// A number of writes. A token stands for the writes up to its time.
pub type Time = usize;

/// A point to go back to.
#[derive(Clone, Copy)]
pub struct Mark<'g>(Time, Val<'g>);

/// Only the entry graph touches weights. Elsewhere a write is only noted, and the branch or loop
/// around it hands the value out.
pub struct StoreHistory<'g> {
    b: &'g Builder,
    entry: Graph,
    start: Val<'g>,
    /// The token after the entry graph's writes so far.
    token: Val<'g>,
    /// Each weight's values, with the times from which they hold.
    versions: FxHashMap<Weight, Vec<(Time, Val<'g>)>>,
    log: Vec<Weight>,
}

impl<'g> StoreHistory<'g> {
    /// The builder must be in the entry graph.
    pub fn new(b: &'g Builder) -> Self {
        let start = b.entry_state();
        Self { b, entry: b.graph(), start, token: start, versions: FxHashMap::default(), log: Vec::new() }
    }

    pub fn now(&self) -> Time {
        self.log.len()
    }

    fn versions(&mut self, weight: Weight) -> &mut Vec<(Time, Val<'g>)> {
        let (b, entry, start) = (self.b, self.entry, self.start);
        self.versions.entry(weight).or_insert_with(|| {
            vec![(0, b.within(entry, || b.apply_exact(ops::Load {}, &[b.weight(weight), start])))]
        })
    }

    /// The value that a weight has at `time`.
    pub fn at(&mut self, weight: Weight, time: Time) -> &mut Val<'g> {
        let versions = self.versions(weight);
        let latest = versions.partition_point(|&(since, _)| since <= time) - 1;
        &mut versions[latest].1
    }

    pub fn latest(&mut self, weights: &[Weight]) -> Vec<Val<'g>> {
        weights.iter().map(|&weight| *self.at(weight, Time::MAX)).collect()
    }

    pub fn assign(&mut self, weights: &[Weight], values: &[Val<'g>]) {
        for (&weight, &value) in weights.iter().zip(values) {
            self.update(ops::Assign {}.into(), &[weight], &[value]);
        }
    }

    /// Applies an operator that overwrites `weights`, and gives its result.
    pub fn update(&mut self, mut op: Op, weights: &[Weight], operands: &[Val<'g>]) -> Val<'g> {
        let b = self.b;
        let references: Vec<_> = weights.iter().map(|&weight| b.weight(weight)).collect();
        let written = (b.graph() == self.entry).then(|| {
            let written = b.apply_exact(op.clone(), &[&references, operands, &[self.token]].concat());
            self.token = b.apply_exact(ops::UpdateState {}, &[self.token, written]);
            written
        });
        let (result, values) = match written {
            Some(written) if written.ty().as_tensor().is_err() => (written, written.items()),
            _ => {
                let arguments = [&self.latest(weights), operands].concat();
                let pure = b.apply_exact(op.clone(), &arguments);
                if b.has_failed() {
                    return pure;
                }
                if let Op::Assign(_) = op {
                    (pure.input(1), vec![pure.input(1)])
                } else {
                    let types = references
                        .iter()
                        .chain(&pure.inputs()[weights.len()..])
                        .map(|x| x.ty())
                        .collect::<Vec<_>>();
                    let is_single = op.type_check(&types).is_ok_and(|ty| ty.as_tensor().is_ok());
                    (written.unwrap_or_else(|| if is_single { pure.get(0) } else { pure }), pure.items())
                }
            }
        };
        for (&weight, value) in weights.iter().zip(values) {
            self.log.push(weight);
            let now = self.now();
            self.versions(weight).push((now, value));
        }
        result
    }

    /// An exchange among the ranks, in its turn among the writes.
    pub fn collective(&mut self, op: &Op, operand: Val<'g>) -> Val<'g> {
        if self.b.graph() != self.entry {
            return self.b.fail(format!("`{}` cannot be inside a branch, a loop or a gradient", op.name()));
        }
        let result = self.b.apply_exact(op.clone(), &[operand, self.token]);
        self.token = self.b.apply_exact(ops::UpdateState {}, &[self.token, result]);
        result
    }

    pub fn mark(&self) -> Mark<'g> {
        Mark(self.now(), self.token)
    }

    /// The weights written after `time`, sorted.
    pub fn written_since(&self, time: Time) -> Vec<Weight> {
        let mut weights = self.log[time..].to_vec();
        weights.sort_unstable();
        weights.dedup();
        weights
    }

    /// Forgets the writes after `mark`.
    pub fn rewind(&mut self, Mark(time, token): Mark<'g>) {
        for weight in self.log.split_off(time) {
            self.versions(weight).pop();
        }
        self.token = token;
    }

    /// Makes `result` the entry graph's, after every write.
    pub fn finish(self, result: Val<'g>) {
        let (result, effect) = match () {
            () if self.token != self.start => (result.depend(self.token), Effect::Writes),
            () if !self.versions.is_empty() => (result, Effect::Reads),
            () => (result, Effect::None),
        };
        let data = &mut self.b.module_mut()[self.entry];
        (data.result, data.effect) = (Some(result.node()), effect);
    }
}
