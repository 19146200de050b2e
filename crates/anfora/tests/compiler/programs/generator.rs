//! Builds a random program of views, reductions, matmuls, writes, closures, loops, snippets and gradients.

use std::collections::BTreeSet;

use anfora::{DType, Scalar, Tensor};
use anfora_core::Binary;
use anfora_ir::{Builder, Dim, Module, Real, Reduction, TensorType, Type, Val, WeightData, ops};

use super::sizes::{Sizes, broadcast};
use super::snippets::SNIPPETS;
use crate::support::Random;

struct Generator<'a, 'g> {
    b: &'g Builder,
    random: &'a mut Random,
    sizes: &'a Sizes,
    dtype: DType,
    pool: Vec<Val<'g>>,
    weights: Vec<Val<'g>>,
    /// The builder's gradients need calls that are inlined, and branches and loops that are pure.
    differentiates: bool,
    depth: usize,
}

impl<'g> Generator<'_, 'g> {
    /// Mostly a recent value, so that chains form.
    fn any(&mut self) -> Val<'g> {
        let reach = self.random.pick(&[1, 2, 4, usize::MAX]).min(self.pool.len());
        self.pool[self.pool.len() - 1 - self.random.below(reach)]
    }

    /// A value of this shape, made from those in the pool if their elements can be arranged so.
    fn shaped(&mut self, shape: &[Dim]) -> Val<'g> {
        for _ in 0..4 {
            let x = self.any();
            if x.tensor_type().count() == shape.iter().product::<Dim>() {
                return x.reshape(shape);
            }
            if broadcast(&x.shape(), shape).is_some_and(|both| both == shape) {
                return x.broadcast(shape);
            }
        }
        self.noise(shape)
    }

    /// Values between -1 and 1: a constant, or for a symbolic or large shape, a hash of the position.
    fn noise(&mut self, shape: &[Dim]) -> Val<'g> {
        let ty = TensorType::new(self.dtype, shape);
        if ty.sizes().is_some() && self.sizes.most(&ty.count()) <= self.sizes.limit {
            return self.b.constant(self.random.tensor(&ty));
        }
        let first = self.b.full(DType::I32, shape, self.random.below(251) as i64);
        let mix = |hash: Val<'g>, axis| {
            let sum = hash + first.coordinates(axis, DType::I32);
            (sum * (sum + 1 + self.random.below(251) as i64)).binary(Binary::Rem, 251)
        };
        ((0..shape.len()).fold(first, mix).cast(self.dtype) - 125.5) / 128
    }

    /// Whether the reference can afford a value, and all between it and the pool.
    fn is_small(&self, y: Val<'g>) -> bool {
        let count = |x: Val<'g>| x.ty().as_tensor().map_or(0, |ty| self.sizes.most(&ty.count()));
        let (mut seen, mut due) = (self.pool.iter().map(|x| x.node()).collect::<BTreeSet<_>>(), vec![y]);
        while let Some(x) = due.pop() {
            if seen.insert(x.node()) {
                if count(x) > 40_000.max(2 * self.sizes.limit) {
                    return false;
                }
                due.extend(x.inputs());
            }
        }
        count(y) <= self.sizes.limit && y.rank() <= 5
    }

    /// Keeps a sum of so many terms near 1, where the tolerance means the same as for other values.
    fn damped(&self, sum: Val<'g>, terms: &Dim) -> Val<'g> {
        sum * (1.0 / self.sizes.most(terms).max(16) as f64).sqrt()
    }

    fn grow(&mut self, steps: usize) {
        for _ in 0..steps {
            let x = self.any();
            let y = if x.rank() > 0 && self.random.below(2) == 0 {
                self.along_an_axis(x)
            } else {
                self.anywhere(x)
            };
            if self.is_small(y) {
                self.pool.push(y);
            }
        }
    }

    /// Builds more values in a nested function, and gives one like each of `like`.
    fn nested(&mut self, arguments: &[Val<'g>], like: &[Val<'g>]) -> Vec<Val<'g>> {
        let (pool, depth) = (self.pool.clone(), self.depth);
        self.pool.extend(arguments);
        self.depth += 1;
        self.grow(3);
        let results = like.iter().map(|x| self.shaped(&x.shape())).collect();
        (self.pool, self.depth) = (pool, depth);
        results
    }

    fn anywhere(&mut self, x: Val<'g>) -> Val<'g> {
        let b = self.b;
        let other = Some(self.any()).filter(|other| broadcast(&x.shape(), &other.shape()).is_some());
        let other = other.unwrap_or_else(|| self.shaped(&x.shape()));
        match self.random.below(22) {
            0 => x.tanh(),
            1 => x.sigmoid() - 0.5,
            2 | 3 => x + other,
            4 | 5 => (x * other).sin(),
            6 => (x - other) / (other.square() + 1),
            7 => self.noise(&x.shape()).greater(0).select(x, other),
            8 => x.broadcast(&[&[Dim::from(2)], &x.shape()[..]].concat()),
            9 | 10 if self.depth == 0 || !self.differentiates => {
                let weight = self.random.pick(&self.weights);
                let (old, value) = (weight.loaded(), self.shaped(&weight.shape()));
                weight.assign(self.random.pick(&[value, (old + value).tanh()]));
                self.random.pick(&[old, weight.loaded()])
            }
            11 if self.depth < 2 => {
                let this = std::cell::RefCell::new(self);
                let branch = || this.borrow_mut().nested(&[], &[x]);
                b.branch(other.sum_all().greater(0.123), branch, branch)[0]
            }
            12 if self.depth < 2 => {
                let (first, iterations) = ([b.scalar(DType::I64, 0), x, other], self.random.below(3) as i64);
                let body = |now: &[Val<'g>]| [vec![now[0] + 1], self.nested(&now[1..], &[x, other])].concat();
                b.repeat_while(&first, |now| now[0].less(iterations), body)[1]
            }
            13 => x.reshape(&[x.tensor_type().count()]),
            14 => self.sliding(),
            15 if self.depth < 2 => self.closure(x, other),
            16 => self.attention(&[1, 2, 3, 5, 9, 17]),
            17 => self.masked(x),
            18 => self.layer(x),
            // What has been through a snippet's `f32` would not meet the tolerance of `f64`.
            _ if self.dtype != DType::F64 => {
                let results = self.snippet();
                if results.is_empty() {
                    x.apply(ops::Cast { to: self.dtype })
                } else {
                    self.random.pick(&results)
                }
            }
            _ => x.max(other),
        }
    }

    /// Zeros in some rows, or other parts.
    fn masked(&mut self, x: Val<'g>) -> Val<'g> {
        let mut shape = self.narrowed(&x.shape(), 4);
        shape.last_mut().filter(|_| self.random.below(4) > 0).into_iter().for_each(|last| *last = Dim::ONE);
        let mask = self.noise(&shape).greater(self.random.pick(&[-2.0, -0.5, 0.0, 0.5, 2.0]));
        self.random.pick(&[mask.select(x, 0), mask.select(0, x), x * mask.cast(self.dtype)])
    }

    /// A linear layer, after which a row that had been skipped would hold NaN.
    fn layer(&mut self, x: Val<'g>) -> Val<'g> {
        let Some(width) = x.shape().last().filter(|&width| self.sizes.least(width) > 0).cloned() else {
            return x;
        };
        let weight = self.noise(&[width.clone(), 5.into()]);
        let y = self.damped(x.matmul(weight), &width);
        let norm = y.square().sum([-1], true);
        let is_zero = x.abs().sum([-1], true).less(0.5);
        let y = is_zero.select(y, y / is_zero.select(1, norm).sqrt());
        y.matmul(self.noise(&[5.into(), width])) * 0.5
    }

    /// A function that captures values and may write weights: called again and again, given leading
    /// arguments, passed to another, or returned by one.
    fn closure(&mut self, x: Val<'g>, other: Val<'g>) -> Val<'g> {
        let (b, differentiates, form) = (self.b, self.differentiates, self.random.below(4));
        let call = |f: Val<'g>, x: Val<'g>| if differentiates { b.inline(f, &[x]) } else { f.call(&[x]) };
        let mut body = |arguments: &[Val<'g>]| self.nested(arguments, &[x])[0];
        let f = match form {
            0 => b.lambda("both", &[other.ty(), x.ty()], body).partial(&[other]),
            1 => {
                let make = |outer: &[Val<'g>]| b.lambda("made", &[x.ty()], |own| body(&[outer[0], own[0]]));
                call(b.lambda("make", &[other.ty()], make), other)
            }
            _ => b.lambda("once", &[x.ty()], body),
        };
        if form == 3 && !differentiates {
            b.lambda("twice", &[f.ty()], |given| call(given[0], call(given[0], x))).call(&[f])
        } else {
            call(f, call(f, x)) - x
        }
    }

    /// The results of a snippet, called on values from the pool.
    fn snippet(&mut self) -> Vec<Val<'g>> {
        let (b, (snippet, has_gradient)) = (self.b, &SNIPPETS[self.random.below(SNIPPETS.len())]);
        if self.differentiates && !has_gradient {
            return Vec::new();
        }
        // A zero that the compiler cannot see keeps the arguments from being folded away.
        let zero = self.any().sum_all().sin().greater(2);
        let argument = |(_, ty): (&str, &Type)| match ty.as_tensor().unwrap() {
            ty if ty.dtype.is_float() => self.shaped(&ty.shape).sin().cast(ty.dtype) + zero.cast(ty.dtype),
            ty if ty.dtype == DType::Bool => b.constant(self.random.tensor(ty)),
            ty => b.constant(self.random.tensor(ty)) + zero.cast(ty.dtype),
        };
        let arguments: Vec<_> = snippet.parameters(snippet.entry).map(argument).collect();
        let graph = b.module_mut().absorb(snippet);
        let mut results = b.inline(b.function(graph), &arguments).leaves();
        results.retain(|y| y.ty().as_tensor().is_ok());
        results.into_iter().map(|y| y.cast(self.dtype)).collect()
    }

    /// Attention with any kind of mask. Its lengths are among these, or those of a value in the pool.
    fn attention(&mut self, lengths: &[usize]) -> Val<'g> {
        let known = self.any().shape();
        let mut length = || match known.get(self.random.below(4)) {
            Some(dim) if self.sizes.least(dim) > 0 => dim.clone(),
            _ => self.random.pick(lengths).into(),
        };
        let (mut queries, other) = (length(), length());
        let keys = if self.random.below(2) == 0 { queries.clone() } else { other };
        if self.sizes.most(&(&queries * &keys)) > 100_000 {
            queries = 3.into();
        }
        let is_large = self.sizes.most(&(&queries * &keys)) > 5000;
        let batch = self.random.pick::<&[usize]>(if is_large { &[&[], &[2]] } else { &[&[], &[3], &[2, 2]] });
        let batch: Vec<_> = batch.iter().map(Dim::from).collect();
        // Heads may share their keys and values.
        let shared = self.narrowed(&batch, 6);
        let widths =
            [(); 2].map(|()| Dim::from(self.random.pick(&[1, 2, 3, 4, 8][..if is_large { 3 } else { 5 }])));
        let mut operands = [(&batch, &queries, 0), (&shared, &keys, 0), (&shared, &keys, 1)]
            .map(|(batch, rows, at)| {
                self.shaped(&[batch, &[rows.clone(), widths[at].clone()][..]].concat()).sin()
            })
            .to_vec();
        operands.extend(self.mask(&[batch, vec![queries, keys]].concat()));
        let (scale, causal) =
            (self.random.pick(&[None, None, Some(Real(0.3)), Some(Real(4.0))]), self.random.below(2) == 0);
        if self.random.below(3) > 0 {
            return self.b.apply(ops::Attention { scale, causal, zero_if_masked: true }, &operands);
        }
        (0..3).for_each(|at| operands[at] = self.layer(operands[at]));
        self.masked(self.b.apply(ops::Attention { scale, causal, zero_if_masked: true }, &operands))
    }

    /// The shape with about one axis in `odds` left to broadcasting.
    fn narrowed(&mut self, shape: &[Dim], odds: usize) -> Vec<Dim> {
        shape.iter().map(|dim| if self.random.below(odds) == 0 { Dim::ONE } else { dim.clone() }).collect()
    }

    /// For scores of this shape. Some masks hide whole blocks of keys, or all the keys of a query.
    fn mask(&mut self, scores: &[Dim]) -> Option<Val<'g>> {
        let shape = self.narrowed(scores, 3);
        let [query, key] =
            [-2, -1].map(|axis| self.b.full(DType::I32, scores, 0).coordinates(axis, DType::I32));
        let reach = self.random.below(self.sizes.most(&scores[scores.len() - 1]) + 1) as i64;
        Some(match self.random.below(8) {
            0 => self.noise(&shape).greater(self.random.pick(&[-0.8, 0.0, 0.8])),
            1 => self.shaped(&shape).sin(),
            2 => self.noise(&shape).greater(0).select(self.shaped(&shape).sin(), f64::NEG_INFINITY),
            3 => key.less(reach),
            4 => key.greater(reach),
            5 => (query - key).less(reach),
            _ => return None,
        })
    }

    /// A convolution or a pooling with any attributes.
    fn sliding(&mut self) -> Val<'g> {
        let (rank, groups) = (1 + self.random.below(2), self.random.pick(&[1, 1, 2, 3]));
        let mut draw = |count: usize, choices: &[usize]| {
            (0..count).map(|_| self.random.pick(choices)).collect::<Vec<_>>()
        };
        let (sizes, strides, dilations) =
            (draw(rank, &[1, 2, 3]), draw(rank, &[1, 1, 2, 3]), draw(rank, &[1, 1, 2]));
        let (pads, extents, counts) =
            (draw(2 * rank, &[0, 0, 1, 2]), draw(rank, &[5, 6, 7]), draw(3, &[1, 1, 2, 4]));
        let dims = |sizes: &[usize]| sizes.iter().copied().map(Dim::from).collect::<Vec<_>>();
        let x = self.shaped(&dims(&[&[counts[0].min(2), counts[1] * groups], &extents[..]].concat()));
        if self.random.below(4) == 0 {
            x.apply(ops::MaxPool { sizes, strides, dilations, pads: Vec::new() })
        } else {
            let weight = self.shaped(&dims(&[&[counts[2] * groups, counts[1]], &sizes[..]].concat()));
            self.b.apply(ops::Conv { strides, dilations, pads: dims(&pads), groups }, &[x, weight]) * 0.25
        }
    }

    /// A value that passes only from one matmul to another, as those do that the planner cuts into blocks.
    fn between_products(&mut self, x: Val<'g>) -> Val<'g> {
        let batch = &x.shape()[..x.rank() - 2];
        let wide = x.matmul(self.shaped(&[batch, &[x.dim(-1), 6.into()]].concat()));
        let wide = self.damped(wide, &x.dim(-1));
        let (axis, offset) =
            (self.random.below(x.rank()), wide.coordinates(self.random.below(x.rank()), DType::I32));
        let (y, extent) = ((wide + offset.binary(Binary::Rem, 7).cast(self.dtype)).sin(), wide.dim(axis));
        let least = self.sizes.least(&extent);
        let y = match self.random.below(4) {
            0 if least > 0 => y.pad(axis, 1, 0, 0).slice(axis, 0, extent) + y,
            1 if least > 1 => self.b.concat(&[y.slice(axis, 1, extent - 1), y.slice(axis, 0, 1)], axis),
            2 => y.flatten(0..y.rank()).reshape(&y.t().shape()).t(),
            _ => y,
        };
        y.matmul(self.shaped(&[batch, &[6.into(), x.dim(-1)]].concat())) * 0.25
    }

    fn along_an_axis(&mut self, x: Val<'g>) -> Val<'g> {
        let (b, axis, keep) = (self.b, self.random.below(x.rank()), self.random.below(2) == 0);
        // The axis is at least this long in every run.
        let (extent, other_axis) = (self.sizes.least(&x.dim(axis)), self.random.below(x.rank()));
        match self.random.below(18) {
            0 => x.swap_axes(axis, other_axis),
            1 => x.move_axis(axis, 0).swap_axes(other_axis, -1),
            2 => x.flatten(axis.min(other_axis)..axis.max(other_axis) + 1),
            3 if x.dim(axis) == extent as i64 && extent % 2 == 0 => {
                x.reshape_axes(axis..axis + 1, &[2.into(), (extent / 2).into()])
            }
            4 => {
                let axes: Vec<_> = (0..x.rank()).filter(|_| self.random.below(2) == 0).collect();
                let terms = axes.iter().map(|&axis| x.dim(axis)).product();
                self.damped(x.sum(axes, keep), &terms)
            }
            5 if extent > 0 => x - x.mean([axis], true),
            6 if extent > 0 => {
                self.random.pick(&[x.softmax(axis), x.stop_gradient().reduce(Reduction::Max, [axis], keep)])
            }
            7 if extent > 0 && self.random.below(3) == 0 => x.slice(axis, usize::from(keep), x.dim(axis) - 1),
            7 if extent > 0 => {
                let (start, step) = (self.random.below(extent), self.random.pick(&[1i64, 1, 2, -1, -2]));
                let room =
                    if step > 0 { extent - 1 - start } else { start } / step.unsigned_abs() as usize + 1;
                x.apply(ops::Slice {
                    axis: axis.into(),
                    start: start.into(),
                    size: (1 + self.random.below(room)).into(),
                    step,
                })
            }
            8 => {
                let part = self.shaped(&x.shape());
                b.concat(&[x, part], axis)
            }
            9 if extent > 2 => {
                let indices = b.constant(self.random.tensor(&TensorType::new(DType::I64, [2, 2])));
                let picked = x.gather(indices, axis);
                if keep { picked } else { x.scatter_add(indices, self.shaped(&picked.shape()), axis) }
            }
            10 if extent > 2 => x.apply(ops::Windows {
                axis: axis.into(),
                size: 2,
                stride: 1 + usize::from(keep),
                dilation: 1,
            }),
            11 if x.rank() > 1 => {
                let batch = &x.shape()[if keep { 0 } else { x.rank() - 2 }..x.rank() - 2];
                let columns = self.random.pick(&[x.dim(-2), x.dim(-1), 5.into()]);
                let y = x.matmul(self.shaped(&[batch, &[x.dim(-1), columns]].concat()));
                self.damped(y, &x.dim(-1))
            }
            12 if x.rank() > 1 => {
                let keys = if keep { x } else { self.shaped(&x.shape()) };
                let scores = self.damped(x.matmul(keys.t()), &x.dim(-1));
                scores.softmax(self.random.pick(&[-1, -2])).matmul(self.shaped(&x.shape()))
            }
            13 if self.depth < 2 && self.sizes.most(&x.dim(axis)) * self.sizes.limit <= 360_000 => {
                let (first, rows) = (self.any(), x.move_axis(axis, 0));
                let body =
                    |now: &[Val<'g>], item: &[Val<'g>]| self.nested(&[now[0], item[0]], &[first, item[0]]);
                let results = b.scan(&[first], &[rows], x.dim(axis), keep, body);
                self.random.pick(&results)
            }
            14 | 15 if x.rank() > 1 => self.between_products(x),
            16 if extent > 0 => {
                x.stop_gradient().reduce(self.random.pick(&[Reduction::Max, Reduction::Min]), [axis], keep)
            }
            _ => x.pad(axis, 1, usize::from(keep), 0.5),
        }
    }
}

/// A module, and the inputs for each run of it. With `is_special`, some of them are NaN or infinite.
pub fn program(random: &mut Random, dtypes: &[DType], is_special: bool) -> (Module, Vec<Vec<Tensor>>) {
    let (b, dtype, differentiates) = (Builder::default(), random.pick(dtypes), random.below(2) == 0);
    let sizes = Sizes::draw(random);
    let types = [(); 5].map(|()| TensorType::new(dtype, random.pick(&sizes.shapes)));
    let weights = [("v", &types[3]), ("w", &types[4])].map(|(name, ty)| {
        let known = ty.with_shape(ty.shape.iter().map(|dim| dim.size().unwrap_or(1)));
        b.add_weight(WeightData::new(name, random.tensor(&known), true))
    });
    let mut input = |ty: TensorType| {
        let (x, special) =
            (random.tensor(&ty), [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0].map(Scalar::Float));
        // A sum along a long axis should still be finite at times.
        let odds = 8.max(ty.count().size().unwrap() / 8);
        let element =
            |at| if is_special && random.below(odds) == 0 { random.pick(&special) } else { x.get(at) };
        Tensor::from_fn(dtype, x.shape(), element).unwrap()
    };
    let at_bound = sizes.bound_of_n.iter().map(|bound| ("n".into(), bound.into())).collect();
    let given = [0, 1, 2].map(|at| types[at].substitute(&at_bound));
    let runs = sizes.bindings.iter().map(|bindings| {
        let count = sizes.bound_of_n.map(|_| Tensor::scalar(DType::I64, bindings["n"].known().unwrap()));
        given.iter().map(|ty| input(ty.substitute(bindings))).chain(count).collect()
    });
    let runs = runs.collect();
    let count = sizes.bound_of_n.map(|_| TensorType::scalar(DType::I64));
    let parameters: Vec<_> =
        ["a", "b", "c", "count"].into_iter().zip(given.into_iter().chain(count).map(Type::from)).collect();
    b.main(&parameters, |arguments| {
        let length = sizes
            .bound_of_n
            .map(|bound| arguments[3].apply(ops::Length { size: "n".into(), bound: bound.into() }));
        let inputs = &[0, 1, 2].map(|at| {
            let cut =
                types[at].shape.iter().enumerate().filter(|(axis, dim)| arguments[at].dim(*axis) != **dim);
            cut.fold(arguments[at], |x, (axis, dim)| x.slice(axis, 0, dim))
        })[..];
        let weights = weights.map(|weight| b.weight(weight));
        let variables = [inputs, &weights.map(Val::loaded)].concat();
        let mut generator = Generator {
            b: &b,
            random,
            sizes: &sizes,
            dtype,
            pool: variables.clone(),
            weights: weights.to_vec(),
            differentiates,
            depth: 0,
        };
        let steps = 2 + generator.random.below(14);
        generator.grow(steps);
        let mut results = vec![generator.pool[generator.pool.len() - 1], generator.any()];
        // Inside the program, most of a snippet goes unused.
        match generator.random.below(1000) {
            ..12 => results.push(generator.attention(&[63, 64, 65, 129, 257, 300])),
            12..60 => results.push(generator.attention(&[1, 7, 16, 17, 33])),
            ..400 if dtype != DType::F64 => results.extend(generator.snippet()),
            _ => {}
        }
        if generator.random.below(4) == 0 {
            let last = generator.layer(results[0]);
            results = vec![generator.masked(last)];
        }
        if differentiates {
            let loss = results[1..].iter().fold(results[0].sin().sum_all(), |sum, y| sum + y.cos().sum_all());
            let gradients = b.gradients(loss, loss.full_like(1), &variables);
            results.extend(gradients[..inputs.len()].iter().flatten());
            for (weight, gradient) in weights.into_iter().zip(&gradients[inputs.len()..]) {
                gradient.inspect(|&gradient| _ = weight.assign(weight - gradient.tanh() * 0.125));
            }
        }
        results[0] = length.map_or(results[0], |length| results[0].depend(length));
        b.tuple(&results)
    });
    (b.finish().unwrap(), runs)
}
