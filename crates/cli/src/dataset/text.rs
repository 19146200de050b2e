//! Examples from a column of text, or from a pair of them.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anfora::{DType, Error, IGNORED_LABEL, Model, Port, Tensor};
use anfora_formats::table::DataTable;
use serde::{Deserialize, Serialize};

use super::tokenizer::{Encoding, Tokenizer};
use super::{Column, ColumnSource, Dataset, Reading, abridged};
use crate::fault;

const USUAL_LENGTH: usize = 512;

/// All that it takes to make the same tokens again.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tokenizing {
    max_length: Option<usize>,
    /// The text of a `tokenizer.json`.
    tokenizer: String,
}

pub struct Encoder {
    pub settings: Tokenizing,
    tokenizer: Tokenizer,
}

impl Encoder {
    /// The one that the options name, or else the `earlier` one, if there is any.
    pub fn new(reading: &Reading, earlier: Option<&Tokenizing>) -> Result<Option<Self>, Error> {
        let (place, mut settings) = match (&reading.tokenizer, earlier) {
            (Some(path), _) => {
                let text = fs::read_to_string(path)
                    .map_err(|why| fault(path.display(), format!("cannot read it: {why}")))?;
                let max_length = earlier.and_then(|earlier| earlier.max_length);
                (path.display().to_string(), Tokenizing { max_length, tokenizer: text })
            }
            (None, Some(earlier)) => ("the model's tokenizer".into(), earlier.clone()),
            (None, None) if reading.max_length.is_some() => {
                return Err(Error::Usage("--max-length needs a --tokenizer".into()));
            }
            (None, None) => return Ok(None),
        };
        settings.max_length = reading.max_length.map(usize::from).or(settings.max_length);
        let tokenizer = Tokenizer::parse(settings.tokenizer.trim_start_matches('\u{feff}'));
        let tokenizer = tokenizer.map_err(|why| fault(place, why))?;
        Ok(Some(Self { settings, tokenizer }))
    }

    /// Whether a model with this many outputs for each token scores the next one.
    pub fn is_scored_by(&self, outputs: usize) -> bool {
        outputs >= self.tokenizer.vocabulary()
    }
}

/// What an input of the model, or the target, holds for each token.
#[derive(Clone, Copy, PartialEq)]
pub enum TokenField {
    Id,
    Mask,
    Segment,
    Position,
    NextId,
}

impl TokenField {
    fn of(port: &Port, is_alone: bool) -> Option<Self> {
        let has = |word: &str| port.name.contains(word);
        (port.ty.rank() == 2).then_some(())?;
        Some(match () {
            () if has("mask") => Self::Mask,
            () if has("type") || has("segment") => Self::Segment,
            () if has("position") => Self::Position,
            () if (is_alone || has("ids") || has("tokens")) && port.ty.dtype.is_integer() => Self::Id,
            () => return None,
        })
    }
}

pub struct Tokens {
    /// For each column, the text of each row.
    pub texts: Vec<Vec<String>>,
    encodings: Vec<Encoding>,
    padding: u32,
    /// The model's length, if it takes no other.
    length: Option<usize>,
}

impl Tokens {
    pub fn length(&self, row: usize) -> usize {
        self.encodings[row].ids.len()
    }

    /// Padded at the end to the longest of these rows.
    pub fn batch(&self, part: TokenField, rows: &[usize]) -> Result<Tensor, Error> {
        let length = self.length.or(rows.iter().map(|&row| self.length(row)).max()).unwrap_or(1).max(1);
        let element = |at: usize| {
            let (encoding, position) = (&self.encodings[rows[at / length]], at % length);
            let id = |position: usize| encoding.ids.get(position).copied().map(i64::from);
            match part {
                TokenField::Id => id(position).unwrap_or(self.padding.into()),
                TokenField::Mask => id(position).is_some().into(),
                TokenField::Segment => encoding.segments.get(position).map_or(0, |&own| own.into()),
                TokenField::Position => position as i64,
                TokenField::NextId => id(position + 1).unwrap_or(IGNORED_LABEL),
            }
        };
        Ok(Tensor::from_fn(DType::I64, &[rows.len(), length], |at| element(at).into())?)
    }
}

/// Those of these columns that are the text, if that is one column or plainly a pair.
pub fn text_columns(table: &DataTable, columns: &[usize]) -> Option<Vec<usize>> {
    let words: Vec<_> = columns.iter().copied().filter(|&column| table.holds_words(column)).collect();
    let has_sentences = |&column: &usize| {
        2 * table.cells(column).filter(|cell| cell.contains(' ')).count() > table.cells(column).count()
    };
    (words.len() == 1 || words.len() == 2 && words.iter().all(has_sentences)).then_some(words)
}

impl Dataset {
    /// Adds a column for each of the model's inputs, and with `predicts_next` one for the next tokens.
    pub(super) fn add_tokens(
        &mut self,
        texts: Vec<Vec<String>>,
        encoder: &Encoder,
        ports: &[Port],
        predicts_next: bool,
    ) -> Result<(), Error> {
        let parts =
            ports.iter().map(|port| TokenField::of(port, ports.len() == 1)).collect::<Option<Vec<_>>>();
        let Some(parts) =
            parts.filter(|parts| parts.iter().filter(|&&part| part == TokenField::Id).count() == 1)
        else {
            let names: Vec<_> = ports.iter().map(|port| format!("{}: {}", port.name, port.ty)).collect();
            let made = "input_ids, attention_mask, token_type_ids and position_ids, each [batch, length]";
            return Err(Error::Usage(format!(
                "a tokenizer makes {made}, but the model takes {}",
                abridged(&names)
            )));
        };
        let length = ports.iter().find_map(|port| port.ty.shape[1].size());
        let (tokenizer, asked) = (&encoder.tokenizer, encoder.settings.max_length);
        let limit = asked.or(length).or(tokenizer.max_length()).unwrap_or(USUAL_LENGTH);
        let limit = limit.min(length.unwrap_or(usize::MAX));
        if !(1..=2).contains(&texts.len()) {
            return Err(Error::Usage("with text, --features takes one column or a pair".into()));
        }
        let (mut encodings, mut cut) = (Vec::new(), 0);
        for row in 0..self.len() {
            let (first, second) = (&texts[0][row], texts.get(1).map(|column| column[row].as_str()));
            let encode = |limit: Option<usize>| {
                tokenizer.encode(first, second, limit).map_err(|why| fault(self.place_of_row(row), why))
            };
            let whole = encode(None)?;
            cut += usize::from(whole.ids.len() > limit);
            let encoding = if whole.ids.len() > limit { encode(Some(limit))? } else { whole };
            if encoding.ids.len() > limit {
                return Err(Error::Usage(format!(
                    "a length of {limit} has no room for the tokenizer's special tokens"
                )));
            }
            encodings.push(encoding);
        }
        if cut > 0 {
            self.notes.push(format!(
                "note: {cut} of {} rows are cut to {limit} tokens; see --max-length",
                self.len()
            ));
        }
        let tokens = Arc::new(Tokens { texts, encodings, padding: tokenizer.padding(), length });
        let typed = parts.into_iter().zip(ports.iter().map(|port| port.ty.dtype));
        for (part, dtype) in typed.chain(predicts_next.then_some((TokenField::NextId, DType::I64))) {
            self.columns.push(Column {
                source: ColumnSource::Tokens(tokens.clone(), part),
                shape: vec![self.len(), limit],
                dtype,
            });
        }
        self.layout.text = Some(encoder.settings.clone());
        Ok(())
    }

    pub fn tokens(&self) -> Option<&Tokens> {
        if let ColumnSource::Tokens(tokens, _) = &self.columns.first()?.source { Some(tokens) } else { None }
    }

    pub fn predicts_next_token(&self) -> bool {
        self.columns
            .last()
            .is_some_and(|column| matches!(column.source, ColumnSource::Tokens(_, TokenField::NextId)))
    }

    /// The example that makes a batch the longest.
    pub fn longest(&self) -> Option<usize> {
        self.tokens()
            .and_then(|tokens| (0..self.len()).max_by_key(|&example| tokens.length(self.rows[example])))
    }

    /// Refuses a model that sees the tokens which it is to predict, as a masked language model does.
    pub fn require_causal(&self, model: &Model, path: &Path) -> Result<(), Error> {
        let (Some(tokens), Some(example)) = (self.tokens(), self.longest()) else { return Ok(()) };
        let (mut batch, ports) = (self.batch(&[example])?, model.inputs());
        let last = tokens.length(self.rows[example]).saturating_sub(1);
        let (Some(at), 1..) = (
            ports.iter().position(|port| TokenField::of(port, ports.len() == 1) == Some(TokenField::Id)),
            last,
        ) else {
            return Err(fault(self.path.display(), "no row has a second token to predict"));
        };
        batch.truncate(ports.len());
        let before = model.predict(&batch, None)?.swap_remove(0);
        let ids = batch[at].clone();
        let other = |position: usize| {
            if position == last { i64::from(ids.get(last).as_i64() == 0).into() } else { ids.get(position) }
        };
        batch[at] = Tensor::from_fn(ids.dtype(), ids.shape(), other)?;
        let after = model.predict(&batch, None)?.swap_remove(0);
        let earlier = last * before.shape().last().unwrap_or(&0);
        let moves = |(a, b): (anfora::Scalar, anfora::Scalar)| {
            (a.as_f64() - b.as_f64()).abs() > 1e-5 * (1.0 + a.as_f64().abs())
        };
        if before.scalars().zip(after.scalars()).take(earlier).any(moves) {
            let why =
                "it looks at later tokens, so it cannot learn to predict them: give --target and --new-head";
            return Err(fault(path.display(), why));
        }
        Ok(())
    }
}
