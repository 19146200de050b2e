//! Each operator on padded operands. One that has no rule here is expanded, with its sizes still symbolic.

use anfora_ir::{Class, DType, Dim, Op, Type, Val, ops};

use super::Padder;
use super::layout::Padded;
use super::sizes::{Complaint, Sizes};
use crate::legalize::computes;

fn transposed<'g>(x: &Padded<'g>, op: &ops::Transpose) -> Padded<'g> {
    Padded::tensor(x.val.apply(op.clone()), op.axes.iter().map(|axis| x.axes[axis.index()].clone()).collect())
}

impl<'g> Padder<'g> {
    pub fn node(&mut self, old: Val<'g>) -> Padded<'g> {
        let (b, data) = (self.b, old.data());
        let inputs: Vec<_> = old.inputs().into_iter().map(|x| self.value(x)).collect();
        let vals: Vec<_> = inputs.iter().map(|x| x.val).collect();
        let is_fixed = || {
            data.op.symbols().is_empty()
                && old.inputs().into_iter().chain([old]).all(|x| x.ty().symbols().is_empty())
        };
        let value = match &data.op {
            Op::Function(_) | Op::Partial(_) => return Padded::tensor(old, Vec::new()),
            Op::If(_) | Op::While(_) | Op::Scan(_) => self.control(old, &inputs),
            Op::Tuple(_) => return self.tuple(inputs),
            // Going through the tuple keeps alive what it depends on.
            Op::Get(get) if let Some(items) = &inputs[0].items => {
                let item = items[get.index].clone();
                let is_plain = !matches!(vals[0].data().op, Op::Depend(_));
                Padded { val: if is_plain { item.val } else { item.val.depend(vals[0]) }, ..item }
            }
            Op::Depend(_) | Op::Identity(_) => {
                Padded { val: b.apply_exact(data.op.clone(), &vals), ..inputs[0].clone() }
            }
            Op::Length(length) => self.length(length, &inputs[0]),
            _ if is_fixed() => return self.typed(b.reapply(&data, &vals), &data.ty),
            Op::UpdateState(_) => self.typed(b.apply_exact(data.op.clone(), &vals), &data.ty),
            _ => match self.rule(old, &inputs) {
                Some(value) => value,
                None => self.expanded(old, &inputs),
            },
        };
        if b.has_failed() { self.stand_in(&data.ty) } else { self.conformed(&value, &data.ty, true) }
    }

    fn length(&mut self, length: &ops::Length, count: &Padded<'g>) -> Padded<'g> {
        let Some(name) = length.size.as_symbol().filter(|name| !self.sizes.symbols.contains_key(*name))
        else {
            let agrees = count.val.equal(self.sizes.value(&length.size));
            let complaint = Complaint::Text(format!("a count differs from the size {}", length.size));
            return Padded {
                val: count.val.depend(self.sizes.check(count.val, agrees, complaint)),
                ..count.clone()
            };
        };
        let (checked, bound) =
            (self.checked(&length.check(), count), self.sizes.extent(&length.bound) as i64);
        self.sizes.define(name, [0, bound], checked.val.clamp(0, bound), true);
        checked
    }

    fn checked(&mut self, check: &ops::CheckRange, x: &Padded<'g>) -> Padded<'g> {
        let x = self.all_dense(x);
        let wide = x.val.cast(DType::I64);
        let is_inside =
            wide.at_least(self.sizes.value(&check.low)) & wide.less(self.sizes.value(&check.high));
        let is_good = self.live(&x, 0..x.axes.len()).map_or(is_inside, |live| is_inside | !live);
        Padded { val: x.val.depend(self.sizes.check(wide, is_good, Complaint::Range(check.clone()))), ..x }
    }

    fn rule(&mut self, old: Val<'g>, inputs: &[Padded<'g>]) -> Option<Padded<'g>> {
        let (b, op, shape) = (self.b, &old.data().op, old.shape());
        Some(match (op, inputs) {
            (Op::Dims(dims), _) => {
                let values: Vec<_> = dims.values.iter().map(|dim| self.sizes.value(dim)).collect();
                self.dense(b.stack(&values, 0).cast(dims.dtype), &shape)
            }
            (Op::Iota(iota), _) => self.dense(b.iota(iota.dtype, self.sizes.extent(&iota.size)), &shape),
            (
                Op::Unary(_)
                | Op::Binary(_)
                | Op::Select(_)
                | Op::Cast(_)
                | Op::Materialize(_)
                | Op::StopGradient(_),
                _,
            ) => {
                let mut inputs = inputs.to_vec();
                let axes = self.unify(&mut inputs, &shape, 0);
                let val = b.apply_exact(op.clone(), &inputs.iter().map(|x| x.val).collect::<Vec<_>>());
                Padded::tensor(val, axes)
            }
            (Op::Broadcast(_), [x]) => {
                let mut x = [x.clone()];
                let axes = self.unify(&mut x, &shape, 0);
                let extents: Vec<_> = axes.iter().map(|factors| Dim::from(self.extent(factors))).collect();
                self.laid_out(x[0].val.broadcast(&extents), axes)
            }
            (Op::SumTo(_), [x]) => {
                let added = x.axes.len() - shape.len();
                let summed: Vec<_> =
                    (0..x.axes.len()).filter(|&at| at < added || shape[at - added] == 1).collect();
                let sums = self.filled(x, summed.clone(), 0.into()).val.sum(summed, true);
                let axes = (added..x.axes.len())
                    .map(|at| if shape[at - added] == 1 { vec![Dim::ONE] } else { x.axes[at].clone() });
                Padded::tensor(sums.reshape_axes(0..added, &[]), axes.collect())
            }
            (Op::Reduce(reduce), [x]) => {
                let axes = (0..x.axes.len()).filter(|&axis| reduce.reduces(axis));
                let val = self.filled(x, axes, reduce.how.identity(x.val.dtype())).val.apply(op.clone());
                Padded::tensor(val, reduce.result_shape(&x.axes, reduce.keep.then(|| vec![Dim::ONE])))
            }
            (Op::Transpose(transpose), [x]) => transposed(x, transpose),
            // Random numbers are keyed by positions like these, which so need no gather.
            (Op::Reshape(_), [x]) if matches!(old.input(0).data().op, Op::Iota(_)) => {
                self.viewed(x, &shape).unwrap_or_else(|| {
                    self.sizes.require_equal(&x.dim(0), &shape.iter().product());
                    let positions = self.positions(&shape, Sizes::index_type(self.extent(&shape)));
                    self.dense(positions.cast(old.dtype()), &shape)
                })
            }
            (Op::Reshape(_), [x]) => self.reshaped(x, &shape),
            (Op::CheckRange(check), [x]) => self.checked(check, x),
            (Op::MatMul(_), [x, y]) if x.axes.len().min(y.axes.len()) > 1 && old.dtype().is_float() => {
                self.grouped(old, x, y).unwrap_or_else(|| self.matmul(old))
            }
            _ if let (Class::Updates(_), Type::Weight(weight)) = (op.class(), old.inputs().first()?.ty()) => {
                let fitted = |x: &Padded<'g>| self.conformed(x, &weight.clone().into(), false).val;
                let vals: Vec<_> = inputs.iter().map(fitted).collect();
                let new = b.apply_exact(op.clone(), &vals);
                self.typed(new, &new.ty())
            }
            _ => return self.along_an_axis(old, inputs).or_else(|| self.layer(old, inputs)),
        })
    }

    /// The value with zeros in all its dead elements. They go in before any reshape or transpose, so that a layer's
    /// input is cleared once for both of its passes.
    fn zeroed(&mut self, old: Val<'g>) -> Padded<'g> {
        let viewed = match &old.data().op {
            Op::Transpose(transpose) => Some(transposed(&self.zeroed(old.input(0)), transpose)),
            Op::Reshape(reshape) => {
                let source = self.zeroed(old.input(0));
                self.viewed(&source, &reshape.shape)
            }
            _ => None,
        };
        viewed.unwrap_or_else(|| self.cleared(&self.value(old)))
    }

    /// A matmul whose rows or terms come from data, such as one expert's tokens, is a grouped matmul of one group. That
    /// reads nothing dead, whatever the count depends on.
    fn grouped(&mut self, old: Val<'g>, x: &Padded<'g>, y: &Padded<'g>) -> Option<Padded<'g>> {
        let b = self.b;
        let ([rows, terms], [other_terms, _]) = (&x.axes[..], &y.axes[..]) else { return None };
        let mut count = |factors: &[Dim]| match factors {
            [size] if self.sizes.is_from_data(size) && self.sizes.extent(size) <= i32::MAX as usize => {
                Some(self.sizes.value(size).cast(DType::I32))
            }
            _ => None,
        };
        let product = match [x.varies(0), x.varies(1), y.varies(0), y.varies(1)] {
            [true, false, false, false] => {
                x.val.grouped_matmul(y.val.unsqueeze(0), count(rows)?.unsqueeze(0))
            }
            [false, true, true, false] if terms == other_terms => {
                let range = b.stack(&[b.scalar(DType::I32, 0), count(terms)?], 0).unsqueeze(0);
                b.apply(ops::GroupedMatMulGrad {}, &[x.val.t(), y.val, range]).reshape_axes(0..1, &[])
            }
            _ => return None,
        };
        Some(self.dense(product, &old.shape()))
    }

    fn matmul(&mut self, old: Val<'g>) -> Padded<'g> {
        let (shape, right) = (old.shape(), self.value(old.input(1)));
        let terms = right.axes.len() - 2;
        let right = if right.varies(terms) { self.zeroed(old.input(1)) } else { right };
        let before = [self.zeroed(old.input(0)), right];
        let mut after = before.clone();
        let batch = self.unify(&mut after, &shape[..shape.len() - 2], 2);
        let factors = after[0].axes[after[0].axes.len() - 1].clone();
        after[1] = self.moved(&after[1], terms, &factors);
        let [x, y] = [0, 1].map(|at| match after[at].axes == before[at].axes {
            true => after[at].clone(),
            false => self.cleared(&after[at]),
        });
        let own = [x.axes[x.axes.len() - 2].clone(), y.axes[terms + 1].clone()];
        Padded::tensor(x.val.matmul(y.val), [&batch[..], &own].concat())
    }

    /// As in `legalize`, half floats are widened first, so that the operator rounds once.
    fn expanded(&mut self, old: Val<'g>, inputs: &[Padded<'g>]) -> Padded<'g> {
        let (b, data) = (self.b, old.data());
        let types: Vec<_> = old.inputs().iter().map(|x| x.ty()).collect();
        let (graph, result) = b.scratch(&types, |arguments| {
            let widens = computes(&data.op, arguments);
            let operands: Vec<_> = arguments.iter().map(|&x| if widens { x.widened() } else { x }).collect();
            let wide = data.op.expand(b, &operands)?;
            let narrowed = |(y, ty): (Val<'g>, &Type)| ty.as_tensor().map_or(y, |ty| y.cast(ty.dtype));
            let items: Vec<_> = wide.items().into_iter().zip(data.ty.items()).map(narrowed).collect();
            Some(b.capture(if let Type::Tuple(_) = data.ty { b.tuple(&items) } else { items[0] }))
        });
        let Some(result) = result else {
            b.fail(format!("`{}` cannot take a size that comes from data", data.op.name()));
            return self.stand_in(&data.ty);
        };
        self.values.extend(b.parameters(graph).iter().map(|x| x.node()).zip(inputs.iter().cloned()));
        let nodes = b.module().post_order([result.node()], |_| true);
        self.translate(&nodes)
    }
}
