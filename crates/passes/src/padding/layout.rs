//! Where the live elements of a padded tensor lie, and how they are moved.

use anfora_ir::{DType, Dim, Op, Scalar, Type, Val};

use super::Padder;
use super::sizes::Sizes;

/// The sizes that have been merged into an axis, outermost first. Each is padded by itself, so a reshape moves nothing.
/// Only the first may be a number. With one factor the axis is *dense*: its live elements come first.
pub type Factors = Vec<Dim>;

#[derive(Clone)]
pub struct Padded<'g> {
    pub val: Val<'g>,
    /// For a tensor.
    pub axes: Vec<Factors>,
    /// For a tuple.
    pub items: Option<Vec<Self>>,
}

impl<'g> Padded<'g> {
    pub fn tensor(val: Val<'g>, axes: Vec<Factors>) -> Self {
        Self { val, axes, items: None }
    }

    pub fn dim(&self, axis: usize) -> Dim {
        self.axes[axis].iter().product()
    }

    pub fn shape(&self) -> Vec<Dim> {
        (0..self.axes.len()).map(|axis| self.dim(axis)).collect()
    }

    pub fn varies(&self, axis: usize) -> bool {
        self.axes[axis].iter().any(|dim| dim.known().is_none())
    }

    pub fn leaves(self) -> Vec<Self> {
        match self.items {
            Some(items) => items.into_iter().flat_map(Self::leaves).collect(),
            None => vec![self],
        }
    }

    /// Its axes, with others in place of one.
    pub fn axes_with(&self, axis: usize, others: impl IntoIterator<Item = Factors>) -> Vec<Factors> {
        let mut axes = self.axes.clone();
        axes.splice(axis..=axis, others);
        axes
    }
}

/// The same factors, as few as they can be. A number joins the factor before it.
fn merged(factors: impl IntoIterator<Item = Dim>) -> Factors {
    let mut runs = Factors::new();
    for factor in factors.into_iter().filter(|factor| *factor != 1) {
        match runs.last_mut() {
            Some(last) if factor.known().is_some() => *last = &*last * factor,
            _ => runs.push(factor),
        }
    }
    if runs.is_empty() { vec![Dim::ONE] } else { runs }
}

/// The axes up to the last one that varies, and the number of elements in the others.
fn split_fixed_tail(shape: &[Dim]) -> (&[Dim], i64) {
    let (head, tail) =
        shape.split_at(shape.iter().rposition(|dim| dim.known().is_none()).map_or(0, |at| at + 1));
    (head, tail.iter().product::<Dim>().known().unwrap_or(1))
}

/// A shape of the same elements in which only the first size varies.
pub fn rows_of(shape: &[Dim]) -> Vec<Dim> {
    match split_fixed_tail(shape) {
        ([], _) => shape.to_vec(),
        (head, tail) => vec![head.iter().product(), tail.into()],
    }
}

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// `x` with an axis cut or lengthened.
pub fn resized(x: Val<'_>, axis: usize, extent: usize) -> Val<'_> {
    match x.shape().get(axis).and_then(Dim::size) {
        Some(own) if own > extent => x.slice(axis, 0, extent),
        Some(own) => x.pad(axis, 0, extent - own, x.builder().scalar(x.dtype(), 0)),
        None => x,
    }
}

/// A clamped gather, even from an axis with no room.
pub fn picked<'g>(x: Val<'g>, positions: Val<'g>, axis: usize) -> Val<'g> {
    if x.dim(axis) == 0 { resized(x, axis, 1) } else { x }.gather_clamped(positions, axis)
}

impl<'g> Padder<'g> {
    pub fn extent(&self, factors: &[Dim]) -> usize {
        factors.iter().fold(1, |all, dim| self.sizes.extent(dim).saturating_mul(all))
    }

    /// `val` as a tensor with these axes, to whose room it is cut or lengthened.
    pub fn laid_out(&mut self, val: Val<'g>, axes: Vec<Factors>) -> Padded<'g> {
        for dim in axes.iter().flatten() {
            self.sizes.require_not_negative(dim.clone(), || format!("the size {dim} is negative"));
        }
        let val = axes.iter().enumerate().fold(val, |x, (axis, own)| resized(x, axis, self.extent(own)));
        Padded::tensor(val, axes)
    }

    pub fn dense(&mut self, val: Val<'g>, shape: &[Dim]) -> Padded<'g> {
        self.laid_out(val, shape.iter().map(|dim| vec![dim.clone()]).collect())
    }

    /// `val`, whose axes are dense, as a value of this type.
    pub fn typed(&mut self, val: Val<'g>, ty: &Type) -> Padded<'g> {
        match ty {
            Type::Tensor(tensor) => self.dense(val, &tensor.shape),
            Type::Tuple(types) => {
                let items = types.iter().enumerate().map(|(at, ty)| self.typed(val.get(at), ty)).collect();
                Padded { val, axes: Vec::new(), items: Some(items) }
            }
            _ => Padded::tensor(val, Vec::new()),
        }
    }

    pub fn tuple(&self, items: Vec<Padded<'g>>) -> Padded<'g> {
        let val =
            self.b.apply_exact(anfora_ir::ops::Tuple {}, &items.iter().map(|x| x.val).collect::<Vec<_>>());
        Padded { val, axes: Vec::new(), items: Some(items) }
    }

    /// `x` with the sizes of `ty`, which must equal its own. An axis stays merged only if it `may_merge`.
    pub fn conformed(&mut self, x: &Padded<'g>, ty: &Type, may_merge: bool) -> Padded<'g> {
        match (ty, &x.items) {
            (Type::Tensor(ty), _) if ty.rank() == x.axes.len() => {
                ty.shape.iter().enumerate().fold(x.clone(), |x, (axis, dim)| {
                    match may_merge && x.dim(axis) == *dim {
                        true => x,
                        false => self.moved(&x, axis, std::slice::from_ref(dim)),
                    }
                })
            }
            (Type::Tuple(types), Some(old)) => {
                let items: Vec<_> =
                    old.iter().zip(&**types).map(|(x, ty)| self.conformed(x, ty, may_merge)).collect();
                let is_same = items.iter().enumerate().all(|(at, new)| {
                    new.val == old[at].val
                        && (x.val.ty().items().get(at)).is_none_or(|ty| *ty == new.val.ty())
                });
                if is_same {
                    return Padded { items: Some(items), ..x.clone() };
                }
                let new = self.tuple(items);
                Padded { val: new.val.depend(x.val), ..new }
            }
            _ => x.clone(),
        }
    }

    pub fn dense_along(&mut self, x: &Padded<'g>, axis: usize) -> Padded<'g> {
        self.moved(x, axis, &[x.dim(axis)])
    }

    pub fn all_dense(&mut self, x: &Padded<'g>) -> Padded<'g> {
        (0..x.axes.len()).fold(x.clone(), |x, axis| self.dense_along(&x, axis))
    }

    /// `x` with its live elements first in memory.
    pub fn as_rows(&mut self, x: &Padded<'g>) -> Padded<'g> {
        let rows = self.reshaped(x, &rows_of(&x.shape()));
        self.all_dense(&rows)
    }

    /// `x` with other factors along an axis. Their product must equal that of its own.
    pub fn moved(&mut self, x: &Padded<'g>, axis: usize, to: &[Dim]) -> Padded<'g> {
        let (from, axes) = (&x.axes[axis], x.axes_with(axis, [to.to_vec()]));
        if from == to {
            return x.clone();
        }
        self.sizes.require_equal(&x.dim(axis), &to.iter().product());
        let repeats = matches!(x.val.data().op, Op::Broadcast(_)) && {
            let source = x.val.input(0);
            (axis + source.rank()).checked_sub(x.axes.len()).is_none_or(|own| source.dim(own) == 1)
        };
        let val = if repeats {
            let ty = x.val.tensor_type().replace_axis(axis, &[self.extent(to).into()]);
            x.val.input(0).broadcast(&ty.shape)
        } else if from.len() == 1 && to.len() == 1 {
            x.val
        } else {
            let dtype = Sizes::index_type(self.extent(from).max(self.extent(to)));
            let positions = self.positions(to, dtype).flatten(0..to.len());
            picked(x.val, self.places(positions, from), axis)
        };
        self.laid_out(val, axes)
    }

    /// For a padded tensor of this shape, the row-major position that each live element has without the padding.
    pub fn positions(&mut self, shape: &[Dim], dtype: DType) -> Val<'g> {
        let b = self.b;
        shape.iter().fold(b.scalar(dtype, 0), |outer, dim| {
            (outer * self.sizes.value(dim).cast(dtype)).unsqueeze(-1) + b.iota(dtype, self.sizes.extent(dim))
        })
    }

    /// Where the elements at these positions lie along an axis.
    fn places(&mut self, positions: Val<'g>, factors: &[Dim]) -> Val<'g> {
        let Some((last, outer)) = factors.split_last().filter(|_| factors.len() > 1) else {
            return positions;
        };
        let size = self.sizes.value(last).cast(positions.dtype());
        let rows = positions / size;
        self.places(rows, outer) * self.sizes.extent(last) as i64 + (positions - rows * size)
    }

    /// Booleans that broadcast against `x`, and are false where one of these axes is dead.
    pub fn live(&mut self, x: &Padded<'g>, axes: impl IntoIterator<Item = usize>) -> Option<Val<'g>> {
        let b = self.b;
        let along = |axis: usize| {
            let live = x.axes[axis].iter().fold(b.scalar(DType::Bool, true), |outer, dim| {
                let (extent, size) = (self.sizes.extent(dim), self.sizes.value(dim));
                let dtype = Sizes::index_type(extent);
                outer.unsqueeze(-1) & b.iota(dtype, extent).less(size.cast(dtype))
            });
            let sizes =
                (axis..x.axes.len()).map(|at| if at == axis { live.tensor_type().count() } else { Dim::ONE });
            live.reshape(&sizes.collect::<Vec<_>>())
        };
        axes.into_iter().filter(|&axis| x.varies(axis)).map(along).reduce(|all, one| all & one)
    }

    /// `x` with this value wherever one of these axes is dead.
    pub fn filled(
        &mut self,
        x: &Padded<'g>,
        axes: impl IntoIterator<Item = usize>,
        value: Scalar,
    ) -> Padded<'g> {
        match self.live(x, axes) {
            Some(live) => {
                Padded { val: live.select(x.val, self.b.scalar(x.val.dtype(), value)), ..x.clone() }
            }
            None => x.clone(),
        }
    }

    pub fn cleared(&mut self, x: &Padded<'g>) -> Padded<'g> {
        self.filled(x, 0..x.axes.len(), 0.into())
    }

    /// Lays operands out alike along the axes on which they meet, and gives the axes of `shape`, their broadcast. The last
    /// `own` axes of each take no part.
    pub fn unify(&mut self, operands: &mut [Padded<'g>], shape: &[Dim], own: usize) -> Vec<Factors> {
        let along = |(at, dim): (usize, &Dim)| {
            let axis_of = |x: &Padded<'g>| {
                (at + x.axes.len()).checked_sub(shape.len() + own).filter(|&axis| x.dim(axis) != 1)
            };
            // The largest operand stays where it is.
            let candidates =
                operands.iter().filter_map(|x| Some((x, axis_of(x).filter(|&it| x.dim(it) == *dim)?)));
            let largest =
                candidates.max_by_key(|(x, axis)| (x.val.tensor_type().count(), x.axes[*axis].len()));
            let factors = largest.map_or_else(|| vec![dim.clone()], |(x, axis)| x.axes[axis].clone());
            for x in operands.iter_mut() {
                if let Some(axis) = axis_of(x) {
                    *x = self.moved(x, axis, &factors);
                }
            }
            factors
        };
        shape.iter().enumerate().map(along).collect()
    }

    /// A reshape that moves nothing, if each new axis is a run of the old factors.
    pub fn viewed(&mut self, x: &Padded<'g>, shape: &[Dim]) -> Option<Padded<'g>> {
        let (mut old, mut axes) = (merged(x.axes.iter().flatten().cloned()), Vec::new());
        for wanted in shape.iter().rev() {
            let (mut taken, mut product) = (Factors::new(), Dim::ONE);
            while product != *wanted {
                let last = old.pop()?;
                // A number may be split off the inside of a factor.
                let number = self.sizes.at_bounds(wanted).checked_div(self.sizes.at_bounds(&product))?;
                let rest = &last / number;
                let splits = number > 1 && &product * number == *wanted && &rest * number == last;
                old.extend(Some(rest).filter(|_| splits));
                taken.insert(0, if splits { number.into() } else { last });
                product = taken.iter().product();
            }
            axes.insert(0, merged(taken));
        }
        let extents: Vec<_> = axes.iter().map(|factors| Dim::from(self.extent(factors))).collect();
        let fits =
            old.iter().all(|dim| *dim == 1) && extents.iter().product::<Dim>() == x.val.tensor_type().count();
        fits.then(|| self.laid_out(x.val.reshape(&extents), axes))
    }

    pub fn reshaped(&mut self, x: &Padded<'g>, shape: &[Dim]) -> Padded<'g> {
        if let Some(view) = self.viewed(x, shape) {
            return view;
        }
        let from = x.shape();
        self.sizes.require_equal(&from.iter().product(), &shape.iter().product());
        let extents: Vec<_> = shape.iter().map(|dim| Dim::from(self.sizes.extent(dim))).collect();
        let [room, old_room] =
            [extents.iter().product(), x.val.tensor_type().count()].map(|it: Dim| it.size());
        let (Some(room @ 1..), Some(old_room @ 1..)) = (room, old_room) else {
            return self.dense(self.b.full(x.val.dtype(), &extents, 0), shape);
        };
        // Whole rows move, of the width that both shapes share.
        let mut factors = x.axes.concat();
        let ((old_head, old_tail), (head, tail)) = (split_fixed_tail(&factors), split_fixed_tail(shape));
        let (width, dtype) = (gcd(old_tail, tail), Sizes::index_type(room.max(old_room)));
        factors.splice(old_head.len().., [(old_tail / width).into()]);
        let rows = x.val.reshape(&[Dim::from(old_room) / width, width.into()]);
        let positions = self.positions(&[head, &[(tail / width).into()]].concat(), dtype);
        let moved = rows.gather_clamped(self.places(positions, &merged(factors)), 0);
        self.dense(moved.reshape(&extents), shape)
    }
}
