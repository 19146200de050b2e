//! Examples from a table: some columns are the target, and the others form the model's one input.

use std::path::Path;

use anfora::{DType, Error, Port, Tensor};
use anfora_formats::table::Table;

use super::{Dataset, Wanted, abridged, is_usual_target};
use crate::fault;

impl Dataset {
    pub(super) fn from_table(path: &Path, wanted: Wanted<'_>) -> Result<Self, Error> {
        let table = Table::read(path)?;
        let targets = match wanted.target {
            None => Vec::new(),
            Some([]) => {
                let usual = table.columns().rfind(|&column| is_usual_target(&table.name(column)));
                let of_names = || table.columns().rfind(|&column| table.class_names(column).is_some());
                usual.or_else(of_names).or(table.columns().last()).into_iter().collect()
            }
            Some(names) => names.iter().map(|name| table.find(name)).collect::<Result<_, _>>()?,
        };
        let mut data = Self::without(path, &table, wanted.inputs, &targets, wanted.like)?;
        data.target = targets.iter().map(|&column| table.name(column)).collect();
        if let [column] = targets[..] {
            data.classes = match wanted.like {
                Some(training) => training.classes.clone(),
                None => table.class_names(column),
            };
        }
        if !targets.is_empty() {
            data.arrays.push(match &data.classes {
                Some(classes) => table.labels(targets[0], classes)?,
                None => table.numbers(&targets, DType::F64)?,
            });
        }
        Ok(data)
    }

    /// The input that a table's columns make, apart from those named.
    pub fn inputs_of_table(path: &Path, ports: &[Port], left_out: &[String]) -> Result<Vec<Tensor>, Error> {
        let table = Table::read(path)?;
        let left_out = left_out.iter().map(|name| table.find(name)).collect::<Result<Vec<_>, _>>()?;
        Ok(Self::without(path, &table, ports, &left_out, None)?.arrays)
    }

    /// With `like`, a table that has a header takes that data's columns, in that order.
    fn without(
        path: &Path,
        table: &Table,
        ports: &[Port],
        left_out: &[usize],
        like: Option<&Self>,
    ) -> Result<Self, Error> {
        let [port] = ports else {
            let names: Vec<_> = ports.iter().map(|port| port.name.clone()).collect();
            let why =
                format!("a table makes one input, but the model has {} ({})", names.len(), abridged(&names));
            return Err(fault(path.display(), format!("{why}: give arrays in an .npz file")));
        };
        let mut columns: Vec<_> = table.columns().filter(|column| !left_out.contains(column)).collect();
        let names =
            |columns: &[usize]| -> Vec<_> { columns.iter().map(|&column| table.name(column)).collect() };
        if let Some(Self { features, .. }) = like
            && table.has_header()
            && !features.is_empty()
            && *features != names(&columns)
        {
            columns = features.iter().map(|name| table.find(name)).collect::<Result<_, _>>()?;
        }
        let mut data = Self {
            path: path.into(),
            row_numbers: table.lines(),
            arrays: Vec::new(),
            features: if table.has_header() { names(&columns) } else { Vec::new() },
            target: Vec::new(),
            classes: None,
        };
        let what = format!("the input `{}` (columns {})", port.name, abridged(&names(&columns)));
        data.arrays.push(data.shaped(&table.numbers(&columns, port.ty.dtype)?, &what, &port.ty)?);
        Ok(data)
    }
}
