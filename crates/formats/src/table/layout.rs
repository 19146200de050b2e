//! Finds a table's delimiter, title rows, header and columns.

use std::ops::Range;

use csv::{ReaderBuilder, StringRecord, Trim};

use super::number::{is_missing, is_number};
use crate::error::{Fallible, ensure};

/// How many rows decide the delimiter and the width.
const SAMPLE: usize = 200;

pub struct TableRow {
    pub line: usize,
    pub cells: StringRecord,
}

impl TableRow {
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).unwrap_or("")
    }

    /// The columns from the first cell that holds something to the last.
    pub fn extent(&self) -> Range<usize> {
        let filled = || (0..self.cells.len()).filter(|&column| !self.cell(column).is_empty());
        filled().next().unwrap_or(0)..filled().next_back().map_or(0, |last| last + 1)
    }
}

/// The rows that are not blank. `text` starts on line `first_line`.
fn rows(text: &str, first_line: usize, delimiter: u8) -> impl Iterator<Item = TableRow> {
    let mut builder = ReaderBuilder::new();
    let reader = builder.has_headers(false).flexible(true).trim(Trim::All).delimiter(delimiter);
    // Valid text in memory gives no errors.
    let rows = reader.from_reader(text.as_bytes()).into_records().flatten().map(move |mut cells| {
        let (offset, line) = cells.position().map_or((0, 1), |at| (at.byte() as usize, at.line() as usize));
        let blank_lines = text.bytes().skip(offset).take_while(|&byte| byte == b'\n').count();
        // After a space, the parser takes quotes for text.
        if cells.as_slice().contains('"') {
            cells = cells.iter().map(unquoted).collect();
        }
        if delimiter == b' ' {
            cells = cells.iter().filter(|cell| !cell.is_empty()).collect();
        }
        TableRow { line: first_line + line - 1 + blank_lines, cells }
    });
    rows.filter(|row| !row.extent().is_empty())
}

fn unquoted(cell: &str) -> &str {
    cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell).trim()
}

/// About the most memory that splitting a file takes: copies of its text, and the bounds of cells and rows.
pub fn bytes_needed(file: &[u8]) -> usize {
    let cost = |byte: &u8| match byte {
        b'\n' | b'\r' => 256,
        b'\t' | b';' | b'|' | b',' | b' ' => 20,
        _ => 4,
    };
    file.iter().map(cost).sum()
}

/// The delimiter, and the rows that it gives.
pub fn split(text: &str) -> Fallible<(u8, Vec<TableRow>)> {
    // Excel lets a first line name the delimiter.
    if let Some(&[delimiter, b'\n', ..]) = text.strip_prefix("sep=").map(str::as_bytes) {
        return Ok((delimiter, rows(&text["sep=,\n".len()..], 2, delimiter).collect()));
    }
    // The comma comes late, because it may be the decimal mark of a table with another delimiter.
    let divides_most_rows = |&delimiter: &u8| {
        let divided: Vec<_> = rows(text, 1, delimiter).take(SAMPLE).map(|row| row.cells.len() > 1).collect();
        let lower_half = &divided[divided.len() / 2..];
        2 * lower_half.iter().filter(|&&is_divided| is_divided).count() > lower_half.len()
    };
    let delimiter = b"\t;|, ".iter().copied().find(divides_most_rows).unwrap_or(b',');
    Ok((delimiter, rows(text, 1, delimiter).collect()))
}

fn median(values: impl Iterator<Item = usize>) -> usize {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    values.get(values.len() / 2).copied().unwrap_or(0)
}

fn is_word(cell: &str) -> bool {
    !is_number(cell) && !is_missing(cell)
}

/// Whether a row's numbers are 0, 1, 2 and so on, as in the header that pandas gives unnamed columns.
fn counts_columns(row: &TableRow) -> bool {
    let numbers: Vec<_> = row.cells.iter().filter(|cell| is_number(cell)).collect();
    numbers.len() > 1 && numbers.iter().enumerate().all(|(at, cell)| *cell == at.to_string())
}

/// What an ordinary row looks like, judged from rows that lie below any heading.
struct RowSurvey {
    columns: Range<usize>,
    /// The columns that mostly hold numbers.
    numeric: Vec<usize>,
}

impl RowSurvey {
    fn of(rows: &[TableRow]) -> Self {
        let sample = &rows[rows.len().min(SAMPLE) / 2..rows.len().min(SAMPLE)];
        let extents = || sample.iter().map(TableRow::extent);
        let columns =
            median(extents().map(|extent| extent.start))..median(extents().map(|extent| extent.end));
        let numbers = |column: usize| sample.iter().filter(|row| is_number(row.cell(column))).count();
        Self {
            numeric: columns.clone().filter(|&column| 2 * numbers(column) >= sample.len()).collect(),
            columns,
        }
    }

    /// How many of a row's cells in the numeric columns pass `test`.
    fn count(&self, row: &TableRow, test: fn(&str) -> bool) -> usize {
        self.numeric.iter().filter(|&&column| test(row.cell(column))).count()
    }

    /// A title or a note is much narrower than the table, and starts with a word where data could not.
    fn is_title(&self, row: &TableRow) -> bool {
        let (extent, width) = (row.extent(), self.columns.len());
        extent.end < self.columns.end
            && extent.len() < width
            && extent.len() <= (width / 2).max(2)
            && is_word(row.cell(extent.start))
            && (self.count(row, is_number) == 0 || self.numeric.contains(&extent.start))
    }

    /// A header has words above the numbers, or counts the columns and has a word that no row `below` has.
    fn is_header(&self, row: &TableRow, below: &[TableRow]) -> bool {
        let is_name = |column: usize| {
            is_word(row.cell(column)) && below.iter().all(|other| other.cell(column) != row.cell(column))
        };
        self.numeric.is_empty()
            || self.count(row, is_word) >= self.count(row, is_number).max(1)
            || counts_columns(row) && self.columns.clone().any(is_name)
    }

    /// Where the table starts: at a header that names every column, or else below the titles.
    fn start(&self, rows: &[TableRow]) -> usize {
        let is_heading = |&at: &usize| self.is_title(&rows[at]) || self.is_header(&rows[at], &rows[at + 1..]);
        let is_full =
            |&at: &usize| self.columns.clone().skip(1).all(|column| !rows[at].cell(column).is_empty());
        let header = (0..rows.len()).take_while(is_heading).find(is_full);
        header.or_else(|| rows.iter().position(|row| !self.is_title(row))).unwrap_or(0)
    }
}

/// The header, if there is one; the columns of data; and the rows of data.
pub fn arrange(mut rows: Vec<TableRow>) -> Fallible<(Vec<String>, Range<usize>, Vec<TableRow>)> {
    ensure!(!rows.is_empty(), "the table is empty");
    let survey = RowSurvey::of(&rows);
    rows.drain(..survey.start(&rows));
    let (mut header, mut columns) = (Vec::new(), survey.columns.clone());
    if survey.is_header(&rows[0], &rows[1..]) {
        let row = rows.remove(0);
        header.extend(row.cells.iter().map(|name| name.trim_start_matches("# ").to_owned()));
        columns = columns.start.min(row.extent().start)..row.extent().end;
        // pandas and R write the rows' own names first, under an empty header.
        columns.start += usize::from(matches!(row.cell(columns.start), "" | "Unnamed: 0"));
    } else {
        ensure!(
            !counts_columns(&rows[0]) || columns.len() < 4,
            "row {} counts 0, 1, 2 and so on, and could be a header or data: give the columns names",
            rows[0].line
        );
        columns.start = rows.iter().map(|row| row.extent().start).min().unwrap_or(0);
    }
    ensure!(!rows.is_empty(), "the table has a header, but no rows");
    for row in &rows {
        let (line, width) = (row.line, columns.end);
        let cells = row.extent().end.max(row.cells.len().min(width));
        ensure!(cells == width, "row {line} has {cells} cells, but the table has {width} columns");
    }
    Ok((header, columns, rows))
}
