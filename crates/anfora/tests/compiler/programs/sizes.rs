//! The sizes that one program is built for: short or long, and known, symbolic or from data.

use anfora_ir::{Bindings, Dim};

use crate::support::Random;

/// Primes, which no vector or block divides, and lengths around a power of two.
const LONG: [usize; 8] = [257, 509, 1021, 1024, 1025, 2053, 3001, 4099];

pub struct Sizes {
    /// The values of the symbols in each run of the program.
    pub bindings: Vec<Bindings>,
    /// The shapes that the inputs have.
    pub shapes: [Vec<Dim>; 2],
    /// The most elements of a value, which bounds the reference's time.
    pub limit: usize,
    /// If `n` comes from data, its bound, which it reaches in one run.
    pub bound_of_n: Option<usize>,
}

impl Sizes {
    pub fn draw(random: &mut Random) -> Self {
        let (is_symbolic, is_long) = (random.below(3) == 0, random.below(12) == 0);
        let long = random.pick(&LONG);
        let mut shape = || {
            let rank = random.pick(if is_long { &[1, 2, 2, 2, 3] } else { &[0, 1, 2, 2, 2, 3, 3, 4] });
            let is_narrow = rank > 2 || is_long;
            let sizes: &[usize] = if is_narrow { &[1, 2, 2, 3, 4] } else { &[1, 2, 3, 4, 6, 8, 9, 16, 17] };
            let mut size = |_| match random.below(60) {
                0 => Dim::from(0),
                ..30 if is_symbolic && !is_long => Dim::from(random.pick(&["m", "n"])),
                _ => Dim::from(random.pick(sizes)),
            };
            let mut shape: Vec<_> = (0..rank).map(&mut size).collect();
            if is_long {
                shape[random.below(rank)] = if is_symbolic { "n".into() } else { long.into() };
            }
            shape
        };
        let shapes = [shape(), shape()];
        let is_narrow = shapes.iter().any(|shape| shape.len() > 2);
        let values: &[usize] = if is_narrow { &[1, 2, 3, 4, 5] } else { &[1, 2, 3, 5, 8, 16, 17] };
        let bind = |run: usize| {
            let mut value = |symbol: &str| {
                let short = if random.below(30) == 0 { 0 } else { random.pick(values) };
                (symbol.into(), Dim::from(if is_long && run == 1 { long } else { short }))
            };
            Bindings::from([value("m"), value("n")])
        };
        let bindings = (0..if is_symbolic { 3 } else { 1 }).map(bind).collect();
        let mut this =
            Self { bindings, shapes, limit: if is_long { 16 * long } else { 600 }, bound_of_n: None };
        if is_symbolic && random.below(2) == 0 {
            if random.below(2) == 0 {
                this.bindings[2].insert("n".into(), Dim::ZERO);
            }
            this.bound_of_n = Some(this.most(&"n".into()));
        }
        this
    }

    fn values(&self, dim: &Dim) -> impl Iterator<Item = usize> {
        self.bindings.iter().map(|bindings| dim.substitute(bindings).size().unwrap())
    }

    pub fn least(&self, dim: &Dim) -> usize {
        self.values(dim).min().unwrap()
    }

    pub fn most(&self, dim: &Dim) -> usize {
        self.values(dim).max().unwrap()
    }
}

/// The shape of both together, if they broadcast whatever their symbols are.
pub fn broadcast(a: &[Dim], b: &[Dim]) -> Option<Vec<Dim>> {
    let is_certain = a.iter().rev().zip(b.iter().rev()).all(|(a, b)| a == b || *a == 1 || *b == 1);
    anfora_ir::broadcast_shapes(a, b).ok().filter(|_| is_certain)
}
