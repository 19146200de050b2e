//! Tables: CSV and TSV as spreadsheets and people save them, and JSON Lines.
//!
//! A row is named by its line in the file, and no cell is ever given a value that it does not state.

mod layout;
mod lines;
mod number;
mod prose;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anfora_core::{DType, Tensor, require_room};
use layout::TableRow;
use number::{Notation, is_missing, is_number};
pub use prose::Heading;
use unicode_normalization::UnicodeNormalization;

use crate::{FormatError, file};

/// What is left of a name when its letter case, and the way that its accents are encoded, do not count.
pub fn folded(name: &str) -> String {
    if name.is_ascii() { name.to_ascii_lowercase() } else { name.to_lowercase().nfc().collect() }
}

pub struct DataTable {
    path: PathBuf,
    /// Empty if the file has no header.
    header: Vec<String>,
    /// The positions in a row that are columns of data.
    columns: Range<usize>,
    rows: Vec<TableRow>,
    notation: Notation,
    is_well_encoded: bool,
    /// The columns under their folded names.
    named: BTreeMap<String, Vec<usize>>,
}

impl DataTable {
    pub fn read(path: &Path) -> Result<Self, FormatError> {
        Self::read_as(path, None)
    }

    /// Reads a table that has sentences in it, or a `.txt` file with one on each line.
    pub fn read_prose(path: &Path, heading: Heading<'_>) -> Result<Self, FormatError> {
        Self::read_as(path, Some(heading))
    }

    fn read_as(path: &Path, prose: Option<Heading<'_>>) -> Result<Self, FormatError> {
        let bytes = file::read(path)?;
        let at_file = |why: String| FormatError::new(path, why);
        require_room(layout::bytes_needed(&bytes), "the table").map_err(at_file)?;
        let (text, _, has_faults) = encoding_rs::UTF_8.decode(&bytes);
        if text.contains('\0') {
            return Err(at_file("it is not text: save it as CSV in UTF-8".into()));
        }
        let (text, extension) = (text.replace("\r\n", "\n").replace('\r', "\n"), file::extension(path));
        let (delimiter, (header, columns, rows)) = match (extension.as_str(), prose) {
            ("jsonl" | "ndjson", _) => {
                let (header, rows) = lines::split(&text).map_err(at_file)?;
                let columns = 0..header.len();
                (b',', (header, columns, rows))
            }
            (_, Some(heading)) => {
                let (delimiter, header, rows) = prose::split(&text, &extension, heading).map_err(at_file)?;
                let has_row_names = header.first().is_some_and(|name| matches!(&**name, "" | "Unnamed: 0"));
                let columns = usize::from(has_row_names)..if header.is_empty() {
                    rows[0].cells.len()
                } else {
                    header.len()
                };
                (delimiter, (header, columns, rows))
            }
            (_, None) => {
                let (delimiter, rows) = layout::split(&text).map_err(at_file)?;
                (delimiter, layout::arrange(rows).map_err(at_file)?)
            }
        };
        let notation = Notation::of(delimiter, rows.iter().flat_map(|row| &row.cells));
        let mut table = Self {
            path: path.into(),
            header,
            columns,
            rows,
            notation,
            is_well_encoded: !has_faults,
            named: BTreeMap::new(),
        };
        for column in table.columns() {
            table.named.entry(folded(&table.name(column))).or_default().push(column);
        }
        Ok(table)
    }

    /// The columns that hold data, as the other methods number them.
    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// A column's header, or its number from 1 in a table without one.
    pub fn name(&self, column: usize) -> String {
        self.header
            .get(column)
            .filter(|name| !name.is_empty())
            .cloned()
            .unwrap_or_else(|| (column + 1).to_string())
    }

    pub fn has_header(&self) -> bool {
        !self.header.is_empty()
    }

    /// The line of the file, from 1, on which each row starts.
    pub fn lines(&self) -> Vec<usize> {
        self.rows.iter().map(|row| row.line).collect()
    }

    /// The column of this name. Letter case counts only where it tells two columns apart.
    pub fn find(&self, name: &str) -> Result<usize, FormatError> {
        let alike = self.named.get(&folded(name.trim())).cloned().unwrap_or_default();
        let exact: Vec<_> =
            alike.iter().copied().filter(|&column| self.name(column) == name.trim()).collect();
        let complaint = match if exact.is_empty() { alike } else { exact }[..] {
            [column] => return Ok(column),
            [first, second, ..] => {
                format!("columns {} and {} are both called `{name}`", first + 1, second + 1)
            }
            [] if self.has_header() => {
                let names = |columns: Range<usize>| columns.map(|column| self.name(column));
                let Range { start, end } = self.columns;
                let names: Vec<_> = match self.columns.len() {
                    ..=10 => names(start..end).collect(),
                    _ => names(start..start + 5).chain(["...".into()]).chain(names(end - 4..end)).collect(),
                };
                format!("there is no column `{name}`; the columns are {}", names.join(", "))
            }
            [] => format!(
                "there is no column `{name}`: the table has no header, so give a number from 1 to {}",
                self.columns.end
            ),
        };
        Err(FormatError::new(&self.path, complaint))
    }

    /// These columns as a matrix. An integer type takes only whole numbers.
    pub fn numbers(&self, columns: &[usize], dtype: DType) -> Result<Tensor, FormatError> {
        self.matrix(columns, dtype, |cell| self.notation.read(cell, dtype))
    }

    /// The different names in a column, sorted, unless it is a column of numbers. Letter case does not count.
    pub fn class_names(&self, column: usize) -> Option<Vec<String>> {
        let cells = || self.rows.iter().map(|row| row.cell(column)).filter(|cell| !is_missing(cell));
        if 2 * cells().filter(|cell| is_number(cell)).count() >= cells().count() {
            return None;
        }
        let names: BTreeMap<_, _> = cells().rev().map(|cell| (folded(cell), cell.to_owned())).collect();
        Some(names.into_values().collect())
    }

    /// Whether a column holds more words than numbers, judged by its first cells.
    pub fn holds_words(&self, column: usize) -> bool {
        let cells = || self.cells(column).filter(|cell| !is_missing(cell)).take(200);
        2 * cells().filter(|cell| is_number(cell)).count() < cells().count()
    }

    /// A column's cells as they are.
    pub fn cells(&self, column: usize) -> impl Iterator<Item = &str> {
        self.rows.iter().map(move |row| row.cell(column))
    }

    /// A column's cells, if each holds some text.
    pub fn texts(&self, column: usize) -> Result<Vec<String>, FormatError> {
        let text = |row: &TableRow| match row.cell(column) {
            cell if cell.trim().is_empty() => Err(self.fault(row, column, "the cell is empty")),
            cell if !self.is_well_encoded && cell.contains(char::REPLACEMENT_CHARACTER) => {
                Err(self.fault(row, column, "the text is not UTF-8: save the file in that encoding"))
            }
            cell => Ok(cell.to_owned()),
        };
        self.rows.iter().map(text).collect()
    }

    /// Whether no cell of a column is a number.
    pub fn lacks_numbers(&self, column: usize) -> bool {
        !self.rows.iter().any(|row| is_number(row.cell(column)))
    }

    /// The position in `classes` of each name in a column, as a matrix of one column.
    pub fn labels(&self, column: usize, classes: &[String]) -> Result<Tensor, FormatError> {
        let positions: BTreeMap<_, _> = classes.iter().map(|name| folded(name)).zip(0_i64..).collect();
        self.matrix(&[column], DType::I64, |cell| match positions.get(&folded(cell)) {
            _ if cell.contains(char::REPLACEMENT_CHARACTER) => {
                Err("is not UTF-8: save the file in that encoding")
            }
            _ if cell.eq_ignore_ascii_case(&self.name(column)) && self.has_header() => {
                Err("repeats the header")
            }
            Some(&position) => Ok(position.into()),
            None => Err("is not one of the classes of the training data"),
        })
    }

    fn matrix(
        &self,
        columns: &[usize],
        dtype: DType,
        read: impl Fn(&str) -> Result<anfora_core::Scalar, &'static str>,
    ) -> Result<Tensor, FormatError> {
        let mut matrix = Tensor::zeros(dtype, &[self.rows.len(), columns.len()])
            .map_err(|why| FormatError::new(&self.path, why))?;
        let cells = self.rows.iter().flat_map(|row| columns.iter().map(move |&column| (row, column)));
        for ((row, column), element) in cells.zip(matrix.bytes_mut().chunks_exact_mut(dtype.size())) {
            let value = match row.cell(column) {
                "" => Err("the cell is empty".into()),
                cell if is_missing(cell) => Err(format!("`{cell}` is a missing value")),
                cell => read(cell).map_err(|why| format!("`{cell}` {why}")),
            };
            value.map_err(|why: String| self.fault(row, column, why))?.write(dtype, element);
        }
        Ok(matrix)
    }

    fn fault(&self, row: &TableRow, column: usize, why: impl Display) -> FormatError {
        let name = self.header.get(column).map(|name| format!(" (`{name}`)")).unwrap_or_default();
        let place = format!("{}, row {}, column {}{name}", self.path.display(), row.line, column + 1);
        FormatError { place, message: why.to_string() }
    }
}
