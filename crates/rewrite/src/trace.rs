use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anfora_ir::Origin;

/// How many of the latest firings are kept, to tell the rules that loop from those that were busy.
const RECENT: usize = 32;

/// What the rules did. Rules never log: the driver records each firing here.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    counts: BTreeMap<Arc<str>, usize>,
    recent: VecDeque<(Arc<str>, Origin)>,
}

impl Trace {
    pub fn record(&mut self, rule: &Arc<str>, at: &Origin) {
        match self.counts.get_mut(rule) {
            Some(count) => *count += 1,
            None => _ = self.counts.insert(rule.clone(), 1),
        }
        if self.recent.len() == RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back((rule.clone(), at.clone()));
    }

    /// Each rule that fired and how often, by name.
    pub fn counts(&self) -> impl Iterator<Item = (&str, usize)> {
        self.counts.iter().map(|(rule, &count)| (&**rule, count))
    }

    pub fn count(&self, rule: &str) -> usize {
        self.counts.get(rule).copied().unwrap_or(0)
    }

    pub fn total(&self) -> usize {
        self.counts.values().sum()
    }

    /// The latest firings and their places, oldest first.
    pub fn recent(&self) -> impl DoubleEndedIterator<Item = (&str, &Origin)> {
        self.recent.iter().map(|(rule, at)| (&**rule, at))
    }
}
