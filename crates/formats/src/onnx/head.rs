//! Spells a head, which is IR, in the operators of the model that it follows.
//!
//! Only primitives and a few activations have a spelling. Any other operator is written as its expansion.

use std::cell::RefCell;
use std::collections::HashSet;

use anfora_ir::{
    Binary, Builder, DType, Dim, Module, Node, Op, Reduction, Tensor, Unary, Val, Weight, post_order,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::edit::Edits;
use super::import::standard_opset;
use super::proto::{self, int};
use crate::element::code_of;
use crate::error::{Fallible, ensure};

/// A function of a model's outputs and inputs, whose parameters have their names.
#[derive(Clone)]
pub struct Head {
    /// Its calls are inlined, and each result has a name.
    pub module: Module,
    /// Those of the module's weights that came with it.
    pub weights: Vec<Weight>,
}

/// The changes that put `heads` after a model, as they are outside training.
pub fn append(model: &proto::Model, heads: &[Head], weights: &[(String, Tensor)]) -> Fallible<Edits> {
    let Some(graph) = model.graph.as_ref().filter(|_| !heads.is_empty()) else { return Ok(Edits::default()) };
    let stored: FxHashSet<_> = graph.initializers.iter().map(|tensor| tensor.name.as_str()).collect();
    let computed: FxHashSet<_> =
        proto::nested(&graph.nodes).iter().flat_map(|node| &node.outputs).map(String::as_str).collect();
    let is_given = |name: &str| stored.contains(name) || graph.inputs.iter().any(|input| input.name == name);
    // A file that was written with a head has it already.
    let is_present =
        |head: &Head| head.weights.first().is_some_and(|&first| stored.contains(&*head.module[first].name));
    let heads = &heads[heads.iter().rposition(is_present).map_or(0, |at| at + 1)..];

    let prefix =
        (0..).map(|at| format!("/head.{at}/")).find(|new| !computed.iter().any(|name| name.starts_with(new)));
    let nodes = Nodes { prefix: prefix.unwrap_or_default(), list: RefCell::default() };
    let (opset, mut edits) = (standard_opset(&model.opsets).unwrap_or_default(), Edits::default());
    let mut results: Vec<(String, String)> = Vec::new();
    for Head { module, weights: own } in heads {
        for name in own.iter().map(|&weight| &module[weight].name) {
            ensure!(
                !is_given(name) && !computed.contains(&**name),
                "the head's weight `{name}` needs another name"
            );
            let value = weights.iter().find(|(known, _)| known == name);
            edits.added.extend(value.map(|(_, value)| proto::Tensor::new(name, value)));
        }
        let b = Builder::new(module.clone());
        let source = |name: &str| {
            results.iter().find(|(port, _)| port == name).map_or(name, |(_, value)| value).to_owned()
        };
        let parameters = module.parameters(module.entry).map(|(name, _)| source(name));
        let names = module[module.entry].parameters.iter().copied().zip(parameters).collect();
        let mut speller =
            Speller { b: &b, nodes: &nodes, opset, parameters: b.parameters(module.entry), names };
        let result = b.val(module[module.entry].result.ok_or("the head has no result")?);
        let outputs = b.within(module.entry, || speller.outputs(result))?;
        let ports = module[module.entry].result_names.iter().zip(outputs);
        edits.outputs.clear();
        results = ports
            .map(|(name, (value, spelled))| {
                let dims = value.shape().iter().map(dimension).collect::<Vec<_>>();
                edits.outputs.push(proto::ValueInfo::new(name, code_of(value.dtype()), dims.into_iter()));
                (name.clone(), spelled)
            })
            .collect();
    }
    for (name, _) in &results {
        ensure!(!is_given(name), "the head's output `{name}` needs another name");
        edits
            .renamed
            .extend(computed.contains(&**name).then(|| (name.clone(), format!("{}{name}", nodes.prefix))));
    }
    edits.last = nodes.list.take();
    edits
        .last
        .extend(results.into_iter().map(|(name, value)| proto::Node::new("Identity", vec![value], &name)));
    for node in &mut edits.last {
        node.name = format!("{}{}", nodes.prefix, node.name.trim_start_matches(&nodes.prefix));
        node.inputs.iter_mut().for_each(|input| *input = edits.renamed.get(input).unwrap_or(input).clone());
    }
    Ok(edits)
}

fn dimension(size: &Dim) -> proto::Dimension {
    proto::Dimension {
        value: size.known(),
        name: size.as_symbol().map(|name| name.to_string()).unwrap_or_default(),
    }
}

fn ints(name: &str, values: impl IntoIterator<Item = i64>) -> proto::Attribute {
    proto::Attribute { name: name.into(), ints: values.into_iter().collect(), kind: 7, ..Default::default() }
}

/// The nodes so far. Each method adds some, and gives the name of their result.
struct Nodes {
    prefix: String,
    list: RefCell<Vec<proto::Node>>,
}

impl Nodes {
    fn with(&self, op_type: &str, inputs: &[&str], attributes: Vec<proto::Attribute>) -> String {
        let output = format!("{}{op_type}_{}", self.prefix, self.list.borrow().len());
        let inputs = inputs.iter().map(|&input| input.into()).collect();
        self.list.borrow_mut().push(proto::Node { attributes, ..proto::Node::new(op_type, inputs, &output) });
        output
    }

    fn add(&self, op_type: &str, inputs: &[&str]) -> String {
        self.with(op_type, inputs, Vec::new())
    }

    fn constant(&self, value: &Tensor) -> String {
        let tensor = Some(proto::Tensor::new("", value));
        self.with(
            "Constant",
            &[],
            vec![proto::Attribute { name: "value".into(), tensor, kind: 4, ..Default::default() }],
        )
    }

    fn vector(&self, values: &[i64]) -> String {
        Tensor::new(&[values.len()], values).map(|vector| self.constant(&vector)).unwrap_or_default()
    }

    fn cast(&self, x: &str, to: DType) -> String {
        self.with("Cast", &[x], vec![int("to", code_of(to))])
    }

    /// A function of [`Dim::evaluate`]. Before opset 12, `Min` and `Max` take no integers.
    fn of_integers(&self, function: &str, a: &str, b: &str) -> String {
        match function {
            "add" => self.add("Add", &[a, b]),
            "mul" => self.add("Mul", &[a, b]),
            "div" => self.add("Div", &[&self.add("Sub", &[a, &self.add("Mod", &[a, b])]), b]),
            "min" => self.add("Where", &[&self.add("Less", &[a, b]), a, b]),
            _ => self.add("Where", &[&self.add("Less", &[a, b]), b, a]),
        }
    }
}

struct Speller<'g> {
    b: &'g Builder,
    nodes: &'g Nodes,
    opset: i64,
    parameters: Vec<Val<'g>>,
    names: FxHashMap<Node, String>,
}

impl<'g> Speller<'g> {
    fn outputs(&mut self, result: Val<'g>) -> Fallible<Vec<(Val<'g>, String)>> {
        // Operands come first, so only expansions recurse. A head's writes to weights are not exported.
        let (b, mut seen) = (self.b, HashSet::new());
        let operands = |node: Node| {
            let data = b.val(node).data();
            let count =
                if matches!(data.op, Op::Depend(_) | Op::Dropout(_) | Op::Load(_)) { 1 } else { usize::MAX };
            data.inputs.iter().copied().take(count).collect::<Vec<_>>().into_iter()
        };
        for node in post_order([result.node()], |node| seen.insert(node), operands) {
            if b.val(node).ty().as_tensor().is_ok() && !b.val(node).is_weight() {
                self.name(b.val(node))?;
            }
        }
        result.leaves().into_iter().map(|leaf| Ok((leaf, self.name(leaf)?))).collect()
    }

    fn name(&mut self, value: Val<'g>) -> Fallible<String> {
        if let Some(name) = self.names.get(&value.node()) {
            return Ok(name.clone());
        }
        let name = match self.spelled(value)? {
            Some(name) => name,
            None => self.name(self.expanded(value)?)?,
        };
        self.names.insert(value.node(), name.clone());
        Ok(name)
    }

    /// The same value from simpler operators.
    fn expanded(&self, value: Val<'g>) -> Fallible<Val<'g>> {
        let (data, inputs) = (value.data(), value.inputs());
        let simpler = match &data.op {
            Op::Identity(_) | Op::Depend(_) | Op::Dropout(_) | Op::StopGradient(_) | Op::CheckRange(_) => {
                Some(inputs[0])
            }
            Op::CustomGradient(_) | Op::Watch(_) => Some(inputs[0]),
            Op::Get(op) if matches!(inputs[0].data().op, Op::Tuple(_)) => Some(inputs[0].input(op.index)),
            Op::Get(op) => Some(self.expanded(inputs[0])?.get(op.index)),
            Op::Unary(Unary::Log1p) => Some((inputs[0] + 1).log()),
            Op::Unary(Unary::Expm1) => Some(inputs[0].exp() - 1),
            Op::Unary(Unary::Trunc) => Some(inputs[0].abs().floor() * inputs[0].sign()),
            Op::Binary(Binary::Ne) => Some(!inputs[0].equal(inputs[1])),
            Op::Binary(Binary::Le) => Some(inputs[0].less(inputs[1]) | inputs[0].equal(inputs[1])),
            Op::Binary(Binary::Max) => Some(inputs[0].less(inputs[1]).select(inputs[1], inputs[0])),
            Op::Binary(Binary::Min) => Some(inputs[0].less(inputs[1]).select(inputs[0], inputs[1])),
            Op::Assign(_) => None,
            op => self.b.with_origin(data.origin.clone(), || op.expand(self.b, &inputs)),
        };
        let (name, place, opset) = (data.op.name(), &data.origin, self.opset);
        simpler
            .filter(|_| !self.b.has_failed())
            .ok_or_else(|| format!("`{name}` at {place} cannot be written in opset {opset}"))
    }

    /// A vector of sizes, which are computed from those of the head's parameters.
    fn sizes(&self, sizes: &[Dim]) -> Fallible<String> {
        let n = self.nodes;
        if let Some(numbers) = sizes.iter().map(Dim::known).collect::<Option<Vec<_>>>() {
            return Ok(n.vector(&numbers));
        }
        let measured = |size: &Dim| {
            let holds = |x: &Val<'g>| Some((x.node(), x.shape().iter().position(|own| own == size)?));
            let (node, axis) = self.parameters.iter().find_map(holds).filter(|_| size.known().is_none())?;
            Some(n.add("Gather", &[&n.add("Shape", &[&self.names[&node]]), &n.vector(&[axis as i64])]))
        };
        let computed = |size: &Dim| {
            let call = |function: &str, a: String, b: String| n.of_integers(function, &a, &b);
            size.evaluate(&|number| n.vector(&[number]), &|name| measured(&Dim::symbol(name)), &call)
        };
        let each = |size| {
            measured(size).or_else(|| computed(size)).ok_or_else(|| format!("no input has the size {size}"))
        };
        let parts = sizes.iter().map(each).collect::<Fallible<Vec<_>>>()?;
        Ok(n.with("Concat", &parts.iter().map(String::as_str).collect::<Vec<_>>(), vec![int("axis", 0)]))
    }

    /// `0, 1, ..., size - 1`.
    fn range(&self, size: &Dim) -> Fallible<String> {
        let n = self.nodes;
        let [start, step] = [0, 1].map(|number| n.constant(&Tensor::scalar(DType::I64, number)));
        let limit = n.add("Squeeze", &[&self.sizes(std::slice::from_ref(size))?]);
        Ok(n.add("Range", &[&start, &limit, &step]))
    }

    /// Nothing for an operator that this opset has no spelling of.
    fn spelled(&mut self, value: Val<'g>) -> Fallible<Option<String>> {
        let (n, data, inputs, opset) = (self.nodes, value.data(), value.inputs(), self.opset);
        let is = |test: fn(DType) -> bool| inputs.first().is_some_and(|x| test(x.dtype()));
        let is_last = |axis: usize| opset >= 13 || axis + 1 == value.rank();
        let plain = |op_type: &str| (op_type.to_owned(), Vec::new(), Vec::new());
        let with = |op_type: &str, attributes| (op_type.to_owned(), Vec::new(), attributes);
        let sized = |op_type: &str, sizes| (op_type.to_owned(), vec![sizes], Vec::new());
        let steps = |values: &[usize]| values.iter().map(|&step| step as i64).collect::<Vec<_>>();
        let window = |strides: &[usize], dilations: &[usize], pads: &[Dim]| {
            let pads = pads.iter().map(Dim::known).collect::<Option<Vec<_>>>()?;
            let lists = [("strides", steps(strides)), ("dilations", steps(dilations)), ("pads", pads)];
            Some(Vec::from_iter(
                lists.into_iter().filter(|(_, list)| !list.is_empty()).map(|(name, list)| ints(name, list)),
            ))
        };
        // The operator, the inputs that follow the node's own, and the attributes.
        let (op_type, more, attributes) = match &data.op {
            Op::Constant(op) => return Ok(Some(n.constant(&op.value))),
            Op::Literal(op) => return Ok(Some(n.constant(&op.beside(None)))),
            Op::Load(_) => {
                let module = self.b.module();
                return Ok(module.referent(data.inputs[0]).map(|weight| module[weight].name.clone()));
            }
            Op::Dims(op) => return Ok(Some(n.cast(&self.sizes(&op.values)?, op.dtype))),
            Op::Iota(op) if opset >= 11 => return Ok(Some(n.cast(&self.range(&op.size)?, op.dtype))),
            Op::Slice(op) if opset >= 11 => {
                let scaled = n.add("Mul", &[&self.range(&op.size)?, &n.vector(&[op.step])]);
                let positions = n.add("Add", &[&scaled, &self.sizes(std::slice::from_ref(&op.start))?]);
                ("Gather".into(), vec![positions], vec![int("axis", op.axis.0)])
            }
            Op::Gather(op) if op.clamp => {
                let last = self.b.size(inputs[1].dtype(), &(inputs[0].dim(op.axis) - 1));
                return self.name(inputs[0].gather(inputs[1].clamp(0, last), op.axis)).map(Some);
            }
            Op::Gather(op) => with("Gather", vec![int("axis", op.axis.0)]),
            Op::Pad(op) if opset >= 11 => {
                let mut pads = vec![Dim::ZERO; 2 * value.rank()];
                (pads[op.axis.index()], pads[value.rank() + op.axis.index()]) =
                    (op.before.clone(), op.after.clone());
                return Ok(Some(
                    n.add("Pad", &[&self.name(inputs[0])?, &self.sizes(&pads)?, &self.name(inputs[1])?]),
                ));
            }
            Op::Reshape(op) => sized("Reshape", self.sizes(&op.shape)?),
            Op::Broadcast(op) if opset >= 8 => sized("Expand", self.sizes(&op.shape)?),
            Op::Transpose(op) => with("Transpose", vec![ints("perm", op.axes.iter().map(|axis| axis.0))]),
            Op::Concat(op) => with("Concat", vec![int("axis", op.axis.0)]),
            Op::Cast(op) => with("Cast", vec![int("to", code_of(op.to))]),
            Op::Select(_) if opset >= 9 => plain("Where"),
            Op::MatMul(_) => plain("MatMul"),
            Op::Relu(_) if is(DType::is_float) => plain("Relu"),
            Op::Sigmoid(_) => plain("Sigmoid"),
            Op::Softplus(_) => plain("Softplus"),
            Op::Softmax(op) if !op.zero_if_masked && is_last(op.axis.index()) => {
                with("Softmax", vec![int("axis", op.axis.0)])
            }
            Op::LogSoftmax(op) if is_last(op.axis.index()) => {
                with("LogSoftmax", vec![int("axis", op.axis.0)])
            }
            Op::ArgMax(op) => with("ArgMax", vec![int("axis", op.axis.0), int("keepdims", op.keep.into())]),
            Op::CumSum(op) if opset >= 11 => {
                sized("CumSum", n.constant(&Tensor::scalar(DType::I64, op.axis.0)))
            }
            Op::Conv(op) => {
                let Some(window) = window(&op.strides, &op.dilations, &op.pads) else { return Ok(None) };
                with("Conv", [window, vec![int("group", op.groups as i64)]].concat())
            }
            Op::MaxPool(op) if opset >= 10 => {
                let Some(window) = window(&op.strides, &op.dilations, &op.pads) else { return Ok(None) };
                with("MaxPool", [window, vec![ints("kernel_shape", steps(&op.sizes))]].concat())
            }
            Op::SumPool(op) if op.dilations.iter().all(|&dilation| dilation == 1) => {
                let Some(window) = window(&op.strides, &[], &op.pads) else { return Ok(None) };
                let own = vec![ints("kernel_shape", steps(&op.sizes)), int("count_include_pad", 1)];
                let mean = n.with("AveragePool", &[&self.name(inputs[0])?], [window, own].concat());
                let count = Tensor::scalar(value.dtype(), steps(&op.sizes).iter().product::<i64>());
                return Ok(Some(n.add("Mul", &[&mean, &n.constant(&count)])));
            }
            Op::Reduce(op) => {
                let (op_type, as_input_from) = match op.how {
                    Reduction::Sum => ("ReduceSum", 13),
                    Reduction::Product => ("ReduceProd", 18),
                    Reduction::Max => ("ReduceMax", 18),
                    Reduction::Min => ("ReduceMin", 18),
                };
                let axes: Vec<_> =
                    (0..inputs[0].rank()).filter(|&axis| op.reduces(axis)).map(|axis| axis as i64).collect();
                let keep = int("keepdims", op.keep.into());
                match opset >= as_input_from {
                    _ if axes.is_empty() => plain("Identity"),
                    true => (op_type.into(), vec![n.vector(&axes)], vec![keep]),
                    false => with(op_type, vec![keep, ints("axes", axes)]),
                }
            }
            Op::Binary(Binary::Rem) if opset >= 10 => with("Mod", vec![int("fmod", 1)]),
            Op::Binary(Binary::Lt) => plain("Less"),
            Op::Binary(Binary::Eq) if opset >= 11 || is(DType::is_integer) => plain("Equal"),
            Op::Binary(Binary::Max | Binary::Min) if is(DType::is_float) && opset >= 8 => {
                plain(&capitalised(&data.op))
            }
            Op::Unary(Unary::Not) | Op::Binary(Binary::And | Binary::Or | Binary::Xor)
                if is(|dtype| dtype == DType::Bool) =>
            {
                plain(&capitalised(&data.op))
            }
            Op::Unary(Unary::Round) if opset >= 11 => plain("Round"),
            Op::Unary(Unary::Erf) if opset >= 9 => plain("Erf"),
            Op::Unary(Unary::Neg | Unary::Abs | Unary::Floor | Unary::Ceil | Unary::Sqrt)
            | Op::Unary(Unary::Exp | Unary::Log | Unary::Tanh | Unary::Sin | Unary::Cos)
            | Op::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Div | Binary::Pow) => {
                plain(&capitalised(&data.op))
            }
            _ => return Ok(None),
        };
        let names = inputs.into_iter().map(|input| self.name(input)).collect::<Fallible<Vec<_>>>()?;
        Ok(Some(n.with(
            &op_type,
            &names.iter().chain(&more).map(String::as_str).collect::<Vec<_>>(),
            attributes,
        )))
    }
}

fn capitalised(op: &Op) -> String {
    op.name()[..1].to_uppercase() + &op.name()[1..]
}
