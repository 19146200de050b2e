//! The Python numbers and the random keys that each run is given.

use std::cell::RefCell;
use std::collections::BTreeSet;

use anfora_ir::{Builder, DType, Val};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct RunScalars<'g> {
    pub vector: Option<Val<'g>>,
    /// The random key for calls that have no `own_key`.
    pub key: Option<Val<'g>>,
    /// The position of the present call's key. Two calls that are given the same one draw the same.
    pub own_key: Option<usize>,
    /// How many draws each key has served.
    sites: RefCell<FxHashMap<Option<usize>, i64>>,
    pinned: RefCell<BTreeSet<usize>>,
}

impl<'g> RunScalars<'g> {
    pub fn get(&self, b: &'g Builder, position: usize) -> Val<'g> {
        self.vector.map_or_else(|| b.fail("the tape has no numbers"), |vector| vector.index(0, position))
    }

    /// Notes that the module holds only for this number's recorded value.
    pub fn pin(&self, position: usize) {
        self.pinned.borrow_mut().insert(position);
    }

    pub fn pinned(&self) -> Vec<usize> {
        self.pinned.borrow().iter().copied().collect()
    }

    pub fn random_site(&self) -> Option<(Val<'g>, i64)> {
        let key = match self.own_key {
            Some(position) => self.vector?.index(0, position).cast(DType::I64),
            None => self.key?,
        };
        let mut sites = self.sites.borrow_mut();
        let served = sites.entry(self.own_key).or_default();
        *served += 1;
        Some((key, *served - 1))
    }

    pub fn has_used_the_key(&self) -> bool {
        self.sites.borrow().contains_key(&None)
    }
}
