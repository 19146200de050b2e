//! Which values of a forward pass the backward pass may compute again.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use anfora_core::Binary;
use anfora_ir::{Builder, Class, Node, Op, Type, Val, ops, post_order};

/// What a symbol is taken to be, to compare sizes.
const USUAL_SIZE: usize = 64;
/// The most nodes that decode a quantised weight.
const MAX_DECODER: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Input,
    /// It is always computed: a view, a wider copy, or no part of the forward pass.
    Free,
    /// It may be computed again, with so many simple instructions for each element.
    Cheap(usize),
    Saved,
}

/// `None` unless the operator works element by element.
pub fn cost_of_computing(op: &Op) -> Option<usize> {
    match op {
        Op::Binary(Binary::Div | Binary::Rem | Binary::Pow | Binary::Atan2) | Op::Unary(_) => Some(10),
        Op::Binary(_) | Op::Select(_) | Op::Cast(_) | Op::Relu(_) | Op::Clamp(_) | Op::Sign(_) => Some(1),
        Op::Sigmoid(_) | Op::Silu(_) | Op::Gelu(_) | Op::Softplus(_) => Some(20),
        _ => None,
    }
}

pub struct Roles<'g> {
    b: &'g Builder,
    forward: HashSet<Node>,
    roles: HashMap<Node, Role>,
    /// The inputs, and what is free to compute from them.
    live: HashSet<Node>,
    /// The first node that takes each item of a saved tuple. Items are saved one by one.
    items: HashMap<(Node, usize), Node>,
    /// The nodes that are computed again as another is.
    pub aliases: HashMap<Node, Node>,
}

impl<'g> Roles<'g> {
    pub fn new(b: &'g Builder, outputs: &[Node], gradients: &[Node]) -> Self {
        let forward = b.module().post_order(outputs.iter().copied(), |_| true).into_iter().collect();
        let (roles, live, items, aliases) = Default::default();
        let mut this = Self { b, forward, roles, live, items, aliases };
        let all = this.classify(&[outputs, gradients].concat());
        this.free_decoders(&all);
        this.pin(&all, outputs);
        let mut snapshots = HashMap::new();
        all.into_iter().for_each(|node| this.add_recipe(node, &mut snapshots));
        this
    }

    pub fn of(&self, node: Node) -> Role {
        self.roles[&node]
    }

    pub fn operands(&self, node: Node) -> Vec<Node> {
        self.aliases.get(&node).map_or_else(|| self.b.module()[node].inputs.to_vec(), |&alias| vec![alias])
    }

    /// These nodes, and the operands of each that `is_computed`, each after its operands.
    pub fn needed(&self, roots: &[Node], is_computed: impl Fn(Node) -> bool) -> Vec<Node> {
        let mut seen = HashSet::new();
        let operands =
            |node: Node| if is_computed(node) { self.operands(node) } else { Vec::new() }.into_iter();
        post_order(roots.iter().copied(), |node| seen.insert(node), operands)
    }

    /// Its elements, and their bytes. They are few enough that no sum of costs overflows.
    pub fn size(&self, node: Node) -> [usize; 2] {
        let ty = self.b.val(node).ty();
        ty.items().iter().filter_map(|ty| ty.as_tensor().ok()).fold([0; 2], |[elements, bytes], ty| {
            let sizes = ty.shape.iter().map(|dim| dim.size().unwrap_or(USUAL_SIZE));
            let count = sizes.fold(1, usize::saturating_mul).min(1 << 36);
            [elements + count, bytes + count * ty.dtype.size()]
        })
    }

    /// Gives a role to each of these nodes and their sources that has none, and lists them.
    fn classify(&mut self, roots: &[Node]) -> Vec<Node> {
        let module = self.b.module();
        let mut all = module.post_order(roots.iter().copied(), |node| !self.roles.contains_key(&node));
        all.retain(|node| !self.roles.contains_key(node));
        for &node in &all {
            let (data, dtype) =
                (&module[node], |node: Node| module[node].ty.as_tensor().ok().map(|ty| ty.dtype));
            let is_live = data.inputs.iter().any(|x| self.live.contains(x));
            let role = match &data.op {
                Op::Parameter(_) => Role::Input,
                Op::Get(get) if self.of(data.inputs[0]) == Role::Saved => {
                    let first = *self.items.entry((data.inputs[0], get.index)).or_insert(node);
                    match &module[data.inputs[0]].op {
                        _ if first != node => {
                            self.aliases.insert(node, first);
                            Role::Free
                        }
                        Op::BatchNorm(_) if get.index == 0 => Role::Cheap(3),
                        _ => Role::Saved,
                    }
                }
                _ if !self.forward.contains(&node) || data.inputs.is_empty() => Role::Free,
                Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Slice(_) | Op::StopGradient(_) => {
                    Role::Free
                }
                op if op.class() == Class::Values && !matches!(op, Op::Load(_)) => Role::Free,
                // A mask also shows the backward pass where the floats that it is cast to are zero.
                Op::Cast(cast)
                    if dtype(data.inputs[0])
                        .is_some_and(|from| !from.is_float() || !is_live && from.size() < cast.to.size()) =>
                {
                    Role::Free
                }
                op => cost_of_computing(op).map_or(Role::Saved, Role::Cheap),
            };
            self.live.extend((role == Role::Input || role == Role::Free && is_live).then_some(node));
            self.roles.insert(node, role);
        }
        all
    }

    /// A quantised weight is decoded again, so that its floats are never held.
    fn free_decoders(&mut self, all: &[Node]) {
        for data in all.iter().filter(|node| self.forward.contains(node)).map(|&node| self.b.val(node).data())
        {
            if matches!(data.op, Op::MatMul(_) | Op::Linear(_)) {
                let steps = self.decoder_of(data.inputs[1]).unwrap_or_default();
                self.roles.extend(steps.into_iter().map(|step| (step, Role::Free)));
            }
        }
    }

    /// The steps from integers and scales to `weight`, if the planner would know them for a decoder.
    fn decoder_of(&self, weight: Node) -> Option<Vec<Node>> {
        let (module, count) = (self.b.module(), Cell::new(0));
        let decodes = |node: Node| match module[node].op {
            Op::Unpack(_) | Op::Gather(_) | Op::Concat(_) => true,
            Op::Get(_) => false,
            _ => matches!(self.of(node), Role::Free | Role::Cheap(_)),
        };
        let nodes =
            self.needed(&[weight], |node| count.replace(count.get() + 1) < MAX_DECODER && decodes(node));
        let (inputs, steps): (Vec<_>, Vec<_>) =
            nodes.into_iter().partition(|&node| self.of(node) == Role::Input);
        let (elements, bytes) = (self.size(weight)[0], |node: &Node| self.size(*node)[1]);
        let holds_a_bit_each = |node: &Node| {
            matches!(&module[*node].ty, Type::Tensor(ty) if ty.dtype.is_integer())
                && 8 * bytes(node) >= elements
        };
        let is_compact =
            inputs.iter().any(holds_a_bit_each) && inputs.iter().map(bytes).sum::<usize>() <= 2 * elements;
        (is_compact && count.get() <= MAX_DECODER && steps.iter().all(|&step| decodes(step))).then_some(steps)
    }

    /// What the forward pass stores anyway is saved. So is what a gradient looks for a maximum in, as a copy might round
    /// otherwise.
    fn pin(&mut self, all: &[Node], outputs: &[Node]) {
        let module = self.b.module();
        let pins =
            |node: Node| self.of(node) == Role::Saved || matches!(module[node].op, Op::Binary(Binary::Eq));
        let operands = all.iter().filter(|&&node| pins(node)).flat_map(|&node| &module[node].inputs[..]);
        let is_copy = |node: Node| {
            let op = &module[node].op;
            self.of(node) == Role::Free && (matches!(op, Op::Cast(_)) || cost_of_computing(op).is_none())
        };
        for node in self.needed(&operands.chain(outputs).copied().collect::<Vec<_>>(), is_copy) {
            if matches!(self.of(node), Role::Cheap(_)) {
                self.roles.insert(node, Role::Saved);
            }
        }
    }

    /// A caller may change an input between the passes, so a value is computed again only from a snapshot of it.
    /// Batch norm's result is made from its statistics.
    fn add_recipe(&mut self, node: Node, snapshots: &mut HashMap<Node, Val<'g>>) {
        let (b, data) = (self.b, self.b.val(node).data());
        let source = if matches!(data.op, Op::Get(_)) { data.inputs[0] } else { node };
        let (source, operands) = (b.val(source), b.val(source).inputs());
        let is_live = operands.iter().any(|x| self.live.contains(&x.node()));
        if !matches!(self.of(node), Role::Cheap(_)) || source.node() == node && !is_live {
            return;
        }
        let recipe = b.with_origin(data.origin.clone(), || {
            let kept = |x: Val<'g>| match self.live.contains(&x.node()) {
                true => *snapshots.entry(x.node()).or_insert_with(|| {
                    let snapshot = b.apply_exact(ops::Identity {}, &[x]);
                    self.roles.insert(snapshot.node(), Role::Saved);
                    snapshot
                }),
                false => x,
            };
            let operands: Vec<_> = operands.into_iter().map(kept).collect();
            let Op::BatchNorm(norm) = &source.data().op else {
                return b.apply_exact(data.op.clone(), &operands);
            };
            let (x, mean) = (operands[0], source.get(1));
            norm.normalised(&operands, x - mean.per_channel(x), mean, source.get(2)).inputs()[0]
        });
        self.classify(&[recipe.node()]);
        self.aliases.insert(node, recipe.node());
    }
}
