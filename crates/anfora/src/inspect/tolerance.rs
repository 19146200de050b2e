//! How far a compiled result may lie from the reference before it counts as wrong.

use std::collections::BTreeMap;

use anfora_ir::eval::ExactArray;

use crate::DType;

/// Something that a step gives or keeps. Faults are reported in this order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Quantity {
    Output(usize),
    /// By the name of its weight.
    Gradient(String),
    /// A weight, a buffer or optimizer state.
    Kept(String),
}

pub type Results = BTreeMap<Quantity, ExactArray>;

/// The absolute tolerance, as a share of a tensor's largest element or change, and the relative one.
fn shares(dtype: DType) -> (f64, f64) {
    match dtype {
        DType::F64 => (1e-9, 4.0 * f64::EPSILON),
        DType::F32 => (1e-4, 4.0 * f64::from(f32::EPSILON)),
        DType::F16 | DType::BF16 => (2e-2, 1.6e-2),
        _ => (0.0, 0.0),
    }
}

/// A gradient that should be zero is noise on the scale of the others, by this share of the tolerance.
const GRADIENT_FLOOR: f64 = 1e-2;

/// Kernels may err by this many times what rounding each result to its type does.
const ROUNDING_MARGIN: f64 = 16.0;

fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(f64::abs).filter(|value| value.is_finite()).fold(0.0, f64::max)
}

fn distances<'a>(a: &'a ExactArray, b: &'a ExactArray) -> impl Iterator<Item = f64> + 'a {
    a.elements.iter().zip(b.elements.iter()).map(|(a, b)| (a.as_f64() - b.as_f64()).abs())
}

pub struct Expectation {
    pub results: Results,
    /// The error allowed throughout each tensor.
    pub margins: BTreeMap<Quantity, f64>,
    /// The further error that is allowed in single elements.
    extra: BTreeMap<Quantity, Vec<f64>>,
}

impl Expectation {
    /// A weight's tolerance scales with its change from `before`, and not with its size.
    pub fn new(results: Results, before: impl Fn(&str) -> Option<ExactArray>) -> Self {
        let gradients = results.iter().filter(|(quantity, _)| matches!(quantity, Quantity::Gradient(_)));
        let floor = GRADIENT_FLOOR * largest(gradients.map(|(_, gradient)| largest(gradient.to_f64())));
        let margin = |(quantity, value): (&Quantity, &ExactArray)| {
            let scale = match quantity {
                Quantity::Output(_) => largest(value.to_f64()),
                Quantity::Gradient(_) => largest(value.to_f64()) + floor,
                Quantity::Kept(name) => before(name).map_or(0.0, |before| largest(distances(value, &before))),
            };
            (quantity.clone(), shares(value.dtype).0 * scale)
        };
        Self { margins: results.iter().map(margin).collect(), results, extra: BTreeMap::new() }
    }

    /// Allows for what the reference itself does when it rounds every result.
    pub fn allow_rounding(&mut self, rounded: &Results) {
        for (quantity, margin) in &mut self.margins {
            if let Some(rounded) = rounded.get(quantity).filter(|rounded| rounded.dtype.is_float()) {
                *margin += ROUNDING_MARGIN * largest(distances(&self.results[quantity], rounded));
            }
        }
    }

    /// Allows for results that acceptable gradients give. Adam turns noise near zero into a whole step.
    pub fn allow_variation(&mut self, varied: &Results) {
        for (quantity, varied) in varied.iter().filter(|(quantity, _)| self.results.contains_key(quantity)) {
            let extra =
                self.extra.entry(quantity.clone()).or_insert_with(|| vec![0.0; varied.elements.len()]);
            for (extra, distance) in extra.iter_mut().zip(distances(&self.results[quantity], varied)) {
                *extra = extra.max(2.0 * distance);
            }
        }
    }

    /// The first quantity that is out of bounds, and how.
    pub fn violation(&self, found: &Results) -> Option<(&Quantity, String)> {
        self.results.iter().find_map(|(quantity, expected)| {
            let (margin, extra, share) =
                (self.margins[quantity], self.extra.get(quantity), shares(expected.dtype).1);
            let found = match found.get(quantity) {
                Some(found) if found.shape != expected.shape => {
                    return Some((quantity, format!("should be {}, but is {}", expected.ty(), found.ty())));
                }
                Some(found) => found.to_f64(),
                // A weight that gets no gradient has no slots, and is judged by its gradient alone.
                None if matches!(quantity, Quantity::Kept(_)) => return None,
                None => vec![0.0; expected.elements.len()],
            };
            let expected = expected.to_f64();
            let agrees = |at: usize| {
                let (a, b) = (expected[at], found[at]);
                let allowed = margin + share * a.abs() + extra.map_or(0.0, |extra| extra[at]);
                a == b || a.is_nan() && b.is_nan() || a.is_finite() && (a - b).abs() <= allowed
            };
            let at = (0..expected.len()).find(|&at| !agrees(at))?;
            let place = if expected.len() == 1 { String::new() } else { format!("at element {at} ") };
            Some((quantity, format!("{place}should be {:.6e}, but is {:.6e}", expected[at], found[at])))
        })
    }
}
