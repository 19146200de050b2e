//! Resolves the names of a parsed file and builds its module.

use std::cell::{Cell, RefCell};

use rustc_hash::{FxHashMap, FxHashSet};

use super::syntax::{Binding, BlockSyntax, Expr, ExprKind, FunctionSyntax, Item};
use super::{Parser, Source};
use crate::{Attr, Builder, DType, Dim, Error, Graph, Module, Op, Real, Scalar, Type, Val, Weight, ops};

/// Reads a module. Its entry is the function `main`, or else the last one. `name` is for messages.
pub fn parse(name: &str, text: &str) -> Result<Module, Error> {
    let source = Source::new(name, text);
    let (mut parser, b) = (Parser::new(&source)?, Builder::default());
    let (mut globals, mut functions) = (FxHashMap::default(), Vec::new());
    while !parser.is_done() {
        let (at, name, global) = match parser.item()? {
            Item::Weight(at, weight) => (at, weight.name.clone(), Global::Weight(b.add_weight(weight))),
            Item::Function(function) => {
                let entry = (function.at, function.name.clone(), Global::Function(functions.len()));
                functions.push(function);
                entry
            }
        };
        if globals.insert(name.clone(), global).is_some() {
            return Err(source.error(at, format!("`{name}` is defined twice")));
        }
    }
    let declare = |function: &FunctionSyntax| {
        b.with_origin(source.origin(function.at), || b.declare(&function.name, &parameters(function)))
    };
    let graphs: Vec<_> = functions.iter().map(declare).collect();
    let main = functions.iter().position(|function| function.name == "main").map(|at| graphs[at]);
    b.module_mut().entry =
        main.or(graphs.last().copied()).ok_or_else(|| source.error(0, "there is no function"))?;

    let entry = graphs.iter().position(|&graph| graph == b.module().entry).map(|at| &functions[at]);
    if let Some(entry) = entry.filter(|entry| is_flexible(entry)) {
        return Err(source.error(entry.at, "the entry cannot have default or variadic parameters"));
    }

    let (locals, in_default) = Default::default();
    let elaborator =
        Elaborator { b: &b, source: &source, globals, functions: &functions, graphs, locals, in_default };
    for (function, &graph) in functions.iter().zip(&elaborator.graphs) {
        b.with_origin(source.origin(function.at), || {
            b.define(graph, |arguments| elaborator.function(function, arguments))
        });
        b.module_mut()[graph].result_names.clone_from(&function.result_names);
    }
    let module = b.finish()?;
    module.verify()?;
    Ok(module)
}

fn parameters(function: &FunctionSyntax) -> Vec<(&str, Type)> {
    function.parameters.iter().map(|(name, ty)| (name.as_str(), ty.clone())).collect()
}

fn is_flexible(function: &FunctionSyntax) -> bool {
    function.variadic.is_some() || function.keywords.is_some() || !function.defaults.is_empty()
}

/// The value of an expression that is written as an attribute.
pub fn attribute(source: &Source<'_>, expr: &Expr) -> Result<Attr, Error> {
    Ok(match &expr.kind {
        ExprKind::None => Attr::None,
        ExprKind::Bool(value) => Attr::Bool(*value),
        ExprKind::Number(Scalar::Float(value)) => Attr::Float(Real(*value)),
        ExprKind::DType(dtype) => Attr::DType(*dtype),
        ExprKind::Text(text) => Attr::Text(text.clone()),
        ExprKind::List(items) => {
            Attr::List(items.iter().map(|item| attribute(source, item)).collect::<Result<_, _>>()?)
        }
        _ => Attr::Int(dimension(source, expr)?),
    })
}

pub(super) fn dimension(source: &Source<'_>, expr: &Expr) -> Result<Dim, Error> {
    let (function, operands) = match &expr.kind {
        ExprKind::Number(Scalar::Int(value)) => return Ok(value.into()),
        ExprKind::Name(name) => return Ok(name.as_str().into()),
        ExprKind::Operator(function, operands) => (*function, &operands[..]),
        ExprKind::Call { callee, arguments, named } => match &callee.kind {
            ExprKind::Name(function) if named.is_empty() => (function.as_str(), &arguments[..]),
            _ => ("", &[][..]),
        },
        _ => ("", &[][..]),
    };
    let operands =
        operands.iter().map(|operand| dimension(source, operand)).collect::<Result<Vec<_>, _>>()?;
    let size = match (function, &operands[..]) {
        ("neg", [a]) => a * -1,
        ("add", [a, b]) => a + b,
        ("sub", [a, b]) => a - b,
        ("mul", [a, b]) => a * b,
        ("div", [a, b]) => a / b,
        ("min", [a, b]) => a.minimum(b),
        ("max", [a, b]) => a.maximum(b),
        ("broadcast", [a, b]) => a.broadcast(b),
        _ => return Err(source.error(expr.at, "expected a size")),
    };
    size.validate().map(|()| size).map_err(|why| source.error(expr.at, why))
}

enum Global {
    Weight(Weight),
    /// By its position in the file.
    Function(usize),
}

struct Elaborator<'g> {
    b: &'g Builder,
    source: &'g Source<'g>,
    globals: FxHashMap<String, Global>,
    functions: &'g [FunctionSyntax],
    graphs: Vec<Graph>,
    /// Whether the default of a global function's parameter is being built.
    in_default: Cell<bool>,
    /// The names of each enclosing function, innermost last.
    locals: RefCell<Vec<FxHashMap<String, Val<'g>>>>,
}

impl<'g> Elaborator<'g> {
    fn function(&self, function: &FunctionSyntax, arguments: &[Val<'g>]) -> Val<'g> {
        let mut names = FxHashSet::default();
        if let Some((name, _)) = function.parameters.iter().find(|(name, _)| !names.insert(name)) {
            return self.b.fail(format!("two parameters are called `{name}`"));
        }
        let names = function.parameters.iter().map(|(name, _)| name.clone());
        self.locals.borrow_mut().push(names.zip(arguments.iter().copied()).collect());
        let result = self.block(&function.body);
        self.locals.borrow_mut().pop();
        result
    }

    fn block(&self, block: &BlockSyntax) -> Val<'g> {
        let define = |name: &String, value| {
            self.locals.borrow_mut().last_mut().map(|names| names.insert(name.clone(), value))
        };
        for statement in &block.statements {
            self.b.with_origin(self.source.origin(statement.value.at), || {
                // A name holds the value that a weight has now, not the weight.
                let value = match &statement.value.kind {
                    ExprKind::Name(_) => self.expr(&statement.value).loaded(),
                    _ => self.expr(&statement.value),
                };
                match (&statement.target, value.ty()) {
                    (Binding::Nothing, _) => {}
                    (Binding::Name(name, said), ty) if said.may_equal(&ty) => _ = define(name, value),
                    (Binding::Name(name, said), ty) => {
                        _ = self.b.fail(format!("`{name}` is said to be {said}, but is {ty}"))
                    }
                    (Binding::Items(names), ty) if ty == Type::Unknown || ty.items().len() == names.len() => {
                        names.iter().enumerate().for_each(|(at, name)| _ = define(name, value.get(at)));
                    }
                    (Binding::Items(names), ty) => {
                        _ = self.b.fail(format!("{ty} does not have {} items", names.len()))
                    }
                }
            });
        }
        self.expr(&block.result)
    }

    fn lookup(&self, name: &str) -> Option<Val<'g>> {
        let local = self.locals.borrow().iter().rev().find_map(|names| names.get(name).copied());
        local.or_else(|| match *self.globals.get(name)? {
            Global::Weight(weight) => Some(self.b.weight(weight)),
            Global::Function(at) => Some(self.global_function(at)),
        })
    }

    /// Its defaults are built wherever it is named, but see only global names.
    fn global_function(&self, at: usize) -> Val<'g> {
        let (function, value) = (&self.functions[at], self.b.function(self.graphs[at]));
        if !is_flexible(function) {
            return value;
        }
        if self.in_default.replace(true) {
            return self.b.fail("a default cannot name a function with default or variadic parameters");
        }
        let locals = self.locals.take();
        let wrapped = self.with_signature(function, value);
        self.locals.replace(locals);
        self.in_default.set(false);
        wrapped
    }

    fn with_signature(&self, function: &FunctionSyntax, value: Val<'g>) -> Val<'g> {
        if !is_flexible(function) {
            return value;
        }
        let (defaults, values): (_, Vec<_>) =
            function.defaults.iter().map(|(name, default)| (name.clone(), self.expr(default))).unzip();
        let op = ops::WithSignature { defaults, variadic: function.variadic.clone() };
        let wrapped = self.b.apply(op, &[&[value], &values[..]].concat());
        function.keywords.clone().map_or(wrapped, |parameter| wrapped.apply(ops::WithKeywords { parameter }))
    }

    fn exprs(&self, exprs: &[Expr]) -> Vec<Val<'g>> {
        let values = |expr: &Expr| match &expr.kind {
            ExprKind::Spread(tuple) => match self.expr(tuple) {
                tuple if matches!(tuple.ty(), Type::Tuple(_)) => tuple.items(),
                undecided => vec![undecided.spread()],
            },
            _ => vec![self.expr(expr)],
        };
        exprs.iter().flat_map(values).collect()
    }

    fn call(&self, callee: &Expr, arguments: &[Expr], named: &[(String, Expr)]) -> Val<'g> {
        let (b, function, mut arguments) = (self.b, self.expr(callee), self.exprs(arguments));
        // A sensitivity is the last positional argument, and stays behind the named ones.
        let data = function.data();
        let sensitivity = arguments.pop_if(|last| {
            matches!(&data.op, Op::Grad(grad) if grad.sensitivity) && !matches!(last.data().op, Op::Spread(_))
        });
        arguments.extend(named.iter().map(|(name, value)| self.expr(value).keyword(name)));
        let function = match &data.op {
            Op::Grad(grad) if grad.sensitivity == sensitivity.is_some() => {
                let mut operands = function.inputs();
                if !matches!(operands[0].data().op, Op::UnpackGraph(_)) {
                    operands[0] = b.apply(ops::UnpackGraph {}, &[&operands[..1], &arguments].concat());
                }
                b.apply(grad.clone(), &operands)
            }
            _ => function,
        };
        arguments.extend(sensitivity);
        function.call(&arguments)
    }

    fn expr(&self, expr: &Expr) -> Val<'g> {
        let b = self.b;
        b.with_origin(self.source.origin(expr.at), || match &expr.kind {
            ExprKind::Name(name) => {
                self.lookup(name).unwrap_or_else(|| b.fail(format!("`{name}` is not defined")))
            }
            ExprKind::Number(value) => b.literal(*value),
            ExprKind::Bool(value) => b.scalar(DType::Bool, *value),
            ExprKind::Constant(tensor) => b.constant(tensor.clone()),
            ExprKind::Tuple(items) => b.tuple(&self.exprs(items)),
            ExprKind::Item(tuple, index) => self.expr(tuple).get(*index),
            ExprKind::Operator(name, operands) => self.operator(name, operands, &[]),
            ExprKind::Closure(function) => {
                let body = |arguments: &[Val<'g>]| self.function(function, arguments);
                self.with_signature(function, b.closure(&function.name, &parameters(function), body))
            }
            ExprKind::Call { callee, arguments, named } => match &callee.kind {
                ExprKind::Name(name) if self.means_operator(name) => self.operator(name, arguments, named),
                _ => self.call(callee, arguments, named),
            },
            ExprKind::Spread(_) | ExprKind::Rest => {
                b.fail("`...` must follow a tuple among the arguments of a call")
            }
            ExprKind::None | ExprKind::Text(_) | ExprKind::DType(_) | ExprKind::List(_) => {
                b.fail("this can only be an attribute, written as `name=value`")
            }
        })
    }

    /// A function hides the operator of its name, but a tensor does not.
    fn means_operator(&self, name: &str) -> bool {
        self.lookup(name).is_none_or(|value| Op::exists(name) && !matches!(value.ty(), Type::Function(_)))
    }

    fn operator(&self, name: &str, operands: &[Expr], named: &[(String, Expr)]) -> Val<'g> {
        let attributes =
            named.iter().map(|(name, value)| Ok((name.as_str(), attribute(self.source, value)?)));
        let attributes = attributes.collect::<Result<Vec<_>, Error>>().map_err(|error| error.message);
        match attributes.and_then(|attributes| Op::from_name(name, &attributes)) {
            Ok(op) => self.b.apply(op, &self.exprs(operands)),
            Err(why) => self.b.fail(why),
        }
    }
}
