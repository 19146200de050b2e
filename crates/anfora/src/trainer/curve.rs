//! The losses of a run in a fixed amount of memory, and their picture.

use serde::{Deserialize, Serialize};

use crate::saved::Exact;

const BINS: usize = 512;

const WIDTH: f64 = 720.0;
const HEIGHT: f64 = 400.0;
/// The left, right, top and bottom of the plot.
const FRAME: [f64; 4] = [64.0, WIDTH - 24.0, 36.0, HEIGHT - 44.0];
const COLOURS: [&str; 2] = ["#1f5fbf", "#d1590a"];

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Curve {
    steps: u64,
    /// The sums of the losses of [`width`](Self::width) steps each.
    sums: Vec<Exact>,
    validations: Vec<(u64, Exact)>,
}

impl Curve {
    /// The power of two that fits the steps into the bins.
    fn width(&self) -> u64 {
        self.steps.div_ceil(BINS as u64).next_power_of_two()
    }

    /// Only the first call allocates.
    pub fn add(&mut self, loss: f64) {
        self.sums.resize(BINS, Exact(0.0));
        let before = self.width();
        self.steps = self.steps.saturating_add(1);
        let width = self.width();
        if width > before {
            for at in 0..BINS {
                self.sums[at].0 = self.sums.iter().skip(2 * at).take(2).map(|sum| sum.0).sum();
            }
        }
        self.sums[((self.steps - 1) / width) as usize].0 += loss;
    }

    pub fn add_validation(&mut self, loss: f64) {
        self.validations.push((self.steps, Exact(loss)));
    }

    /// The mean loss of each bin at its middle step, and the validations.
    fn lines(&self) -> [Vec<(f64, f64)>; 2] {
        let (width, steps) = (self.width() as f64, self.steps as f64);
        let means = self.sums.iter().zip(0..).filter_map(|(sum, at)| {
            let count = (steps - f64::from(at) * width).min(width);
            (count > 0.0).then(|| (f64::from(at) * width + (count + 1.0) / 2.0, sum.0 / count))
        });
        let validations = self.validations.iter().map(|&(step, loss)| (step as f64, loss.0));
        let is_finite = |point: &(f64, f64)| point.1.is_finite();
        [means.filter(is_finite).collect(), validations.filter(is_finite).collect()]
    }

    /// Whether the last quarter of the losses lies below the first quarter, or below the first losses of
    /// all, by more than their scatter explains.
    pub fn has_fallen(&self) -> Option<bool> {
        let losses: Vec<_> = self.lines()[0].iter().map(|point| point.1).collect();
        let count = (losses.len() >= 4).then_some(losses.len() / 4)?;
        let mean = |part: &[f64]| part.iter().sum::<f64>() / count as f64;
        let (first, late) = (losses[0], &losses[losses.len() - count..]);
        let (before, after) = (mean(&losses[..count]), mean(late));
        let variance =
            late.iter().map(|loss| (loss - after).powi(2)).sum::<f64>() / (count.max(2) - 1) as f64;
        let exceeds = |start: f64, noise: f64| start - after > noise.max(0.01 * start.abs());
        // A loss that has blown up and come part of the way back has not fallen.
        let is_recovering = after > first + first.abs();
        Some(
            exceeds(first, 3.0 * variance.sqrt())
                || exceeds(before, (8.0 * variance / count as f64).sqrt()) && !is_recovering,
        )
    }

    pub fn svg(&self) -> String {
        let ([left, right, top, bottom], lines) = (FRAME, self.lines());
        let losses = || lines.iter().flatten().map(|point| point.1);
        let (low, high) =
            (losses().reduce(f64::min).unwrap_or(0.0), losses().reduce(f64::max).unwrap_or(1.0));
        let (across, up) = (Scale::linear(0.0, self.steps as f64, 1.0), Scale::fitting(low, high));
        let x = |step| left + across.place(step) * (right - left);
        let y = |loss| bottom - up.place(loss) * (bottom - top);

        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {HEIGHT}' width='{WIDTH}' height='{HEIGHT}' \
             font-family='sans-serif' font-size='12' fill='#333'>\n<title>Loss by step</title>\n\
             <rect width='100%' height='100%' fill='white'/>\n"
        );
        let text = |x: f64, y: f64, style: &str, text: &str| {
            format!("<text x='{x:.1}' y='{y:.1}' {style}>{text}</text>\n")
        };
        for &loss in &up.ticks {
            svg += &format!("<path d='M{left} {:.1}H{right}' stroke='#ddd'/>\n", y(loss));
            svg += &text(left - 8.0, y(loss) + 4.0, "text-anchor='end'", &label(loss));
        }
        for &step in &across.ticks {
            svg += &text(x(step), bottom + 18.0, "text-anchor='middle'", &step.to_string());
        }
        svg += &text((left + right) / 2.0, HEIGHT - 8.0, "text-anchor='middle'", "step");
        let means =
            if self.width() > 1 { format!(", mean of {} steps", self.width()) } else { String::new() };
        let legends =
            [(left, "start", format!("training loss{means}")), (right, "end", "validation loss".into())];
        for ((points, colour), (at, anchor, legend)) in lines.iter().zip(COLOURS).zip(legends) {
            if points.is_empty() {
                continue;
            }
            let spelled: Vec<_> =
                points.iter().map(|&(step, loss)| format!("{:.1},{:.1}", x(step), y(loss))).collect();
            svg += &format!(
                "<polyline points='{}' fill='none' stroke='{colour}' stroke-width='1.5'/>\n",
                spelled.join(" ")
            );
            for &(step, loss) in points.iter().filter(|_| points.len() <= 40) {
                svg +=
                    &format!("<circle cx='{:.1}' cy='{:.1}' r='2.5' fill='{colour}'/>\n", x(step), y(loss));
            }
            svg += &text(at, top - 14.0, &format!("text-anchor='{anchor}' fill='{colour}'"), &legend);
        }
        svg + "</svg>\n"
    }
}

/// An axis from its first tick to its last.
struct Scale {
    ticks: Vec<f64>,
    is_logarithmic: bool,
}

impl Scale {
    /// Ticks at the multiples of a round number, which is at least `finest`.
    fn linear(low: f64, high: f64, finest: f64) -> Self {
        let rough = ((high - low) / 8.0).max(finest);
        let unit = 10f64.powf(rough.log10().floor());
        let gap = [1.0, 2.0, 5.0]
            .map(|times| times * unit)
            .into_iter()
            .find(|&gap| gap >= rough)
            .unwrap_or(10.0 * unit);
        let first = (low / gap).floor();
        let count = ((high / gap).ceil() - first).clamp(1.0, 10.0) as u32;
        Self { ticks: (0..=count).map(|at| (first + f64::from(at)) * gap).collect(), is_logarithmic: false }
    }

    /// Losses that fall a hundredfold would lie on the floor of a linear axis.
    fn fitting(low: f64, high: f64) -> Self {
        if low <= 0.0 || high < 100.0 * low {
            return Self::linear(low, high, (high.abs() * 1e-3).max(1e-30));
        }
        let powers = Self::linear(low.log10(), high.log10(), 1.0).ticks;
        Self { ticks: powers.into_iter().map(|power| 10f64.powf(power)).collect(), is_logarithmic: true }
    }

    /// From 0 to 1.
    fn place(&self, value: f64) -> f64 {
        let [first, last, value] = [self.ticks[0], self.ticks[self.ticks.len() - 1], value]
            .map(|value| if self.is_logarithmic { value.ln() } else { value });
        (value - first) / (last - first)
    }
}

/// A tick without the noise in its last digits.
fn label(value: f64) -> String {
    let value = value as f32;
    if value == 0.0 || (1e-4..1e6).contains(&value.abs()) { value.to_string() } else { format!("{value:e}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_the_mean_of_each_bin() {
        let mut curve = Curve::default();
        (1..=2051).for_each(|step| curve.add(step.into()));
        let [means, _] = curve.lines();
        assert_eq!((means.len(), means[0], means[256]), (257, (4.5, 4.5), (2050.0, 2050.0)));
        assert!(means.iter().all(|(step, loss)| step == loss));
    }
}
