//! A file as it was written, before names are resolved. Positions are offsets into the source.

use crate::{DType, Scalar, Tensor, Type, WeightData};

#[derive(Clone, Debug)]
pub enum Item {
    Weight(usize, WeightData),
    Function(FunctionSyntax),
}

#[derive(Clone, Debug)]
pub struct FunctionSyntax {
    pub at: usize,
    pub name: String,
    /// A parameter written without a type has [`Type::Unknown`].
    pub parameters: Vec<(String, Type)>,
    /// The values of the parameters that a call may leave out.
    pub defaults: Vec<(String, Expr)>,
    /// The parameter that takes the remaining arguments.
    pub variadic: Option<String>,
    /// The parameter that takes the named arguments that no other does.
    pub keywords: Option<String>,
    pub result_names: Vec<String>,
    pub body: BlockSyntax,
}

#[derive(Clone, Debug)]
pub struct BlockSyntax {
    pub statements: Vec<Statement>,
    pub result: Box<Expr>,
}

#[derive(Clone, Debug)]
pub struct Statement {
    pub target: Binding,
    pub value: Expr,
}

#[derive(Clone, Debug)]
pub enum Binding {
    /// The statement is there for its effects.
    Nothing,
    /// A name, and the type that it is said to have.
    Name(String, Type),
    /// A name for each item of a tuple.
    Items(Vec<String>),
}

#[derive(Clone, Debug)]
pub struct Expr {
    pub at: usize,
    pub kind: ExprKind,
}

#[derive(Clone, Debug)]
pub enum ExprKind {
    Name(String),
    Number(Scalar),
    Bool(bool),
    None,
    Text(String),
    DType(DType),
    Constant(Tensor),
    List(Vec<Expr>),
    Tuple(Vec<Expr>),
    Item(Box<Expr>, usize),
    /// An infix or prefix symbol, as the operator that it stands for.
    Operator(&'static str, Vec<Expr>),
    Call {
        callee: Box<Expr>,
        arguments: Vec<Expr>,
        named: Vec<(String, Expr)>,
    },
    Closure(FunctionSyntax),
    /// `items...` among the arguments of a call.
    Spread(Box<Expr>),
    /// `...` alone among them: in a rule, the attributes that are not named.
    Rest,
}
