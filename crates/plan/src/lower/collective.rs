//! Collectives, each as a start and a wait.

use anfora_ir::Op;
use anfora_program::{CollectiveHalf, CollectiveKind};

use super::arrays::Arrays;
use crate::graph::{Array, Kind};

impl Arrays {
    /// Without peers nothing travels.
    pub fn collective(&mut self, op: &Op, x: &Array, has_peers: bool) -> Array {
        let kind = match op {
            Op::ReduceScatter(_) => CollectiveKind::ReduceScatter,
            Op::AllGather(_) => CollectiveKind::AllGather,
            _ => CollectiveKind::AllReduce,
        };
        let whole = if has_peers && x.layout.count() > 0 { self.exchange(kind, x) } else { x.clone() };
        let Op::ReduceScatter(share) = op else { return whole };
        let [start, size] = [&share.start, &share.size].map(|it| it.size().unwrap_or_default());
        // A copy, so that the bucket is free for later gradients.
        self.fresh_copy(&whole.view(|layout| layout.slice(0, start, size, 1)))
    }

    /// The bucket is a copy, which costs nothing: the kernels that compute `x` store it there. It is in
    /// row-major order, on which ranks with batches of different sizes still agree.
    fn exchange(&mut self, kind: CollectiveKind, x: &Array) -> Array {
        let [start, wait] =
            [CollectiveHalf::Start, CollectiveHalf::Wait].map(|half| Kind::Collective(kind, half));
        let (bucket, graph, roots) = (self.fresh_copy(x), &self.graph, &self.block.roots);
        let last = roots.iter().rposition(|&root| matches!(graph[root].kind, Kind::Collective(..)));
        let last_wait = last.map(|at| graph.whole(roots[at]));
        let last_start = last.map(|at| graph[roots[at]].operands[0].clone());
        // The checks come first, so that a rank whose batch is bad still has a bucket to say so in.
        let checks = roots[last.map_or(0, |at| at + 1)..].iter().map(|&check| graph.whole(check));
        let needs = [bucket.clone()].into_iter().chain(last_start).chain(checks).collect();
        let started = self.push_into(bucket.node, start, needs);
        let sum = self.push_into(bucket.node, wait, [started].into_iter().chain(last_wait).collect());
        self.block.roots.push(sum.node);
        sum
    }
}
