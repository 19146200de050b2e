//! A model with its loss, in the form that a batch asks for.

use anfora_ir::{Builder, DType, Dim, Module, Origin, TensorType, Type, Val, ops};

use crate::ending::{Activation, Ending, before_activation};
use crate::mixed_precision::{has_half_weights, widened};
use crate::recipe::Method;
use crate::rows::{in_groups, with_any_rows};
use crate::{Error, Loss, Model, Port, Tensor};

/// The label of what is not to count, such as padding.
pub const IGNORED_LABEL: i64 = -100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Objective {
    pub loss: Loss,
    ending: Ending,
    /// The axis of classes that the user has named, which no target's shape overrules.
    stated_axis: Option<usize>,
    /// For cross-entropy, the output's axis of classes, and whether the target has it too.
    class_axis: usize,
    is_soft: bool,
    /// The model's fixed number of rows, if it is run on that many at a time of a larger batch.
    group: Option<usize>,
}

impl Objective {
    /// The form that is assumed until a batch has been seen.
    pub fn usual(model: &Model, method: &Method) -> Result<Self, Error> {
        let output =
            &model.outputs().first().ok_or_else(|| Error::Usage("the model has no output".into()))?.ty;
        if !output.dtype.is_float() {
            return Err(Error::Usage(format!(
                "the model's first output is {output}, but a loss needs floats"
            )));
        }
        let (loss, rank) = (method.loss, output.rank() as i64);
        if let Some(axis) =
            method.class_axis.filter(|axis| loss != Loss::CrossEntropy || !(-rank..rank).contains(axis))
        {
            return Err(Error::Usage(format!("{loss} on the output {output} has no class axis {axis}")));
        }
        let stated_axis = method.class_axis.map(|axis| axis.rem_euclid(rank) as usize);
        let classifies = matches!(loss, Loss::CrossEntropy | Loss::BinaryCrossEntropy);
        let ending = if classifies { model.ending()? } else { Ending::default() };
        let mut objective = Self { loss, ending, stated_axis, class_axis: 0, is_soft: false, group: None };
        if loss == Loss::CrossEntropy {
            let axes = objective.possible_axes(&output.shape);
            let fixed = axes.clone().rfind(|&axis| output.shape[axis].size().is_some());
            let axis = axes
                .clone()
                .find(|&axis| Some(axis) == ending.class_axis)
                .or(fixed)
                .or(axes.clone().next_back());
            objective.class_axis = axis.ok_or_else(|| {
                let advice = "for a single logit, use binary-cross-entropy";
                Error::Usage(format!(
                    "cross-entropy needs two classes or more, but the output is {output}; {advice}"
                ))
            })?;
        }
        Ok(objective)
    }

    /// The first of several axes counts rows.
    fn possible_axes(self, output: &[Dim]) -> impl DoubleEndedIterator<Item = usize> + Clone {
        let axes =
            self.stated_axis.map_or(usize::from(output.len() > 1)..output.len(), |axis| axis..axis + 1);
        axes.filter(move |&axis| output.get(axis).is_some_and(|size| size.size() != Some(1)))
    }

    /// The form for a batch, whose tensors are yet to be checked. The usual answer allocates nothing.
    pub fn for_batch(self, model: &Model, batch: &[Tensor]) -> Result<Self, Error> {
        let rows = batch.iter().find_map(|tensor| tensor.shape().first());
        let is_several =
            |&fixed: &usize| rows.is_some_and(|&rows| rows > fixed && rows.is_multiple_of(fixed));
        let objective = if model.fixed_rows().is_some_and(|fixed| is_several(&fixed)) {
            self.in_groups(model)
        } else {
            self
        };
        batch
            .get(model.inputs().len())
            .map_or(Ok(objective), |target| objective.for_target(model, target.shape()))
    }

    /// The form for any number of the groups of rows that the model takes.
    pub fn in_groups(self, model: &Model) -> Self {
        let (None, Some(fixed)) = (self.group, model.fixed_rows()) else { return self };
        let output = &model.outputs()[0].ty;
        let Some(whole) = with_any_rows(output, fixed) else { return self };
        let moved = |axis: usize| axis + whole.rank() - output.rank();
        Self {
            group: Some(fixed),
            class_axis: moved(self.class_axis),
            stated_axis: self.stated_axis.map(moved),
            ending: Ending { class_axis: self.ending.class_axis.map(moved), ..self.ending },
            ..self
        }
    }

    /// The form for a target of this shape. If none fits it is this one, whose type the error then names.
    pub fn for_target(self, model: &Model, target: &[usize]) -> Result<Self, Error> {
        if self.loss != Loss::CrossEntropy {
            return Ok(self);
        }
        let grouped = self.group.map(|_| self.output(model));
        let output = &grouped.as_ref().unwrap_or(&model.outputs()[0].ty).shape;
        for is_soft in [false, true] {
            let fitting = self.possible_axes(output).filter(|&axis| {
                let wanted =
                    output.iter().enumerate().filter(|(at, _)| is_soft || *at != axis).map(|(_, size)| size);
                spare_axis(wanted, target).is_some()
            });
            let fixed = fitting.clone().filter(|&axis| output[axis].size().is_some());
            let known = fitting.clone().find(|&axis| Some(axis) == self.ending.class_axis);
            if let Some(class_axis) = known.or_else(|| only(fitting.clone())).or_else(|| only(fixed)) {
                return Ok(Self { class_axis, is_soft, ..self });
            }
            if let [first, .., last] = fitting.collect::<Vec<_>>()[..] {
                return Err(Error::Usage(format!(
                    "for a target of shape {target:?}, the classes of the output {} could lie along axis {first} or \
                     {last}: say which with --class-axis, or `class_axis` in the library",
                    self.output(model)
                )));
            }
        }
        Ok(self)
    }

    fn of_batch(self, ty: &TensorType) -> TensorType {
        self.group.and_then(|fixed| with_any_rows(ty, fixed)).unwrap_or_else(|| ty.clone())
    }

    fn output(self, model: &Model) -> TensorType {
        self.of_batch(&model.outputs()[0].ty)
    }

    /// How many classes there are, for cross-entropy on an axis of fixed size.
    pub fn classes(self, model: &Model) -> Option<usize> {
        self.output(model).shape.get(self.class_axis)?.size().filter(|_| self.loss == Loss::CrossEntropy)
    }

    /// The model's inputs, and the target if the loss has one.
    pub fn batch(self, model: &Model) -> Vec<Port> {
        let output = self.output(model);
        let target = match self.loss {
            Loss::Output => None,
            Loss::CrossEntropy if !self.is_soft => {
                Some(output.replace_axis(self.class_axis, &[]).with_dtype(DType::I64))
            }
            _ => Some(output.with_dtype(output.dtype.computed_as())),
        };
        let input = |port: &Port| Port {
            name: port.name.clone(),
            ty: if port.ty.rank() > 0 { self.of_batch(&port.ty) } else { port.ty.clone() },
        };
        model.inputs().iter().map(input).chain(target.map(|ty| Port { name: "target".into(), ty })).collect()
    }

    /// For cross-entropy, how many labels the loss is the mean over, in a batch that has been conformed.
    pub fn labels(self, batch: &[Tensor]) -> Option<u64> {
        let target = batch.last().filter(|_| self.loss == Loss::CrossEntropy)?;
        let count = match target.as_slice::<i64>() {
            Some(labels) => labels.iter().filter(|&&label| label != IGNORED_LABEL).count(),
            None => target.len() / target.shape().get(self.class_axis)?.max(&1),
        };
        Some(count as u64)
    }

    /// The module that takes a batch, and gives the loss. `module` is the model's graph with its calls inlined.
    pub fn attach(self, model: &Model, module: Module) -> Result<Module, Error> {
        let widens = has_half_weights(&module) && !model.is_step();
        self.append(model, if widens { widened(&module)? } else { module }, false)
    }

    /// The same in the model's own types, giving the loss, the share of right answers, and the outputs.
    pub fn attach_scores(self, model: &Model, module: Module) -> Result<Module, Error> {
        self.append(model, module, true)
    }

    fn append(self, model: &Model, module: Module, gives_scores: bool) -> Result<Module, Error> {
        let (forward, declared) = (module.entry, module.signature(module.entry).parameters);
        let (ports, b) = (self.batch(model), Builder::new(module));
        let parameters: Vec<_> =
            ports.iter().map(|port| (port.name.as_str(), Type::from(port.ty.clone()))).collect();
        b.with_origin(Origin::new("the loss"), || {
            b.main(&parameters, |batch| {
                let typed = batch
                    .iter()
                    .zip(&declared)
                    .map(|(x, ty)| ty.as_tensor().map_or(*x, |ty| x.cast(ty.dtype)));
                let results = in_groups(&b, self.group, &typed.collect::<Vec<_>>(), |inputs| {
                    let outputs = b.inline(b.function(forward), inputs).leaves();
                    let scores = if self.ending.activation.is_some() {
                        before_activation(outputs[0])
                    } else {
                        outputs[0]
                    };
                    [scores].into_iter().chain(outputs.into_iter().filter(|_| gives_scores)).collect()
                });
                let scores = results[0].cast(results[0].dtype().computed_as());
                let [loss, accuracy] = self.of(scores, batch.get(declared.len()).copied());
                if gives_scores { b.tuple(&[&[loss, accuracy], &results[1..]].concat()) } else { loss }
            })
        });
        Ok(b.finish()?.compact())
    }

    /// The loss and, for the two cross-entropies, the accuracy.
    fn of<'g>(self, scores: Val<'g>, target: Option<Val<'g>>) -> [Val<'g>; 2] {
        let (b, axis, dtype) = (scores.builder(), self.class_axis, scores.dtype());
        let is_normalised =
            matches!(self.ending.activation, Some(Activation::Softmax | Activation::LogSoftmax));
        let share = |is_right: Val<'g>| is_right.cast(DType::F64).mean_all();
        let plain = |errors: Val<'g>| [errors.mean_all(), b.scalar(DType::F64, 0)];
        let Some(target) = target else { return plain(scores) };
        match self.loss {
            Loss::CrossEntropy if self.is_soft => {
                let logs = if is_normalised { scores } else { scores.log_softmax(axis) };
                // A class that is masked with minus infinity costs nothing where its probability is zero.
                let losses = -(target.equal(0).select(0, logs) * target.cast(dtype)).sum([axis], false);
                [losses.mean_all(), share(scores.argmax(axis, false).equal(target.argmax(axis, false)))]
            }
            Loss::CrossEntropy => {
                let counts = target.not_equal(IGNORED_LABEL);
                let losses = if is_normalised {
                    let labels = counts.select(target, 0).check_range(0, scores.dim(axis), "label");
                    let is_label = scores.coordinates(axis, DType::I64).equal(labels.unsqueeze(axis));
                    counts.select(-is_label.select(scores, 0).sum([axis], false), 0)
                } else {
                    let logits = if axis + 1 == scores.rank() { scores } else { scores.move_axis(axis, -1) };
                    b.apply(ops::CrossEntropy { ignore: Some(IGNORED_LABEL) }, &[logits, target])
                };
                let count = counts.cast(DType::I64).sum_all().max(1);
                let right = scores.argmax(axis, false).equal(target).cast(DType::F64).sum_all();
                [losses.sum_all() / count.cast(dtype), right / count.cast(DType::F64)]
            }
            Loss::BinaryCrossEntropy => {
                let odds = |logs: Val<'g>| logs - (-logs.min(-1e-30).apply(ops::Unary::Expm1)).log();
                let logits = if is_normalised { odds(scores) } else { scores };
                let losses = b.apply(ops::BinaryCrossEntropy {}, &[logits, target.cast(dtype)]);
                let is_right = logits.greater(0).equal(target.greater(0.5)).cast(DType::I32);
                // Where labels are rare, most single answers are right by saying no.
                [
                    losses.mean_all(),
                    share(if is_right.rank() == 2 { is_right.amin([1], false) } else { is_right }),
                ]
            }
            Loss::MeanSquared => plain((scores - target.cast(dtype)).square()),
            Loss::MeanAbsolute | Loss::Output => plain((scores - target.cast(dtype)).abs()),
        }
    }
}

fn only(mut items: impl Iterator<Item = usize>) -> Option<usize> {
    items.next().filter(|_| items.next().is_none())
}

/// Whether `shape` has the `wanted` sizes, and if so the axis of size 1, if any, that must go for that.
pub(crate) fn spare_axis<'d>(
    wanted: impl Iterator<Item = &'d Dim> + Clone,
    shape: &[usize],
) -> Option<Option<usize>> {
    let units = (0..shape.len()).rev().filter(|&axis| shape[axis] == 1);
    [None].into_iter().chain(units.map(Some)).find(|&spare| {
        let sizes = shape.iter().enumerate().filter(|(at, _)| Some(*at) != spare).map(|(_, &size)| size);
        sizes.clone().count() == wanted.clone().count()
            && wanted.clone().zip(sizes).all(|(dim, size)| dim.size().is_none_or(|fixed| fixed == size))
    })
}
