use std::str::FromStr;

use crate::Error;

/// What a [`Trainer`](crate::Trainer) minimises: a mean over all elements of the model's first output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// The output holds logits or a softmax of them. The target holds class numbers, of which -100 is
    /// ignored, and lacks the axis of the classes; or it has the output's shape, and holds probabilities.
    CrossEntropy,
    /// The output holds logits or their sigmoid, and the target a probability for each.
    BinaryCrossEntropy,
    MeanSquared,
    MeanAbsolute,
    /// The output is the loss, and there is no target.
    Output,
}

const NAMES: [(&str, Loss); 5] = [
    ("cross-entropy", Loss::CrossEntropy),
    ("binary-cross-entropy", Loss::BinaryCrossEntropy),
    ("mse", Loss::MeanSquared),
    ("l1", Loss::MeanAbsolute),
    ("output", Loss::Output),
];

/// Reads `cross-entropy`, `binary-cross-entropy` or `bce`, `mse`, `l1` or `output`.
impl FromStr for Loss {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let spelling = name.to_lowercase().replace('_', "-").replace("bce", "binary-cross-entropy");
        let known = NAMES.iter().find(|(known, _)| *known == spelling);
        known
            .map(|&(_, loss)| loss)
            .ok_or_else(|| crate::error::unknown("loss", name, NAMES.map(|(name, _)| name)))
    }
}

impl std::fmt::Display for Loss {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        NAMES.iter().filter(|(_, loss)| loss == self).try_for_each(|(name, _)| f.write_str(name))
    }
}
