//! Reads and writes at positions that are data.

use anfora_ir::ops::{Combine, CumSum, with_gradient_of};
use anfora_ir::{DType, Dim, Reduction, Val, broadcast_shapes};

use super::AtenTable;
use crate::call::{AtenCall, AtenValue, with_an_axis};

const ADD: Combine = Combine::By(Reduction::Sum);

pub const TABLE: AtenTable = &[
    ("embedding", |c| embedding(c, c.stored(0), c.stored(1))),
    ("embedding_bag _embedding_bag", embedding_bag),
    ("one_hot", |c| {
        let classes = &c.shape()[c.shape().len() - 1];
        c.stored(0).check_range(0, classes, "class").unsqueeze(-1).equal(c.b.iota(DType::I64, classes))
    }),
    ("index_select", |c| with_an_axis(c.stored(0)).gather(with_an_axis(c.stored("index")), c.axis("dim"))),
    ("gather", |c| with_an_axis(c.stored(0)).gather_elements(with_an_axis(c.stored("index")), c.axis("dim"))),
    ("index _unsafe_index", |c| {
        let picks = Picks::new(c);
        let picked = picks.rows.gather_clamped(picks.positions, 0);
        let (own, rank) = (picks.positions.rank(), picked.rank());
        picked.transpose((own..own + picks.place).chain(0..own).chain(own + picks.place..rank))
    }),
    ("index_put _unsafe_index_put _index_put_impl", index_put),
    ("scatter scatter_reduce", |c| scatter(c, c.text("reduce"))),
    ("scatter_add", |c| scatter(c, "sum")),
    ("index_add", |c| by_slices(c, c.scaled(own_type(c, "source"), "alpha"), "sum")),
    ("index_copy", |c| by_slices(c, own_type(c, "source"), "")),
    ("index_fill", |c| by_slices(c, own_type(c, "value"), "")),
    ("index_reduce", |c| by_slices(c, own_type(c, "source"), c.text("reduce"))),
    ("put", |c| {
        let [x, index, source] = [0, 1, 2].map(|at| c.stored(at).flatten(0..c.stored(at).rank()));
        let (positions, reduce) =
            (index.wrap_indices(&x.dim(0)), if c.flag("accumulate") { "sum" } else { "" });
        combine(c, x, source, reduce, |x, updates, how| x.scatter_rows(positions, updates, how))
            .reshape(c.shape())
    }),
    ("nonzero_static", |c| {
        let x = c.stored(0);
        let mask = if x.dtype() == DType::Bool { x } else { x.not_equal(0) };
        let positions = mask.flatten(0..x.rank()).true_positions(&c.dim("size"));
        let coordinates = positions.unravelled(&x.shape()).into_iter();
        let filled = coordinates.map(|at| positions.less(0).select(c.operand("fill_value", DType::I64), at));
        c.b.stack(&filled.collect::<Vec<_>>(), 1)
    }),
    ("masked_scatter", |c| {
        let (mask, source) = (c.stored("mask").broadcast(c.shape()), c.stored("source"));
        let flat = mask.flatten(0..mask.rank());
        let positions = flat.select(flat.cast(DType::I64).apply(CumSum { axis: 0.into() }) - 1, 0);
        mask.select(source.flatten(0..source.rank()).gather(positions, 0).reshape(c.shape()), c.stored(0))
    }),
];

fn own_type<'g>(c: &AtenCall<'_, 'g>, key: &str) -> Val<'g> {
    c.operand(key, c.results[0].dtype)
}

/// The row `padding_idx` is read like any other, but gets no gradient.
fn embedding<'g>(c: &AtenCall<'_, 'g>, table: Val<'g>, ids: Val<'g>) -> Val<'g> {
    if c.flag("scale_grad_by_freq") || c.flag("sparse") {
        return c.refuse("with `sparse` or `scale_grad_by_freq`");
    }
    let rows = table.gather(ids, 0);
    match c.constant("padding_idx").map(|row| row as i64) {
        Some(row @ 0..) => ids.equal(row).unsqueeze(-1).select(rows.stop_gradient(), rows),
        _ => rows,
    }
}

/// Gives the bags, and zeros for what only PyTorch's own backward pass reads.
fn embedding_bag<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let (ids, offsets, bags) = (c.stored("indices"), c.stored("offsets"), &c.shape()[0]);
    let mut rows = embedding(c, c.tensor(0), ids);
    if let Some(weights) = c.optional("per_sample_weights") {
        rows = rows * weights.unsqueeze(1);
    }
    // Each offset that an id has reached starts a bag. One more bag takes the ids that do not count.
    let (starts, count) = (offsets.check_range(0, ids.dim(0) + 1, "offset"), ids.dim(0));
    let started = c.b.full(DType::I32, &[&count + 1], 0).scatter_rows(
        starts,
        c.b.full(DType::I32, &offsets.shape(), 1),
        ADD,
    );
    let mut bag = started.slice(0, 0, &count).apply(CumSum { axis: 0.into() }).cast(DType::I64) - 1;
    if let Some(padding) = c.constant("padding_idx") {
        let padding =
            if padding < 0.0 { c.stored(0).dim(0) + padding as i64 } else { (padding as i64).into() };
        bag = ids.equal(c.b.size(ids.dtype(), &padding)).select(c.b.size(DType::I64, bags), bag);
    }
    let bag = bag.check_range(0, bags + 1, "bag");
    let combined = |rows: Val<'g>, how: Reduction| {
        let empty = c.b.full(rows.dtype(), &[bags + 1, rows.dim(1)], how.identity(rows.dtype()));
        empty.scatter_rows(bag, rows, Combine::By(how))
    };
    let result = match c.int("mode") {
        0 => combined(rows, Reduction::Sum),
        1 => {
            let ones = c.b.full(rows.dtype(), &[count, Dim::ONE], 1);
            combined(rows, Reduction::Sum) / combined(ones, Reduction::Sum).max(1)
        }
        // The first of the largest gets all of the gradient.
        _ => {
            let over_bag = |rows: Val<'g>, how| combined(rows, how).gather_clamped(bag, 0);
            let (fixed, numbers) = (rows.stop_gradient(), rows.coordinates(0, DType::I32));
            let is_largest = fixed.equal(over_bag(fixed, Reduction::Max)) | fixed.not_equal(fixed);
            let is_first = numbers.equal(over_bag(is_largest.select(numbers, i32::MAX), Reduction::Min));
            combined(is_first.select(rows, 0), Reduction::Sum)
        }
    };
    let result = result.slice(0, 0, bags);
    let unused = c.results[1..].iter().map(|ty| c.b.full(ty.dtype, &ty.shape, 0));
    c.b.tuple(&[result].into_iter().chain(unused).collect::<Vec<_>>())
}

/// NumPy's advanced indexing, as a choice of rows.
struct Picks<'g> {
    /// The indexed axes, then the others.
    order: Vec<usize>,
    /// The tensor in that order, with the indexed axes merged.
    rows: Val<'g>,
    positions: Val<'g>,
    /// How many of the other axes come before the positions' in the result.
    place: usize,
}

impl<'g> Picks<'g> {
    fn new(c: &AtenCall<'_, 'g>) -> Self {
        let x = c.stored(0);
        let (mut axes, mut positions) = (Vec::new(), None::<Val<'g>>);
        for (axis, index) in c.list("indices").iter().enumerate() {
            let AtenValue::Tensor(index) = *index else { continue };
            if index.dtype() == DType::Bool {
                c.refuse("with a boolean mask, which makes a size depend on data");
            }
            let along = index.cast(DType::I64).wrap_indices(&x.dim(axis));
            positions =
                Some(positions.map_or(along, |outer| outer * c.b.size(DType::I64, &x.dim(axis)) + along));
            axes.push(axis);
        }
        let are_adjacent = axes.windows(2).all(|pair| pair[0] + 1 == pair[1]);
        let order: Vec<_> =
            axes.iter().copied().chain((0..x.rank()).filter(|axis| !axes.contains(axis))).collect();
        Self {
            rows: x.transpose(order.iter().copied()).flatten(0..axes.len()),
            order,
            positions: positions.unwrap_or_else(|| c.refuse("without an index")),
            place: axes.first().copied().filter(|_| are_adjacent).unwrap_or(0),
        }
    }
}

/// Values may have more axes than their destination, if those have size 1.
fn spread<'g>(values: Val<'g>, shape: &[Dim]) -> Val<'g> {
    values.reshape(&values.shape()[values.rank().saturating_sub(shape.len())..]).broadcast(shape)
}

fn index_put<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let (x, values) = (c.stored(0), own_type(c, "values"));
    let given = c.list("indices").iter().enumerate().filter_map(|(axis, index)| match index {
        AtenValue::Tensor(index) => Some((axis, *index)),
        _ => None,
    });
    // One mask is a choice between two tensors, as long as every place in it gets the same values.
    if let [(axis, mask)] = given.collect::<Vec<_>>()[..]
        && mask.dtype() == DType::Bool
        && let Some(after) = x.shape().get(axis + mask.rank()..)
        && values.shape().iter().rev().skip(after.len()).all(|dim| *dim == 1)
    {
        let mask = mask.reshape(&[&mask.shape()[..], &vec![Dim::ONE; after.len()]].concat());
        let values = spread(values, after);
        return mask.select(if c.flag("accumulate") { x + values } else { values }, x);
    }
    let Picks { order, rows, positions, place } = Picks::new(c);
    if c.b.has_failed() {
        return x;
    }
    let (others, own) = (&rows.shape()[1..], positions.rank());
    let updates = spread(values, &[&others[..place], &positions.shape(), &others[place..]].concat());
    let updates = updates.transpose((place..place + own).chain(0..place).chain(place + own..updates.rank()));
    let scatter = |x: Val<'g>, updates: Val<'g>, how| x.scatter_rows(positions.flatten(0..own), updates, how);
    let written =
        combine(c, rows, updates.flatten(0..own), if c.flag("accumulate") { "sum" } else { "" }, scatter);
    let mut back: Vec<_> = (0..order.len()).collect();
    back.sort_by_key(|&at| order[at]);
    written.reshape(&order.iter().map(|&axis| x.dim(axis)).collect::<Vec<_>>()).transpose(back)
}

/// Applies PyTorch's `reduce` and `include_self`, given a way to scatter.
fn combine<'g>(
    c: &AtenCall<'_, 'g>,
    x: Val<'g>,
    updates: Val<'g>,
    reduce: &str,
    scatter: impl Fn(Val<'g>, Val<'g>, Combine) -> Val<'g>,
) -> Val<'g> {
    // As a `bool`, the identity of `amax` would be true.
    let [x, updates] = [x, updates].map(|x| if x.dtype() == DType::Bool { x.cast(DType::I32) } else { x });
    let counts =
        || scatter(c.b.full(c.dtype(), &x.shape(), 0), c.b.full(c.dtype(), &updates.shape(), 1), ADD);
    let how = match reduce {
        "" if c.has("value") || updates.as_uniform().is_some() => {
            return scatter(x, updates, Combine::Overwrite);
        }
        "" => {
            // In PyTorch, an update that a later one overwrites has a gradient all the same.
            let sums = counts().equal(0).select(x, scatter(x.zeros_like(), updates, ADD));
            return with_gradient_of(sums, scatter(x, updates, Combine::Overwrite));
        }
        "add" | "sum" | "mean" => Reduction::Sum,
        "multiply" | "prod" => Reduction::Product,
        "amax" => Reduction::Max,
        "amin" => Reduction::Min,
        other => return c.refuse(format_args!("with the reduction `{other}`")),
    };
    let includes_self = !c.has("include_self") || c.flag("include_self");
    let start = if includes_self {
        x
    } else {
        counts().equal(0).select(x, c.b.scalar(x.dtype(), how.identity(x.dtype())))
    };
    let combined = scatter(start, updates, Combine::By(how));
    if !includes_self && matches!(how, Reduction::Max | Reduction::Min) && x.dtype().is_float() {
        // In PyTorch, an element that is left out still takes a share of the gradient away from updates that it ties with.
        let ties = x.equal(combined) & counts().not_equal(0);
        return with_gradient_of(
            scatter(ties.select(x.stop_gradient(), start), updates, Combine::By(how)),
            combined,
        );
    }
    if reduce != "mean" {
        return combined;
    }
    let (total, count) = (combined.cast(c.dtype()), (counts() + i32::from(includes_self)).max(1));
    if c.dtype().is_float() { total / count } else { total / count - (total % count).less(0).cast(c.dtype()) }
}

fn scatter<'g>(c: &AtenCall<'_, 'g>, reduce: &str) -> Val<'g> {
    let (x, index) = (with_an_axis(c.stored(0)), with_an_axis(c.stored("index")));
    if index.tensor_type().count() == 0 {
        return x;
    }
    let updates = if c.has("src") {
        let crop = |src: Val<'g>, axis| {
            if src.dim(axis) == index.dim(axis) { src } else { src.slice(axis, 0, index.dim(axis)) }
        };
        (0..index.rank()).fold(with_an_axis(own_type(c, "src")), crop)
    } else {
        own_type(c, "value").broadcast(&index.shape())
    };
    combine(c, x, updates, reduce, |x, updates, how| x.scatter_elements(index, updates, c.axis("dim"), how))
}

/// Scatters whole slices along `dim`.
fn by_slices<'g>(c: &AtenCall<'_, 'g>, updates: Val<'g>, reduce: &str) -> Val<'g> {
    let (x, axis, index) = (with_an_axis(c.stored(0)), c.axis("dim"), with_an_axis(c.stored("index")));
    let positions = if c.has("value") {
        index.wrap_indices(&x.dim(axis))
    } else {
        index.check_range(0, x.dim(axis), "index")
    };
    let shape = x.tensor_type().replace_axis(axis, &[index.dim(0)]).shape;
    let updates = updates.broadcast(&broadcast_shapes(&updates.shape(), &shape).unwrap_or_default());
    let scatter = |x: Val<'g>, updates: Val<'g>, how| x.scatter_rows(positions, updates, how);
    combine(c, x.move_axis(axis, 0), updates.move_axis(axis, 0), reduce, scatter).move_axis(0, axis)
}
