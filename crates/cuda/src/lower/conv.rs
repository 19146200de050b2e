//! Convolutions, by cuDNN.

use anfora_core::{DType, contiguous_strides};
use anfora_program::{Conv, ConvAxis, ConvResult, StepOperand, View};

use super::{DnnCall, LaunchLowerer, LibraryCall};
use crate::memory::PACK_BYTES;

/// A convolution over dense arrays, as cuDNN describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DenseConv {
    pub result: ConvResult,
    pub dtype: DType,
    pub tf32: bool,
    channels_last: bool,
    pub batch: usize,
    pub groups: usize,
    /// The channels of one group.
    pub inputs: usize,
    pub outputs: usize,
    /// It takes two spatial axes or three.
    rank: usize,
    axes: [ConvAxis; Conv::MAX_AXES],
}

impl DenseConv {
    pub fn axes(&self) -> &[ConvAxis] {
        &self.axes[Conv::MAX_AXES - self.rank..]
    }

    /// The extents and strides of `x`, the weight and `y`, whose second axes are channels.
    pub fn arrays(&self) -> [(Vec<usize>, Vec<isize>); 3] {
        let array = |outer: usize, channels: usize, spatial: fn(&ConvAxis) -> usize| {
            let extents: Vec<_> =
                [outer, channels].into_iter().chain(self.axes().iter().map(spatial)).collect();
            let (mut stored, turn) = (extents.clone(), usize::from(self.channels_last));
            stored[1..].rotate_left(turn);
            let mut strides = contiguous_strides(&stored);
            strides[1..].rotate_right(turn);
            (extents, strides)
        };
        [
            array(self.batch, self.groups * self.inputs, |axis| axis.input),
            array(self.groups * self.outputs, self.inputs, |axis| axis.taps),
            array(self.batch, self.groups * self.outputs, |axis| axis.output),
        ]
    }
}

impl LaunchLowerer<'_> {
    pub(super) fn conv(&mut self, conv: &Conv) {
        let &Conv { result, batch, groups, inputs, outputs, .. } = conv;
        let (dtype, given) = (self.memory.dtype(conv.x.buffer), conv.axes.len());
        let mut axes =
            [ConvAxis { input: 1, taps: 1, output: 1, stride: 1, dilation: 1, pad: 0 }; Conv::MAX_AXES];
        axes[Conv::MAX_AXES - given..].copy_from_slice(&conv.axes);
        let (tf32, channels_last) =
            (self.limits.conv_tf32 && dtype == DType::F32, self.limits.channels_last(dtype));
        let rank = given.max(2);
        let dense =
            DenseConv { result, dtype, tf32, channels_last, batch, groups, inputs, outputs, rank, axes };

        let (mut operands, mut copy_back) = (Vec::new(), None);
        let views = [&conv.x, &conv.weight, &conv.y].into_iter().zip(conv.extents());
        for (at, ((view, extents), (_, mut strides))) in views.zip(dense.arrays()).enumerate() {
            let (writes, grouped) = (at == conv.result_position(), usize::from(at != 1));
            strides.drain(2..2 + rank - given);
            strides.insert(grouped, strides[grouped] * extents[grouped + 1] as isize);
            let is_dense =
                (0..extents.len()).all(|axis| extents[axis] == 1 || view.strides[axis] == strides[axis]);
            let mut view = view.clone();
            if !is_dense
                || !self.memory.is_aligned(&view, PACK_BYTES)
                || writes && self.memory.is_guarded(&view)
            {
                let copy = View { strides, ..self.memory.scratch(dtype, &extents) };
                let original = std::mem::replace(&mut view, copy);
                match writes {
                    true => copy_back = Some((view.clone(), original, extents.clone())),
                    false => self.copy(&original, &view, &extents),
                }
            }
            operands.push((view, extents, writes));
        }
        let call = DnnCall::Conv(dense);
        let operands = Vec::from_iter(operands.iter().map(|(view, extents, is_written)| StepOperand {
            view,
            extents: extents.clone(),
            is_written: *is_written,
        }));
        self.call_cudnn(call, &operands, (self.workspace_bytes)(&LibraryCall::Cudnn(call)).unwrap_or(0));
        copy_back.into_iter().for_each(|(from, to, extents)| self.copy(&from, &to, &extents));
    }
}
