//! Convolution as one step, for a back end that has kernels of its own for it.

use crate::{StepOperand, View};

/// `y[n, g, o, p...] = Σ x[n, g, c, p · stride + t · dilation - pad...] · weight[g, o, c, t...]`, summed over
/// `c` and `t`, or one of its two gradients. Outside its extents, `x` is zero.
///
/// The three arrays have one float type, no extent is zero, and the result overlaps neither operand.
#[derive(Clone, Debug)]
pub struct Conv {
    pub result: ConvResult,
    pub batch: usize,
    pub groups: usize,
    /// The channels of one group.
    pub inputs: usize,
    pub outputs: usize,
    pub axes: Vec<ConvAxis>,
    pub x: View,
    pub weight: View,
    pub y: View,
}

/// Which array is written. For a gradient, `y` holds the gradient of the forward result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvResult {
    Y,
    InputGradient,
    WeightGradient,
}

/// A spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvAxis {
    /// The extents in `x`, `weight` and `y`.
    pub input: usize,
    pub taps: usize,
    pub output: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The zeros before the first element.
    pub pad: isize,
}

impl ConvAxis {
    fn is_padded_evenly(&self) -> bool {
        let padded = usize::try_from(self.pad).ok().map(|pad| self.input + 2 * pad);
        let room = padded.and_then(|padded| padded.checked_sub(self.dilation * (self.taps - 1) + 1));
        room.and_then(|room| room.checked_div(self.stride)) == Some(self.output - 1)
    }
}

impl Conv {
    pub const MAX_AXES: usize = 3;
    pub const MAX_ELEMENTS: usize = i32::MAX as usize;

    /// Whether libraries take it: it is within the two limits, and each axis has as many zeros after it as before.
    pub fn is_usual(&self) -> bool {
        (1..=Self::MAX_AXES).contains(&self.axes.len())
            && self.axes.iter().all(ConvAxis::is_padded_evenly)
            && self.extents().iter().all(|extents| extents.iter().product::<usize>() <= Self::MAX_ELEMENTS)
    }

    /// The extents of `x`, `weight` and `y`.
    pub fn extents(&self) -> [Vec<usize>; 3] {
        let Self { batch, groups, inputs, outputs, .. } = *self;
        let with = |leading: [usize; 3], spatial: fn(&ConvAxis) -> usize| {
            leading.into_iter().chain(self.axes.iter().map(spatial)).collect()
        };
        [
            with([batch, groups, inputs], |axis| axis.input),
            with([groups, outputs, inputs], |axis| axis.taps),
            with([batch, groups, outputs], |axis| axis.output),
        ]
    }

    /// The result's position among `x`, `weight` and `y`.
    pub fn result_position(&self) -> usize {
        match self.result {
            ConvResult::InputGradient => 0,
            ConvResult::WeightGradient => 1,
            ConvResult::Y => 2,
        }
    }

    /// In the order of [`views_mut`](Self::views_mut).
    pub fn operands(&self) -> Vec<StepOperand<'_>> {
        let all = [&self.x, &self.weight, &self.y].into_iter().zip(self.extents());
        let mut all: Vec<_> =
            all.map(|(view, extents)| StepOperand { view, extents, is_written: false }).collect();
        all[self.result_position()].is_written = true;
        all[self.result_position()..].rotate_left(1);
        all
    }

    /// The two operands, and then the result.
    pub fn views_mut(&mut self) -> Vec<&mut View> {
        let (result, mut all) = (self.result_position(), vec![&mut self.x, &mut self.weight, &mut self.y]);
        all[result..].rotate_left(1);
        all
    }

    pub fn operations(&self) -> f64 {
        let spatial = self.axes.iter().flat_map(|axis| [axis.taps, axis.output]);
        let extents = [self.batch, self.groups, self.inputs, self.outputs].into_iter().chain(spatial);
        2.0 * extents.map(|extent| extent as f64).product::<f64>()
    }
}
