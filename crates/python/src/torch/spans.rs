use pyo3::prelude::*;

/// How many bytes of memory each of some tensors spans, and whether it is written.
#[pyclass(frozen, module = "anfora._native")]
pub struct Spans(Vec<(usize, bool)>);

#[pymethods]
impl Spans {
    #[new]
    fn new(spans: Vec<(usize, bool)>) -> Self {
        Self(spans)
    }

    /// The position of a tensor that has lost its memory, or that overlaps another of which one is written.
    fn conflict(&self, addresses: Vec<usize>) -> Option<usize> {
        let mut order: Vec<_> =
            (0..self.0.len().min(addresses.len())).filter(|&at| self.0[at].0 > 0).collect();
        order.sort_unstable_by_key(|&at| addresses[at]);
        // A null address is treated as a written span, so that a tensor with no memory is a conflict.
        let (mut end_of_any, mut end_of_written) = (1, 1);
        order.into_iter().find(|&at| {
            let (start, (bytes, is_written)) = (addresses[at], self.0[at]);
            let overlaps = start < if is_written { end_of_any } else { end_of_written };
            end_of_any = end_of_any.max(start.saturating_add(bytes));
            if is_written {
                end_of_written = end_of_written.max(start.saturating_add(bytes));
            }
            overlaps
        })
    }
}
