//! Where the elements of an array lie in a buffer.

use anfora_core::contiguous_strides;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub shape: Vec<usize>,
    /// Zero for every axis of size 1.
    pub strides: Vec<isize>,
    pub offset: isize,
}

impl Layout {
    fn new(axes: impl IntoIterator<Item = (usize, isize)>, offset: isize) -> Self {
        let (shape, strides) =
            axes.into_iter().map(|(size, stride)| (size, if size == 1 { 0 } else { stride })).unzip();
        Self { shape, strides, offset }
    }

    pub fn row_major(shape: &[usize]) -> Self {
        Self::new(shape.iter().copied().zip(contiguous_strides(shape)), 0)
    }

    /// A dense layout whose axes lie in memory in `order`, outermost first.
    pub fn dense(shape: &[usize], order: &[usize]) -> Self {
        let stored: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        Self::row_major(&stored).unpermute(order)
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + Clone + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether some element occurs more than once because an axis was broadcast.
    pub fn repeats(&self) -> bool {
        self.axes().any(|(size, stride)| size > 1 && stride == 0)
    }

    /// With one element along each axis that was broadcast.
    pub fn without_repeats(&self) -> Self {
        Self::new(self.axes().map(|(size, stride)| (if stride == 0 { 1 } else { size }, stride)), self.offset)
    }

    /// The axes from the largest stride to the smallest. Those that do not move keep their places.
    pub fn memory_order(&self) -> Vec<usize> {
        let mut moving: Vec<_> = (0..self.shape.len()).filter(|&axis| self.strides[axis] != 0).collect();
        moving.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].abs()));
        let mut moving = moving.into_iter();
        let next = |axis: usize| if self.strides[axis] == 0 { axis } else { moving.next().unwrap_or(axis) };
        (0..self.shape.len()).map(next).collect()
    }

    /// The fewest axes that visit the same elements in the same order.
    pub fn coalesced(&self) -> Self {
        Self::new(self.merged_axes(), self.offset)
    }

    fn merged_axes(&self) -> Vec<(usize, isize)> {
        let mut axes: Vec<(usize, isize)> = Vec::new();
        for (size, stride) in self.axes().filter(|&(size, _)| size != 1) {
            match axes.last_mut() {
                Some(outer) if outer.1 == stride * size as isize => *outer = (outer.0 * size, stride),
                _ => axes.push((size, stride)),
            }
        }
        axes
    }

    /// Whether this visits the `len` elements of a buffer in order, each `repeat` times in a row.
    pub fn sweeps(&self, len: usize, repeat: usize) -> bool {
        let expected = [(len, 1), (repeat, 0)].into_iter().filter(|&(size, _)| size != 1);
        self.offset == 0 && expected.eq(self.merged_axes())
    }

    /// The lowest and the highest element.
    pub fn span(&self) -> (isize, isize) {
        let reaches = self.axes().map(|(size, stride)| (size as isize - 1) * stride);
        let (back, forth) =
            reaches.fold((0, 0), |(back, forth), reach| (back + reach.min(0), forth + reach.max(0)));
        (self.offset + back, self.offset + forth)
    }

    /// The same elements under another shape, if strides can express it.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        if self.count() == 0 {
            return Some(Self::row_major(shape));
        }
        let (mut old, mut rest, mut axes) = (self.merged_axes(), (1, 0), Vec::with_capacity(shape.len()));
        for &size in shape.iter().rev() {
            if rest.0 == 1 && size != 1 {
                rest = old.pop()?;
            }
            if !rest.0.is_multiple_of(size) {
                return None;
            }
            axes.push((size, rest.1));
            rest = (rest.0 / size, rest.1 * size as isize);
        }
        Some(Self::new(axes.into_iter().rev(), self.offset))
    }

    /// This view of a dense copy of `source`, as a view of what `source` views, if strides can express it.
    pub fn through(&self, source: &Self) -> Option<Self> {
        if let [(_, step)] = source.merged_axes()[..] {
            let axes = self.axes().map(|(size, stride)| (size, stride * step));
            return Some(Self::new(axes, source.offset + self.offset * step));
        }
        let (mut strides, mut offset, mut unit) = (vec![0; self.shape.len()], source.offset, 1);
        for (size, step) in source.merged_axes().into_iter().rev() {
            let end = unit * size as isize;
            let first = self.offset % end / unit;
            let mut reach = [first; 2];
            for (at, (count, stride)) in self.axes().enumerate() {
                if (unit..end).contains(&stride.abs()) {
                    (stride % unit == 0).then_some(())?;
                    reach[usize::from(stride > 0)] += (count as isize - 1) * stride / unit;
                    strides[at] = stride / unit * step;
                }
            }
            // No axis of the view may run on into the source's next.
            (reach[0] >= 0 && reach[1] < size as isize).then_some(())?;
            (offset, unit) = (offset + first * step, end);
        }
        Some(Self::new(self.shape.iter().copied().zip(strides), offset))
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        Self::new(order.iter().map(|&axis| (self.shape[axis], self.strides[axis])), self.offset)
    }

    /// Undoes [`permute`](Self::permute).
    pub fn unpermute(&self, order: &[usize]) -> Self {
        let mut inverse: Vec<_> = (0..order.len()).collect();
        inverse.sort_by_key(|&at| order[at]);
        self.permute(&inverse)
    }

    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let strides =
            std::iter::repeat_n(0, shape.len() - self.shape.len()).chain(self.strides.iter().copied());
        Self::new(shape.iter().copied().zip(strides), self.offset)
    }

    /// This layout with other axes, given as sizes and strides, in place of a run of its own.
    pub fn splice(
        &self,
        axes: std::ops::Range<usize>,
        new: impl IntoIterator<Item = (usize, isize)>,
    ) -> Self {
        Self::new(self.axes().take(axes.start).chain(new).chain(self.axes().skip(axes.end)), self.offset)
    }

    pub fn slice(&self, axis: usize, start: usize, size: usize, step: isize) -> Self {
        let stride = self.strides[axis];
        let picked = self.splice(axis..axis + 1, [(size, stride.saturating_mul(step))]);
        Self { offset: self.offset + start as isize * stride, ..picked }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn elements(layout: &Layout) -> Vec<isize> {
        layout.axes().fold(vec![layout.offset], |starts, (size, stride)| {
            starts.iter().flat_map(|start| (0..size as isize).map(move |at| start + at * stride)).collect()
        })
    }

    #[test]
    fn a_view_of_a_copy_picks_the_same_elements_from_its_source() {
        let whole = Layout::row_major(&[4, 3, 6]);
        let sources =
            [whole.slice(1, 1, 1, 1), whole.slice(0, 2, 2, -1).slice(1, 0, 2, 2), whole.slice(2, 1, 2, 2)];
        for source in &sources {
            for shape in [[24, 1, 1], [4, 2, 3], [2, 2, 6], [3, 2, 4], [2, 6, 2]] {
                let dense = Layout::row_major(&shape);
                let (last, flipped) =
                    (dense.slice(0, 1, shape[0] - 1, 1), dense.slice(2, shape[2] - 1, shape[2], -1));
                for view in [dense.permute(&[1, 0, 2]), last, flipped, dense] {
                    let Some(direct) = view.through(source) else { continue };
                    let expected: Vec<_> =
                        elements(&view).iter().map(|&at| elements(source)[at as usize]).collect();
                    assert_eq!(elements(&direct), expected, "{view:?} of {source:?}");
                }
            }
        }
        let heads = Layout::row_major(&[4, 2, 3]).permute(&[1, 0, 2]).through(&sources[0]);
        assert_eq!(heads, Some(Layout { shape: vec![2, 4, 3], strides: vec![3, 18, 1], offset: 6 }));
    }
}
