//! Element types, host tensors and scalar functions: the vocabulary that graphs and kernels share.

mod dtype;
mod function;
mod interrupt;
mod random;
mod room;
mod scalar;
mod tensor;

pub use dtype::{DType, Element};
pub use function::{AcceptedTypes, Binary, Reduction, Unary};
pub use interrupt::{Interrupts, set_interrupt_test};
pub use random::{random_stream, split_mix, split_mix_next, uniform};
pub use room::{require_room, try_with_capacity};
pub use scalar::Scalar;
pub use tensor::{Tensor, TensorError, contiguous_strides, element_count, strided_offsets};
