//! The table of what a trainer trains.

use std::collections::HashSet;

use anfora_ir::Weight;

use super::Trainer;

/// Beyond this many rows, names that differ only in their numbers share one.
const MAX_ROWS: usize = 24;

struct SummaryRow {
    name: String,
    /// The type, if all the row's weights have the same.
    ty: Option<String>,
    weights: usize,
    values: usize,
    fate: &'static str,
}

impl Trainer {
    /// A table of the model's weights, with what a step does to each, and the totals.
    pub fn summary(&self) -> String {
        let module = &self.model.definition.module;
        let chosen: HashSet<_> = self.method.parts.iter().flat_map(|part| &part.weights).collect();
        let fate = |weight: Weight| match (chosen.contains(&weight), self.written.contains(&weight)) {
            (true, _) if self.trained.contains(&weight) => "trained",
            (_, true) => "updated by the model",
            (true, _) => "no gradient",
            _ if self.model.definition.additions.doubtful.contains(&weight) => {
                "frozen: it may be a constant, so it stays fixed unless --train matches it"
            }
            _ => "frozen",
        };
        let (mut rows, mut totals) = (Vec::<SummaryRow>::new(), [0; 2]);
        for (weight, data) in module.weights.iter().filter(|(_, data)| !crate::files::is_internal(&data.name))
        {
            let (values, fate, ty) =
                (data.ty.count().size().unwrap_or(0), fate(weight), Some(data.ty.to_string()));
            totals = [totals[0] + values * usize::from(fate == "trained"), totals[1] + values];
            let is_crowded = module.weights.len() > MAX_ROWS;
            let joined = |row: &SummaryRow| {
                common_name(&row.name, &data.name).filter(|_| is_crowded && row.fate == fate)
            };
            match rows.iter_mut().find_map(|row| Some((joined(row)?, row))) {
                Some((name, row)) => {
                    let ty = ty.filter(|ty| row.ty.as_ref() == Some(ty));
                    *row =
                        SummaryRow { name, ty, weights: row.weights + 1, values: row.values + values, fate };
                }
                None => rows.push(SummaryRow { name: data.name.clone(), ty, weights: 1, values, fate }),
            }
        }
        let cells = |row: SummaryRow| {
            let ty = match (row.weights, row.ty) {
                (1, Some(ty)) => ty,
                (count, Some(ty)) => format!("{count} x {ty}"),
                (count, None) => format!("{count} weights"),
            };
            [row.name, ty, grouped(row.values), row.fate.into()]
        };
        let heading = ["weight", "type", "values", ""].map(String::from);
        let lines: Vec<_> = [heading].into_iter().chain(rows.into_iter().map(cells)).collect();
        let [first, second, third] =
            [0, 1, 2].map(|at| lines.iter().map(|line| line[at].chars().count()).max().unwrap_or(0));
        let line = |[name, ty, values, fate]: &[String; 4]| {
            format!("{name:first$}  {ty:second$}  {values:>third$}  {fate}").trim_end().to_owned() + "\n"
        };
        let [trained, all] = totals.map(grouped);
        let total = if self.method.parts.is_empty() {
            format!("{all} values")
        } else {
            format!("{trained} of {all} values are trained")
        };
        lines.iter().map(line).collect::<String>() + &total
    }
}

/// The two names with `*` for each number in which they differ, if they differ in nothing else.
fn common_name(a: &str, b: &str) -> Option<String> {
    let is_number = |byte: &u8| byte.is_ascii_digit() || *byte == b'*';
    let [a, b] =
        [a, b].map(|name| name.as_bytes().chunk_by(|a, b| is_number(a) == is_number(b)).collect::<Vec<_>>());
    let piece = |(a, b): (&&[u8], &&[u8])| match a == b {
        true => Some(String::from_utf8_lossy(a).into_owned()),
        false => (is_number(&a[0]) && is_number(&b[0])).then(|| "*".into()),
    };
    (a.len() == b.len()).then(|| a.iter().zip(&b).map(piece).collect())?
}

/// With commas between the thousands.
fn grouped(number: usize) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}
