//! The text form, `.anf`. Printing a module and parsing the result gives the same module.

mod elaborate;
mod lexer;
mod parser;
mod print;
pub mod syntax;

pub use elaborate::{attribute, parse};
pub use lexer::Source;
pub use parser::Parser;
pub use print::Printed;

/// `text` between two `quote`s, with backslashes where it needs them.
pub(crate) fn escaped(text: &str, quote: char) -> String {
    let inner = text.replace('\\', "\\\\").replace('\n', "\\n").replace(quote, &format!("\\{quote}"));
    format!("{quote}{inner}{quote}")
}

/// A name as it is written: between backticks, unless it is a plain word with no other meaning.
pub(crate) fn quoted(name: &str) -> String {
    let is_word = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name
            .split('.')
            .all(|part| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'));
    if is_word && !parser::is_reserved(name) { name.into() } else { escaped(name, '`') }
}
