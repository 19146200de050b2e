//! Chooses which of a kernel's numbers are arguments.
//!
//! A kernel is first compiled with its sizes as constants. When a later program has the same source but for some
//! numbers, those become arguments, so that a third length compiles nothing.

use rustc_hash::FxHashMap;

use crate::source::{KernelSource, MOST_PARAMETERS, Number};

/// Beyond this many kernels, it starts afresh.
const MOST_MEMBERS: usize = 1 << 14;

/// The numbers of each kernel that has been chosen, by its source without them.
#[derive(Default)]
pub struct Families {
    members: FxHashMap<KernelSource, Vec<Vec<Number>>>,
    count: usize,
}

fn family_of(source: &KernelSource) -> KernelSource {
    let mut family = source.clone();
    family.numbers.clear();
    family
}

impl Families {
    /// Takes the kernels of one program.
    pub fn generalise(&mut self, sources: &mut [KernelSource]) {
        if self.count > MOST_MEMBERS {
            *self = Self::default();
        }
        let families: Vec<_> = sources.iter().map(family_of).collect();
        for (source, family) in sources.iter_mut().zip(&families) {
            let differs = |(known, new): &(&Number, &Number)| !known.is_argument && known.value != new.value;
            let distance = |member: &&Vec<Number>| {
                let arguments = member.iter().filter(|number| number.is_argument).count();
                (member.iter().zip(&source.numbers).filter(differs).count(), arguments)
            };
            let Some(nearest) = self.members.get(family).into_iter().flatten().min_by_key(distance) else {
                continue;
            };
            let general = nearest.iter().zip(&source.numbers).map(|pair @ (known, new)| Number {
                is_argument: new.is_argument || known.is_argument || differs(&pair),
                ..*new
            });
            let general = general.collect();
            let exact = std::mem::replace(&mut source.numbers, general);
            if source.parameters() > MOST_PARAMETERS {
                source.numbers = exact;
            }
        }
        for (source, family) in sources.iter().zip(families) {
            let (members, numbers) =
                (self.members.entry(family).or_default(), source.clone().without_arguments().numbers);
            if !members.contains(&numbers) {
                members.push(numbers);
                self.count += 1;
            }
        }
    }
}
