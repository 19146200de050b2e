//! Branches and loops. A nested block uses the arrays around it directly, and leaves its results in
//! buffers that the enclosing block owns.

use anfora_ir::{DType, Error, Op, Type, Val, ops};
use rustc_hash::FxHashSet;

use super::{LoweredValue, Lowerer, sizes};
use crate::graph::{Array, Control, Induction, Kind, OpId, Region};
use crate::layout::Layout;

impl<'g> Lowerer<'g> {
    pub(super) fn control(&mut self, val: Val<'g>) -> Result<LoweredValue, Error> {
        let (data, inputs, checks) = (val.data(), val.inputs(), self.checks.len());
        let operands: Vec<_> = data.inputs.iter().flat_map(|input| self.values[input].0.arrays()).collect();
        let types = data.ty.items().iter().map(|ty| ty.as_tensor().and_then(|ty| Ok((ty.dtype, sizes(ty)?))));
        let types = types.collect::<Result<Vec<_>, _>>().map_err(|why| self.fail(why))?;
        let carried = match &data.op {
            Op::Scan(scan) => scan.carried,
            Op::While(_) => operands.len(),
            _ => 0,
        };
        let outer_loop = self.arrays.around_loop;
        if !matches!(data.op, Op::If(_)) {
            self.arrays.around_loop = Some((self.arrays.block.id, self.arrays.graph.nodes.len()));
        }
        // A carried value starts as a copy, which every iteration overwrites.
        let mut needs: Vec<_> =
            operands[..carried].iter().map(|first| self.arrays.fresh_copy(first)).collect();
        let mut homes: Vec<_> = needs.iter().map(|copy| copy.node).collect();
        homes.extend(types[carried..].iter().map(|(dtype, shape)| self.arrays.target(*dtype, shape)));
        let state: Vec<_> = homes[..carried]
            .iter()
            .map(|&home| self.arrays.push_into(home, Kind::Given, Vec::new()))
            .collect();
        let state_nodes: Vec<_> = state.iter().map(|array| array.node).collect();

        let control = match &data.op {
            Op::Scan(scan) => {
                self.scan(scan, inputs[0], &state, &operands[carried..], &homes[carried..], &mut needs)?
            }
            Op::While(_) => {
                let condition = self.arrays.target(DType::Bool, &[]);
                let test = self.block(inputs[0], &state, &[condition])?;
                Some(Control::While { test, condition, body: self.block(inputs[1], &state, &state_nodes)? })
            }
            _ => {
                let condition = self.arrays.in_memory(&operands[0]);
                needs.push(condition.clone());
                Some(Control::If {
                    condition,
                    then: self.block(inputs[1], &[], &homes)?,
                    otherwise: self.block(inputs[2], &[], &homes)?,
                })
            }
        };
        (self.arrays.origin, self.arrays.around_loop) = (data.origin.clone(), outer_loop);
        if let Some(control) = control {
            needs.extend(self.used_from_outside(&control));
            self.arrays.graph.controls.push(control);
            let kind = Kind::Control(self.arrays.graph.controls.len() - 1);
            let node = self.arrays.push(kind, needs, DType::Bool, &[]);
            self.arrays.block.roots.extend((self.checks.len() > checks).then_some(node));
            needs = vec![self.arrays.graph.whole(node)];
        }
        let mut results = homes
            .iter()
            .map(|&home| LoweredValue::Array(self.arrays.push_into(home, Kind::Join, needs.clone())));
        Ok(if matches!(data.ty, Type::Tuple(_)) {
            LoweredValue::Tuple(results.collect())
        } else {
            results.next().unwrap_or(LoweredValue::Static)
        })
    }

    /// `None` if there is no iteration to run.
    fn scan(
        &mut self,
        scan: &ops::Scan,
        body: Val<'g>,
        state: &[Array],
        sequences: &[Array],
        stacks: &[OpId],
        needs: &mut Vec<Array>,
    ) -> Result<Option<Control>, Error> {
        let count = scan.length.as_ref().and_then(|length| length.size());
        let count = count.ok_or_else(|| {
            self.fail("the length of the scan does not follow from the sizes of the inputs")
        })?;
        if count == 0 {
            return Ok(None);
        }
        let (mut inductions, mut arguments) = (Vec::new(), state.to_vec());
        for sequence in sequences {
            let sequence = self.arrays.in_memory(sequence);
            arguments.push(self.item(&sequence, scan.reverse, &mut inductions));
            needs.push(sequence);
        }
        let mut targets: Vec<_> = state.iter().map(|array| array.node).collect();
        targets.extend(
            stacks
                .iter()
                .map(|&stack| self.item(&self.arrays.graph.whole(stack), scan.reverse, &mut inductions).node),
        );
        Ok(Some(Control::Repeat { count, inductions, body: self.block(body, &arguments, &targets)? }))
    }

    /// The item of `sequence` that each iteration sees.
    fn item(&mut self, sequence: &Array, reverse: bool, inductions: &mut Vec<Induction>) -> Array {
        let sequence = if reverse {
            sequence.view(|all| all.slice(0, all.shape[0] - 1, all.shape[0], -1))
        } else {
            sequence.clone()
        };
        let (first, dtype) = (sequence.layout.splice(0..1, []), self.arrays.dtype(&sequence));
        if first.count() == 0 {
            return self.arrays.full(dtype, &first.shape, 0.into());
        }
        let (low, high) = first.span();
        let kind =
            if self.arrays.graph[sequence.node].kind == Kind::Target { Kind::Target } else { Kind::Given };
        let pointer = self.arrays.push(kind, Vec::new(), dtype, &[(high - low + 1) as usize]);
        inductions.push(Induction {
            pointer,
            base: sequence.node,
            start: low as usize,
            advance: sequence.layout.strides[0],
        });
        Array { node: pointer, layout: Layout { offset: first.offset - low, ..first } }
    }

    /// A block that calls `closure` on `arguments` and stores each result in its target.
    fn block(&mut self, closure: Val<'g>, arguments: &[Array], targets: &[OpId]) -> Result<Region, Error> {
        let b = self.b;
        let (graph, captured) =
            closure.as_closure().ok_or_else(|| self.fail("the function is not known at compile time"))?;
        if b.module()[graph].effect > anfora_ir::Effect::None {
            return Err(self.fail("the weights used inside a branch or a loop were not moved out of it"));
        }
        let given = arguments
            .iter()
            .map(|x| (Type::tensor(self.arrays.dtype(x), x.shape()), LoweredValue::Array(x.clone())));
        let (types, values): (Vec<_>, Vec<_>) =
            captured.iter().map(|x| (x.ty(), self.values[&x.node()].0.clone())).chain(given).unzip();
        self.blocks += 1;
        let outer = std::mem::replace(&mut self.arrays.block, Region { id: self.blocks, roots: Vec::new() });
        let (_, results) = b.scratch(&types, |parameters| {
            self.values.extend(
                parameters.iter().zip(values).map(|(parameter, value)| (parameter.node(), (value, 0))),
            );
            let result = b.inline(b.function(graph), parameters);
            b.check().and_then(|()| self.value(result))
        });
        results?
            .0
            .arrays()
            .iter()
            .zip(targets)
            .for_each(|(result, &target)| self.arrays.store(result, target));
        Ok(std::mem::replace(&mut self.arrays.block, outer))
    }

    fn used_from_outside(&self, control: &Control) -> Vec<Array> {
        let blocks = match control {
            Control::If { then: first, otherwise: second, .. }
            | Control::While { test: first, body: second, .. } => vec![first, second],
            Control::Repeat { body, .. } => vec![body],
        };
        let (graph, mut seen, mut used) = (&self.arrays.graph, FxHashSet::default(), Vec::new());
        for block in blocks {
            let operands = graph.live(block).into_iter().flat_map(|node| &graph[node].operands);
            let outside =
                operands.filter(|operand| graph[operand.node].block != block.id && seen.insert(operand.node));
            used.extend(outside.map(|operand| graph.whole(operand.node)));
        }
        used
    }
}
