//! Finds a table's delimiter, title rows, header and columns.

use std::ops::Range;

use csv::{ReaderBuilder, StringRecord, Trim};

use super::number::{is_missing, is_number};
use crate::error::{Outcome, ensure};

/// How many rows decide the delimiter and the width.
const SAMPLE: usize = 200;

pub struct Row {
    pub line: usize,
    pub cells: StringRecord,
}

impl Row {
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).unwrap_or("")
    }

    /// The columns from the first cell that holds something to the last.
    fn extent(&self) -> Range<usize> {
        let filled = || (0..self.cells.len()).filter(|&column| !self.cell(column).is_empty());
        filled().next().unwrap_or(0)..filled().next_back().map_or(0, |last| last + 1)
    }
}

/// The rows that are not blank. `text` starts on line `first_line`.
fn rows(text: &str, first_line: usize, delimiter: u8) -> impl Iterator<Item = Row> {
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
        Row { line: first_line + line - 1 + blank_lines, cells }
    });
    rows.filter(|row| !row.extent().is_empty())
}

fn unquoted(cell: &str) -> &str {
    cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell).trim()
}

/// The delimiter, and the rows that it gives.
pub fn split(text: &str) -> Outcome<(u8, Vec<Row>)> {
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

/// The header, if there is one; the columns of data; and the rows of data.
pub fn arrange(mut rows: Vec<Row>) -> Outcome<(Vec<String>, Range<usize>, Vec<Row>)> {
    ensure!(!rows.is_empty(), "the table is empty");
    let sample = &rows[rows.len().min(SAMPLE) / 2..rows.len().min(SAMPLE)];
    let usual = median(sample.iter().map(|row| row.extent().start))
        ..median(sample.iter().map(|row| row.extent().end));
    let holds_numbers =
        |&column: &usize| 2 * sample.iter().filter(|row| is_number(row.cell(column))).count() >= sample.len();
    let numeric: Vec<_> = usual.clone().filter(holds_numbers).collect();
    let is_word = |cell: &str| !is_number(cell) && !is_missing(cell);

    // Titles and notes are narrower than the table, and start with a word.
    let is_title = |row: &Row| {
        let extent = row.extent();
        let is_short =
            extent.len() < usual.len() && extent.len() <= (usual.len() / 2).max(2) && extent.end < usual.end;
        let numbers = numeric.iter().filter(|&&column| is_number(row.cell(column))).count();
        is_short && is_word(row.cell(extent.start)) && (numbers == 0 || numeric.contains(&extent.start))
    };
    // A header has words above the numbers, or else the column numbers that pandas writes.
    let counts_columns = |row: &Row| {
        let numbers: Vec<_> = row.cells.iter().filter(|cell| is_number(cell)).collect();
        numbers.len() > 1 && numbers.iter().enumerate().all(|(at, cell)| *cell == at.to_string())
    };
    let is_header = |row: &Row| {
        let words = numeric.iter().filter(|&&column| is_word(row.cell(column))).count();
        let numbers = numeric.iter().filter(|&&column| is_number(row.cell(column))).count();
        numeric.is_empty() || words > 0 && (words >= numbers || counts_columns(row))
    };
    let mut first = rows.iter().position(|row| !is_title(row)).unwrap_or(0);
    // Of several rows of words, the last that names every column is the header.
    let heading =
        rows[first..].iter().take_while(|row| !numeric.is_empty() && (is_title(row) || is_header(row)));
    let is_full = |row: &&Row| usual.clone().skip(1).all(|column| !row.cell(column).is_empty());
    first += heading.take_while(|row| !is_full(row)).count().min(rows.len() - first - 1)
        * usize::from(rows[first..].iter().find(is_full).is_some_and(is_header));
    rows.drain(..first);

    let (mut header, mut columns) = (Vec::new(), usual);
    if is_header(&rows[0]) {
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
        let (line, cells) = (
            row.line,
            if row.extent().end > columns.end { row.extent().end } else { row.cells.len().min(columns.end) },
        );
        ensure!(
            cells == columns.end,
            "row {line} has {cells} cells, but the table has {} columns",
            columns.end
        );
    }
    Ok((header, columns, rows))
}
