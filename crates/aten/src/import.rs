//! Follows a tape from its first call to its last.

use anfora_ir::{
    Bindings, Builder, DType, Dim, Initializer, Module, Origin, Tensor, TensorType, Val, WeightData,
};

use crate::autograd::{GRAD, WATCH};
use crate::call::{AtenCall, AtenValue};
use crate::control::{COND, WHILE};
use crate::memory::{Link, TapeMemory};
use crate::numbers::RunScalars;
use crate::ops::{self, AtenLowering};
use crate::tape::{CallRecord, PlacedTensor, ResultKind, Tape, TapeArgument, TensorId, TorchDType};
use crate::view::ViewStep;

/// Starts the name of a call that is none of PyTorch's, and that the caller of [`import`] lowers.
const INTRINSIC: &str = "intrinsic ";

/// Gives the results of such a call, from the rest of its name and its tensors and numbers.
pub type Intrinsics = for<'g> fn(&'g Builder, &str, &[Val<'g>]) -> Vec<Val<'g>>;

/// A module, and what whoever runs it must know.
pub struct ImportedTape {
    /// Takes the tape's inputs, and has its weights in their order. Gives a tuple of its results, and
    /// then the last value of each input that was overwritten. All have their axes in memory's order.
    ///
    /// If the tape has numbers, two inputs come first: an `f64` vector of them, and an empty tensor
    /// whose other axes are the symbols.
    pub module: Module,
    /// Whether there is a last input: an `i64` scalar that decides all random numbers.
    pub takes_key: bool,
    /// The positions of the numbers for whose recorded values alone the module holds.
    pub pinned: Vec<usize>,
    pub written_inputs: Vec<usize>,
    pub written_weights: Vec<usize>,
}

/// Imports a tape in JSON, given the bytes of its constants. The error has a line for every call that
/// cannot be imported.
pub fn import(json: &str, constants: &[&[u8]], intrinsics: Intrinsics) -> Result<ImportedTape, Vec<String>> {
    let tape: Tape =
        serde_json::from_str(json).map_err(|why| vec![format!("the tape is not valid: {why}")])?;
    let b = Builder::default();
    let mut importer = TapeImporter {
        b: &b,
        tape: &tape,
        intrinsics,
        hints: tape
            .symbols
            .iter()
            .chain(&tape.lengths)
            .map(|(name, size)| (name.as_str().into(), size.into()))
            .collect(),
        memory: TapeMemory::new(&b, &tape.tensors),
        numbers: RunScalars::default(),
        assertions: Vec::new(),
        faults: Vec::new(),
    };
    let mut parameters = Vec::new();
    if let Some(count) = tape.numbers {
        let symbols = tape.symbols.iter().map(|(name, _)| Dim::symbol(name.as_str()));
        parameters.push(("numbers", TensorType::new(DType::F64, [count]).into()));
        parameters
            .push(("sizes", TensorType::new(DType::I32, [Dim::ZERO].into_iter().chain(symbols)).into()));
    }
    let first_input = parameters.len();
    parameters.extend(tape.inputs.iter().map(|input| (input.name.as_str(), importer.stored(input).into())));
    parameters.push(("key", TensorType::scalar(DType::I64).into()));
    let weights = importer.declare_weights();
    let (mut written_inputs, mut written_weights) = (Vec::new(), Vec::new());
    let entry = b.with_origin(Origin::new("the model"), || {
        b.main(&parameters, |arguments| {
            importer.numbers.vector = tape.numbers.map(|_| arguments[0]);
            importer.begin(&arguments[first_input..], &weights, constants);
            importer.run(&tape.calls);
            for (words, margin) in &tape.guards {
                let what = format!("the step assumes {words}, but its margin");
                importer.assertions.push(b.size(DType::I64, &margin.dim()).check_range(
                    0,
                    i64::from(i32::MAX),
                    &what,
                ));
            }
            let memory = &mut importer.memory;
            let written = |all: &[PlacedTensor]| {
                (0..all.len()).filter(|&at| memory.writes(all[at].tensor) > 0).collect()
            };
            (written_inputs, written_weights) = (written(&tape.inputs), written(&tape.weights));
            let results =
                tape.results.iter().chain(written_inputs.iter().map(|&at: &usize| &tape.inputs[at]));
            let mut results: Vec<_> =
                results.map(|result| into_memory(memory.read(result.tensor), result)).collect();
            // Only what a result depends on is computed, so assertions need a result to hang on.
            if results.is_empty() && !importer.assertions.is_empty() {
                results.push(b.scalar(DType::I32, 0));
            }
            if let Some(first) = results.first_mut() {
                *first = importer.assertions.iter().fold(*first, |first, &check| first.depend(check));
            }
            // The backward pass finds the last weight's gradient first, so this order frees memory soonest.
            for &at in written_weights.iter().rev() {
                let placed: &PlacedTensor = &tape.weights[at];
                b.weight(weights[at]).assign(into_memory(memory.read_detached(placed.tensor), placed));
            }
            b.tuple(&results)
        })
    });
    importer.note_fault();
    let TapeImporter { faults, numbers, .. } = importer;
    let (takes_key, pinned) = (numbers.has_used_the_key(), numbers.pinned());
    if !faults.is_empty() {
        return Err(faults);
    }
    let mut module = b.finish().map_err(|fault| vec![fault.to_string()])?;
    module[entry].parameters.truncate(first_input + tape.inputs.len() + usize::from(takes_key));
    Ok(ImportedTape { module: module.compact(), takes_key, pinned, written_inputs, written_weights })
}

fn into_memory<'g>(value: Val<'g>, placed: &PlacedTensor) -> Val<'g> {
    if placed.order.is_sorted() { value } else { value.transpose(placed.order.iter().copied()) }
}

fn from_memory<'g>(value: Val<'g>, placed: &PlacedTensor) -> Val<'g> {
    let mut axes: Vec<_> = (0..placed.order.len()).collect();
    axes.sort_by_key(|&axis| placed.order[axis]);
    if axes.is_sorted() { value } else { value.transpose(axes) }
}

pub struct TapeImporter<'t, 'g> {
    pub b: &'g Builder,
    pub memory: TapeMemory<'t, 'g>,
    tape: &'t Tape,
    intrinsics: Intrinsics,
    hints: Bindings,
    numbers: RunScalars<'g>,
    /// Checks that every run must pass.
    pub assertions: Vec<Val<'g>>,
    faults: Vec<String>,
}

impl<'g> TapeImporter<'_, 'g> {
    fn ty(&self, id: TensorId) -> TensorType {
        match self.tape.tensors.get(id) {
            Some(tensor) => tensor.ty(),
            None => self.b.fail(format!("the tape has no tensor {id}")).tensor_type(),
        }
    }

    /// The type with its axes in the order of its memory, in which it is contiguous.
    fn stored(&self, placed: &PlacedTensor) -> TensorType {
        let ty = self.ty(placed.tensor);
        let mut shape: Vec<_> = placed.order.iter().filter_map(|&axis| ty.shape.get(axis).cloned()).collect();
        shape.last_mut().filter(|_| placed.packed).into_iter().for_each(|last| *last = &*last / 4);
        ty.with_shape(&shape)
    }

    fn declare_weights(&self) -> Vec<anfora_ir::Weight> {
        let declare = |weight: &PlacedTensor| {
            self.b.add_weight(WeightData {
                name: weight.name.clone(),
                ty: self.stored(weight),
                trainable: weight.trainable,
                initial: Initializer::External,
            })
        };
        self.tape.weights.iter().map(declare).collect()
    }

    fn begin(&mut self, arguments: &[Val<'g>], weights: &[anfora_ir::Weight], constants: &[&[u8]]) {
        let (b, tape) = (self.b, self.tape);
        self.numbers.key = arguments.last().copied();
        for (input, &value) in tape.inputs.iter().zip(arguments) {
            let is_signed = tape.tensors.get(input.tensor).is_some_and(|x| x.dtype == TorchDType::Int8);
            let value = if input.packed { value.unpack(8, is_signed) } else { value };
            self.memory.define(input.tensor, from_memory(value, input));
        }
        for (placed, &weight) in tape.weights.iter().zip(weights) {
            let load = || from_memory(b.weight(weight).loaded(), placed);
            self.memory.define(placed.tensor, b.with_origin(Origin::new(&*placed.name), load));
        }
        for (&id, bytes) in tape.constants.iter().zip(constants) {
            let ty = self.ty(id);
            let tensor = Tensor::from_bytes(ty.dtype, &ty.sizes().unwrap_or_default(), bytes);
            self.memory.define(id, tensor.map_or_else(|why| b.fail(why), |tensor| b.constant(tensor)));
        }
    }

    pub fn run(&mut self, calls: &[CallRecord]) {
        for record in calls {
            self.b.with_origin(Origin::new(&*record.origin), || {
                self.call(record);
                if self.note_fault() {
                    // Stand-ins let the import go on, to find the other faults.
                    for &id in &record.results {
                        let ty = self.ty(id);
                        self.memory.define(id, self.b.full(ty.dtype, &ty.shape, 0));
                    }
                }
            });
        }
    }

    fn note_fault(&mut self) -> bool {
        let Err(fault) = self.b.check().map_err(|fault| fault.to_string()) else { return false };
        if !self.faults.contains(&fault) {
            self.faults.push(fault);
        }
        true
    }

    fn call(&mut self, record: &CallRecord) {
        match (record.operator.as_str(), &record.backward) {
            (WATCH, _) => self.watch(record),
            (GRAD, _) => {
                let gradients = self.grad(record);
                self.store(record, &gradients);
            }
            (COND | WHILE, _) => {
                let values = self.control(record);
                self.store(record, &values);
            }
            (_, Some(backward)) => {
                let values = self.custom_function(record, backward);
                self.store(record, &values);
            }
            (name, None) if name.starts_with(INTRINSIC) => self.intrinsic(record),
            (name, None) if self.involves_complex(record) => match ops::complex::find(name) {
                Some(lowering) => self.lower(record, lowering),
                None => {
                    _ = self.b.fail(format!("{} on complex numbers is not supported", ops::qualified(name)))
                }
            },
            (name, None) => match ops::find(name) {
                Some(lowering) => self.lower(record, lowering),
                None => _ = self.b.fail(format!("{} is not supported", ops::qualified(name))),
            },
        }
    }

    fn is_complex(&self, id: TensorId) -> bool {
        self.tape.tensors.get(id).is_some_and(|tensor| tensor.dtype.is_complex())
    }

    fn involves_complex(&self, record: &CallRecord) -> bool {
        let mut arguments = record.arguments.iter().map(|(_, argument)| argument);
        let mut tensors =
            arguments.clone().flat_map(TapeArgument::tensors).chain(record.results.iter().copied());
        tensors.any(|id| self.is_complex(id)) || arguments.any(|x| matches!(x, TapeArgument::Complex { .. }))
    }

    /// The type without the axis of a complex tensor's parts.
    fn part_type(&self, id: TensorId) -> TensorType {
        let ty = self.ty(id);
        ty.with_shape(&ty.shape[..ty.rank().saturating_sub(self.is_complex(id).into())])
    }

    fn intrinsic(&mut self, record: &CallRecord) {
        let operands = record.arguments.iter().map(|(_, argument)| match self.value(argument, false) {
            AtenValue::Tensor(x) | AtenValue::Pairs(x) => x.widened(),
            AtenValue::Number(position, _) => self.numbers.get(self.b, position),
            _ => self.b.fail("an intrinsic takes only tensors and numbers that vary"),
        });
        let operands: Vec<_> = operands.collect();
        self.store(record, &(self.intrinsics)(self.b, &record.operator[INTRINSIC.len()..], &operands));
    }

    fn lower(&mut self, record: &CallRecord, lowering: AtenLowering) {
        self.numbers.own_key = record.key;
        let arguments = record
            .arguments
            .iter()
            .map(|(name, argument)| (name.as_str(), self.value(argument, record.grad)));
        let arguments = arguments.collect();
        let results: Vec<_> = record.results.iter().map(|&id| self.ty(id)).collect();
        let parts: Vec<_> = record.results.iter().map(|&id| self.part_type(id)).collect();
        let call = AtenCall::new(self.b, &record.operator, arguments, &parts, &self.hints, &self.numbers)
            .giving_complex(record.results.first().is_some_and(|&id| self.is_complex(id)));
        let first = match (lowering, results.first()) {
            (AtenLowering::Assertion(check), _) => return self.assertions.push(check(&call)),
            (_, Some(first)) => first,
            (_, None) => return,
        };
        let base = record.arguments.first().and_then(|(_, argument)| argument.tensors().first().copied());
        let is_empty = results.iter().all(|ty| ty.count() == 0);
        let values: Vec<_> = match (lowering, record.kind, base) {
            (AtenLowering::Views(views), ResultKind::View, Some(base)) => {
                let views = views(&call);
                return self.store_views(record, base, views);
            }
            // An operator such as `to` or `dropout` had nothing to do.
            (AtenLowering::Value(_), ResultKind::View, Some(base)) if first.may_equal(&self.ty(base)) => {
                return self.store_views(record, base, vec![Vec::new()]);
            }
            _ if is_empty => results.iter().map(|ty| call.nothing(ty)).collect(),
            (AtenLowering::Views(views), ..) => {
                let base = if let AtenValue::Pairs(pairs) = call.get(0) { *pairs } else { call.stored(0) };
                views(&call).iter().map(|steps| crate::view::read(steps, base)).collect()
            }
            (AtenLowering::Value(lower) | AtenLowering::Assertion(lower), ..) => {
                lower(&call).items().into_iter().enumerate().map(|(at, y)| call.narrowed(y, at)).collect()
            }
        };
        for (position, value) in call.into_side_effects() {
            for id in record.arguments[position].1.tensors() {
                self.memory.write(id, self.conform(record, id, value), false);
            }
        }
        self.store(record, &values);
    }

    fn store_views(&mut self, record: &CallRecord, base: TensorId, views: Vec<Vec<ViewStep>>) {
        let detaches = !record.grad || ops::base_name(&record.operator) == "detach";
        for (&id, mut steps) in record.results.iter().zip(views) {
            steps.push(ViewStep::Reshape(self.ty(id).shape.to_vec()));
            self.memory.define_view(id, Link { base, steps, detaches });
        }
    }

    fn store(&mut self, record: &CallRecord, values: &[Val<'g>]) {
        if values.len() < record.results.len() {
            self.b.fail(format!("{} is not supported with these results", ops::qualified(&record.operator)));
        }
        for (&id, &value) in record.results.iter().zip(values) {
            let value = self.conform(record, id, value);
            match record.kind {
                ResultKind::Write => self.memory.write(id, value, record.grad),
                ResultKind::Fresh | ResultKind::View => self.memory.define(id, value),
            }
        }
    }

    /// Gives a value the element type that PyTorch found for it, and its axes of size 1.
    fn conform(&self, record: &CallRecord, id: TensorId, value: Val<'g>) -> Val<'g> {
        let ty = self.ty(id);
        let sizes = |shape: &[Dim]| -> Vec<_> {
            shape.iter().map(|dim| dim.substitute(&self.hints)).filter(|dim| *dim != 1).collect()
        };
        if sizes(&value.shape()) != sizes(&ty.shape) {
            let (name, found) = (ops::qualified(&record.operator), value.ty());
            return self.b.fail(format!("{name} is not supported here: it gives {ty}, and ours {found}"));
        }
        let value = value.reshape(&ty.shape).cast(ty.dtype);
        match self.tape.tensors.get(id).and_then(|tensor| tensor.dtype.narrow_range()) {
            Some((lowest, mask)) => ((value - lowest) & mask) + lowest,
            None => value,
        }
    }

    fn value<'a>(&mut self, argument: &'a TapeArgument, tracked: bool) -> AtenValue<'a, 'g> {
        match argument {
            TapeArgument::None | TapeArgument::Body { .. } => AtenValue::None,
            TapeArgument::Bool(value) => AtenValue::Bool(*value),
            TapeArgument::Int(value) => AtenValue::Int(value.into()),
            TapeArgument::Size { size } => AtenValue::Int(size.dim()),
            TapeArgument::Real { real } => real.parse().map_or(AtenValue::Text(real), AtenValue::Real),
            TapeArgument::Number { number, recorded } => {
                AtenValue::Number(*number, Box::new(self.value(recorded, tracked)))
            }
            TapeArgument::Text(text) => AtenValue::Text(text),
            TapeArgument::List(items) => {
                AtenValue::List(items.iter().map(|item| self.value(item, tracked)).collect())
            }
            TapeArgument::Complex { complex: [re, im] } => match (re.parse(), im.parse()) {
                (Ok(re), Ok(im)) => AtenValue::Complex([re, im]),
                _ => AtenValue::Text(re),
            },
            &TapeArgument::Tensor { tensor } => {
                let x = if tracked { self.memory.read(tensor) } else { self.memory.read_detached(tensor) };
                if self.is_complex(tensor) { AtenValue::Pairs(x) } else { AtenValue::Tensor(x) }
            }
        }
    }
}
