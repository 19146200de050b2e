//! The present value of every tensor on the tape.
//!
//! Tensors that share memory form a tree. A write travels up to the root at once, and down to the
//! other views when they are next read.

use anfora_ir::ops::with_gradient_of;
use anfora_ir::{Builder, Val};
use rustc_hash::FxHashMap;

use crate::tape::{Description, TensorId};
use crate::view::{self, ViewStep};

/// How a view comes from its base.
#[derive(Clone)]
pub struct Link {
    pub base: TensorId,
    pub steps: Vec<ViewStep>,
    /// Whether the two share their elements but not their gradients.
    pub detaches: bool,
}

#[derive(Clone)]
struct TensorState<'g> {
    value: Val<'g>,
    /// How many writes to the root `value` reflects.
    version: usize,
    root: TensorId,
    link: Option<Link>,
}

#[derive(Clone)]
pub struct TapeMemory<'t, 'g> {
    b: &'g Builder,
    descriptions: &'t [Description],
    entries: FxHashMap<TensorId, TensorState<'g>>,
}

impl<'t, 'g> TapeMemory<'t, 'g> {
    pub fn new(b: &'g Builder, descriptions: &'t [Description]) -> Self {
        Self { b, descriptions, entries: FxHashMap::default() }
    }

    pub fn define(&mut self, id: TensorId, value: Val<'g>) {
        self.entries.insert(id, TensorState { value, version: 0, root: id, link: None });
    }

    pub fn define_view(&mut self, id: TensorId, link: Link) {
        let base = if link.detaches { self.read_detached(link.base) } else { self.read(link.base) };
        let Some(&TensorState { root, version, .. }) = self.entries.get(&link.base) else { return };
        let value = view::read(&link.steps, base);
        self.entries.insert(id, TensorState { value, version, root, link: Some(link) });
    }

    pub fn read(&mut self, id: TensorId) -> Val<'g> {
        let Some(entry) = self.entries.get(&id) else {
            return self.b.fail(format!("tensor {id} is used before it has a value"));
        };
        let (old, latest) = (entry.value, self.entries[&entry.root].version);
        match &entry.link {
            Some(link) if entry.version != latest => {
                let link = link.clone();
                let new = view::read(&link.steps, self.read(link.base));
                self.set(id, if link.detaches { self.untracked(id, old, new) } else { new }, latest)
            }
            _ => old,
        }
    }

    /// The value, as a constant to differentiation.
    pub fn read_detached(&mut self, id: TensorId) -> Val<'g> {
        let value = self.read(id);
        if self.requires_grad(id) { value.stop_gradient() } else { value }
    }

    /// Overwrites a tensor. Unless the write is `tracked`, gradients go where they went before it.
    pub fn write(&mut self, mut id: TensorId, mut value: Val<'g>, mut tracked: bool) {
        let mut changes = Vec::new();
        loop {
            if !tracked {
                let old = self.read(id);
                value = self.untracked(id, old, value);
            }
            changes.push((id, value));
            let Some(link) = self.entries.get(&id).and_then(|entry| entry.link.clone()) else { break };
            value = view::write(&link.steps, self.read(link.base), value);
            (id, tracked) = (link.base, !link.detaches);
        }
        let version = self.writes(id) + 1;
        changes.into_iter().for_each(|(id, value)| _ = self.set(id, value, version));
    }

    /// Gives a variable to differentiate by, through which all later uses of the tensor go. If it has
    /// just been written, so do those of its views.
    pub fn watch(&mut self, id: TensorId, is_written: bool) -> Val<'g> {
        let value = self.read(id).watch();
        let root = self.entries.get(&id).map(|entry| entry.root);
        if let Some(root) = root.filter(|_| is_written).and_then(|root| self.entries.get_mut(&root)) {
            root.version += 1;
        }
        self.set(id, value, self.writes(id))
    }

    /// How often a tensor's memory has been written.
    pub fn writes(&self, id: TensorId) -> usize {
        self.entries.get(&id).map_or(0, |entry| self.entries[&entry.root].version)
    }

    /// Whether any tensor of an `earlier` state has been written since.
    pub fn has_overwritten(&self, earlier: &Self) -> bool {
        earlier.entries.keys().any(|&id| self.writes(id) != earlier.writes(id))
    }

    fn set(&mut self, id: TensorId, value: Val<'g>, version: usize) -> Val<'g> {
        if let Some(entry) = self.entries.get_mut(&id) {
            (entry.value, entry.version) = (value, version);
        }
        value
    }

    fn requires_grad(&self, id: TensorId) -> bool {
        self.descriptions.get(id).is_some_and(|tensor| tensor.requires_grad)
    }

    /// The value of a tensor whose elements have changed behind autograd's back.
    fn untracked(&self, id: TensorId, old: Val<'g>, new: Val<'g>) -> Val<'g> {
        match (self.requires_grad(id), new.dtype().is_float()) {
            (true, _) => with_gradient_of(old, new),
            (false, true) => new.stop_gradient(),
            (false, false) => new,
        }
    }
}
