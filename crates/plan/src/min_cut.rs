//! The cheapest cut of a network, by shortest augmenting paths.

pub struct Network {
    /// For each vertex, the edges that leave it.
    edges_from: Vec<Vec<usize>>,
    /// Each edge's head and the capacity that it has left. Edge `e ^ 1` is its reverse.
    edges: Vec<(usize, usize)>,
}

impl Default for Network {
    fn default() -> Self {
        Self { edges_from: vec![Vec::new(); 2], edges: Vec::new() }
    }
}

impl Network {
    pub const SOURCE: usize = 0;
    pub const SINK: usize = 1;
    /// The capacity of an edge that no cut may cross.
    pub const UNCUT: usize = usize::MAX / 4;

    pub fn add_vertex(&mut self) -> usize {
        self.edges_from.push(Vec::new());
        self.edges_from.len() - 1
    }

    pub fn connect(&mut self, from: usize, to: usize, capacity: usize) {
        for (tail, head, capacity) in [(from, to, capacity), (to, from, 0)] {
            self.edges_from[tail].push(self.edges.len());
            self.edges.push((head, capacity));
        }
    }

    /// Whether each vertex lies with the sink, in the minimum cut that leaves it the fewest.
    pub fn sink_side(mut self) -> Vec<bool> {
        loop {
            let toward_sink = self.paths_to_sink();
            let reaches_sink = |vertex: usize| vertex == Self::SINK || toward_sink[vertex].is_some();
            let mut starts = self.edges_from[Self::SOURCE].clone();
            starts.retain(|&edge| self.edges[edge].1 > 0 && reaches_sink(self.edges[edge].0));
            if starts.is_empty() {
                return (0..toward_sink.len()).map(reaches_sink).collect();
            }
            // One search serves all paths, so many small problems side by side take as many rounds as one.
            for start in starts {
                let path: Vec<_> =
                    std::iter::successors(Some(start), |&edge| toward_sink[self.edges[edge].0]).collect();
                let flow = path.iter().map(|&edge| self.edges[edge].1).min().unwrap_or(0);
                for edge in path {
                    self.edges[edge].1 -= flow;
                    self.edges[edge ^ 1].1 += flow;
                }
            }
        }
    }

    /// For each inner vertex that can still send to the sink, the first edge of its shortest path.
    fn paths_to_sink(&self) -> Vec<Option<usize>> {
        let (mut first_edges, mut queue, mut next) = (vec![None; self.edges_from.len()], vec![Self::SINK], 0);
        while let Some(&vertex) = queue.get(next) {
            next += 1;
            for &edge in &self.edges_from[vertex] {
                let other = self.edges[edge].0;
                if self.edges[edge ^ 1].1 > 0 && other > Self::SINK && first_edges[other].is_none() {
                    first_edges[other] = Some(edge ^ 1);
                    queue.push(other);
                }
            }
        }
        first_edges
    }
}
