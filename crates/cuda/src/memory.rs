//! Where a program's buffers lie on the device, before any address is known.

use std::ops::Range;

use anfora_core::{DType, contiguous_strides};
use anfora_program::{Buffer, BufferId, InductionPointer, Place, Program, Role, View};
use rustc_hash::FxHashMap;

use crate::scratch::Scratch;
use crate::vacancies::Vacancies;

/// The widest access that a kernel makes, in bytes.
pub const PACK_BYTES: usize = 16;
/// The half floats of such an access.
pub const PACK: usize = PACK_BYTES / size_of::<u16>();
pub const ALIGNMENT: usize = 256;
/// From this size on, a steady argument is not copied, and a bucket or a copy looks for a vacancy in the arena.
const LARGE_BYTES: usize = 1 << 20;
/// The fault record's words: whether the step has failed, and a check's id, position and value.
pub const FAULT_WORDS: usize = 4;
/// The bits of its first word: for a check, and for a bucket in which some rank has given up.
pub const FAILED_CHECK: u64 = 1;
pub const ABANDONED: u64 = 2;
/// The bytes of one entry of a [`TransferTable`]: see `transfer.cuh`.
pub const ENTRY_BYTES: usize = 32;

/// A region of memory that overlaps no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Space {
    /// What lasts from run to run: the constants, the fault record and the clock readings.
    Own,
    /// The planner's arena, and the staged copies of inputs and outputs.
    Temporaries,
    Scratch,
    /// The transfer tables, in host memory that the device can reach.
    Tables,
    /// The frozen or state buffer that is the argument at this position.
    Argument(usize),
    /// An input or output at this position that is used where it is. A failed check need not keep it unchanged.
    Steady(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub space: Space,
    pub offset: usize,
}

impl Address {
    pub fn of_entry(entry: usize) -> Self {
        Self { space: Space::Tables, offset: entry * ENTRY_BYTES }
    }
}

/// The span of bytes within which a launch reads or writes.
#[derive(Clone, Debug)]
pub struct MemoryAccess {
    pub space: Space,
    pub bytes: Range<usize>,
    pub writes: bool,
}

impl MemoryAccess {
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.writes || other.writes)
            && self.space == other.space
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }
}

/// The entries, each a copy for one block to make, that one transfer kernel works through.
pub type TransferTable = Range<usize>;

/// Any other input or output. Kernels use a copy at a fixed address, so the graph need not change.
#[derive(Clone, Debug)]
pub struct Staged {
    /// In [`Space::Temporaries`].
    pub bytes: Range<usize>,
    pub entries: TransferTable,
    pub bytes_per_entry: usize,
}

/// The part of a program's memory that does not depend on how its steps are lowered.
#[derive(Clone, Debug, Default)]
pub struct MemoryMap {
    pub own_bytes: usize,
    pub temporary_bytes: usize,
    pub vacancies: Vacancies,
    /// Where each buffer starts; induction pointers have no place of their own.
    pub starts: Vec<Address>,
    /// For each argument that is copied, where its copy lies.
    pub staged: Vec<Option<Staged>>,
    /// The fault record, followed by as many zeros, which reset it.
    pub fault: usize,
    /// The clock readings of a profile: two before the first step, and one after each.
    pub stamps: usize,
    /// Each table's first entry copies the fault record. The rest copy the inputs, the outputs, and
    /// the condition of a branch or loop.
    pub inbound: TransferTable,
    pub outbound: TransferTable,
    pub decision: TransferTable,
}

impl MemoryMap {
    pub fn new(program: &Program) -> Self {
        let mut layout = Self { vacancies: Vacancies::new(program), ..Self::default() };
        reserve(&mut layout.temporary_bytes, program.arena_bytes);
        layout.fault = reserve(&mut layout.own_bytes, 2 * FAULT_WORDS * size_of::<i64>());
        layout.stamps = reserve(&mut layout.own_bytes, (program.steps.len() + 2) * size_of::<i64>());
        // A bucket may need room for a flag.
        let room = |buffer: &Buffer| match buffer.place {
            Place::Argument(Role::Input | Role::Output) => buffer.bytes(),
            Place::Bucket => buffer.bytes().saturating_add(buffer.dtype.size()),
            _ => 0,
        };
        let is_steady = |id: BufferId| {
            program.buffer(id).bytes() >= LARGE_BYTES && program.steady.binary_search(&id).is_ok()
        };
        let mut large = FxHashMap::default();
        for (id, buffer) in (0..).map(BufferId).zip(&program.buffers) {
            if room(buffer) >= LARGE_BYTES && !is_steady(id) {
                large.insert(
                    id,
                    layout.vacancies.take(id, &buffer.place, room(buffer), &mut layout.temporary_bytes),
                );
            }
        }
        for (id, buffer) in (0..).map(BufferId).zip(&program.buffers) {
            let (space, offset) = match buffer.place {
                Place::Arena(offset) => (Space::Temporaries, offset),
                Place::Induction => (Space::Temporaries, 0),
                Place::Argument(Role::Frozen | Role::State) => (Space::Argument(layout.staged.len()), 0),
                Place::Constant(_) => (Space::Own, reserve(&mut layout.own_bytes, buffer.bytes())),
                Place::Argument(_) if is_steady(id) => (Space::Steady(layout.staged.len()), 0),
                Place::Argument(_) | Place::Bucket => {
                    let after_all = || reserve(&mut layout.temporary_bytes, room(buffer));
                    (Space::Temporaries, large.get(&id).copied().unwrap_or_else(after_all))
                }
            };
            layout.starts.push(Address { space, offset });
            layout.staged.extend(matches!(buffer.place, Place::Argument(_)).then_some(None));
        }
        layout.inbound = layout.stage(program, Role::Input, 0);
        layout.outbound = layout.stage(program, Role::Output, layout.inbound.end);
        layout.decision = layout.outbound.end..layout.outbound.end + 2;
        layout
    }

    fn stage(&mut self, program: &Program, wanted: Role, first: usize) -> TransferTable {
        let mut end = first + 1;
        for ((id, role), staged) in program.arguments().zip(&mut self.staged) {
            if role == wanted && self.starts[id.index()].space == Space::Temporaries {
                let (start, bytes) = (self.starts[id.index()].offset, program.buffer(id).bytes());
                let bytes_per_entry = bytes.div_ceil(256).next_multiple_of(8192).max(8192);
                let entries = end..end + bytes.div_ceil(bytes_per_entry);
                end = entries.end;
                *staged =
                    Some(Staged { bytes: start..start.saturating_add(bytes), entries, bytes_per_entry });
            }
        }
        first..end
    }
}

/// Takes bytes from the end of a region. A size that overflows saturates, and so fails to be allocated.
pub fn reserve(end: &mut usize, bytes: usize) -> usize {
    let new_end = end.saturating_add(bytes).saturating_add(ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    std::mem::replace(end, new_end)
}

/// The buffers at one moment of lowering: the program's, with induction pointers where they now stand, and the
/// scratch buffers made so far.
pub struct Memory {
    buffers: Vec<(DType, Address)>,
    fault: BufferId,
    stamps: BufferId,
    /// For each argument, whether it starts at a multiple of [`PACK_BYTES`].
    aligned: Vec<bool>,
    /// How many buffers are never released.
    lasting: usize,
    pub scratch: Scratch,
    /// Whether a check comes earlier, so that writes to state must look at the fault record.
    pub may_have_failed: bool,
}

impl Memory {
    pub fn new(program: &Program, layout: &MemoryMap, aligned: &[bool]) -> Self {
        let dtypes = program.buffers.iter().map(|buffer| buffer.dtype);
        let mut buffers: Vec<_> = dtypes.zip(layout.starts.iter().copied()).collect();
        let [fault, stamps] = [layout.fault, layout.stamps].map(|offset| {
            buffers.push((DType::I64, Address { space: Space::Own, offset }));
            BufferId(buffers.len() as u32 - 1)
        });
        let aligned = aligned.to_vec();
        Self {
            lasting: buffers.len(),
            buffers,
            fault,
            stamps,
            aligned,
            scratch: Scratch::default(),
            may_have_failed: false,
        }
    }

    pub fn dtype(&self, buffer: BufferId) -> DType {
        self.buffers[buffer.index()].0
    }

    pub fn fault(&self) -> View {
        View { buffer: self.fault, offset: 0, strides: vec![1] }
    }

    pub fn stamp(&self, number: usize) -> View {
        View { buffer: self.stamps, offset: number, strides: Vec::new() }
    }

    pub fn address(&self, view: &View) -> Address {
        let (dtype, start) = self.buffers[view.buffer.index()];
        Address { offset: start.offset + view.offset * dtype.size(), ..start }
    }

    pub fn access(&self, view: &View, extents: &[usize], writes: bool) -> MemoryAccess {
        let (Address { space, offset }, size) = (self.address(view), self.dtype(view.buffer).size());
        let mut bytes = offset..offset + size;
        for (&extent, &stride) in extents.iter().zip(&view.strides) {
            let reach = (extent - 1) * stride.unsigned_abs() * size;
            if stride < 0 { bytes.start -= reach } else { bytes.end += reach }
        }
        MemoryAccess { space, bytes, writes }
    }

    /// Whether two views over these extents may share an element.
    pub fn overlap(&self, a: &View, b: &View, extents: &[usize]) -> bool {
        self.access(a, extents, true).conflicts_with(&self.access(b, extents, true))
    }

    /// Whether one aligned access reaches `lanes` neighbours along the last axis, starting at any
    /// multiple of `lanes`.
    pub fn is_packed(&self, view: &View, lanes: usize) -> bool {
        let Some((1, outer)) = view.strides.split_last() else { return false };
        lanes > 1
            && outer.iter().all(|stride| stride.unsigned_abs().is_multiple_of(lanes))
            && self.is_aligned(view, PACK_BYTES.min(lanes * self.dtype(view.buffer).size()))
    }

    /// Whether a view starts at a multiple of so many bytes, which are at most [`PACK_BYTES`].
    pub fn is_aligned(&self, view: &View, bytes: usize) -> bool {
        let Address { space, offset } = self.address(view);
        offset.is_multiple_of(bytes)
            && !matches!(space, Space::Argument(position) | Space::Steady(position) if !self.aligned[position])
    }

    /// Whether a write must look at the fault record first, which a library cannot do.
    pub fn is_guarded(&self, view: &View) -> bool {
        self.may_have_failed && matches!(self.address(view).space, Space::Argument(_))
    }

    pub fn move_induction(&mut self, induction: &InductionPointer, iteration: usize) {
        let offset = induction.start.wrapping_add_signed(iteration as isize * induction.advance);
        self.buffers[induction.buffer.index()].1 =
            self.address(&View { buffer: induction.base, offset, strides: Vec::new() });
    }

    /// Ends the life of every scratch buffer.
    pub fn release_scratch(&mut self) {
        self.buffers.truncate(self.lasting);
        self.scratch.release();
    }

    /// A vector that lasts for the whole run. It must be made before the first step.
    pub fn lasting(&mut self, dtype: DType, len: usize) -> View {
        let view = self.scratch(dtype, &[len]);
        self.lasting = self.buffers.len();
        self.scratch.keep();
        view
    }

    /// A row-major buffer that lasts until [`release_scratch`](Self::release_scratch).
    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> View {
        self.buffers.push((dtype, self.scratch.take(shape.iter().product::<usize>() * dtype.size())));
        let mut strides = contiguous_strides(shape);
        strides.iter_mut().zip(shape).filter(|(_, extent)| **extent == 1).for_each(|(stride, _)| *stride = 0);
        View { buffer: BufferId(self.buffers.len() as u32 - 1), offset: 0, strides }
    }
}
