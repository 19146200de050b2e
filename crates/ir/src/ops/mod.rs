//! The operators. Each is defined in one place, and listed once here.

mod activation;
mod attention;
mod batch_norm;
mod calling;
mod control;
mod convolution;
mod create;
mod differentiate;
mod effect;
mod elements;
mod elementwise;
mod fourier;
mod halves;
mod index;
mod layer_norm;
mod layers;
mod length;
mod loss;
mod matmul;
mod optimizer;
mod pooling;
mod quantised;
mod ragged;
mod recurrent;
mod reduce;
mod resize;
mod scan;
mod slice;
mod sliding;
mod softmax;
mod sort;
mod structure;
mod view;

use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;

pub use anfora_core::{Binary, Unary};
use rustc_hash::FxHashMap;

pub use self::{
    activation::*, attention::*, batch_norm::*, calling::*, control::*, convolution::*, create::*,
    differentiate::*, effect::*, elements::*, elementwise::*, fourier::*, index::*, layer_norm::*, length::*,
    loss::*, matmul::*, optimizer::*, pooling::*, quantised::*, ragged::*, recurrent::*, reduce::*,
    resize::*, scan::*, slice::*, sliding::*, softmax::*, sort::*, structure::*, view::*,
};
use crate::error::ensure;
use crate::operator::{Given, Spelled};
use crate::{Attr, Class, Operator, Type, list};

/// What the manual says about an operator.
#[derive(Clone, Debug)]
pub struct ManualEntry {
    pub name: &'static str,
    pub operands: &'static str,
    /// Each one's name, default and note.
    pub attributes: Vec<(&'static str, Option<Attr>, &'static str)>,
    pub note: &'static str,
}

type OpReader = fn(&str, &mut Given<'_>) -> Result<Op, String>;

macro_rules! registry {
    ($($op:ident)*) => {
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub enum Op { $($op($op),)* }

        $(impl From<$op> for Op {
            fn from(op: $op) -> Self { Self::$op(op) }
        })*

        impl Deref for Op {
            type Target = dyn Operator;
            fn deref(&self) -> &Self::Target {
                match self { $(Self::$op(op) => op,)* }
            }
        }

        impl DerefMut for Op {
            fn deref_mut(&mut self) -> &mut Self::Target {
                match self { $(Self::$op(op) => op,)* }
            }
        }

        /// Every operator that can be called by name.
        pub fn manual() -> Vec<ManualEntry> {
            [$(<$op as Spelled>::manual()),*].concat()
        }

        static READERS: LazyLock<FxHashMap<&str, OpReader>> = LazyLock::new(|| {
            let mut readers = FxHashMap::<&str, OpReader>::default();
            $(for entry in <$op as Spelled>::manual() {
                readers.insert(entry.name, |name, given| $op::read(name, given).map(Op::$op));
            })*
            readers
        });
    };
}

registry! {
    Parameter Constant Literal Function WeightRef Tuple Get Identity Partial Call

    State Load Assign AllReduce ReduceScatter AllGather UpdateState Depend

    If While Scan

    Keyword Spread WithSignature WithKeywords UnpackGraph

    Grad Watch Backprop StopGradient CustomGradient

    Unary Binary Select Cast Sign Clamp

    Iota Dims Length RandomUniform Dropout

    Reshape Transpose Broadcast SumTo Concat Materialize

    Slice Unslice Windows Fold Pad

    Reduce Mean ArgMax ArgSort CumSum

    Gather ScatterAdd ScatterReduce CheckRange

    MatMul Linear GroupedMatMul GroupedMatMulGrad LiveMatMul

    Unpack Adaptable

    Relu Sigmoid Silu Softplus Gelu GeluGrad

    Softmax SoftmaxGrad SoftmaxGradExt LogSoftmax

    Attention FusedAttention FusedAttentionGrad

    LayerNorm LayerNormGrad LayerNormXBackprop LayerNormBetaGammaBackprop RmsNorm BatchNorm

    Conv ConvGrad ConvTranspose MaxPool MaxPoolGrad SumPool

    Recurrent

    CrossEntropy BinaryCrossEntropy

    ApplySgd ApplyMomentum ApplyRmsProp ApplyCenteredRmsProp ApplyFtrl ApplyAdam ApplyAmsgrad ApplyAdagrad
}

impl Op {
    /// The names that [`Op::from_name`] knows, sorted.
    pub fn names() -> Vec<&'static str> {
        let mut names: Vec<_> = READERS.keys().copied().collect();
        names.sort_unstable();
        names
    }

    pub fn exists(name: &str) -> bool {
        READERS.contains_key(name)
    }

    /// An operator from its spelling in text. Attributes that are left out take their defaults.
    pub fn from_name(name: &str, attributes: &[(&str, Attr)]) -> Result<Self, String> {
        let read = READERS.get(name).ok_or_else(|| format!("unknown operator `{name}`"))?;
        let mut given = Given { attributes, asked: Vec::new() };
        let op = read(name, &mut given).map_err(|why| format!("{name}: {why}"))?;
        for (key, _) in attributes {
            ensure!(
                given.asked.contains(key),
                "{name} has no attribute `{key}` (it has: {})",
                list(&given.asked)
            );
        }
        Ok(op)
    }

    /// Whether two nodes with this operator are different even when their inputs are the same.
    pub fn is_unique(&self) -> bool {
        matches!(self, Self::Parameter(_) | Self::Watch(_))
    }

    /// For an operator that draws random numbers, what sets them apart from those of others with its key.
    pub fn random_site_mut(&mut self) -> Option<&mut i64> {
        match self {
            Self::RandomUniform(RandomUniform { site, .. })
            | Self::Dropout(Dropout { site, .. })
            | Self::FusedAttention(FusedAttention { site, .. })
            | Self::FusedAttentionGrad(FusedAttentionGrad { site, .. }) => Some(site),
            _ => None,
        }
    }

    /// How many of these operands come before the state token, if there is one.
    pub fn operand_count(&self, inputs: &[Type]) -> usize {
        let takes_token = matches!(self.class(), Class::Updates(_) | Class::Calls)
            || matches!(self, Self::Load(_))
            || self.is_collective();
        inputs.len() - usize::from(takes_token && inputs.last() == Some(&Type::State))
    }

    /// Checks the operands, brings the attributes into canonical form, and gives the result's type.
    pub fn type_check(&mut self, inputs: &[Type]) -> Result<Type, String> {
        let inputs = &inputs[..self.operand_count(inputs)];
        ensure!(self.arity().contains(&inputs.len()), "expected the operands ({})", self.operands());
        if !matches!(self.class(), Class::Values | Class::Calls) {
            if inputs.contains(&Type::Unknown) {
                return Ok(Type::Unknown);
            }
            if !matches!(self.class(), Class::Updates(_)) {
                inputs.iter().try_for_each(|input| input.as_tensor().map(drop))?;
            }
        }
        if let Some(Type::Tensor(first)) = inputs.first() {
            self.wrap_axes(first.rank())?;
        }
        self.canonicalize(inputs)?;
        let result = self.infer(inputs)?;
        result
            .items()
            .iter()
            .filter_map(|item| item.as_tensor().ok())
            .try_for_each(|item| item.validate())?;
        Ok(result)
    }
}
