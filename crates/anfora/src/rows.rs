//! Any number of rows for a model whose file has fixed that number.

use std::path::Path;

use anfora_formats::{ImportOptions, file};
use anfora_ir::{Bindings, Builder, Dim, Module, TensorType, Val};

use crate::predict::are_close;
use crate::{Error, Model, Options, Tensor};

impl Model {
    /// The size of the first axis that all inputs share, if it is fixed.
    pub fn fixed_rows(&self) -> Option<usize> {
        let mut first_axes = self.inputs().iter().filter_map(|input| input.ty.shape.first());
        let rows = first_axes.next()?.size().filter(|&rows| rows > 0)?;
        first_axes.all(|axis| axis.size() == Some(rows)).then_some(rows)
    }

    /// The type of the first output for a batch of any size that a trainer takes.
    #[doc(hidden)]
    pub fn batch_output(&self) -> Option<TensorType> {
        let output = &self.outputs().first()?.ty;
        Some(
            self.fixed_rows()
                .and_then(|fixed| with_any_rows(output, fixed))
                .unwrap_or_else(|| output.clone()),
        )
    }

    /// Reads a model, and frees its first axes if its graph then does the same to any number of rows.
    #[doc(hidden)]
    pub fn import_for_any_batch(
        path: &Path,
        import: &ImportOptions,
        options: &Options,
    ) -> Result<Self, Error> {
        let model = Self::import(path, import, options)?;
        if let Some(rows) = model.fixed_rows()
            && matches!(file::extension(path).as_str(), "onnx" | "mindir")
            && let Ok(freed) =
                Self::import(path, &ImportOptions { free_batch: true, ..import.clone() }, options)
            && carries_batch(&freed.definition.module)
            && (rows > 1 || freed.treats_rows_as(&model).unwrap_or(false))
        {
            return Ok(freed);
        }
        Ok(model)
    }

    /// With one row, a mean over all axes or a reshape may look like one that keeps rows apart.
    fn treats_rows_as(&self, single: &Self) -> Result<bool, Error> {
        let draw = |port: &crate::Port| {
            let mut shape: Vec<_> = port.ty.shape.iter().map(|size| size.size().unwrap_or(32)).collect();
            shape.iter_mut().take(1).for_each(|rows| *rows = 2);
            let unit = |at: usize| (anfora_core::split_mix(at as u64) >> 40) as f64 / f64::from(1 << 24);
            let is_float = port.ty.dtype.is_float();
            Tensor::from_fn(port.ty.dtype, &shape, |at| {
                if is_float { unit(at) } else { unit(at).round() }.into()
            })
        };
        let inputs = single.inputs().iter().map(draw).collect::<Result<Vec<_>, _>>()?;
        Ok(are_close(&self.evaluate(&inputs)?, &single.predict(&inputs, None)?))
    }
}

/// Whether the graph carries the batch through to each output, and fits more than one size of it.
fn carries_batch(module: &Module) -> bool {
    [2, 7].into_iter().all(|size: usize| {
        module.bind(&Bindings::from([("batch".into(), Dim::from(size))])).is_ok_and(|bound| {
            let result = bound.signature(bound.entry).result;
            result
                .items()
                .iter()
                .all(|output| output.as_tensor().is_ok_and(|ty| ty.shape.first() == Some(&size.into())))
        })
    })
}

/// The type that results of type `ty` have once those of all groups of `fixed` rows are joined.
pub(crate) fn with_any_rows(ty: &TensorType, fixed: usize) -> Option<TensorType> {
    let rows = Dim::symbol("rows");
    match ty.shape.first() {
        Some(first) if first.size() == Some(fixed) => Some(ty.replace_axis(0, &[rows])),
        _ if fixed == 1 || ty.rank() == 0 => {
            Some(ty.with_shape([rows / fixed].iter().chain(ty.shape.iter())))
        }
        _ => None,
    }
}

/// Applies `model` to each `group` of rows in turn and joins the results, or with none to all at once.
pub(crate) fn in_groups<'g>(
    b: &'g Builder,
    group: Option<usize>,
    inputs: &[Val<'g>],
    model: impl FnOnce(&[Val<'g>]) -> Vec<Val<'g>>,
) -> Vec<Val<'g>> {
    let Some(fixed) = group else { return model(inputs) };
    let (iterations, mut types) = (Dim::symbol("rows") / fixed, Vec::new());
    let divided = inputs
        .iter()
        .filter(|x| x.rank() > 0)
        .map(|x| x.reshape_axes(0..1, &[iterations.clone(), fixed.into()]));
    let stacked = b.scan(&[], &divided.collect::<Vec<_>>(), iterations.clone(), false, |_, items| {
        let mut items = items.iter().copied();
        let own = inputs.iter().map(|&x| if x.rank() > 0 { items.next().unwrap_or(x) } else { x });
        let results = model(&own.collect::<Vec<_>>());
        types.extend(results.iter().map(|result| with_any_rows(&result.tensor_type(), fixed)));
        results
    });
    stacked.into_iter().zip(types).map(|(x, ty)| ty.map_or(x, |ty| x.reshape(&ty.shape))).collect()
}
