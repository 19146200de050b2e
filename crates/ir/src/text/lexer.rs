use std::ops::Range;

use logos::Logos;

use crate::{Error, Origin};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Logos)]
#[logos(skip r"[ \t\r\n\u{feff}]+")]
#[logos(skip(r"//[^\n]*", allow_greedy = true))]
pub(super) enum Token {
    #[regex(r"[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z0-9_]+)*")]
    Word,
    #[regex(r"`([^`\\\n]|\\.)*`")]
    QuotedName,
    #[regex(r#""([^"\\\n]|\\.)*""#)]
    Text,
    #[regex(r"[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")]
    Number,
    #[regex(r"->|=>|==|!=|<=|>=|\.\.\.|[-+*/%@&|^!<>=,;:?(){}\[\]]")]
    Symbol,
    End,
}

/// A named text, which turns offsets into lines and columns.
pub struct Source<'s> {
    name: &'s str,
    pub(super) text: &'s str,
    line_starts: Vec<usize>,
}

impl<'s> Source<'s> {
    pub fn new(name: &'s str, text: &'s str) -> Self {
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Self { name, text, line_starts }
    }

    pub fn origin(&self, offset: usize) -> Origin {
        let line = self.line_starts.partition_point(|&start| start <= offset);
        Origin::new(format!("{}:{line}:{}", self.name, offset - self.line_starts[line - 1] + 1))
    }

    pub fn error(&self, offset: usize, message: impl std::fmt::Display) -> Error {
        Error::new(&self.origin(offset), message)
    }

    pub(super) fn tokens(&self) -> Result<Vec<(Token, Range<usize>)>, Error> {
        // A token's own room, and that of the syntax that it becomes.
        const BYTES_PER_TOKEN: usize = 192;
        crate::require_room(Token::lexer(self.text).count() * BYTES_PER_TOKEN, "reading the text")
            .map_err(|why| self.error(0, why))?;
        let tokens = Token::lexer(self.text).spanned().map(|(token, span)| match token {
            Ok(token) => Ok((token, span)),
            Err(()) => {
                let found =
                    self.text.get(span.start..).and_then(|rest| rest.chars().next()).unwrap_or_default();
                Err(self.error(span.start, format!("unexpected character {found:?}")))
            }
        });
        tokens.chain([Ok((Token::End, self.text.len()..self.text.len()))]).collect()
    }
}
