//! From a legalized module to the planner's graph. The state token is resolved into the value that each load
//! sees and the value that each weight ends with.

mod arrays;
mod claimed;
mod collective;
mod control;
mod indexing;
mod primitive;
mod ragged;

use anfora_ir::{Builder, Error, Module, Node, Op, TensorType, Val, Weight};
use anfora_program::{Role, Target};
use arrays::Arrays;
use rustc_hash::FxHashMap;

use crate::graph::{Array, ArrayGraph, OpId, Region};
use crate::{CheckSite, Options};

pub struct Lowered {
    pub graph: ArrayGraph,
    pub entry: Region,
    pub arguments: Vec<(OpId, Role)>,
    pub outputs: Vec<TensorType>,
    pub checks: Vec<CheckSite>,
}

#[derive(Clone, Debug)]
enum LoweredValue {
    Array(Array),
    Tuple(Vec<LoweredValue>),
    Weight(Weight),
    /// A token or a function: nothing at run time.
    Static,
}

impl LoweredValue {
    fn map(self, change: &mut impl FnMut(Array) -> Array) -> Self {
        match self {
            Self::Array(array) => Self::Array(change(array)),
            Self::Tuple(items) => Self::Tuple(items.into_iter().map(|item| item.map(change)).collect()),
            other => other,
        }
    }

    /// The arrays in this value, through tuples at any depth.
    fn arrays(&self) -> Vec<Array> {
        match self {
            Self::Array(array) => vec![array.clone()],
            Self::Tuple(items) => items.iter().flat_map(Self::arrays).collect(),
            Self::Weight(_) | Self::Static => Vec::new(),
        }
    }
}

/// The latest write that something depends on, counting from 1.
type Time = usize;

struct Lowerer<'g> {
    b: &'g Builder,
    target: &'g Target,
    options: Options,
    arrays: Arrays,
    values: FxHashMap<Node, (LoweredValue, Time)>,
    /// Each weight's values, with the times from which they hold.
    history: FxHashMap<Weight, Vec<(Time, Array)>>,
    writes: Time,
    blocks: usize,
    /// Whether this is the body of a claimed kernel, whose composites are still whole.
    is_in_kernel: bool,
    checks: Vec<CheckSite>,
}

pub fn lower(module: &Module, target: &Target, options: Options) -> Result<Lowered, Error> {
    let b = Builder::new(module.clone());
    let mut lowerer = Lowerer {
        b: &b,
        target,
        options,
        arrays: Arrays::new(options.shared_copy_bytes),
        values: FxHashMap::default(),
        history: FxHashMap::default(),
        writes: 0,
        blocks: 0,
        is_in_kernel: false,
        checks: Vec::new(),
    };
    lowerer.declare_arguments(module)?;
    lowerer.finish(module)
}

fn sizes(ty: &TensorType) -> Result<Vec<usize>, String> {
    ty.sizes().ok_or_else(|| format!("the sizes of {ty} do not follow from those of the inputs"))
}

impl<'g> Lowerer<'g> {
    fn declare_arguments(&mut self, module: &Module) -> Result<(), Error> {
        for &parameter in &module[module.entry].parameters {
            let data = &module[parameter];
            let input = data
                .ty
                .as_tensor()
                .and_then(|ty| self.given(ty))
                .map_err(|why| Error::new(&data.origin, why))?;
            self.values.insert(parameter, (LoweredValue::Array(input), 0));
        }
        for (weight, data) in &module.weights {
            let first = self.given(&data.ty).map_err(|why| self.fail(why))?;
            self.history.insert(weight, vec![(0, first)]);
        }
        Ok(())
    }

    fn finish(mut self, module: &Module) -> Result<Lowered, Error> {
        let (b, entry) = (self.b, &module[module.entry]);
        let result = entry.result.ok_or_else(|| self.fail("the entry graph has no body"))?;
        let results = b.within(module.entry, || self.value(b.val(result)))?.0.arrays();
        let inputs = entry.parameters.iter().flat_map(|parameter| self.values[parameter].0.arrays());
        let mut arguments: Vec<_> = inputs.map(|input| (input.node, Role::Input)).collect();
        let mut outputs = Vec::new();
        for result in &results {
            let dtype = self.arrays.dtype(result);
            let output = self.arrays.target(dtype, result.shape());
            self.arrays.store(result, output);
            arguments.push((output, Role::Output));
            outputs.push(TensorType::new(dtype, result.shape()));
        }
        let mut updates = Vec::new();
        for weight in module.weights.keys() {
            let values = &self.history[&weight];
            let (first, (time, last)) = (&values[0].1, &values[values.len() - 1]);
            arguments.push((first.node, if *time > 0 { Role::State } else { Role::Frozen }));
            updates.push((*time, last.clone(), first.node));
        }
        updates.sort_by_key(|&(time, ..)| time);
        updates.iter().for_each(|(_, value, home)| self.arrays.store(value, *home));
        Ok(Lowered {
            graph: self.arrays.graph,
            entry: self.arrays.block,
            arguments,
            outputs,
            checks: self.checks,
        })
    }

    fn fail(&self, why: impl std::fmt::Display) -> Error {
        Error::new(&self.arrays.origin, why)
    }

    fn given(&mut self, ty: &TensorType) -> Result<Array, String> {
        Ok(self.arrays.given(ty.dtype, &sizes(ty)?))
    }

    /// Lowers `root`, and whatever it needs that has not been lowered.
    fn value(&mut self, root: Val<'g>) -> Result<(LoweredValue, Time), Error> {
        let order = self.b.module().post_order([root.node()], |node| !self.values.contains_key(&node));
        for node in order {
            if !self.values.contains_key(&node) {
                let lowered = self.node(self.b.val(node))?;
                self.values.insert(node, lowered);
            }
        }
        Ok(self.values[&root.node()].clone())
    }

    fn node(&mut self, val: Val<'g>) -> Result<(LoweredValue, Time), Error> {
        let data = val.data();
        self.arrays.origin = data.origin.clone();
        let (inputs, times): (Vec<_>, Vec<_>) =
            data.inputs.iter().map(|input| self.values[input].clone()).unzip();
        let time = times.into_iter().max().unwrap_or(0);
        let value = match (&data.op, &inputs[..]) {
            (Op::WeightRef(reference), _) => LoweredValue::Weight(reference.weight),
            (Op::State(_) | Op::UpdateState(_) | Op::Function(_) | Op::Partial(_), _) => LoweredValue::Static,
            (Op::Tuple(_), _) => LoweredValue::Tuple(inputs),
            (Op::Get(get), [LoweredValue::Tuple(items)]) => items[get.index].clone(),
            (Op::Depend(_) | Op::Identity(_) | Op::CustomGradient(_), [value, ..]) => value.clone(),
            (op, [LoweredValue::Array(x), ..]) if op.is_collective() => {
                LoweredValue::Array(self.arrays.collective(op, x, self.options.has_peers))
            }
            (Op::Load(_), [LoweredValue::Weight(weight), ..]) => {
                LoweredValue::Array(self.load(*weight, time))
            }
            (Op::Assign(_), [LoweredValue::Weight(weight), LoweredValue::Array(new)]) => {
                return self.assign(*weight, new);
            }
            (Op::If(_) | Op::While(_) | Op::Scan(_), _) => self.control(val)?,
            (op, _) => {
                let operands: Vec<_> = inputs.iter().flat_map(LoweredValue::arrays).collect();
                let whole = if self.is_in_kernel {
                    self.body(op, &val.inputs())
                } else {
                    self.claimed(val, &operands)
                };
                match whole? {
                    Some(value) => value,
                    None => LoweredValue::Array(
                        self.primitive(op, &operands, &data.ty).map_err(|why| self.fail(why))?,
                    ),
                }
            }
        };
        Ok((value, time))
    }

    /// Lowers a composite's definition. `None` for a primitive.
    fn body(&mut self, op: &Op, inputs: &[Val<'g>]) -> Result<Option<LoweredValue>, Error> {
        let b = self.b;
        let body = b.with_origin(self.arrays.origin.clone(), || op.expand(b, inputs));
        b.check()?;
        body.map(|body| Ok(self.value(body)?.0)).transpose()
    }

    fn load(&self, weight: Weight, time: Time) -> Array {
        let values = &self.history[&weight];
        values[values.partition_point(|&(since, _)| since <= time) - 1].1.clone()
    }

    /// The write is only noted here. The weight's last value is stored by the kernel that computes it.
    fn assign(&mut self, weight: Weight, new: &Array) -> Result<(LoweredValue, Time), Error> {
        if self.arrays.block.id != 0 {
            return Err(self.fail("a write inside a branch or a loop was not moved out of it"));
        }
        self.writes += 1;
        self.history.entry(weight).or_default().push((self.writes, new.clone()));
        Ok((LoweredValue::Array(new.clone()), self.writes))
    }
}
