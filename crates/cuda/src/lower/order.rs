//! Which operations must wait for which, judged by the bytes that they touch.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::{DeviceOp, DeviceWork, MOST_POINTERS};
use crate::memory::{MemoryAccess, Space};
use crate::source::KernelSource;

/// Who last used the bytes from one boundary up to the next.
#[derive(Clone, Default)]
struct Users {
    writer: Option<usize>,
    readers: Vec<usize>,
}

/// For each operation, the earlier ones that it must follow, without those that others imply.
pub fn dependencies(operations: &[DeviceOp]) -> Vec<Vec<usize>> {
    let mut spans: BTreeMap<(Space, usize), Users> = BTreeMap::new();
    let mut ancestors: Vec<Vec<u64>> = Vec::new();
    let mut result = Vec::new();
    for (at, operation) in operations.iter().enumerate() {
        let mut direct = Vec::new();
        for &MemoryAccess { space, ref bytes, writes } in &operation.accesses {
            let (start, end) = ((space, bytes.start), (space, bytes.end));
            for boundary in [start, end] {
                let users = spans.range((space, 0)..=boundary).next_back().map(|(_, users)| users.clone());
                spans.insert(boundary, users.unwrap_or_default());
            }
            for (_, users) in spans.range_mut(start..end) {
                direct.extend(users.writer);
                if writes {
                    direct.append(&mut users.readers);
                    users.writer = Some(at);
                } else {
                    users.readers.push(at);
                }
            }
        }
        direct.sort_unstable_by(|a, b| b.cmp(a));
        let mut implied = vec![0u64; at / 64 + 1];
        implied[at / 64] = 1 << (at % 64);
        direct.retain(|&earlier| {
            let is_new = implied[earlier / 64] >> (earlier % 64) & 1 == 0;
            if is_new {
                implied.iter_mut().zip(&ancestors[earlier]).for_each(|(bits, more)| *bits |= more);
            }
            is_new
        });
        ancestors.push(implied);
        result.push(direct);
    }
    result
}

/// An operation's place in a graph.
pub struct GraphSlot {
    /// The operation's position among those between two host steps.
    pub operation: usize,
    /// The earlier slots that it must follow.
    pub after: Vec<usize>,
    /// Whether it is on the longest chain of the graph, or nearly.
    pub urgent: bool,
}

pub fn in_line(operations: &[DeviceOp]) -> Vec<GraphSlot> {
    let slot =
        |at: usize| GraphSlot { operation: at, after: Vec::from_iter(at.checked_sub(1)), urgent: true };
    (0..operations.len()).map(slot).collect()
}

/// Puts first the operations that have the longest chains still to come.
pub fn in_branches(operations: &[DeviceOp]) -> Vec<GraphSlot> {
    const SLACK: usize = 2;
    let (mut dependencies, count) = (dependencies(operations), operations.len());
    let (mut depths, mut heights) = (vec![0; count], vec![0; count]);
    for (at, after) in dependencies.iter_mut().enumerate() {
        after.sort_by_key(|&earlier| Reverse(depths[earlier]));
        depths[at] = after.first().map_or(0, |&deepest| depths[deepest] + 1);
    }
    for (at, after) in dependencies.iter().enumerate().rev() {
        after.iter().for_each(|&earlier| heights[earlier] = heights[earlier].max(heights[at] + 1));
    }
    let (mut order, mut places) = (Vec::from_iter(0..count), vec![0; count]);
    order.sort_by_key(|&at| Reverse(heights[at]));
    order.iter().enumerate().for_each(|(place, &at)| places[at] = place);
    let longest = heights.iter().copied().max().unwrap_or(0);
    let slot = |at: usize| GraphSlot {
        operation: at,
        after: dependencies[at].iter().map(|&earlier| places[earlier]).collect(),
        urgent: depths[at] + heights[at] + SLACK >= longest,
    };
    order.into_iter().map(slot).collect()
}

/// Delays each launch that nothing waits for until the next launch of the same kernel, and makes one
/// launch of the two. The sources get room for the pointers.
pub fn merge(operations: Vec<DeviceOp>, sources: &mut [KernelSource]) -> Vec<DeviceOp> {
    let dependencies = dependencies(&operations);
    let mut merged: Vec<Option<DeviceOp>> = Vec::new();
    // The first operation of the launch that each one is part of, and by that, whether it is awaited.
    let (mut leaders, mut is_awaited) = (Vec::<usize>::new(), vec![false; operations.len()]);
    let mut latest = FxHashMap::default();
    for (at, (mut operation, after)) in operations.into_iter().zip(dependencies).enumerate() {
        after.into_iter().for_each(|earlier| is_awaited[leaders[earlier]] = true);
        leaders.push(at);
        if let DeviceWork::Kernel { source, blocks, copies } = &mut operation.work
            && let Some(earlier) = latest.insert((*source, *blocks), at)
            && !is_awaited[leaders[earlier]]
            && let Some(DeviceOp { pointers, accesses, .. }) = merged[earlier]
                .take_if(|other| other.pointers.len() + operation.pointers.len() <= MOST_POINTERS)
        {
            let source = &mut sources[*source];
            leaders[at] = leaders[earlier];
            operation.pointers.extend(pointers);
            operation.accesses.extend(accesses);
            *copies = operation.pointers.len() / source.pointers;
            source.copies = source.copies.max(*copies);
        }
        merged.push(Some(operation));
    }
    merged.into_iter().flatten().collect()
}

/// Moves the last operation to just after the last one that it depends on.
pub fn hoist_last(operations: &mut [DeviceOp]) {
    let Some((last, earlier)) = operations.split_last() else { return };
    let blocks =
        |other: &DeviceOp| other.accesses.iter().any(|a| last.accesses.iter().any(|b| a.conflicts_with(b)));
    let place = earlier.iter().rposition(blocks).map_or(0, |at| at + 1);
    operations[place..].rotate_right(1);
}
