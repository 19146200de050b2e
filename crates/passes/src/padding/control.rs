//! Branches and loops, whose bodies are built again on padded values.

use anfora_ir::{DType, Op, Type, Val, ops};

use super::Padder;
use super::layout::Padded;

impl<'g> Padder<'g> {
    pub fn control(&mut self, old: Val<'g>, inputs: &[Padded<'g>]) -> Padded<'g> {
        let (b, data, olds) = (self.b, old.data(), old.inputs());
        let operands = match &data.op {
            _ if olds.iter().any(|x| x.ty() == Type::State) => {
                vec![b.fail("an effect is still inside its body")]
            }
            Op::Scan(scan) => return self.scan(scan, olds[0], &inputs[1..], &data.ty),
            Op::If(_) => {
                let [then, otherwise] =
                    [1, 2].map(|at| b.lambda("branch", &[], |_| self.call(olds[at], &[], &data.ty)));
                vec![inputs[0].val, then, otherwise]
            }
            _ => {
                let values: Vec<_> = inputs[2..].iter().map(|x| self.all_dense(x)).collect();
                let types: Vec<_> = values.iter().map(|x| x.val.ty()).collect();
                let condition = Type::from(anfora_ir::TensorType::scalar(DType::Bool));
                let functions =
                    [("test", olds[0], &condition), ("body", olds[1], &data.ty)].map(|(name, old, ty)| {
                        b.lambda(name, &types, |now| self.call(old, &with_values(&values, now), ty))
                    });
                functions.into_iter().chain(values.iter().map(|x| x.val)).collect()
            }
        };
        self.typed(b.apply_exact(data.op.clone(), &operands), &data.ty)
    }

    /// An iteration past the real length hands its values on.
    fn scan(&mut self, scan: &ops::Scan, body: Val<'g>, values: &[Padded<'g>], ty: &Type) -> Padded<'g> {
        let (b, length) = (self.b, scan.length.clone().unwrap_or(0.into()));
        let mut values: Vec<_> = values.iter().map(|x| self.all_dense(x)).collect();
        for sequence in &mut values[scan.carried..] {
            *sequence = self.moved(sequence, 0, std::slice::from_ref(&length));
        }
        let count = self.sizes.extent(&length);
        let is_live =
            length.known().is_none().then(|| b.iota(DType::I64, count).less(self.sizes.value(&length)));
        let vals: Vec<_> = values.iter().map(|x| x.val).chain(is_live).collect();
        values[scan.carried..].iter_mut().for_each(|sequence| _ = sequence.axes.remove(0));
        let (carried, stacked) = ty.items().split_at(scan.carried);
        let outputs: Vec<_> =
            stacked.iter().filter_map(|ty| Some(ty.as_tensor().ok()?.replace_axis(0, &[]))).collect();
        let extents =
            outputs.iter().map(|ty| ty.with_shape(ty.shape.iter().map(|dim| self.sizes.extent(dim))));
        let extents: Vec<_> = extents.collect();
        let result = Type::tuple(carried.iter().cloned().chain(outputs.into_iter().map(Type::from)));
        let results =
            b.scan(&vals[..scan.carried], &vals[scan.carried..], count, scan.reverse, |now, items| {
                let mut iterate =
                    || self.call(body, &with_values(&values, &[now, items].concat()), &result).items();
                let idle = || {
                    now.iter()
                        .copied()
                        .chain(extents.iter().map(|ty| b.full(ty.dtype, &ty.shape, 0)))
                        .collect()
                };
                match items.last().filter(|_| is_live.is_some()) {
                    Some(&is_live) => b.branch(is_live, iterate, idle),
                    None => iterate(),
                }
            });
        self.typed(b.tuple(&results), ty)
    }

    /// Builds a closure's body in the current graph, and gives a dense result of this type.
    fn call(&mut self, closure: Val<'g>, arguments: &[Padded<'g>], ty: &Type) -> Val<'g> {
        let Some((graph, captured)) = closure.as_closure() else {
            return self.b.fail("the function is not known at compile time");
        };
        let outer = (self.sizes.symbols.clone(), std::mem::take(&mut self.sizes.checks));
        let captured: Vec<_> = captured.into_iter().map(|x| self.value(x)).collect();
        for (parameter, x) in self.b.parameters(graph).into_iter().zip(captured.iter().chain(arguments)) {
            let value = self.conformed(x, &parameter.ty(), true);
            self.values.insert(parameter.node(), value);
        }
        let result = self.body(graph);
        let result = self.conformed(&result, ty, false).val;
        let result = self.sizes.after_checks(result);
        (self.sizes.symbols, self.sizes.checks) = outer;
        result
    }
}

fn with_values<'g>(like: &[Padded<'g>], vals: &[Val<'g>]) -> Vec<Padded<'g>> {
    like.iter().zip(vals).map(|(x, &val)| Padded { val, ..x.clone() }).collect()
}
