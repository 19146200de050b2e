//! Examples from a table: some columns are the target, and others form the model's one input, or are its text.

use std::path::Path;

use anfora::{DType, Error, Port};
use anfora_formats::table::{DataTable, Heading};

use super::choice::certain_target;
use super::text::{Encoder, text_columns};
use super::{Column, DataLayout, Dataset, Reading, Wanted, abridged, row_shape};
use crate::fault;

fn names(table: &DataTable, columns: &[usize]) -> Vec<String> {
    columns.iter().map(|&column| table.name(column)).collect()
}

fn find_all(table: &DataTable, names: &[String]) -> Result<Vec<usize>, Error> {
    Ok(names.iter().map(|name| table.find(name)).collect::<Result<_, _>>()?)
}

/// The columns that had these names in another table: by name where both have a header, and else by position.
fn find_again(
    path: &Path,
    table: &DataTable,
    other: &DataLayout,
    names: &[String],
) -> Result<Vec<usize>, Error> {
    let (columns, count) = (table.columns(), other.columns.len());
    let has_same_header = columns.clone().map(|column| table.name(column)).eq(other.columns.iter().cloned());
    if count == 0 || table.has_header() && other.has_header && !has_same_header {
        return find_all(table, names);
    }
    if columns.len() != count {
        let why = format!("it has {} columns and the training table had {count}", columns.len());
        return Err(fault(path.display(), format!("{why}; give both a header, to match them by name")));
    }
    // Columns that share a name are told apart by their order.
    let mut left: Vec<_> = other.columns.iter().zip(columns).collect();
    let mut take = |name| Some(left.remove(left.iter().position(|(known, _)| *known == name)?).1);
    names.iter().map(|name| take(name).map_or_else(|| Ok(table.find(name)?), Ok)).collect()
}

/// A table of text, whose header is known by any name that is asked for, or is usual.
fn read_prose(path: &Path, asked: &[String], known: &DataLayout) -> Result<DataTable, Error> {
    let is_number = |name: &&String| name.parse::<usize>().is_ok();
    let recorded = known.features.iter().chain(&known.target).filter(|_| known.has_header);
    let usual = ["text", "sentence", "label", "target"].map(String::from);
    let names: Vec<_> =
        asked.iter().chain(recorded).filter(|name| !is_number(name)).cloned().chain(usual).collect();
    Ok(DataTable::read_prose(
        path,
        Heading { names: &names, is_numbered: asked.iter().any(|name| is_number(&name)) },
    )?)
}

impl Dataset {
    pub(super) fn from_table(
        path: &Path,
        wanted: Wanted<'_>,
        reading: &Reading,
        left_out: &[String],
    ) -> Result<Self, Error> {
        let known = wanted.like.map_or(&reading.earlier, |like| &like.layout);
        let encoder = Encoder::new(reading, known.text.as_ref())?;
        let (table, port) = match &encoder {
            Some(_) => {
                let asked = [&reading.features, wanted.target.unwrap_or_default(), left_out].concat();
                (read_prose(path, &asked, known)?, None)
            }
            None => {
                let port = only_input(path, wanted.inputs, "a table")?;
                (DataTable::read(path)?, Some(port))
            }
        };
        let lines = table.lines();
        let mut data = Self {
            path: path.into(),
            rows: (0..lines.len()).collect(),
            lines: lines.into(),
            ..Self::default()
        };
        let left_out = find_all(&table, left_out)?;
        let chosen = match wanted.like.filter(|like| !like.layout.features.is_empty()) {
            Some(Self { layout, .. }) => find_again(path, &table, layout, &layout.features)?,
            None if reading.features.is_empty() => data.earlier_features(&table, reading, wanted.target)?,
            None => find_all(&table, &reading.features)?,
        };
        let is_language_model = encoder
            .as_ref()
            .zip(reading.vocabulary)
            .is_some_and(|(encoder, size)| encoder.is_scored_by(size));
        let predicts_next =
            wanted.like.map_or(is_language_model && wanted.target == Some(&[]), Self::predicts_next_token);
        let is_input = |columns: &[usize]| match port {
            Some(port) => {
                row_shape(columns.len(), &port.ty).is_some()
                    && !columns.iter().any(|&column| table.holds_words(column))
            }
            None => text_columns(&table, columns).is_some_and(|text| text == columns),
        };
        let targets = match (wanted.target, wanted.like) {
            _ if predicts_next => Vec::new(),
            (None, _) => Vec::new(),
            (Some([]), _) => {
                let (earlier, rest) =
                    (Some(known).filter(|_| !reading.renews_head), table.columns().len().saturating_sub(1));
                let misfit = port.filter(|port| chosen.is_empty() && row_shape(rest, &port.ty).is_none());
                certain_target(path, &table, earlier, &chosen, is_input).map_err(|why| match misfit {
                    Some(Port { name, ty, .. }) => Error::File(format!(
                        "{why}\nthe input `{name}` must be {ty}, but the file has {rest} in each row beside one target"
                    )),
                    None => why,
                })?
            }
            (Some(names), Some(like)) => find_again(path, &table, &like.layout, names)?,
            (Some(names), None) => find_all(&table, names)?,
        };
        if let Some(&both) = chosen.iter().find(|column| targets.contains(column)) {
            let why = format!("`{}` is both the target and a part of the input", table.name(both));
            return Err(fault(path.display(), format!("{why}: choose the input with --features")));
        }
        let features = match chosen.is_empty() {
            true => data.other_columns(&table, &[&targets[..], &left_out].concat(), port)?,
            false => chosen,
        };
        data.target = names(&table, &targets);
        data.layout = DataLayout {
            columns: names(&table, &table.columns().collect::<Vec<_>>()),
            has_header: table.has_header(),
            features: names(&table, &features),
            ..DataLayout::default()
        };
        let listed = abridged(&data.layout.features);
        if let Some(port) = port {
            data.notes.insert(0, format!("the input `{}` is made of the columns {listed}", port.name));
            let input = Column::of(table.numbers(&features, port.ty.dtype)?);
            let what = format!("the input `{}` (columns {listed})", port.name);
            data.columns.push(data.shaped(&input, &what, &port.ty)?);
        } else if let Some(encoder) = &encoder {
            data.notes.insert(0, format!("the text is made of the columns {listed}"));
            let texts = features.iter().map(|&column| table.texts(column)).collect::<Result<_, _>>()?;
            data.add_tokens(texts, encoder, wanted.inputs, predicts_next)?;
        }

        if let [column] = targets[..] {
            data.classes = match wanted.like {
                Some(training) => training.classes.clone(),
                None => table.class_names(column).map(|found| reading.classes(found, &mut data.notes)),
            };
        }
        if !targets.is_empty() {
            data.columns.push(Column::of(match &data.classes {
                Some(classes) => table.labels(targets[0], classes)?,
                None => table.numbers(&targets, DType::F64)?,
            }));
        }
        Ok(data)
    }

    /// The columns that the model's weights were trained on, or none if they are to be chosen afresh.
    fn earlier_features(
        &self,
        table: &DataTable,
        reading: &Reading,
        target: Option<&[String]>,
    ) -> Result<Vec<usize>, Error> {
        let (layout, is_by_name) = (&reading.earlier, table.has_header() && reading.earlier.has_header);
        let is_other_table = match is_by_name {
            // The one column of text may go by any name.
            true => {
                (reading.renews_head || layout.text.is_some() && layout.features.len() == 1)
                    && layout.features.iter().all(|name| table.find(name).is_err())
            }
            // By position, a table has the training table's columns, or the features alone, or is another task's.
            false => table.columns().len() != layout.columns.len() || target.is_some() && reading.renews_head,
        };
        if layout.features.is_empty() || is_other_table {
            return Ok(Vec::new());
        }
        find_again(&self.path, table, layout, &layout.features).map_err(|why| {
            let taken = abridged(&layout.features);
            Error::File(format!(
                "{why}\nthe model was trained on the columns {taken}: choose others with --features"
            ))
        })
    }

    /// The columns that are not `taken`, or only those with numbers if no more fit. With no port, the text.
    fn other_columns(
        &mut self,
        table: &DataTable,
        taken: &[usize],
        port: Option<&Port>,
    ) -> Result<Vec<usize>, Error> {
        let all: Vec<_> = table.columns().filter(|column| !taken.contains(column)).collect();
        let (listed, count) = (abridged(&names(table, &all)), all.len());
        let Some(port) = port else {
            let why = format!("name the column of text, or a pair, with --features, from {listed}");
            return text_columns(table, &all).ok_or_else(|| fault(self.path.display(), why));
        };
        let fits = |columns: &[usize]| row_shape(columns.len(), &port.ty).is_some();
        let (words, numbers): (Vec<_>, Vec<_>) = all.iter().partition(|&&column| table.lacks_numbers(column));
        if fits(&all) {
            return Ok(all);
        }
        if fits(&numbers) {
            self.notes.push(format!(
                "note: left out, as they hold no numbers: {}",
                abridged(&names(table, &words))
            ));
            return Ok(numbers);
        }
        let why = format!("(columns {listed}) must be {}, but the file has {count} in each row", port.ty);
        Err(fault(
            self.path.display(),
            format!("the input `{}` {why}; see --target and --features", port.name),
        ))
    }
}

pub fn only_input<'a>(path: &Path, ports: &'a [Port], what: &str) -> Result<&'a Port, Error> {
    let [port] = ports else {
        let names: Vec<_> = ports.iter().map(|port| port.name.clone()).collect();
        let why = format!("{what} makes one input, but the model has {} ({})", names.len(), abridged(&names));
        return Err(fault(
            path.display(),
            format!("{why}: give arrays in an .npz file, or text with --tokenizer"),
        ));
    };
    Ok(port)
}
