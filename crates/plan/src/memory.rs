//! Packs a program's temporary buffers into one arena, reusing the room of those that are dead.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anfora_program::{ARENA_ALIGNMENT, BufferId, Place, Program, Step};

pub fn assign_arena(program: &mut Program, resting_bytes: usize) {
    let mut lifetimes = Lifetimes { spans: vec![None; program.buffers.len()], touched: Vec::new(), now: 0 };
    lifetimes.visit(&program.steps);
    // At one time, what starts comes before what ends, and the larger before the smaller.
    let mut events = Vec::new();
    for (id, (buffer, span)) in program.buffers.iter().zip(lifetimes.spans).enumerate() {
        if let Place::Arena(_) = buffer.place {
            let (first, last) = span.unwrap_or_default();
            let size = std::cmp::Reverse(buffer.bytes().next_multiple_of(ARENA_ALIGNMENT));
            events.extend([(first, false, size, id), (last, true, size, id)]);
        }
    }
    events.sort_unstable();
    let mut arena = Arena::default();
    let (mut resting, mut resting_total) = (VecDeque::new(), 0usize);
    for (_, ends, std::cmp::Reverse(size), id) in events.into_iter().filter(|event| event.2.0 > 0) {
        match &mut program.buffers[id].place {
            Place::Arena(offset) if ends => {
                resting.push_back((*offset, size));
                resting_total = resting_total.saturating_add(size);
                while resting_total > resting_bytes
                    && let Some((offset, size)) = resting.pop_front()
                {
                    resting_total = resting_total.saturating_sub(size);
                    arena.release(offset, size);
                }
            }
            Place::Arena(offset) => *offset = arena.take(size),
            _ => {}
        }
    }
    program.arena_bytes = arena.size;
}

/// The first and last time at which each buffer is in use, counting nested steps too.
struct Lifetimes {
    spans: Vec<Option<(usize, usize)>>,
    touched: Vec<BufferId>,
    now: usize,
}

impl Lifetimes {
    fn touch(&mut self, buffer: BufferId) {
        self.spans[buffer.index()].get_or_insert((self.now, self.now)).1 = self.now;
        self.touched.push(buffer);
    }

    fn visit(&mut self, steps: &[Step]) {
        for step in steps {
            self.now += 1;
            let (start, first_touch) = (self.now, self.touched.len());
            step.reads().into_iter().chain(step.writes()).for_each(|view| self.touch(view.buffer));
            if let Step::Repeat { cursors, .. } = step {
                cursors.iter().for_each(|cursor| self.touch(cursor.base));
            }
            step.blocks().into_iter().for_each(|block| self.visit(block));
            // What a loop finds there, it needs in every round.
            for buffer in &self.touched[first_touch..] {
                if let Some((first, last)) = &mut self.spans[buffer.index()]
                    && *first <= start
                {
                    *last = self.now;
                }
            }
        }
    }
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
