//! Recursive descent from tokens to [`syntax`](super::syntax).

use std::ops::Range;

use super::elaborate::dimension;
use super::lexer::{Source, Token};
use super::syntax::{Binding, BlockSyntax, Expr, ExprKind, FunctionSyntax, Item, Statement};
use crate::{DType, Error, Initializer, Scalar, Tensor, TensorType, Type, WeightData};

/// Deeper expressions are refused, before they overflow the stack.
const MAX_NESTING: usize = 200;

/// From the loosest to the tightest. `>` and `>=` swap their operands.
const INFIX: [&[(&str, &str)]; 6] = [
    &[("|", "or")],
    &[("^", "xor")],
    &[("&", "and")],
    &[("==", "eq"), ("!=", "ne"), ("<", "lt"), ("<=", "le"), (">", "lt"), (">=", "le")],
    &[("+", "add"), ("-", "sub")],
    &[("*", "mul"), ("/", "div"), ("%", "rem"), ("@", "matmul")],
];

pub(super) fn is_reserved(word: &str) -> bool {
    matches!(word, "fn" | "true" | "false" | "none" | "inf" | "nan") || DType::from_name(word).is_some()
}

type Parsed<T> = Result<T, Error>;

pub struct Parser<'s> {
    source: &'s Source<'s>,
    tokens: Vec<(Token, Range<usize>)>,
    next: usize,
    depth: usize,
}

impl<'s> Parser<'s> {
    pub fn new(source: &'s Source<'s>) -> Parsed<Self> {
        Ok(Self { source, tokens: source.tokens()?, next: 0, depth: 0 })
    }

    pub fn is_done(&self) -> bool {
        self.peek(0).0 == Token::End
    }

    /// The offset of the next token.
    pub fn position(&self) -> usize {
        self.tokens[self.next].1.start
    }

    fn peek(&self, ahead: usize) -> (Token, &'s str) {
        let (token, span) = &self.tokens[(self.next + ahead).min(self.tokens.len() - 1)];
        (*token, &self.source.text[span.clone()])
    }

    fn advance(&mut self) -> &'s str {
        let text = self.peek(0).1;
        self.next += usize::from(!self.is_done());
        text
    }

    pub fn unexpected<T>(&self, expected: &str) -> Parsed<T> {
        let found =
            if self.is_done() { "the end of the file".into() } else { format!("`{}`", self.peek(0).1) };
        Err(self.source.error(self.position(), format!("expected {expected}, found {found}")))
    }

    /// Takes the next token if it is this word or symbol.
    pub fn eat(&mut self, text: &str) -> bool {
        self.peek(0).1 == text && !self.advance().is_empty()
    }

    pub fn expect(&mut self, text: &str) -> Parsed<()> {
        if self.eat(text) { Ok(()) } else { self.unexpected(&format!("`{text}`")) }
    }

    fn is_name(&self, ahead: usize) -> bool {
        let (token, text) = self.peek(ahead);
        token == Token::QuotedName || token == Token::Word && !is_reserved(text)
    }

    pub fn name(&mut self) -> Parsed<String> {
        match self.peek(0).0 {
            Token::QuotedName => Ok(unescape(self.advance())),
            _ if self.is_name(0) => Ok(self.advance().into()),
            _ => self.unexpected("a name"),
        }
    }

    /// Items between commas, up to and including `close`.
    pub fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") && self.peek(0).1 != close {
                return self.unexpected(&format!("`,` or `{close}`"));
            }
        }
        Ok(items)
    }

    /// Counts one more level of nesting, until the enclosing [`nested`](Self::nested) ends.
    fn deepen(&mut self) -> Parsed<()> {
        self.depth += 1;
        if self.depth > MAX_NESTING {
            return Err(self
                .source
                .error(self.position(), format!("this nests more than {MAX_NESTING} deep")));
        }
        Ok(())
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        let depth = self.depth;
        self.deepen()?;
        let parsed = parse(self);
        self.depth = depth;
        parsed
    }

    pub fn item(&mut self) -> Parsed<Item> {
        let at = self.position();
        if self.eat("fn") {
            let name = self.name()?;
            return self.function(at, name).map(Item::Function);
        }
        let trainable = self.eat("weight");
        if !trainable && !self.eat("frozen") {
            return self.unexpected("`fn`, `weight` or `frozen`");
        }
        let name = self.name()?;
        self.expect(":")?;
        let ty = self.tensor_type()?;
        if ty.sizes().is_none() || trainable && !ty.dtype.is_float() {
            return Err(self
                .source
                .error(at, "a weight needs fixed sizes, and unless it is frozen a float type"));
        }
        let initial = if self.eat("=") { self.initializer(&ty)? } else { Initializer::External };
        self.expect(";")?;
        Ok(Item::Weight(at, WeightData { name, ty, trainable, initial }))
    }

    fn initializer(&mut self, ty: &TensorType) -> Parsed<Initializer> {
        if self.peek(0).1 == "{" {
            return self.elements(ty).map(Initializer::Value);
        }
        let is_uniform = self.eat("uniform");
        if !is_uniform && !self.eat("normal") {
            return self.number().map(Initializer::Fill);
        }
        self.expect("(")?;
        let first = self.number()?.as_f64();
        self.expect(",")?;
        let second = self.number()?.as_f64();
        self.expect(")")?;
        Ok(if is_uniform {
            Initializer::Uniform { low: first, high: second }
        } else {
            Initializer::Normal { mean: first, deviation: second }
        })
    }

    fn elements(&mut self, ty: &TensorType) -> Parsed<Tensor> {
        let at = self.position();
        self.expect("{")?;
        let elements = self.list("}", Self::number)?;
        let fail = |why: String| self.source.error(at, why);
        if let Some(misfit) = elements.iter().find(|&&x| !ty.dtype.is_float() && x.cast(ty.dtype) != x) {
            return Err(fail(format!("{misfit} is not a value of type {}", ty.dtype)));
        }
        let shape = ty.sizes().filter(|_| ty.count() == elements.len() as i64);
        let shape = shape.ok_or_else(|| fail(format!("{ty} does not have {} elements", elements.len())))?;
        Tensor::from_fn(ty.dtype, &shape, |at| elements[at]).map_err(|why| fail(why.to_string()))
    }

    fn number(&mut self) -> Parsed<Scalar> {
        let sign = if self.eat("-") { "-" } else { "" };
        let (token, digits) = self.peek(0);
        let text = format!("{sign}{digits}");
        let number = match digits {
            "true" | "false" => text.parse::<bool>().ok().map(Scalar::from),
            _ if token == Token::Number && !digits.contains(['.', 'e', 'E']) => {
                text.parse().ok().map(Scalar::Int)
            }
            _ if token == Token::Number || matches!(digits, "inf" | "nan") => {
                text.parse().ok().map(Scalar::Float)
            }
            _ => None,
        };
        let number = number.map_or_else(|| self.unexpected("a number that fits in 64 bits"), Ok)?;
        self.advance();
        Ok(number)
    }

    fn tensor_type(&mut self) -> Parsed<TensorType> {
        let at = self.position();
        let Some(dtype) = DType::from_name(self.peek(0).1) else { return self.unexpected("a type") };
        self.advance();
        let shape = if self.eat("[") {
            self.list("]", |parser| dimension(parser.source, &parser.expr()?))?
        } else {
            Vec::new()
        };
        let ty = TensorType::new(dtype, shape);
        ty.validate().map_err(|why| self.source.error(at, why))?;
        Ok(ty)
    }

    pub fn ty(&mut self) -> Parsed<Type> {
        Ok(match () {
            () if self.eat("(") => Type::tuple(self.nested(|parser| parser.list(")", Self::ty))?),
            () if self.eat("weight") => Type::Weight(self.tensor_type()?),
            () if self.eat("state") => Type::State,
            () if self.eat("_") || self.eat("fn") => Type::Unknown,
            () => self.tensor_type()?.into(),
        })
    }

    /// A name, and its type if one follows.
    pub fn typed_name(&mut self) -> Parsed<(String, Type)> {
        Ok((self.name()?, if self.eat(":") { self.ty()? } else { Type::Unknown }))
    }

    fn function(&mut self, at: usize, name: String) -> Parsed<FunctionSyntax> {
        self.expect("(")?;
        let (mut defaults, mut variadic, mut keywords) = (Vec::new(), None, None);
        let parameters = self.list(")", |parser| {
            if keywords.is_some() {
                return parser.unexpected("`)` after the `**` parameter");
            }
            if parser.eat("*") {
                let name = parser.expect("*").and_then(|()| parser.name())?;
                return Ok((keywords.insert(name).clone(), Type::Unknown));
            }
            let (name, ty) = parser.typed_name()?;
            if variadic.is_none() && parser.eat("...") {
                variadic = Some(name.clone());
            } else if parser.eat("=") {
                defaults.push((name.clone(), parser.expr()?));
            }
            Ok((name, ty))
        })?;
        let result_names = if self.eat("->") {
            self.expect("(").and_then(|()| self.list(")", Self::name))?
        } else {
            Vec::new()
        };
        Ok(FunctionSyntax {
            at,
            name,
            parameters,
            defaults,
            variadic,
            keywords,
            result_names,
            body: self.block()?,
        })
    }

    fn block(&mut self) -> Parsed<BlockSyntax> {
        self.expect("{")?;
        let block = self.statements()?;
        if self.eat("}") { Ok(block) } else { self.unexpected("`;` or `}`") }
    }

    /// Statements, and then an expression with no semicolon.
    pub fn statements(&mut self) -> Parsed<BlockSyntax> {
        let mut statements = Vec::new();
        loop {
            let target = self.target()?;
            let value = self.expr()?;
            if matches!(target, Binding::Nothing) && self.peek(0).1 != ";" {
                return Ok(BlockSyntax { statements, result: Box::new(value) });
            }
            self.expect(";")?;
            statements.push(Statement { target, value });
        }
    }

    fn target(&mut self) -> Parsed<Binding> {
        let names_end = (1..).find(|&ahead| !self.is_name(ahead) && self.peek(ahead).1 != ",").unwrap_or(1);
        let target = if self.is_name(0) && matches!(self.peek(1).1, "=" | ":") {
            self.typed_name().map(|(name, ty)| Binding::Name(name, ty))?
        } else if self.peek(names_end).1 == ")" && self.peek(names_end + 1).1 == "=" && self.eat("(") {
            Binding::Items(self.list(")", Self::name)?)
        } else {
            return Ok(Binding::Nothing);
        };
        self.expect("=")?;
        Ok(target)
    }

    pub fn expr(&mut self) -> Parsed<Expr> {
        self.infix(0)
    }

    /// An expression with no infix symbol looser than `loosest`.
    fn infix(&mut self, loosest: usize) -> Parsed<Expr> {
        self.nested(|parser| {
            let mut left = parser.prefix()?;
            let find = |symbol: &str| {
                (loosest..INFIX.len())
                    .find_map(|level| Some((level, INFIX[level].iter().find(|entry| entry.0 == symbol)?.1)))
            };
            while let Some((level, operator)) = find(parser.peek(0).1) {
                let (at, swaps) = (parser.position(), parser.advance().starts_with('>'));
                parser.deepen()?;
                let right = parser.infix(level + 1)?;
                left = Expr {
                    at,
                    kind: ExprKind::Operator(
                        operator,
                        if swaps { vec![right, left] } else { vec![left, right] },
                    ),
                };
            }
            Ok(left)
        })
    }

    fn prefix(&mut self) -> Parsed<Expr> {
        let at = self.position();
        let operator = match self.peek(0).1 {
            "-" if self.peek(1).0 != Token::Number && self.peek(1).1 != "inf" => "neg",
            "!" => "not",
            _ => return self.postfix(),
        };
        self.advance();
        Ok(Expr { at, kind: ExprKind::Operator(operator, vec![self.nested(Self::prefix)?]) })
    }

    fn postfix(&mut self) -> Parsed<Expr> {
        let at = self.position();
        let mut expr = Expr { at, kind: self.atom()? };
        loop {
            let kind = if self.eat("(") {
                let (mut arguments, mut named) = (Vec::new(), Vec::new());
                self.list(")", |parser| {
                    if parser.is_name(0) && parser.peek(1).1 == "=" {
                        let name = parser.name()?;
                        parser.advance();
                        named.push((name, parser.expr()?));
                    } else {
                        arguments.push(parser.argument()?);
                    }
                    Ok(())
                })?;
                ExprKind::Call { callee: Box::new(expr), arguments, named }
            } else if self.eat("[") {
                let Ok(index) = self.peek(0).1.parse() else {
                    return self.unexpected("the position of a tuple's item");
                };
                self.advance();
                self.expect("]")?;
                ExprKind::Item(Box::new(expr), index)
            } else {
                return Ok(expr);
            };
            self.deepen()?;
            expr = Expr { at, kind };
        }
    }

    fn argument(&mut self) -> Parsed<Expr> {
        let at = self.position();
        if self.eat("...") {
            return Ok(Expr { at, kind: ExprKind::Rest });
        }
        let expr = self.expr()?;
        Ok(if self.eat("...") { Expr { at, kind: ExprKind::Spread(Box::new(expr)) } } else { expr })
    }

    fn atom(&mut self) -> Parsed<ExprKind> {
        let (at, (token, text)) = (self.position(), self.peek(0));
        Ok(match token {
            _ if self.is_name(0) => ExprKind::Name(self.name()?),
            _ if token == Token::Number || matches!(text, "-" | "inf" | "nan") => {
                ExprKind::Number(self.number()?)
            }
            _ if self.eat("true") || self.eat("false") => ExprKind::Bool(text == "true"),
            _ if self.eat("none") => ExprKind::None,
            _ if self.eat("fn") => ExprKind::Closure(self.function(at, "closure".into())?),
            _ if self.eat("[") => ExprKind::List(self.list("]", Self::expr)?),
            _ if self.eat("(") => {
                let mut items = self.list(")", Self::expr)?;
                let is_group =
                    items.len() == 1 && &self.source.text[self.tokens[self.next - 2].1.clone()] != ",";
                items.pop_if(|_| is_group).map_or(ExprKind::Tuple(items), |only| only.kind)
            }
            Token::Text => ExprKind::Text(unescape(self.advance())),
            Token::Word => match self.tensor_type()? {
                ty if ty.rank() == 0 && self.peek(0).1 != "{" => ExprKind::DType(ty.dtype),
                ty => ExprKind::Constant(self.elements(&ty)?),
            },
            _ => return self.unexpected("an expression"),
        })
    }
}

fn unescape(quoted: &str) -> String {
    let mut chars = quoted[1..quoted.len() - 1].chars();
    std::iter::from_fn(|| match chars.next()? {
        '\\' => chars.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped }),
        plain => Some(plain),
    })
    .collect()
}
