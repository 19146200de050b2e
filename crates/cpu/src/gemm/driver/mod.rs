//! Prepares a matmul's blocks and scratch. `tasks` then walks the blocks, and `slivers` multiplies one.
//! `windows` spares a convolution the copy of an operand.

mod slivers;
mod tasks;
mod windows;

use anfora_core::DType;
use windows::{Located, Windows};

use super::ahead::Prefetches;
use super::blocking::{Blocking, MAX_STREAMS};
use super::pack::{GROUP, Matrix};
use super::ragged::{Line, Ragged};
use super::rounding::{self, GRANULE, Round};
use super::vector::{Interleave, Loops};
use super::{AmxGemm, Problem};
use crate::executable::Action;
use crate::memory::{CACHE_LINE, Scratch};
use crate::nest::{Access, Base, NestLaunch, Planner};
use crate::widen::{self, Widen};

/// A half operand is staged about this many words at a time, which stay in the first-level cache.
const STAGED: usize = 2048;

enum Sink {
    /// Register tiles are stored straight into the destination.
    Direct(Access),
    /// They are gathered at this offset of the thread's scratch, with rows this many bytes apart.
    Gathered { finish: Finish, offset: usize, row_step: isize },
}

/// What becomes of gathered sums.
enum Finish {
    /// The last tiles along `k` round them to `bf16`, and store them here.
    Rounded(Access),
    Epilogue(Box<NestLaunch>),
}

/// How an operand comes to be in the elements that the microkernel takes.
#[derive(Clone, Copy)]
enum Staging {
    AsItIs,
    Widened(Widen),
    /// Several neighbours along `k` in each.
    InWords,
    /// The same where those are pairs, which rows of neighbours become in one pass.
    Interleaved(Interleave),
    /// Pairs from floats.
    Rounded(Round),
}

pub struct Gemm {
    extents: Vec<usize>,
    k: usize,
    last_k: Option<usize>,
    ragged: Option<Ragged>,
    /// Bytes per sum.
    size: usize,
    tall: Access,
    wide: Access,
    /// What either would be a copy of.
    windows: [Option<Windows>; 2],
    sink: Sink,
    /// What the epilogue goes through row by row, and how many of those, from the first, it writes.
    streams: Vec<Access>,
    written_streams: usize,
    blocking: Blocking,
    loops: &'static Loops,
    tall_staging: Staging,
    wide_staging: Staging,
    /// Offsets in the thread's scratch.
    staged: usize,
    packed_tall: usize,
    packed_wide: usize,
    /// The bytes of a packed panel of the wide operand, and of a block of panels.
    panel_bytes: usize,
    block_bytes: usize,
}

/// What a thread keeps from task to task.
struct Worker<'g> {
    local: *mut u8,
    windows: [Option<Located<'g>>; 2],
    /// Which columns of which matrix its scratch holds.
    packed: Option<[usize; 3]>,
    prefetches: Prefetches,
}

/// The rows of a task, for one piece along `k`.
struct Rows {
    count: usize,
    /// The terms in the piece.
    depth: usize,
    live: Option<Line>,
    /// Whether each stripe of results can take the place of the last.
    are_reused: bool,
    /// Where the results go, if this piece rounds them.
    rounded: Option<Matrix>,
    /// The tall operand of the next piece or task.
    next: Matrix,
}

impl Problem {
    /// Whether the operands go to these loops for `bf16`. Floats that meet few rows are quicker read where they lie.
    fn suits_bf16(&self, loops: &Loops) -> bool {
        let suits = |operand: &Access, uses: usize| match operand.dtype {
            DType::F32 => self.precision == DType::BF16 && loops.terms == 2 && uses > GROUP / 2,
            dtype => dtype == DType::BF16,
        };
        matches!(self.sink.extents[..], [.., m, n] if suits(&self.a, n) && suits(&self.b, m))
    }

    /// The distinct buffers that the sink goes through row by row. It writes so many of them, which come first.
    fn streams(&self, row_axis: usize, column_axis: usize) -> (Vec<Access>, usize) {
        let (accesses, mut streams) = (&self.sink.accesses, Vec::<Access>::new());
        let written = || self.sink.outputs.iter().map(|output| &accesses[output.access]);
        for access in written().chain(accesses).filter(|access| matches!(access.base, Base::Buffer(_))) {
            let is_dense =
                access.strides[row_axis] != 0 && access.strides[column_axis] == access.dtype.size() as isize;
            if is_dense && streams.len() < MAX_STREAMS && !streams.contains(access) {
                streams.push(access.clone());
            }
        }
        let count = streams.iter().take_while(|&stream| written().any(|access| access == stream)).count();
        (streams, count)
    }
}

impl Gemm {
    pub(super) fn plan(problem: Problem, planner: &mut Planner) -> Vec<Action> {
        #[cfg(all(target_os = "macos", target_arch = "aarch64"))]
        let problem = match super::AccelerateGemm::plan(problem, planner) {
            Ok(actions) => return actions,
            Err(problem) => *problem,
        };
        let mut problem = match AmxGemm::plan(problem, planner) {
            Ok(actions) => return actions,
            Err(problem) => *problem,
        };
        let (isa, size) = (planner.cpu.isa, problem.dtype.size());
        let narrow = Loops::of_bf16(isa).filter(|loops| problem.suits_bf16(loops));
        let loops = narrow.unwrap_or_else(|| Loops::new(isa, problem.dtype));
        let blocking = problem.blocking(loops, &planner.cpu);
        let Blocking { row_axis, column_axis, rows, columns, depth, stripe, most_joined, .. } = blocking;
        let [tall, wide] = problem.operands(column_axis).map(Access::clone);
        let extents = problem.sink.extents.clone();
        let (blocks, words) = (problem.k.div_ceil(depth), depth / loops.terms);
        // Only the rows of the tall operand can be left out.
        let ragged =
            problem.ragged.take().filter(|it| !matches!(it, Ragged::LiveRows(_)) || row_axis < column_axis);
        let is_one_piece = blocks == 1 && !matches!(ragged, Some(Ragged::LiveTerms(_)));

        let (mut streams, written_streams) = problem.streams(row_axis, column_axis);
        let fits_vectors = |target: &&Access| {
            target.strides[column_axis] == target.dtype.size() as isize
                && extents[column_axis].is_multiple_of(loops.lanes)
        };
        let (mut actions, after, sink, mut local) = match problem.plain_target().filter(fits_vectors) {
            Some(target) => (Vec::new(), Vec::new(), Sink::Direct(target.clone()), Scratch::default()),
            None => {
                // An odd number of cache lines from row to row spreads a column over the cache's sets.
                let row_step = (((columns * size).div_ceil(CACHE_LINE) | 1) * CACHE_LINE) as isize;
                let (before, after, mut local, finish) = match problem.rounded_target().filter(fits_vectors) {
                    Some(target) => {
                        (Vec::new(), Vec::new(), Scratch::default(), Finish::Rounded(target.clone()))
                    }
                    None => {
                        let (mut strides, mut block) =
                            (vec![row_step; extents.len()], vec![1; extents.len()]);
                        strides[column_axis] = size as isize;
                        (block[row_axis], block[column_axis]) =
                            (stripe.min(extents[row_axis]), columns.min(extents[column_axis]));
                        problem.sink.read_matmul_from(&Access::new(Base::Matmul, 0, strides, problem.dtype));
                        let (before, epilogue, after) = planner.epilogue(problem.sink, block);
                        (before, after, epilogue.local(), Finish::Epilogue(Box::new(epilogue)))
                    }
                };
                let offset =
                    local.reserve(if is_one_piece { stripe } else { rows * most_joined }, row_step as usize);
                (before, after, Sink::Gathered { finish, offset, row_step }, local)
            }
        };
        if let Sink::Direct(_) = sink {
            // The microkernel prefetches its own results.
            streams.clear();
        }
        let panel_bytes = words * loops.panel() * loops.word + CACHE_LINE;
        let block_bytes = panel_bytes * columns.div_ceil(loops.panel());
        let packed_tall = local.reserve(GROUP * words, loops.word);
        let packed_wide = local.reserve(if blocking.keeps_wide { blocks } else { 1 }, block_bytes);
        let [tall_staging, wide_staging] = [&tall, &wide].map(|x| match narrow {
            Some(_) if x.dtype == DType::F32 => Staging::Rounded(rounding::for_unit(isa)),
            Some(loops) => loops.packing.interleave.map_or(Staging::InWords, Staging::Interleaved),
            None => widen::for_type(x.dtype, isa).map_or(Staging::AsItIs, Staging::Widened),
        });
        let is_staged = !matches!([tall_staging, wide_staging], [Staging::AsItIs, Staging::AsItIs]);
        let most_staged =
            (GROUP.max(loops.panel()) * words.next_multiple_of(GRANULE)).max(STAGED + columns + GRANULE);
        let staged = local.reserve(if is_staged { most_staged } else { 0 }, loops.word);
        planner.local = planner.local.max(local);

        let Problem { k, last_k, .. } = problem;
        actions.push(Action::Gemm(Box::new(Self {
            extents,
            k,
            last_k,
            ragged,
            size,
            tall,
            wide,
            windows: [None, None],
            sink,
            streams,
            written_streams,
            blocking,
            loops,
            tall_staging,
            wide_staging,
            staged,
            packed_tall,
            packed_wide,
            panel_bytes,
            block_bytes,
        })));
        actions.extend(after);
        actions
    }
}
