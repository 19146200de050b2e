//! One node, as the lowering of its operator sees it.
//!
//! A node with an attribute or an input that its lowering never asks for is refused. So a setting
//! from another opset cannot be ignored by accident.

use std::cell::RefCell;

use anfora_ir::{Builder, DType, Dim, Val};
use rustc_hash::FxHashSet;

use super::import::{NameScope, OnnxImporter};
use super::narrow::{self, Narrow, NarrowRule, element_of_code};
use super::{ops, proto};
use crate::Statistics;
use crate::element::dtype_of_code;
use crate::error::{Fallible, ensure};
use crate::known::KnownTensor;

pub const UNKNOWN_OPERATOR: &str = "the operator is not supported";

pub struct OnnxCall<'a, 'g> {
    pub b: &'g Builder,
    pub opset: i64,
    importer: &'a OnnxImporter<'g>,
    scope: &'a NameScope<'a, 'g>,
    node: &'a proto::Node,
    inputs: Vec<Option<Val<'g>>>,
    /// The inputs as they were, if 16-bit floats among them have been cast to `f32`.
    unwidened: Vec<Val<'g>>,
    attributes: Vec<(&'a str, &'a proto::Attribute)>,
    asked_inputs: RefCell<FxHashSet<usize>>,
    asked_attributes: RefCell<Vec<&'static str>>,
    asked_types: RefCell<FxHashSet<usize>>,
}

/// The codes of attribute types.
#[derive(Clone, Copy, Debug)]
enum AttributeKind {
    Float = 1,
    Int = 2,
    String = 3,
    Tensor = 4,
    Graph = 5,
    Floats = 6,
    Ints = 7,
    Strings = 8,
}

impl<'a, 'g> OnnxCall<'a, 'g> {
    pub fn new(
        importer: &'a OnnxImporter<'g>,
        scope: &'a NameScope<'a, 'g>,
        node: &'a proto::Node,
        inputs: Vec<Option<Val<'g>>>,
        attributes: Vec<(&'a str, &'a proto::Attribute)>,
    ) -> Self {
        let (asked_inputs, asked_attributes, asked_types) = Default::default();
        let (b, opset) = (importer.b, scope.opset);
        Self {
            b,
            opset,
            importer,
            scope,
            node,
            inputs,
            unwidened: Vec::new(),
            attributes,
            asked_inputs,
            asked_attributes,
            asked_types,
        }
    }

    pub fn lower(mut self) -> Fallible<Vec<Val<'g>>> {
        let operator = ops::lookup(&self.node.domain, &self.node.op_type).ok_or(UNKNOWN_OPERATOR)?;
        let carried: Vec<_> = self.inputs.iter().map(|input| self.importer.narrow((*input)?)).collect();
        let ruled =
            carried.iter().flatten().next().and_then(|&ty| Some((ty, narrow::rule(&self.node.op_type, ty)?)));
        for (input, carried) in self.inputs.iter_mut().zip(&carried) {
            if let (Some(x), Some(ty), Some((_, NarrowRule::Picks | NarrowRule::Compares))) =
                (input, carried, ruled)
            {
                *x = ty.ordered(*x);
            }
        }
        let first_float =
            self.inputs.iter().flatten().map(|input| input.dtype()).find(|dtype| dtype.is_float());
        let half = first_float.filter(|dtype| operator.widens && dtype.size() == 2);
        for input in self.inputs.iter_mut().flatten().filter(|_| half.is_some()) {
            let value = input.loaded();
            self.unwidened.push(value);
            *input = value.widened();
        }
        let result = (operator.lowering)(&self)?;
        for (name, _) in &self.attributes {
            ensure!(self.asked_attributes.borrow().contains(name), "its attribute `{name}` is not supported");
        }
        for (at, input) in self.inputs.iter().enumerate() {
            let is_read = input.is_none() || self.asked_inputs.borrow().contains(&at);
            ensure!(is_read, "its input `{}` is not supported", self.node.inputs[at]);
            if let Some(ty) = carried[at].filter(|&ty| ruled.is_none_or(|(first, _)| first != ty)) {
                ensure!(self.asked_types.borrow().contains(&at), "an input of type {ty} is not supported");
            }
        }
        let finished = |(at, x): (usize, Val<'g>)| match ruled {
            Some((ty, NarrowRule::Wraps)) => self.tagged(ty.wrap(x), Some(ty)),
            // The maximum of no elements is the wider type's extreme, which must come into range.
            Some((ty, NarrowRule::Picks)) if at == 0 => self.tagged(ty.saturate(ty.ordered(x)), Some(ty)),
            _ => half.filter(|_| x.dtype() == DType::F32).map_or(x, |to| x.narrowed(to, &self.unwidened)),
        };
        Ok(result.items().into_iter().enumerate().map(finished).collect())
    }

    /// `y` after a round trip through the inputs' 16-bit type, if they have one.
    pub fn rounded(&self, y: Val<'g>) -> Val<'g> {
        self.unwidened.first().map_or(y, |x| y.narrowed(x.dtype(), &self.unwidened).cast(y.dtype()))
    }

    /// The integer type that an input carries. A lowering that asks sees to that type itself.
    pub fn narrow(&self, at: usize) -> Option<Narrow> {
        self.asked_types.borrow_mut().insert(at);
        self.importer.narrow(self.place(at)?)
    }

    /// An input of quantised integers as floats. Where they were floats before, those get its gradient.
    pub fn levels(&self, at: usize, dtype: DType) -> Fallible<Val<'g>> {
        let x = self.input(at)?;
        Ok(self.importer.levels.borrow().get(&x.node()).unwrap_or(&x).cast(dtype))
    }

    /// `integers`, which have the same values as `levels`.
    pub fn with_levels(&self, integers: Val<'g>, levels: Val<'g>) -> Val<'g> {
        self.importer.levels.borrow_mut().insert(integers.node(), levels);
        integers
    }

    /// Marks a result as carrying `narrow`, in whose range it must lie.
    pub fn tagged(&self, value: Val<'g>, narrow: Option<Narrow>) -> Val<'g> {
        self.importer.tagged(value, narrow)
    }

    /// Whether `size` is the number that the file has for `axis`, which is a batch axis that has been freed.
    pub fn is_stated_batch(&self, axis: &Dim, size: &Dim) -> bool {
        self.importer.stated_batch.is_some_and(|stated| *size == stated && *axis == Dim::from("batch"))
    }

    /// The number of true elements of `mask`, as a size.
    pub fn length(&self, mask: Val<'g>, bound: &Dim) -> Dim {
        self.importer.length(mask, bound)
    }

    pub fn statistics(&self) -> Statistics {
        self.importer.statistics
    }

    pub fn output_count(&self) -> usize {
        self.node.outputs.len()
    }

    pub fn wants_output(&self, at: usize) -> bool {
        self.node.outputs.get(at).is_some_and(|name| !name.is_empty())
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// An input that stays a reference if it is a weight.
    pub fn place(&self, at: usize) -> Option<Val<'g>> {
        self.asked_inputs.borrow_mut().insert(at);
        self.inputs.get(at).copied().flatten()
    }

    pub fn optional(&self, at: usize) -> Option<Val<'g>> {
        self.place(at).map(Val::loaded)
    }

    pub fn input(&self, at: usize) -> Fallible<Val<'g>> {
        self.optional(at).ok_or_else(|| format!("its input {} is missing", at + 1))
    }

    /// The first input.
    pub fn x(&self) -> Fallible<Val<'g>> {
        self.input(0)
    }

    pub fn inputs_from(&self, first: usize) -> Fallible<Vec<Val<'g>>> {
        (first..self.inputs.len()).map(|at| self.input(at)).collect()
    }

    pub fn known(&self, at: usize) -> Option<KnownTensor> {
        self.importer.folder.known(self.optional(at)?)
    }

    fn require_known<T>(&self, at: usize, convert: impl FnOnce(KnownTensor) -> Option<T>) -> Fallible<T> {
        self.input(at)?;
        let name = &self.node.inputs[at];
        let complaint =
            || format!("its input `{name}` must be known before the model runs, but depends on data");
        self.known(at).and_then(convert).ok_or_else(complaint)
    }

    /// The elements of an input that may depend on the sizes of the model's inputs, but not on data.
    pub fn sizes(&self, at: usize) -> Fallible<Vec<Dim>> {
        self.require_known(at, |known| known.sizes())
    }

    pub fn size(&self, at: usize) -> Fallible<Dim> {
        only(self.sizes(at)?, at)
    }

    /// The elements of a constant input.
    pub fn integers(&self, at: usize) -> Fallible<Vec<i64>> {
        self.require_known(at, |known| known.sizes()?.iter().map(Dim::known).collect())
    }

    pub fn integer(&self, at: usize) -> Fallible<i64> {
        only(self.integers(at)?, at)
    }

    pub fn numbers(&self, at: usize) -> Fallible<Vec<f64>> {
        self.require_known(at, |known| Some(known.numbers()?.to_f64()))
    }

    pub fn number(&self, at: usize) -> Fallible<f64> {
        only(self.numbers(at)?, at)
    }

    /// `read(at)`, if the node has that input.
    pub fn given<T>(&self, at: usize, read: fn(&Self, usize) -> Fallible<T>) -> Fallible<Option<T>> {
        self.place(at).map(|_| read(self, at)).transpose()
    }

    /// Sizes that are an attribute in old opsets and an input in new ones.
    pub fn sizes_from(&self, name: &'static str, at: usize) -> Fallible<Option<Vec<Dim>>> {
        let attribute = self.ints(name).map(|values| values.iter().map(Dim::from).collect());
        Ok(self.given(at, Self::sizes)?.or(attribute))
    }

    /// The `axes` attribute of old opsets, or the input that took its place.
    pub fn axes(&self, at: usize) -> Fallible<Option<Vec<i64>>> {
        Ok(self.given(at, Self::integers)?.or(self.ints("axes").map(Vec::from)))
    }

    fn attribute(&self, name: &'static str, kind: AttributeKind) -> Option<&'a proto::Attribute> {
        self.asked_attributes.borrow_mut().push(name);
        let (_, attribute) = self.attributes.iter().find(|(given, _)| *given == name)?;
        if attribute.kind != kind as i32 {
            self.b.fail(format!("its attribute `{name}` must have the type {kind:?}"));
        }
        Some(attribute)
    }

    /// Accepts attributes that cannot change the result here.
    pub fn ignore(&self, names: &[&'static str]) {
        self.asked_attributes.borrow_mut().extend(names);
    }

    pub fn int(&self, name: &'static str) -> Option<i64> {
        self.attribute(name, AttributeKind::Int).map(|attribute| attribute.int)
    }

    pub fn required_int(&self, name: &'static str) -> Fallible<i64> {
        self.int(name).ok_or_else(|| missing(name))
    }

    pub fn flag(&self, name: &'static str, default: bool) -> bool {
        self.int(name).map_or(default, |value| value != 0)
    }

    pub fn axis(&self, default: i64) -> i64 {
        self.int("axis").unwrap_or(default)
    }

    pub fn dtype(&self, name: &'static str) -> Fallible<Option<DType>> {
        self.int(name).map(dtype_of_code).transpose()
    }

    /// An attribute that names any element type, or is 0 for none.
    pub fn element(&self, name: &'static str) -> Fallible<Option<(DType, Option<Narrow>)>> {
        self.int(name).filter(|&code| code != 0).map(element_of_code).transpose()
    }

    pub fn ints(&self, name: &'static str) -> Option<&'a [i64]> {
        self.attribute(name, AttributeKind::Ints).map(|attribute| &attribute.ints[..])
    }

    pub fn float(&self, name: &'static str) -> Option<f64> {
        self.attribute(name, AttributeKind::Float).map(|attribute| attribute.float.into())
    }

    pub fn real(&self, name: &'static str, default: f64) -> f64 {
        self.float(name).unwrap_or(default)
    }

    pub fn floats(&self, name: &'static str) -> Option<&'a [f32]> {
        self.attribute(name, AttributeKind::Floats).map(|attribute| &attribute.floats[..])
    }

    pub fn text(&self, name: &'static str, default: &'a str) -> &'a str {
        self.attribute(name, AttributeKind::String).map_or(default, |attribute| utf8(&attribute.text))
    }

    pub fn texts(&self, name: &'static str) -> Option<Vec<&'a str>> {
        self.attribute(name, AttributeKind::Strings)
            .map(|attribute| attribute.texts.iter().map(|text| utf8(text)).collect())
    }

    pub fn tensor(&self, name: &'static str) -> Fallible<Option<(Val<'g>, Option<Narrow>)>> {
        let stored =
            self.attribute(name, AttributeKind::Tensor).and_then(|attribute| attribute.tensor.as_ref());
        stored
            .map(|stored| Ok((self.b.constant(stored.value(self.importer.path)?), stored.narrow())))
            .transpose()
    }

    pub fn subgraph(&self, name: &'static str) -> Fallible<&'a proto::Graph> {
        self.attribute(name, AttributeKind::Graph)
            .and_then(|attribute| attribute.graph.as_ref())
            .ok_or_else(|| missing(name))
    }

    /// Builds a subgraph as the body of a branch or a loop. A fault is left with the builder.
    pub fn build(&self, graph: &'a proto::Graph, arguments: &[Val<'g>]) -> Vec<Val<'g>> {
        let outputs = self.inline(graph, arguments).into_iter().map(|y| self.importer.after_lengths(y));
        let outputs: Vec<_> = outputs.collect();
        if let Some(ty) = outputs.iter().find_map(|&output| self.importer.narrow(output)) {
            self.b.fail(format!("a subgraph's output of type {ty} is not supported"));
        }
        outputs
    }

    /// Builds a subgraph in place.
    pub fn inline(&self, graph: &'a proto::Graph, arguments: &[Val<'g>]) -> Vec<Val<'g>> {
        if graph.inputs.len() != arguments.len() {
            self.b.fail(format!("its subgraph must take {} inputs", arguments.len()));
        }
        let scope = NameScope {
            values: graph
                .inputs
                .iter()
                .map(|input| input.name.as_str())
                .zip(arguments.iter().copied())
                .collect(),
            outer: Some(self.scope),
            opset: self.opset,
            attributes: self.scope.attributes.clone(),
            callers: self.scope.callers.clone(),
            parameters: self.scope.parameters,
        };
        let outputs = self.importer.graph(graph, scope);
        let outputs = outputs.unwrap_or_else(|why| vec![self.b.fail(why); graph.outputs.len()]);
        outputs.into_iter().map(|output| self.tagged(output.loaded(), self.importer.narrow(output))).collect()
    }
}

fn utf8(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or("\u{fffd}")
}

pub fn missing(name: &str) -> String {
    format!("its attribute `{name}` is missing")
}

/// The complaint about an attribute's value.
pub fn unsupported(name: &str, value: &str) -> String {
    format!("`{name}` cannot be `{value}`")
}

fn only<T>(mut values: Vec<T>, at: usize) -> Fallible<T> {
    values
        .pop()
        .filter(|_| values.is_empty())
        .ok_or_else(|| format!("its input {} must be one number", at + 1))
}
