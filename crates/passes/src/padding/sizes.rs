//! Run-time sizes: their bounds, their values in the program, and what they must satisfy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anfora_ir::{Builder, DType, Dim, Graph, Type, Val, ops};
use rustc_hash::FxHashMap;

/// Starts the `what` of a check that has a [`Complaint`], whose number follows.
const TAG: &str = "padding #";
/// Stands for a bad value of zero, as a check that has a complaint passes only zeros.
const BAD_ZERO: i64 = i64::MIN;

#[derive(Clone, PartialEq)]
pub enum Complaint {
    /// The check that it stands for.
    Range(ops::CheckRange),
    Text(String),
}

impl Complaint {
    /// For a check that has failed at `value`, its complaint and the value that was at fault.
    pub fn of<'c>(all: &'c [Self], check: &ops::CheckRange, value: i64) -> Option<(&'c Self, i64)> {
        let complaint = all.get(check.what.strip_prefix(TAG)?.parse::<usize>().ok()?)?;
        Some((complaint, if value == BAD_ZERO { 0 } else { value }))
    }
}

#[derive(Clone, Copy)]
pub struct Symbol<'g> {
    range: [i64; 2],
    value: Val<'g>,
    is_from_data: bool,
}

pub struct Sizes<'g> {
    b: &'g Builder,
    pub symbols: BTreeMap<Arc<str>, Symbol<'g>>,
    /// Those of the current graph.
    pub checks: Vec<Val<'g>>,
    values: FxHashMap<(Graph, Dim), Val<'g>>,
    assumptions: BTreeSet<Dim>,
    complaints: Vec<Complaint>,
}

impl<'g> Sizes<'g> {
    pub fn new(b: &'g Builder) -> Self {
        let (symbols, checks, values, assumptions, complaints) = Default::default();
        Self { b, symbols, checks, values, assumptions, complaints }
    }

    pub fn finish(self) -> (Vec<Dim>, Vec<Complaint>) {
        (self.assumptions.into_iter().collect(), self.complaints)
    }

    pub fn define(&mut self, name: &Arc<str>, range: [i64; 2], value: Val<'g>, is_from_data: bool) {
        self.symbols.insert(name.clone(), Symbol { range, value, is_from_data });
    }

    /// The symbols in a type that come from data.
    pub fn lengths_in(&self, ty: &Type) -> Vec<Arc<str>> {
        let named = ty.symbols();
        let own = self.symbols.iter().filter(|(name, symbol)| symbol.is_from_data && named.contains(name));
        own.map(|(name, _)| name.clone()).collect()
    }

    pub fn is_from_data(&self, dim: &Dim) -> bool {
        dim.symbols().iter().any(|name| self.symbols.get(name).is_some_and(|it| it.is_from_data))
    }

    fn undefined(&self, dim: &Dim) -> Val<'g> {
        self.b.fail(format!("the size {dim} follows neither from those of the inputs nor from a `length`"))
    }

    /// The least and the greatest value, by interval arithmetic.
    pub fn range(&self, dim: &Dim) -> [i64; 2] {
        let call = |function: &str, a: [i64; 2], b: [i64; 2]| {
            let at_corners = |b: [i64; 2], function: fn(i64, i64) -> i64| {
                let corners = a.into_iter().flat_map(|a| b.map(|b| function(a, b)));
                corners.fold([i64::MAX, i64::MIN], |[low, high], x| [low.min(x), high.max(x)])
            };
            match function {
                "add" => at_corners(b, i64::saturating_add),
                "mul" => at_corners(b, i64::saturating_mul),
                "min" => at_corners(b, i64::min),
                "max" => at_corners(b, i64::max),
                "div" if b[0] > 0 => at_corners(b, i64::div_euclid),
                "div" => at_corners([-i64::from(b[0] < 0), 1], i64::saturating_mul),
                _ => [a[0].min(b[0]), a[1].max(b[1])],
            }
        };
        let symbol = |name: &str| self.symbols.get(name).map(|symbol| symbol.range);
        dim.evaluate(&|number| [number; 2], &symbol, &call)
            .unwrap_or_else(|| [self.undefined(dim).rank() as i64; 2])
    }

    /// The room that an axis of this size gets.
    pub fn extent(&self, dim: &Dim) -> usize {
        self.range(dim)[1].max(0) as usize
    }

    /// The size when each symbol is at its bound.
    pub fn at_bounds(&self, dim: &Dim) -> i64 {
        let bounds = self.symbols.iter().map(|(name, symbol)| (name.clone(), symbol.range[1].into()));
        dim.substitute(&bounds.collect()).known().unwrap_or(0)
    }

    /// The narrowest type for positions along an axis.
    pub fn index_type(extent: usize) -> DType {
        if i32::try_from(extent).is_ok() { DType::I32 } else { DType::I64 }
    }

    /// An `i64` scalar.
    pub fn value(&mut self, dim: &Dim) -> Val<'g> {
        let b = self.b;
        if let Some(&known) = self.values.get(&(b.graph(), dim.clone())) {
            return known;
        }
        let call = |function: &str, x: Val<'g>, y: Val<'g>| match function {
            "add" => x + y,
            "mul" => x * y,
            "min" => x.min(y),
            "max" => x.max(y),
            "div" => (x - (x % y + y) % y) / y,
            _ => x.equal(1).select(y, x),
        };
        let symbol = |name: &str| self.symbols.get(name).map(|symbol| symbol.value);
        let value = dim.evaluate(&|number| b.scalar(DType::I64, number), &symbol, &call);
        let value = value.unwrap_or_else(|| self.undefined(dim));
        self.values.insert((b.graph(), dim.clone()), value);
        value
    }

    /// The caller tests a size that it knows, and the program any other.
    pub fn require_not_negative(&mut self, margin: Dim, complaint: impl FnOnce() -> String) {
        if self.range(&margin)[0] >= 0 {
            return;
        }
        if self.is_from_data(&margin) {
            let value = self.value(&margin);
            let check = self.check(value, value.at_least(0), Complaint::Text(complaint()));
            self.checks.push(check);
        } else {
            self.assumptions.insert(margin);
        }
    }

    pub fn require_equal(&mut self, a: &Dim, b: &Dim) {
        if a != b {
            self.require_not_negative((a - b).minimum(b - a), || format!("the sizes {a} and {b} differ"));
        }
    }

    /// A check that fails where `is_good` is false, and shows the element of `x` there.
    pub fn check(&mut self, x: Val<'g>, is_good: Val<'g>, complaint: Complaint) -> Val<'g> {
        let number = self.complaints.iter().position(|known| *known == complaint).unwrap_or_else(|| {
            self.complaints.push(complaint);
            self.complaints.len() - 1
        });
        let x = x.cast(DType::I64);
        is_good.select(0, x.equal(0).select(BAD_ZERO, x)).check_range(0, 1, &format!("{TAG}{number}"))
    }

    /// `result`, which now keeps the current graph's checks alive.
    pub fn after_checks(&mut self, result: Val<'g>) -> Val<'g> {
        self.checks.drain(..).fold(result, Val::depend)
    }
}
