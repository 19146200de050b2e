//! Describes a convolution to cuDNN.

use std::rc::Rc;

use anfora_core::DType;
use anfora_program::ConvResult;
use cudarc::cudnn::sys::cudnnConvolutionMode_t as Mode;

use super::descriptor::{Descriptor, Kept, Value};
use super::{Class, Cudnn, Kind, Name, Result};
use crate::lower::DenseConv;

pub(super) fn operation(cudnn: &'static Cudnn, conv: &DenseConv) -> Result<Rc<Descriptor>> {
    let array = |((extents, strides), id): ((Vec<usize>, Vec<isize>), i64)| {
        let strides = Vec::from_iter(strides.into_iter().map(isize::unsigned_abs));
        Descriptor::tensor(cudnn, id, conv.dtype, [&extents, &strides], Kept::OnDevice)
    };
    let arrays = conv.arrays().into_iter().zip(1..).map(array).collect::<Result<Vec<_>>>()?;
    let [strides, dilations, pads] = [0, 1, 2].map(|at| {
        Vec::from_iter(
            conv.axes().iter().map(|axis| [axis.stride as i64, axis.dilation as i64, axis.pad as i64][at]),
        )
    });
    let correlation = Value::Choice(Kind::CUDNN_TYPE_CONVOLUTION_MODE, Mode::CUDNN_CROSS_CORRELATION as u32);
    let attributes = [
        (Name::CUDNN_ATTR_CONVOLUTION_COMP_TYPE, Value::data_type(DType::F32)),
        (Name::CUDNN_ATTR_CONVOLUTION_CONV_MODE, correlation),
        (Name::CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Value::Integers(&[pads.len() as i64])),
        (Name::CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Value::Integers(&pads)),
        (Name::CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Value::Integers(&pads)),
        (Name::CUDNN_ATTR_CONVOLUTION_DILATIONS, Value::Integers(&dilations)),
        (Name::CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Value::Integers(&strides)),
    ];
    let window = Descriptor::new(cudnn, Class::CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, &attributes)?;
    let (class, names) = attributes_of(conv.result);
    let values =
        arrays.iter().chain([&window]).map(Value::Part).chain([Value::Float(1.0), Value::Float(0.0)]);
    Descriptor::new(cudnn, class, &Vec::from_iter(names.into_iter().zip(values)))
}

/// An operation's class, and what it calls `x`, the weight, `y`, the window, and the factors of new and old results.
fn attributes_of(result: ConvResult) -> (Class, [Name; 6]) {
    match result {
        ConvResult::Y => (
            Class::CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
        ConvResult::InputGradient => (
            Class::CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        ConvResult::WeightGradient => (
            Class::CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
    }
}
