//! 3x3 convolutions by Winograd's algorithm F(4x4, 3x3), which needs 36 multiplications for each tile of
//! 4x4 results in place of 144.
//!
//! Tiles and filters are polynomials, evaluated at 0, ±A, ±B and infinity along each axis. There, the
//! convolution is 36 matmuls over the channels. Legal with no strides, dilations or groups, and
//! equal for finite values only. A volume is taken plane by plane.

use anfora_core::{Scalar, Tensor};
use anfora_ir::ops::{Conv, Slice, Windows};
use anfora_ir::{Dim, Op, Val};

/// These points round several times less than the usual 1 and 2, and their powers are exact in `f32`.
const A: f64 = 0.625;
const B: f64 = 1.5;

const TILE: usize = 4;
const POINTS: usize = 6;

/// With fewer channels the tiles' transforms cost more than they save, and with fewer tiles the filters'.
const LEAST_CHANNELS: usize = 16;
const LEAST_TILES: usize = 24;

/// How many times as fast as im2col it is taken to be: at most 4, and 1 where it does not apply. A volume's
/// counts as 1, as it gains little over a unit for half floats, and takes twice the memory.
pub fn gain(op: &Op, inputs: &[Val<'_>]) -> f64 {
    let tiling = match op {
        Op::Conv(conv) => WinogradTiling::new(conv, inputs[0], inputs[1]),
        Op::ConvGrad(gradient) => WinogradTiling::new(&gradient.forward(), inputs[0], inputs[1]),
        _ => None,
    };
    tiling.map_or(1.0, |WinogradTiling { batch, results, tiles, .. }| {
        // A filter's transforms cost what the least tiles save.
        let filter = LEAST_TILES * (9 * TILE * TILE - POINTS * POINTS);
        let [results, tiles] = [results, tiles].map(|[rows, columns]| (batch * rows * columns) as f64);
        (9.0 * results / ((POINTS * POINTS) as f64 * tiles + filter as f64)).max(1.0)
    })
}

/// A volume's convolution as one of images. Each has the channels of all the planes that a window reaches.
fn by_planes<'g>(conv: &Conv, inputs: &[Val<'g>]) -> Option<Val<'g>> {
    let [_, _, size, 3, 3] = inputs[1].tensor_type().sizes()?[..] else { return None };
    let [stride, dilation] = [&conv.strides, &conv.dilations].map(|all| all.first().copied().unwrap_or(1));
    let [strides, dilations] =
        [&conv.strides, &conv.dilations].map(|all| all.iter().copied().skip(1).collect());
    let pad = |at: usize| conv.pads.get(at).cloned().unwrap_or(Dim::ZERO);
    let padded = inputs[0].move_axis(1, -1).pad(1, pad(0), pad(3), 0);
    let planes = padded.apply(Windows { axis: 1.into(), size, stride, dilation });
    let x = planes.move_axis(2, 4).flatten(4..6).flatten(0..2).move_axis(-1, 1);
    let weight = inputs[1].swap_axes(1, 2).flatten(1..3);
    let conv = Conv { strides, dilations, pads: [1, 2, 4, 5].map(pad).into(), groups: conv.groups };
    WinogradTiling::new(&conv, x, weight)?;
    Some(x.builder().apply(conv, &[x, weight]).reshape_axes(0..1, &planes.shape()[..2]).move_axis(1, 2))
}

pub fn rewrite<'g>(op: &Op, inputs: &[Val<'g>]) -> Option<Val<'g>> {
    match (op, inputs) {
        (_, [x, ..]) if x.dtype().is_half() => None,
        (Op::Conv(conv), [x, _]) if x.rank() == 5 => by_planes(conv, inputs),
        (Op::ConvGrad(gradient), &[x, weight, dy]) if x.rank() == 5 => {
            let (b, conv) = (x.builder(), gradient.forward());
            // Where it does not apply, `dy` stands in for the result, and gives no gradients.
            let gradients =
                b.vjp(&[x, weight], |_| true, |inputs| (by_planes(&conv, inputs).unwrap_or(dy), dy));
            Some(b.tuple(&gradients.into_iter().collect::<Option<Vec<_>>>()?))
        }
        (Op::Conv(conv), &[x, weight]) => {
            let tiling = WinogradTiling::new(conv, x, weight)?;
            Some(tiling.results(tiling.windows(x).matmul(filters(weight.swap_axes(0, 1), false))))
        }
        (Op::ConvGrad(gradient), &[x, weight, dy]) => {
            // The gradient by `x` is the convolution of `dy` with the mirrored filters, and the same windows
            // of `dy` give the gradient by those.
            let pad = |at: usize| {
                2usize.checked_sub(gradient.pads.get(at).map_or(Some(0), Dim::size)?).map(Dim::from)
            };
            let conv = Conv { pads: (0..4).map(pad).collect::<Option<_>>()?, ..gradient.forward() };
            let tiling = WinogradTiling::new(&conv, dy, weight)?;
            let windows = tiling.windows(dy);
            let dx = tiling.results(windows.matmul(filters(weight, true)));
            let sums = windows.t().matmul(tiling.tiles(x)).flatten(1..3);
            let dweight = sums.t().matmul(evaluation(x, true)).reshape(&weight.shape());
            Some(x.builder().tuple(&[dx, dweight]))
        }
        _ => None,
    }
}

/// The matrix that takes a filter's 9 elements to its 36 values.
fn evaluation(like: Val<'_>, mirrored: bool) -> Val<'_> {
    let (a, b) = (A * A, B * B);
    let at = |point: f64, scale: f64| [1.0, point, point * point].map(|power| power / scale);
    let (near, far) = (2.0 * a * (a - b), 2.0 * b * (b - a));
    let rows = [at(0.0, a * b), at(A, near), at(-A, near), at(B, far), at(-B, far), [0.0, 0.0, 1.0]];
    let element = |at: usize| {
        let (point, tap) = (at / 9, if mirrored { 8 - at % 9 } else { at % 9 });
        Scalar::Float(rows[point / POINTS][tap / 3] * rows[point % POINTS][tap % 3])
    };
    let builder = like.builder();
    Tensor::from_fn(like.dtype(), &[POINTS * POINTS, 9], element)
        .map_or_else(|why| builder.fail(why), |matrix| builder.constant(matrix))
}

/// `[point, input, output]`, from `[input, output, 3, 3]`.
fn filters(weight: Val<'_>, mirrored: bool) -> Val<'_> {
    let taps = weight.flatten(2..4).flatten(0..2);
    evaluation(weight, mirrored).matmul(taps.t()).reshape_axes(1..2, &weight.shape()[..2])
}

/// The values of a window of six elements.
fn of_window<'g>(d: &[Val<'g>]) -> Vec<Val<'g>> {
    let (a, b) = (A * A, B * B);
    let end = |d: &[Val<'g>]| d[0] * (a * b) + (d[4] - d[2] * (a + b));
    let pair = |point: f64, other: f64| {
        let (even, odd) = (d[4] - d[2] * other, d[3] - d[1] * other);
        [even + odd * point, even + odd * -point]
    };
    [&[end(d)][..], &pair(A, b), &pair(B, a), &[end(&d[1..])]].concat()
}

/// Four results from the matmuls at the points.
fn to_tile<'g>(m: &[Val<'g>]) -> Vec<Val<'g>> {
    let (sums, differences) = ([m[1] + m[2], m[3] + m[4]], [m[1] - m[2], m[3] - m[4]]);
    let weighted = |[near, far]: [Val<'g>; 2], power: i32| near * A.powi(power) + far * B.powi(power);
    vec![
        m[0] + sums[0] + sums[1],
        weighted(differences, 1),
        weighted(sums, 2),
        weighted(differences, 3) + m[5],
    ]
}

/// The transpose of [`to_tile`].
fn of_tile<'g>(x: &[Val<'g>]) -> Vec<Val<'g>> {
    let pair = |point: f64| {
        let (even, odd) = (x[0] + x[2] * (point * point), x[1] + x[3] * (point * point));
        [even + odd * point, even + odd * -point]
    };
    [&[x[0]][..], &pair(A), &pair(B), &[x[3]]].concat()
}

type Transform<'g> = fn(&[Val<'g>]) -> Vec<Val<'g>>;

fn row_major(x: Val<'_>) -> Val<'_> {
    x.packed(0..x.rank())
}

struct WinogradTiling {
    batch: usize,
    /// Along each spatial axis: the input's pad before it, the results, and their tiles.
    pads: [usize; 2],
    results: [usize; 2],
    tiles: [usize; 2],
}

impl WinogradTiling {
    /// `None` where the algorithm does not apply, or does not pay.
    fn new(conv: &Conv, x: Val<'_>, weight: Val<'_>) -> Option<Self> {
        let [batch, _, height, width] = x.tensor_type().sizes()?[..] else { return None };
        let [outputs, inputs, 3, 3] = weight.tensor_type().sizes()?[..] else { return None };
        let pad = |at: usize| conv.pads.get(at).map_or(Some(0), Dim::size);
        let extent = |axis: usize, size: usize| (pad(axis)? + size + pad(2 + axis)?).checked_sub(2);
        let results = [extent(0, height)?, extent(1, width)?];
        let tiles = results.map(|extent| extent.div_ceil(TILE));
        let is_plain = conv.groups == 1 && conv.strides.iter().chain(&conv.dilations).all(|&step| step == 1);
        let pays = inputs.min(outputs) >= LEAST_CHANNELS
            && batch * tiles[0] * tiles[1] >= LEAST_TILES
            && 2 * POINTS * POINTS * tiles[0] * tiles[1] <= 9 * results[0] * results[1];
        (is_plain && pays && x.dtype().is_float()).then_some(Self {
            batch,
            pads: [pad(0)?, pad(1)?],
            results,
            tiles,
        })
    }

    /// `[point, tile, channel]`, from the windows that the tiles see.
    fn windows<'g>(&self, x: Val<'g>) -> Val<'g> {
        self.evaluate(x, self.pads, POINTS, of_window)
    }

    /// The same from an array of the results' shape, for the filters' gradient.
    fn tiles<'g>(&self, x: Val<'g>) -> Val<'g> {
        self.evaluate(x, [0, 0], TILE, of_tile)
    }

    fn evaluate<'g>(&self, x: Val<'g>, pads: [usize; 2], size: usize, transform: Transform<'g>) -> Val<'g> {
        // Half floats are padded and kept as they are, and widened as they are read.
        let is_widened = matches!(x.data().op, Op::Cast(_)) && x.input(0).dtype().is_half();
        let (b, dtype, x) = (x.builder(), x.dtype(), if is_widened { x.input(0) } else { x });
        let pad = |x: Val<'g>, at: usize| {
            let end = Dim::from(TILE * (self.tiles[at] - 1) + size - pads[at]);
            x.pad(at + 1, pads[at], end - x.dim(at + 1), 0)
        };
        let along = |x: Val<'g>, axis: usize, tiles: usize| {
            let pick = |start: usize| Slice {
                axis: axis.into(),
                start: start.into(),
                size: tiles.into(),
                step: TILE as i64,
            };
            transform(&(0..size).map(|start| x.apply(pick(start)).cast(dtype)).collect::<Vec<_>>())
        };
        let padded = pad(pad(x.move_axis(1, -1), 1), 0).packed(2..4);
        // [batch, tile row, point, column, channel]
        let rows = row_major(b.stack(&along(padded, 1, self.tiles[0]), 2));
        let values = b.stack(&along(rows, 3, self.tiles[1]), 0);
        row_major(values.move_axis(3, 0)).flatten(2..5).flatten(0..2)
    }

    /// The convolution's result, from `[point, tile, channel]`.
    fn results<'g>(&self, matmuls: Val<'g>) -> Val<'g> {
        let b = matmuls.builder();
        let along =
            |x: Val<'g>, axis: usize| to_tile(&(0..POINTS).map(|at| x.index(axis, at)).collect::<Vec<_>>());
        let shape = [POINTS, POINTS, self.batch, self.tiles[0], self.tiles[1]].map(Dim::from);
        // [batch, tile row, point, column, channel]
        let rows = row_major(b.stack(&along(matmuls.reshape_axes(0..2, &shape), 1), 4).move_axis(0, 2))
            .flatten(3..5);
        let whole = row_major(b.stack(&along(rows, 2), 2)).flatten(1..3);
        whole.slice(1, 0, self.results[0]).slice(2, 0, self.results[1]).move_axis(-1, 1)
    }
}
