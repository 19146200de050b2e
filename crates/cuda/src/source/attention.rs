//! The source of attention's kernels, which are calls into `attention.cuh`.

use anfora_core::DType;
use anfora_program::{Attention, View};

use super::values::constant;
use super::{KernelKind, Launch, SourceWriter, argument, emit, number, offset, size};
use crate::lower::Limits;
use crate::memory::{Memory, PACK_BYTES};

/// The queries and the keys of a tile of scores.
pub const TILE: usize = 64;
/// The threads that multiply a tile.
const WARPGROUP: usize = 128;
/// The bytes of a row of a tile.
const ROW_BYTES: usize = 128;
/// How much of what streams past the blocks stays in the second-level cache.
const STREAMED_BYTES: usize = 12 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionPass {
    Forward,
    QueryGradient,
    /// Of the keys, the values or both. It needs the notes of [`QueryGradient`](Self::QueryGradient).
    KeyGradient {
        keys: bool,
        values: bool,
    },
}

impl AttentionPass {
    const BOTH: Self = Self::KeyGradient { keys: true, values: true };

    pub fn all_of(attention: &Attention, dtype: DType) -> Vec<Self> {
        let apart = [true, false].map(|keys| Self::KeyGradient { keys, values: !keys });

        let columns = attention.width.next_multiple_of(TILE) + attention.value_width.next_multiple_of(TILE);
        match attention.gradients {
            None => vec![Self::Forward],
            Some(_) if columns <= most_columns(dtype) => vec![Self::QueryGradient, Self::BOTH],
            Some(_) => [&[Self::QueryGradient], &apart[..]].concat(),
        }
    }
}

pub struct AttentionScratch {
    /// What the mask does to each tile of scores. Axes: the batch, the group, and tiles of queries and of keys.
    pub visibilities: Option<View>,
    /// For the backward pass: three `F32`s for each query, in whole tiles.
    pub notes: Option<View>,
    /// If there is room: a bit for each score, in whole tiles, that says whether dropout keeps it. This pass writes them.
    pub kept: Option<(View, AttentionPass)>,
}

/// How a pass uses a multiprocessor.
struct Occupancy {
    stages: usize,
    blocks: usize,
    shared_bytes: usize,
}

/// The columns of sums that a thread has registers for. Splitting `F32`s takes some too.
fn most_columns(dtype: DType) -> usize {
    if dtype.is_half() { 4 * TILE } else { 2 * TILE }
}

/// The shared memory of a block, whose operands' rows have so many bytes.
fn shared_bytes(pass: AttentionPass, row_bytes: usize, stages: usize, reads_bits: bool) -> usize {
    let (kept, notes) = match pass {
        AttentionPass::Forward => (1, 0),
        AttentionPass::QueryGradient => (2, 0),
        AttentionPass::KeyGradient { .. } => {
            (2, (3 * TILE + usize::from(reads_bits) * WARPGROUP) * size_of::<f32>())
        }
    };
    let operand = TILE * row_bytes.next_multiple_of(ROW_BYTES);
    // A kibibyte goes to alignment.
    kept * operand + stages * (2 * operand + notes) + 1024
}

/// The widest head whose tiles fit a block's shared memory.
pub fn widest_head(dtype: DType, shared_limit: usize) -> usize {
    let bytes = |width: usize| shared_bytes(AttentionPass::BOTH, width * dtype.size(), 1, false);
    (0..=most_columns(dtype)).rfind(|&width| bytes(width) <= shared_limit).unwrap_or(0)
}

/// Several blocks keep the tensor cores busy while one of them computes its softmax.
fn occupancy(
    attention: &Attention,
    dtype: DType,
    pass: AttentionPass,
    reads_bits: bool,
    shared_limit: usize,
) -> Occupancy {
    let row_bytes = attention.width.max(attention.value_width) * dtype.size();
    // As many as a multiprocessor has registers for.
    let blocks = match (pass, row_bytes.div_ceil(ROW_BYTES)) {
        _ if !dtype.is_half() => 2,
        (AttentionPass::Forward, 1) if attention.mask.is_none() => 5,
        (AttentionPass::Forward | AttentionPass::QueryGradient, 1) => 4,
        (AttentionPass::KeyGradient { .. }, 1) | (AttentionPass::Forward, 2) => 3,
        _ => 2,
    };
    let bytes = |stages: usize| shared_bytes(pass, row_bytes, stages, reads_bits);
    // The device keeps a kibibyte for each block.
    let stages = if blocks * (bytes(3) + 1024) <= shared_limit {
        3
    } else if bytes(2) <= shared_limit {
        2
    } else {
        1
    };
    // Registers that are kept for blocks with no room would only be spilled.
    let blocks = blocks.min((shared_limit + 1024) / (bytes(stages) + 1024)).max(1);
    Occupancy { stages, blocks, shared_bytes: bytes(stages) }
}

/// The items whose blocks go band by band. Under a causal mask that starts the longest first, so that none is left to run
/// alone at the end. What streams past them must stay in the cache.
fn items_in_step(attention: &Attention, dtype: DType, items: usize, streamed_rows: usize) -> usize {
    let bytes = streamed_rows * (attention.width + attention.value_width) * dtype.size();
    let most = if attention.causal { (STREAMED_BYTES / bytes.max(1)).min(items) } else { 1 };
    (1..=most).rfind(|&count| items.is_multiple_of(count)).unwrap_or(1)
}

/// The length of [`AttentionScratch::kept`], if there is dropout and a block has the shared memory to read it.
pub fn dropout_words(memory: &Memory, attention: &Attention, shared_limit: usize) -> Option<usize> {
    let dtype = memory.dtype(attention.query.buffer);
    let fits =
        occupancy(attention, dtype, AttentionPass::BOTH, true, shared_limit).shared_bytes <= shared_limit;
    let tiles = [attention.group, attention.queries.div_ceil(TILE), attention.keys.div_ceil(TILE)];
    let words = attention.batch.iter().chain(&tiles).try_fold(WARPGROUP, |all, &size| all.checked_mul(size));
    words.filter(|_| fits && attention.dropout.is_some())
}

/// The `Heads` of one item of the batch. The view's last two or three axes are a group, rows and columns.
fn heads(w: &mut SourceWriter, view: &View, extents: &[usize], batch: usize, writes: bool) -> String {
    let dtype = w.memory.dtype(view.buffer);
    let chunk = PACK_BYTES / dtype.size();
    let is_packed = dtype.is_float()
        && extents[extents.len() - 1].is_multiple_of(chunk)
        && w.memory.is_packed(view, chunk);
    let (pointer, (outer, inner)) = (w.pointer(view, extents, writes), view.strides.split_at(batch));
    let strides = std::iter::repeat_n(&0, 3 - inner.len()).chain(inner).map(|&stride| size(stride));
    format!(
        "Heads<{dtype}, Offset, {is_packed}>{{{pointer} + {}, {}}}",
        offset(outer),
        Vec::from_iter(strides).join(", ")
    )
}

/// Finds the visibility of each tile of a mask with these extents, and leaves it in `into`.
pub fn classify_mask(memory: &Memory, mask: &View, extents: &[usize], into: &View) -> Launch {
    let (rank, mut tiles) = (extents.len(), extents.to_vec());
    tiles[rank - 2..].iter_mut().for_each(|extent| *extent = extent.div_ceil(TILE));
    let (mut w, blocks) = (SourceWriter::new(memory, extents.iter().product()), tiles.iter().product());
    w.coordinates("(Count)blockIdx.x", &Vec::from_iter(0..rank), &tiles);
    let (to, mask) = (w.pointer(into, &tiles, true), heads(&mut w, mask, extents, rank - 2, false));
    let [top, left] = [rank - 2, rank - 1].map(|axis| format!("c{axis} * {TILE}"));
    let [rows, columns] = [rank - 2, rank - 1].map(|axis| size(extents[axis]));
    emit!(w, "classify({to} + {}, {mask}, {top}, {left}, {rows}, {columns});", offset(&into.strides));
    w.finish(KernelKind::Attention, blocks, WARPGROUP, WARPGROUP * size_of::<u32>())
}

pub fn attention(
    memory: &Memory,
    attention: &Attention,
    pass: AttentionPass,
    scratch: &AttentionScratch,
    limits: &Limits,
) -> Launch {
    let (dtype, shared_limit) = (memory.dtype(attention.query.buffer), limits.shared_bytes);
    let &Attention { ref batch, group, queries, keys, width, value_width, causal, zero_if_masked, .. } =
        attention;
    let (by_keys, items) =
        (matches!(pass, AttentionPass::KeyGradient { .. }), batch.iter().product::<usize>());
    let (owners, rows, streamed_rows) =
        if by_keys { (1, keys, group * queries) } else { (group, queries, keys) };
    let Occupancy { stages, blocks, shared_bytes } =
        occupancy(attention, dtype, pass, scratch.kept.is_some(), shared_limit);
    let (rank, bands) = (batch.len(), rows.div_ceil(TILE));

    let mut writer = SourceWriter::new(memory, (items * group * queries).max(keys));
    let w = &mut writer;
    let abreast = size(owners * items_in_step(attention, dtype, items, streamed_rows));
    emit!(
        w,
        "const Count block = blockIdx.x, bands = {}, owners = {}, abreast = {abreast};",
        size(bands),
        size(owners)
    );
    w.line("const Count owner = block / abreast / bands * abreast + block % abreast, band = block / abreast % bands;");
    let band = if by_keys { "band" } else { "(bands - 1 - band)" };
    emit!(w, "const Offset item = owner / owners, head = owner % owners, first = {band} * {TILE};");
    w.coordinates("item", &Vec::from_iter(0..rank), batch);

    let mask = attention.mask.as_ref().zip(scratch.visibilities.as_ref()).map_or(
        "NoMask{}".into(),
        |(mask, tiles)| {
            let tiled = [&batch[..], &[group, queries.div_ceil(TILE), keys.div_ceil(TILE)]].concat();
            let elements = heads(w, mask, &attention.rows_by(&[keys]), rank, false);
            format!("mask_of({elements}, {})", heads(w, tiles, &tiled, rank, false))
        },
    );
    let dropout = attention.dropout.as_ref().map_or("NoDropout{}".into(), |dropout| {
        // The hash's upper 24 bits make the float that is compared with the ratio.
        let threshold = ((f64::from(dropout.ratio as f32) * f64::from(1 << 24)).ceil() * 256.0) as u32;
        let (key, scale) =
            (w.pointer(&dropout.key, &[], false), constant(DType::F32, dropout.scale().into()));
        let (bits, words) = match scratch.kept.as_ref().zip(dropout_words(memory, attention, shared_limit)) {
            Some(((words, writer), count)) if *writer == pass => {
                ("DRAWN_AND_SAVED", w.pointer(words, &[count], true))
            }
            Some(((words, _), count)) => ("SAVED", w.pointer(words, &[count], false)),
            None => ("DRAWN", "nullptr".into()),
        };
        let (site, threshold) = (argument(dropout.site), number(threshold.into()));
        format!("Dropout<{bits}>(*{key}, {site}, {threshold}, {scale}, {words})")
    });
    let scale = constant(DType::F32, attention.scale.into());
    let products = if dtype.is_half() {
        format!("HalfProducts<{dtype}>")
    } else {
        format!("FloatProducts<{}>", limits.tf32)
    };
    emit!(
        w,
        "typedef AttentionShape<{products}, Offset, {width}, {value_width}, {causal}, {zero_if_masked}, {stages}> Shape;"
    );
    let sizes = [group, queries, keys].map(size).join(", ");
    emit!(w, "const auto step = attention<Shape>(item, {sizes}, {scale}, {mask}, {dropout});");

    let (of_query, of_output) = (attention.rows_by(&[width]), attention.rows_by(&[value_width]));
    let (of_key, of_value) = (attention.keys_by(width), attention.keys_by(value_width));
    let mut operands = vec![if by_keys { "first" } else { "head, first" }.to_owned()];
    for (view, extents) in
        [(&attention.query, &of_query), (&attention.key, &of_key), (&attention.value, &of_value)]
    {
        operands.push(heads(w, view, extents, rank, false));
    }
    if !by_keys {
        let writes = pass == AttentionPass::Forward;
        operands.push(heads(w, &attention.output, &of_output, rank, writes));
        for term in &attention.log_sum_exp {
            let column = View { strides: [&term.strides[..], &[0]].concat(), ..term.clone() };
            operands.push(heads(w, &column, &attention.rows_by(&[1]), rank, writes));
        }
    }
    if let Some((gradients, notes)) = attention.gradients.as_ref().zip(scratch.notes.as_ref()) {
        operands.push(heads(w, &gradients.output, &of_output, rank, false));
        operands.push(w.pointer(notes, &[3 * items * group * queries.next_multiple_of(TILE)], !by_keys));
        let results = match pass {
            AttentionPass::KeyGradient { keys, values } => {
                vec![(&gradients.key, &of_key, keys), (&gradients.value, &of_value, values)]
            }
            _ => vec![(&gradients.query, &of_query, true)],
        };
        for (view, extents, is_wanted) in results {
            operands.push(if is_wanted { heads(w, view, extents, rank, true) } else { "nullptr".into() });
        }
    }
    let method = match pass {
        AttentionPass::Forward => "forward".into(),
        AttentionPass::QueryGradient => "query_gradient".into(),
        AttentionPass::KeyGradient { keys, values } => format!("key_gradient<{keys}, {values}>"),
    };
    emit!(w, "step.{method}({});", operands.join(", "));
    let mut launch = writer.finish(KernelKind::Attention, items * owners * bands, WARPGROUP, shared_bytes);
    launch.source.resident_blocks = Some(blocks);
    launch
}
