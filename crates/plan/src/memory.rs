//! Packs a program's temporary buffers into one arena, reusing the room of those that are dead.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anfora_program::{ARENA_ALIGNMENT, BufferId, Footprint, Place, Program, Step};

use crate::lifetimes::{Lifetime, Lifetimes};

pub fn assign_arena(program: &mut Program, resting_bytes: usize) {
    let spans = Lifetimes::of(program).spans;
    // What an independent iteration writes is packed apart, so that a thread can take a compact copy of it.
    let mut groups = Vec::new();
    private_buffers(&program.steps, &mut groups);
    let mut is_placed: Vec<_> =
        program.buffers.iter().map(|buffer| !matches!(buffer.place, Place::Arena(_))).collect();
    groups.extend((0..program.buffers.len() as u32).map(|id| vec![BufferId(id)]));
    let (mut regions, mut members) = (Vec::new(), Vec::new());
    for mut group in groups {
        group.retain(|id| !std::mem::replace(&mut is_placed[id.index()], true));
        let item = |id: &BufferId| {
            let (buffer, span) = (&mut program.buffers[id.index()], spans[id.index()]);
            // Blocks and reuse in place leave buffers that nothing uses.
            buffer.len = span.map_or(0, |_| buffer.len);
            (span.unwrap_or_default(), buffer.bytes())
        };
        let items: Vec<_> = group.iter().map(item).collect();
        let Some(span) = items.iter().map(|item| item.0).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))) else {
            continue;
        };
        let (offsets, bytes) = if let [(_, bytes)] = items[..] { (vec![0], bytes) } else { pack(&items, 0) };
        members.extend(group.into_iter().zip(offsets).map(|(id, offset)| (id, regions.len(), offset)));
        regions.push((span, bytes));
    }
    // A large buffer that is made late may fit none of the gaps. Backwards in time it is placed before them.
    let mirrored: Vec<_> = regions.iter().map(|&((first, last), bytes)| ((!last, !first), bytes)).collect();
    let [forwards, backwards] = [regions, mirrored].map(|regions| pack(&regions, resting_bytes));
    let (starts, bytes) = std::cmp::min_by_key(forwards, backwards, |&(_, bytes)| bytes);
    for (id, region, offset) in members {
        program.buffers[id.index()].place = Place::Arena(starts[region].saturating_add(offset));
    }
    program.arena_bytes = bytes;
}

/// For each outermost loop of independent iterations, the buffers that its body writes.
fn private_buffers(steps: &[Step], groups: &mut Vec<Vec<BufferId>>) {
    for step in steps {
        match step {
            Step::Repeat { body, independent: true, .. } => groups.push(Footprint::of(body).writes),
            _ => step.blocks().into_iter().for_each(|block| private_buffers(block, groups)),
        }
    }
}

/// An offset for each span of so many bytes, and the room that they take.
fn pack(items: &[(Lifetime, usize)], resting_bytes: usize) -> (Vec<usize>, usize) {
    // At one time, what starts comes before what ends, and the larger before the smaller.
    let mut events = Vec::new();
    for (at, &((first, last), bytes)) in items.iter().enumerate().filter(|(_, item)| item.1 > 0) {
        let size = Reverse(bytes.next_multiple_of(ARENA_ALIGNMENT));
        events.extend([(first, false, size, at), (last, true, size, at)]);
    }
    events.sort_unstable();
    let (mut arena, mut offsets) = (Arena::default(), vec![0; items.len()]);
    let (mut resting, mut resting_total) = (VecDeque::new(), 0usize);
    for (_, ends, Reverse(size), at) in events {
        if !ends {
            offsets[at] = arena.take(size);
            continue;
        }
        resting.push_back((offsets[at], size));
        resting_total = resting_total.saturating_add(size);
        while resting_total > resting_bytes
            && let Some((offset, size)) = resting.pop_front()
        {
            resting_total = resting_total.saturating_sub(size);
            arena.release(offset, size);
        }
    }
    (offsets, arena.size)
}

/// A best-fit allocator of offsets.
#[derive(Default)]
struct Arena {
    size: usize,
    gaps: BTreeMap<usize, usize>,
    gaps_by_size: BTreeSet<(usize, usize)>,
}

impl Arena {
    fn take(&mut self, size: usize) -> usize {
        let fitting = self.gaps_by_size.range((size, 0)..).next().map(|&(gap, offset)| (offset, gap));
        let at_end = self
            .gaps
            .last_key_value()
            .map(|(&offset, &gap)| (offset, gap))
            .filter(|(offset, gap)| offset + gap == self.size);
        let (offset, gap) = fitting.or(at_end).unwrap_or((self.size, 0));
        self.remove(offset);
        if gap > size {
            self.release(offset + size, gap - size);
        }
        self.size = self.size.max(offset.saturating_add(size));
        offset
    }

    fn release(&mut self, mut offset: usize, mut size: usize) {
        size += self.remove(offset.saturating_add(size));
        if let Some((&before, _)) =
            self.gaps.range(..offset).next_back().filter(|(before, gap)| **before + **gap == offset)
        {
            (offset, size) = (before, size + self.remove(before));
        }
        self.gaps.insert(offset, size);
        self.gaps_by_size.insert((size, offset));
    }

    /// Forgets the gap that starts at `offset`, if there is one, and gives its size.
    fn remove(&mut self, offset: usize) -> usize {
        let size = self.gaps.remove(&offset).unwrap_or(0);
        self.gaps_by_size.remove(&(size, offset));
        size
    }
}
