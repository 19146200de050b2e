//! Numbers with a decimal point or a decimal comma, and perhaps their digits in groups of three.

use anfora_core::{DType, Scalar};

pub fn is_missing(cell: &str) -> bool {
    ["", "?", "na", "n/a", "#n/a", "nan", "null"].iter().any(|marker| cell.eq_ignore_ascii_case(marker))
}

/// Whether a cell is a number in any notation.
pub fn is_number(cell: &str) -> bool {
    ['.', ','].into_iter().any(|mark| parse(cell, mark).is_some())
}

fn parse(cell: &str, mark: char) -> Option<Scalar> {
    if let Ok(whole) = cell.parse() {
        return Some(Scalar::Int(whole));
    }
    if let Some(truth) = ["false", "true"].iter().position(|word| cell.eq_ignore_ascii_case(word)) {
        return Some(Scalar::Int(truth as i64));
    }
    let finite = |text: &str| {
        text.parse().ok().filter(|_| text.contains(|c: char| c.is_ascii_digit())).map(Scalar::Float)
    };
    if let Some(plain) = (mark == '.').then(|| finite(cell)).flatten() {
        return Some(plain);
    }
    let cell = cell.replace('\u{2212}', "-");
    let (whole, fraction) =
        cell.split_once(mark).map_or((&*cell, String::new()), |(whole, rest)| (whole, format!(".{rest}")));
    let groups: Vec<_> = whole.split([',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}']).collect();
    let leading = groups[0].trim_start_matches(['+', '-']);
    let is_grouped = (1..=3).contains(&leading.len())
        && !leading.starts_with('0')
        && groups[1..]
            .iter()
            .all(|group| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit()));
    (groups.len() == 1 || is_grouped).then(|| finite(&(groups.concat() + &fraction)))?
}

/// The decimal mark of a table, unless nothing in it tells.
#[derive(Clone, Copy)]
pub struct Notation {
    mark: Option<char>,
    /// The mark that tables with this delimiter usually have.
    usual: char,
}

impl Notation {
    pub fn of<'a>(delimiter: u8, cells: impl Iterator<Item = &'a str>) -> Self {
        let mut marked = cells.filter(|cell| cell.contains(['.', ',']));
        let mark = marked.find_map(|cell| match (parse(cell, '.'), parse(cell, ',')) {
            (Some(_), None) => Some('.'),
            (None, Some(_)) => Some(','),
            _ => None,
        });
        Self { mark, usual: if delimiter == b';' { ',' } else { '.' } }
    }

    /// A cell's value, or the end of a sentence that starts with the cell.
    pub fn read(self, cell: &str, dtype: DType) -> Result<Scalar, &'static str> {
        let mark = self.mark.unwrap_or(self.usual);
        let value = match parse(cell, mark) {
            Some(_) if self.mark.is_none() && cell.contains(if mark == '.' { ',' } else { '.' }) => {
                return Err("could be a fraction or a number of thousands: save it without digit grouping");
            }
            Some(value) => value,
            None if is_number(cell) => return Err("has another decimal mark than the numbers before it"),
            None => return Err("is not a number"),
        };
        let stored = value.cast(dtype).as_f64();
        match dtype.is_float() {
            true if !stored.is_finite() => Err("is too large"),
            false if value.as_f64().fract() != 0.0 => Err("is not a whole number"),
            false if stored != value.as_f64() => Err("is too large"),
            _ => Ok(value),
        }
    }
}
