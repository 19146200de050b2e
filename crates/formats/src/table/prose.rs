//! Tables whose cells are sentences. Any mark may be a part of a cell there, so the first row alone sets
//! the form, and rows are taken for titles only above a header that is known by its names.

use csv::ReaderBuilder;

use super::layout::TableRow;
use super::number::is_number;
use crate::error::{Fallible, ensure};

/// The delimiter of a table with one column.
const NONE: u8 = 0;
/// How many rows decide the delimiter, and whether a column holds numbers.
const SAMPLE: usize = 200;
const MAX_TITLES: usize = 10;

/// How to tell a header from a first row that is all words too.
#[derive(Clone, Copy)]
pub struct Heading<'a> {
    /// A row with one of these cells is a header.
    pub names: &'a [String],
    /// Whether the columns are asked for by number, as only those without a header are.
    pub is_numbered: bool,
}

impl Heading<'_> {
    fn is_in(self, row: &TableRow) -> bool {
        row.cells.iter().any(|cell| self.names.iter().any(|name| super::folded(name) == super::folded(cell)))
    }

    /// The rows from the header on, if those above it are all narrower.
    fn without_titles(self, mut rows: Vec<TableRow>) -> Vec<TableRow> {
        let header = rows.iter().take(MAX_TITLES + 1).position(|row| self.is_in(row)).unwrap_or(0);
        if rows[..header].iter().all(|title| title.extent().len() < rows[header].extent().len()) {
            rows.drain(..header);
        }
        rows
    }
}

fn rows(text: &str, delimiter: u8, has_quotes: bool) -> impl Iterator<Item = TableRow> {
    let mut builder = ReaderBuilder::new();
    let builder = builder.has_headers(false).flexible(true).trim(csv::Trim::All).quoting(has_quotes);
    let records = builder.delimiter(delimiter).from_reader(text.as_bytes()).into_records().flatten();
    records.filter(|cells| cells.iter().any(|cell| !cell.is_empty())).map(move |cells| {
        let (offset, line) = cells.position().map_or((0, 1), |at| (at.byte() as usize, at.line() as usize));
        TableRow { line: line + text.bytes().skip(offset).take_while(|&byte| byte == b'\n').count(), cells }
    })
}

/// The line of the first cell that opens a quotation and does not end with it. A reader that let this
/// pass would take the rows up to the next quotation mark for a part of that cell.
fn open_quotation(text: &str, delimiter: u8) -> Option<usize> {
    let (bytes, mut at) = (text.as_bytes(), 0);
    let is_end = |at: usize| bytes.get(at).is_none_or(|&byte| byte == delimiter || byte == b'\n');
    while at < bytes.len() {
        let start = at;
        while bytes.get(at) == Some(&b'"') {
            at = bytes[at + 1..]
                .iter()
                .position(|&byte| byte == b'"')
                .map_or(usize::MAX, |length| at + length + 2);
        }
        if at == usize::MAX || at > start && !is_end(at) {
            return Some(1 + bytes[..start].iter().filter(|&&byte| byte == b'\n').count());
        }
        at = (at..).find(|&at| is_end(at))? + 1;
    }
    None
}

/// The delimiter, the header if there is one, and the other rows.
pub fn split(
    text: &str,
    extension: &str,
    heading: Heading<'_>,
) -> Fallible<(u8, Vec<String>, Vec<TableRow>)> {
    let divides = |&delimiter: &u8| {
        let sample = heading.without_titles(rows(text, delimiter, true).take(SAMPLE).collect());
        let widths: Vec<_> = sample.iter().map(|row| row.cells.len()).collect();
        widths.first().is_some_and(|first| {
            *first > 1 && 2 * widths.iter().filter(|width| *width == first).count() > widths.len()
        })
    };
    // Excel lets a first line name the delimiter. A blank line in its place keeps the numbers of the others.
    let (text, delimiter) = match (text.strip_prefix("sep=").map(str::as_bytes), extension) {
        (Some(&[delimiter, b'\n', ..]), _) => (&text["sep=,".len()..], delimiter),
        (_, "tsv") => (text, b'\t'),
        (_, "txt") => (text, Some(b'\t').filter(divides).unwrap_or(NONE)),
        _ => (text, b"\t;|,".iter().copied().find(divides).unwrap_or(NONE)),
    };
    let is_plain = delimiter == NONE && extension == "txt";
    let unclosed = open_quotation(text, delimiter);
    // Only a table with tabs, or with one column, can do without quoting.
    if let Some(line) = unclosed.filter(|_| !matches!(delimiter, b'\t' | NONE)) {
        return Err(format!(
            "row {line} has a cell that starts with a quotation mark, and does not end with one"
        ));
    }
    let mut rows = heading.without_titles(rows(text, delimiter, unclosed.is_none() && !is_plain).collect());
    let (first, below) = rows.split_first().ok_or("the table is empty")?;
    let width = first.cells.len();
    if let Some(row) = below.iter().find(|row| row.cells.len() < width || row.extent().end > width) {
        return Err(format!(
            "row {} has {} cells, but the table has {width} columns",
            row.line,
            row.cells.len()
        ));
    }
    let sample = &below[..below.len().min(SAMPLE)];
    let is_numeric =
        |&column: &usize| 2 * sample.iter().filter(|row| is_number(row.cell(column))).count() > sample.len();
    let is_named = heading.is_in(first);
    let has_header = match (0..width).filter(is_numeric).map(|column| !is_number(first.cell(column))).max() {
        _ if is_plain => false,
        Some(has_word) => has_word,
        None => {
            ensure!(
                is_named || heading.is_numbered,
                "row {} could be a header or data: give the column of text to --features, by its name or, if \
                 there is no header, by its number",
                first.line
            );
            is_named
        }
    };
    let header =
        if has_header { rows.remove(0).cells.iter().map(String::from).collect() } else { Vec::new() };
    ensure!(!rows.is_empty(), "the table has a header, but no rows");
    Ok((delimiter, header, rows))
}
