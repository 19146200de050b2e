//! Builds a random program of views, reductions, products, writes, closures, loops, snippets and gradients.

use anfora::{DType, Scalar, Tensor};
use anfora_ir::{Builder, Dim, Module, Reduction, TensorType, Type, Val, WeightData, broadcast_shapes, ops};

use super::snippets::SNIPPETS;
use crate::support::Random;

struct Generator<'a, 'g> {
    b: &'g Builder,
    random: &'a mut Random,
    dtype: DType,
    pool: Vec<Val<'g>>,
    weights: Vec<Val<'g>>,
    /// The builder's gradients need calls that are inlined, and branches and loops that are pure.
    differentiates: bool,
    depth: usize,
}

fn random_shape(random: &mut Random) -> Vec<usize> {
    let rank = random.pick(&[0, 1, 2, 2, 2, 3, 3, 4]);
    let sizes: &[usize] = if rank < 3 { &[1, 2, 3, 4, 6, 8, 9, 16, 17] } else { &[1, 2, 2, 3, 4] };
    (0..rank).map(|_| if random.below(60) == 0 { 0 } else { random.pick(sizes) }).collect()
}

fn size(x: Val<'_>, axis: usize) -> usize {
    x.dim(axis).size().unwrap()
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
            if broadcast_shapes(&x.shape(), shape).is_ok_and(|both| both == shape) {
                return x.broadcast(shape);
            }
        }
        self.b.constant(self.random.tensor(&TensorType::new(self.dtype, shape)))
    }

    fn grow(&mut self, steps: usize) {
        for _ in 0..steps {
            let x = self.any();
            let y = if x.rank() > 0 && self.random.below(2) == 0 {
                self.along_an_axis(x)
            } else {
                self.anywhere(x)
            };
            if y.tensor_type().count().size().is_some_and(|count| count <= 600) && y.rank() <= 5 {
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
        let other = Some(self.any()).filter(|other| broadcast_shapes(&x.shape(), &other.shape()).is_ok());
        let other = other.unwrap_or_else(|| self.shaped(&x.shape()));
        match self.random.below(19) {
            0 => x.tanh(),
            1 => x.sigmoid() - 0.5,
            2 | 3 => x + other,
            4 | 5 => (x * other).sin(),
            6 => (x - other) / (other.square() + 1),
            7 => b.constant(self.random.tensor(&x.tensor_type().with_dtype(DType::Bool))).select(x, other),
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
                let (first, rounds) = ([b.scalar(DType::I64, 0), x, other], self.random.below(3) as i64);
                let body = |now: &[Val<'g>]| [vec![now[0] + 1], self.nested(&now[1..], &[x, other])].concat();
                b.repeat_while(&first, |now| now[0].less(rounds), body)[1]
            }
            13 => x.reshape(&[x.tensor_type().count()]),
            14 => self.sliding(),
            15 if self.depth < 2 => self.closure(x, other),
            // What has been through a snippet's `f32` would not meet the tolerance of `f64`.
            _ if self.dtype == DType::F32 => {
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
        let argument = |(_, ty): (&str, &Type)| match ty.as_tensor().unwrap() {
            ty if ty.dtype.is_float() => self.shaped(&ty.shape).sin().cast(ty.dtype),
            ty if ty.dtype == DType::Bool => b.constant(self.random.tensor(ty)),
            // A zero that the compiler cannot see keeps the integers from being folded away.
            ty => b.constant(self.random.tensor(ty)) + self.any().sum_all().sin().greater(2).cast(ty.dtype),
        };
        let arguments: Vec<_> = snippet.parameters(snippet.entry).map(argument).collect();
        let graph = b.module_mut().absorb(snippet);
        let mut results = b.inline(b.function(graph), &arguments).leaves();
        results.retain(|y| y.ty().as_tensor().is_ok());
        results.into_iter().map(|y| y.cast(self.dtype)).collect()
    }

    /// Causal attention over enough queries to be cut into bands. The reference is slow on it.
    fn long_attention(&mut self) -> Val<'g> {
        let queries = 256 + self.random.below(9);
        let keys = queries + self.random.below(3);
        let operands = [queries, keys, keys].map(|rows| self.shaped(&[rows.into(), 1.into()]).sin());
        self.b.apply(ops::Attention { scale: None, causal: true, zero_if_masked: true }, &operands)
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

    /// A value that passes only from one product to another, as those do that the planner cuts into blocks.
    fn between_products(&mut self, x: Val<'g>) -> Val<'g> {
        let batch = &x.shape()[..x.rank() - 2];
        let wide = x.matmul(self.shaped(&[batch, &[x.dim(-1), 6.into()]].concat()));
        let (axis, offset) =
            (self.random.below(x.rank()), wide.coordinates(self.random.below(x.rank()), DType::I32));
        let (y, extent) = ((wide + offset.cast(self.dtype)).sin(), size(wide, axis));
        let y = match self.random.below(4) {
            0 if extent > 0 => y.pad(axis, 1, 0, 0).slice(axis, 0, extent) + y,
            1 if extent > 1 => self.b.concat(&[y.slice(axis, 1, extent - 1), y.slice(axis, 0, 1)], axis),
            2 => y.flatten(0..y.rank()).reshape(&y.t().shape()).t(),
            _ => y,
        };
        y.matmul(self.shaped(&[batch, &[6.into(), x.dim(-1)]].concat())) * 0.25
    }

    fn along_an_axis(&mut self, x: Val<'g>) -> Val<'g> {
        let (b, axis, keep) = (self.b, self.random.below(x.rank()), self.random.below(2) == 0);
        let (extent, other_axis) = (size(x, axis), self.random.below(x.rank()));
        match self.random.below(18) {
            0 => x.swap_axes(axis, other_axis),
            1 => x.move_axis(axis, 0).swap_axes(other_axis, -1),
            2 => x.flatten(axis.min(other_axis)..axis.max(other_axis) + 1),
            3 if extent % 2 == 0 => x.reshape_axes(axis..axis + 1, &[2.into(), (extent / 2).into()]),
            4 => x.sum((0..x.rank()).filter(|_| self.random.below(2) == 0).collect::<Vec<_>>(), keep) * 0.25,
            5 if extent > 0 => x - x.mean([axis], true),
            6 if extent > 0 => {
                self.random.pick(&[x.softmax(axis), x.stop_gradient().reduce(Reduction::Max, [axis], keep)])
            }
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
                x.matmul(self.shaped(&[batch, &[x.dim(-1), columns]].concat())) * 0.25
            }
            12 if x.rank() > 1 => {
                let keys = if keep { x } else { self.shaped(&x.shape()) };
                x.matmul(keys.t()).softmax(self.random.pick(&[-1, -2])).matmul(self.shaped(&x.shape()))
            }
            13 if self.depth < 2 => {
                let (first, rows) = (self.any(), x.move_axis(axis, 0));
                let body =
                    |now: &[Val<'g>], item: &[Val<'g>]| self.nested(&[now[0], item[0]], &[first, item[0]]);
                let results = b.scan(&[first], &[rows], extent, keep, body);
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

/// With `is_special`, some inputs are NaN or infinite.
pub fn program(random: &mut Random, is_special: bool) -> (Module, Vec<Tensor>) {
    let (b, dtype, differentiates) =
        (Builder::default(), random.pick(&[DType::F32, DType::F32, DType::F64]), random.below(2) == 0);
    let shapes = [random_shape(random), random_shape(random)];
    let mut tensor = || {
        let shape = random.pick(&shapes);
        random.tensor(&TensorType::new(dtype, shape))
    };
    let mut inputs = vec![tensor(), tensor(), tensor()];
    let weights = ["v", "w"].map(|name| b.add_weight(WeightData::new(name, tensor(), true)));
    for x in inputs.iter_mut().filter(|_| is_special) {
        let special = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0].map(Scalar::Float);
        let element = |at| if random.below(8) == 0 { random.pick(&special) } else { x.get(at) };
        *x = Tensor::from_fn(dtype, x.shape(), element).unwrap();
    }
    let parameters: Vec<_> =
        ["a", "b", "c"].into_iter().zip(inputs.iter().map(|x| Type::from(TensorType::of(x)))).collect();
    b.main(&parameters, |inputs| {
        let weights = weights.map(|weight| b.weight(weight));
        let variables = [inputs, &weights.map(Val::loaded)].concat();
        let mut generator = Generator {
            b: &b,
            random,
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
            0 => results.push(generator.long_attention()),
            ..400 if dtype == DType::F32 => results.extend(generator.snippet()),
            _ => {}
        }
        if differentiates {
            let loss = results[1..].iter().fold(results[0].sin().sum_all(), |sum, y| sum + y.cos().sum_all());
            let gradients = b.gradients(loss, loss.full_like(1), &variables);
            results.extend(gradients[..inputs.len()].iter().flatten());
            for (weight, gradient) in weights.into_iter().zip(&gradients[inputs.len()..]) {
                gradient.inspect(|&gradient| _ = weight.assign(weight - gradient.tanh() * 0.125));
            }
        }
        b.tuple(&results)
    });
    (b.finish().unwrap(), inputs)
}
