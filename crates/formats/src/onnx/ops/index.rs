//! Operators whose positions are data.

use anfora_ir::Val;

use super::{Call, Table};
use crate::error::Outcome;
use crate::lower;

pub const TABLE: Table = &[("Gather", gather)];

fn gather<'g>(n: &Call<'_, 'g>) -> Outcome<Val<'g>> {
    let (x, indices) = (n.x()?, n.input(1)?);
    let axis = x.axis(n.axis(0));
    // One fixed position is a slice, which later passes can move and which needs no copy.
    Ok(match n.size(1) {
        Ok(position) if indices.dtype().is_integer() => x
            .slice(axis, lower::wrapped(&position, &x.dim(axis)), 1)
            .reshape_axes(axis..axis + 1, &indices.shape()),
        _ => x.gather_clamped(indices.wrap_indices(&x.dim(axis)), axis),
    })
}
