//! Low-rank adaptation: a weight stays as it is, and the product of two thin ones is added to it.

use std::collections::HashMap;

use anfora_formats::onnx::Branch;
use anfora_ir::{Builder, Initializer, Module, Node, NodeData, Op, TensorType, Val, Weight, WeightData, ops};

use crate::pattern::{WeightNames, label_of, live_nodes, viewed_weight};
use crate::rebuild::{builder_with, rebuild, written_weights};
use crate::{DType, Error, Model, Tensor};

/// The adapted weight is `base + scale * b @ a`, or with `is_transposed` the transpose of that term.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Adapter {
    pub base: Weight,
    /// `[rank, inputs]` and `[outputs, rank]`.
    pub a: Weight,
    pub b: Weight,
    pub scale: f64,
    /// Whether the base is `[inputs, outputs]`.
    pub is_transposed: bool,
}

impl Model {
    /// A new model with LoRA on each weight of a matmul that a [pattern](crate::Recipe) matches.
    ///
    /// A weight `w` gets the factors `w.lora_a` and `w.lora_b`, whose product counts `alpha / rank`
    /// times and starts at zero. Trainers then train only those, unless told otherwise, and
    /// [`save`](Self::save) merges them into `w`, or writes them beside it if it is quantised.
    pub fn with_lora(&self, patterns: &[impl AsRef<str>], rank: usize, alpha: f64) -> Result<Self, Error> {
        if patterns.is_empty() || rank == 0 || !(alpha > 0.0 && alpha.is_finite()) {
            return Err(Error::Usage("LoRA needs a pattern, and a rank and an alpha above 0".into()));
        }
        let (old, known) = (self.specialised()?, &self.definition.additions);
        let (mut matrices, written) = (matrices(&old), written_weights(&old));
        matrices.retain(|weight, _| !written.contains(weight) && !known.fresh.contains(weight));
        let floats =
            WeightNames::new(&old, old.weights.keys().filter(|weight| matrices.contains_key(weight)));
        let floats = floats.0.into_iter().map(|(weight, name)| (Base::Float(weight), name));
        let names = WeightNames(floats.chain(quantised_matrices(&old)).collect());
        let (mut weights, mut adapters, mut branches) = (old.weights.clone(), Vec::new(), Vec::new());
        let scale = alpha / rank as f64;
        for base in names.pick(patterns, "weight of a matmul")? {
            let (name, dtype, [outputs, inputs]) = match base {
                Base::Float(weight) => {
                    let (WeightData { name, ty, .. }, is_transposed) = (&old[weight], matrices[&weight]);
                    (
                        &**name,
                        ty.dtype,
                        [is_transposed, !is_transposed].map(|at| ty.shape[usize::from(at)].clone()),
                    )
                }
                Base::Quantised(name, node) => {
                    let [y, x] = [0, 1].map(|at| old[old[node].inputs[at]].ty.as_tensor());
                    let [y, x] = [y.map_err(Error::Usage)?, x.map_err(Error::Usage)?];
                    (name, y.dtype, [y, x].map(|ty| ty.shape[ty.rank() - 1].clone()))
                }
            };
            if ["a", "b"].iter().any(|factor| old.weight_named(&format!("{name}.lora_{factor}")).is_some()) {
                return Err(Error::Usage(format!("`{name}` has LoRA already")));
            }
            let bound = 1.0 / (inputs.size().unwrap_or(1) as f64).sqrt();
            let mut add = |factor: &str, shape, initial| {
                let ty = TensorType::new(dtype.computed_as(), shape);
                weights.push(WeightData {
                    name: format!("{name}.lora_{factor}"),
                    ty,
                    trainable: true,
                    initial,
                })
            };
            let a = add("a", [rank.into(), inputs], Initializer::Uniform { low: -bound, high: bound });
            let b = add("b", [outputs, rank.into()], Initializer::Fill(0.into()));
            match base {
                Base::Float(base) => {
                    adapters.push(Adapter { base, a, b, scale, is_transposed: matrices[&base] })
                }
                Base::Quantised(..) => branches.push((Branch { matrix: name.into(), scale, dtype }, [a, b])),
            }
        }
        let adapted = |module: Module| {
            let b = builder_with(weights.values());
            let mut rewriter = LoraRewriter {
                b: &b,
                old: &module,
                adapters: &adapters,
                branches: &branches,
                sums: HashMap::new(),
            };
            rebuild(&module, &b, |data, inputs| rewriter.replace(data, inputs));
            Ok(b.finish()?.compact())
        };
        let (module, mut additions) = (adapted(old.clone())?, self.additions_after(adapted)?);
        additions.fresh.extend(adapters.iter().flat_map(|adapter| [adapter.a, adapter.b]));
        additions.fresh.extend(branches.iter().flat_map(|(_, factors)| factors));
        additions.adapters.extend(adapters);
        additions.branches.extend(branches.into_iter().map(|(branch, _)| branch));
        Self::from_parts(module, self.definition.onnx.clone(), additions, &self.definition.options)
    }
}

/// A matrix that LoRA can adapt. A quantised one has its name, and the first place where it is used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Base<'m> {
    Float(Weight),
    Quantised(&'m str, Node),
}

/// Each under its own name, and under those of its layers' nodes.
fn quantised_matrices(module: &Module) -> Vec<(Base<'_>, String)> {
    let (mut firsts, mut names) = (HashMap::new(), Vec::new());
    for node in live_nodes(module) {
        if let Op::Adaptable(ops::Adaptable { name }) = &module[node].op {
            let base = *firsts.entry(name).or_insert(Base::Quantised(name, node));
            names.extend(label_of(module, node).into_iter().chain([name.clone()]).map(|name| (base, name)));
        }
    }
    names
}

/// Each trainable matrix that a matmul takes, and whether its first axis is the one summed over.
fn matrices(module: &Module) -> HashMap<Weight, bool> {
    let mut found = HashMap::new();
    for data in live_nodes(module).map(|node| &module[node]) {
        let sums_first: &[bool] = match data.op {
            Op::MatMul(_) => &[false, true],
            Op::Linear(_) => &[false, false],
            _ => &[],
        };
        for (&operand, sums_first) in data.inputs.iter().zip(sums_first) {
            if let Some((weight, reversed)) = viewed_weight(module, operand)
                && module[weight].trainable
                && module[weight].ty.rank() == 2
            {
                found.entry(weight).or_insert(*sums_first != reversed);
            }
        }
    }
    found
}

/// `base + scale * left @ right`.
#[derive(Clone, Copy)]
struct Sum<'g> {
    base: Val<'g>,
    left: Val<'g>,
    right: Val<'g>,
    scale: f64,
}

/// Every use of an adapted weight sees the sum, so that merging changes nothing, even where the
/// weight is tied to an embedding. A matmul takes the factors one by one, and the sum is never made.
struct LoraRewriter<'a, 'g> {
    b: &'g Builder,
    old: &'a Module,
    adapters: &'a [Adapter],
    branches: &'a [(Branch, [Weight; 2])],
    sums: HashMap<Node, Sum<'g>>,
}

impl<'g> LoraRewriter<'_, 'g> {
    fn replace(&mut self, data: &NodeData, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let b = self.b;
        let sum_at = |at: usize| self.sums.get(&inputs.get(at)?.node()).copied();
        let with_base = |at: usize, sum: Sum<'g>| {
            let mut inputs = inputs.to_vec();
            inputs[at] = sum.base;
            b.apply_exact(data.op.clone(), &inputs)
        };
        let plus = |y: Val<'g>, term: Val<'g>, sum: Sum<'g>| y + (term * sum.scale).cast(y.dtype());
        let other = |at: usize, sum: Sum<'g>| inputs[at].cast(sum.left.dtype());
        let sum = match (&data.op, sum_at(0), sum_at(1)) {
            (Op::Load(_), ..) => {
                let weight = self.old.referent(data.inputs[0])?;
                let adapter = self.adapters.iter().find(|adapter| adapter.base == weight)?;
                let [down, up] = [adapter.a, adapter.b].map(|factor| b.weight(factor).loaded());
                let (left, right) = if adapter.is_transposed { (down.t(), up.t()) } else { (up, down) };
                Sum { base: b.apply_exact(data.op.clone(), inputs), left, right, scale: adapter.scale }
            }
            (Op::Adaptable(op), ..) => {
                let (branch, factors) = self.branches.iter().find(|(branch, _)| branch.matrix == op.name)?;
                let [down, up] = factors.map(|factor| b.weight(factor).loaded());
                let term = inputs[1].cast(down.dtype()).matmul(down.t()).matmul(up.t()) * branch.scale;
                return Some(b.apply_exact(data.op.clone(), inputs) + term.cast(branch.dtype));
            }
            (Op::Transpose(op), Some(sum), _) if op.axes[0].0 == 1 => {
                Sum { base: sum.base.t(), left: sum.right.t(), right: sum.left.t(), ..sum }
            }
            (Op::Identity(_) | Op::Cast(_), Some(sum), _) if data.ty.as_tensor().ok()?.dtype.is_float() => {
                Sum { base: with_base(0, sum), ..sum }
            }
            (Op::MatMul(_), _, Some(sum)) => {
                return Some(plus(with_base(1, sum), other(0, sum).matmul(sum.left).matmul(sum.right), sum));
            }
            (Op::MatMul(_), Some(sum), _) => {
                return Some(plus(with_base(0, sum), sum.left.matmul(sum.right.matmul(other(1, sum))), sum));
            }
            (Op::Linear(_), _, Some(sum)) => {
                let term = other(0, sum).matmul(sum.right.t()).matmul(sum.left.t());
                return Some(plus(with_base(1, sum), term, sum));
            }
            _ => return None,
        };
        let whole = plus(sum.base, sum.left.matmul(sum.right), sum);
        self.sums.insert(whole.node(), sum);
        Some(whole)
    }
}

impl Adapter {
    /// The adapted weight, given the value of each of the model's.
    pub fn merged(&self, values: &[(String, Tensor)]) -> Result<Tensor, Error> {
        let [base, a, b] = [self.base, self.a, self.b].map(|weight| &values[weight.as_u32() as usize].1);
        let [a_wide, b_wide, mut sum] = [a.cast(DType::F64)?, b.cast(DType::F64)?, base.cast(DType::F64)?];
        let (rank, inputs, outputs) = (a.shape()[0], a.shape()[1], b.shape()[0]);
        let [a, b] = [&a_wide, &b_wide].map(|factor| factor.as_slice::<f64>().unwrap_or_default());
        let elements = sum.as_mut_slice::<f64>().unwrap_or_default();
        for (output, input) in (0..outputs).flat_map(|output| (0..inputs).map(move |input| (output, input))) {
            let term: f64 = (0..rank).map(|k| b[output * rank + k] * a[k * inputs + input]).sum();
            let at = if self.is_transposed { input * outputs + output } else { output * inputs + input };
            elements[at] += self.scale * term;
        }
        Ok(sum.cast(base.dtype())?)
    }

    /// Whether the three weights exist and fit together, which a file's need not.
    pub fn fits(&self, module: &Module) -> bool {
        let sizes = |weight: Weight| module.weights.get(weight).and_then(|data| data.ty.sizes());
        match [self.base, self.a, self.b].map(sizes).each_ref().map(Option::as_deref) {
            [Some(base), Some(&[rank, inputs]), Some(&[outputs, same])] => {
                rank == same
                    && *base == if self.is_transposed { [inputs, outputs] } else { [outputs, inputs] }
            }
            _ => false,
        }
    }
}
