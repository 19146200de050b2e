//! JSON Lines: an object on each line is a row, and its keys are the columns.

use std::fmt;

use rustc_hash::FxHashMap;
use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::Value;

use super::layout::TableRow;
use crate::error::{Fallible, ensure};

/// Objects with keys of their own would make a table that grows with the square of the file.
const MAX_NEW_KEYS: usize = 256;

/// Reads an object's members in the order of the file.
struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, Value)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

/// The header and the rows. What is null or absent is an empty cell.
pub fn split(text: &str) -> Fallible<(Vec<String>, Vec<TableRow>)> {
    let (mut header, mut columns, mut rows) = (Vec::new(), FxHashMap::default(), Vec::<TableRow>::new());
    for (line, text) in (1..).zip(text.split('\n')).filter(|(_, text)| !text.trim().is_empty()) {
        let mut reader = serde_json::Deserializer::from_str(text);
        let members = reader.deserialize_map(Members).and_then(|members| reader.end().map(|()| members));
        let complaint = |why: serde_json::Error| {
            format!("row {line} is not one JSON object: {}", why.to_string().replace("line 1 ", ""))
        };
        let mut cells = Vec::new();
        for (key, value) in members.map_err(complaint)? {
            let column = *columns.entry(key).or_insert_with_key(|key| {
                header.push(key.clone());
                header.len() - 1
            });
            cells.resize(cells.len().max(column + 1), String::new());
            cells[column] = match value {
                Value::Null => String::new(),
                Value::String(text) => text.trim().into(),
                other => other.to_string(),
            };
        }
        let first = rows.first().map_or(header.len(), |row| row.cells.len());
        ensure!(
            header.len() <= first + MAX_NEW_KEYS,
            "by row {line} it has {MAX_NEW_KEYS} keys that the first row lacks"
        );
        rows.push(TableRow { line, cells: cells.into() });
    }
    ensure!(!header.is_empty(), "the table is empty");
    Ok((header, rows))
}
