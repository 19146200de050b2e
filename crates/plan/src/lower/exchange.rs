//! Sums over the ranks.

use super::arrays::Arrays;
use crate::graph::{Array, Kind};

impl Arrays {
    /// The bucket is a copy, which costs nothing: the kernels that compute `x` store it there. It is in
    /// row-major order, on which ranks with batches of different sizes still agree.
    pub fn all_reduce(&mut self, x: &Array) -> Array {
        if x.layout.count() == 0 {
            return x.clone();
        }
        let (bucket, graph, roots) = (self.fresh_copy(x), &self.graph, &self.block.roots);
        let last = roots.iter().rposition(|&root| graph[root].kind == Kind::Receive);
        let last_receive = last.map(|at| graph.whole(roots[at]));
        let last_send = last.map(|at| graph[roots[at]].operands[0].clone());
        // The checks come first, so that a rank whose batch is bad still has a bucket to say so in.
        let checks = roots[last.map_or(0, |at| at + 1)..].iter().map(|&check| graph.whole(check));
        let needs = [bucket.clone()].into_iter().chain(last_send).chain(checks).collect();
        let sent = self.push_into(bucket.node, Kind::Send, needs);
        let sum =
            self.push_into(bucket.node, Kind::Receive, [sent].into_iter().chain(last_receive).collect());
        self.block.roots.push(sum.node);
        sum
    }
}
