//! Finds the graph that a function value runs, and gives each parameter its argument.

use std::rc::Rc;

use anfora_ir::{Bindings, Graph, Op, Type, ops};

use super::{Flow, PartialValue, Specialised, Specialiser, Time};

/// An argument's keyword, if it has one, and its value.
pub fn named<'a, 'g>(argument: &'a PartialValue<'g>) -> (Option<&'a str>, &'a PartialValue<'g>) {
    match argument.as_held() {
        Some((Op::Keyword(keyword), [value])) => (Some(&keyword.name), value),
        _ => (None, argument),
    }
}

fn forget_symbols(ty: &Type, sizes: &mut Bindings) {
    match ty {
        Type::Tensor(tensor) => {
            tensor.shape.iter().filter_map(|dim| dim.as_symbol()).for_each(|own| _ = sizes.remove(own))
        }
        Type::Tuple(items) => items.iter().for_each(|item| forget_symbols(item, sizes)),
        _ => {}
    }
}

impl<'g> Specialiser<'g> {
    /// A call that is followed by more work.
    pub(super) fn call(
        &mut self,
        function: &PartialValue<'g>,
        arguments: Vec<PartialValue<'g>>,
        time: Time,
    ) -> Specialised<PartialValue<'g>> {
        Ok(self.tail_call(function, arguments, time, self.frames.len())?.returned())
    }

    pub(super) fn tail_call(
        &mut self,
        mut function: &PartialValue<'g>,
        mut arguments: Vec<PartialValue<'g>>,
        time: Time,
        tail: usize,
    ) -> Specialised<Flow<'g>> {
        let (mut wrappers, mut keywords) = (Vec::new(), None);
        loop {
            function = match (function, function.as_held()) {
                (PartialValue::Graph(graph, sizes), _) => {
                    let arguments = self.match_parameters(*graph, &wrappers, keywords, &arguments)?;
                    let (arguments, sizes) =
                        self.convert(*graph, sizes, !wrappers.is_empty(), arguments, time)?;
                    return self.enter((*graph, &sizes), arguments, time, tail);
                }
                (_, Some((Op::Partial(_), [inner, bound @ ..]))) => {
                    arguments.splice(0..0, bound.iter().cloned());
                    inner
                }
                (_, Some((Op::WithSignature(signature), [inner, values @ ..]))) => {
                    wrappers.push((signature, values));
                    inner
                }
                (_, Some((Op::WithKeywords(wrapper), [inner]))) => {
                    keywords = Some(wrapper.parameter.as_str());
                    inner
                }
                (_, Some((Op::UnpackGraph(_), [inner, slots @ ..]))) => {
                    if slots.len() != arguments.len() {
                        return self.fault(format!(
                            "the function was unpacked for {} arguments, but has {}",
                            slots.len(),
                            arguments.len()
                        ));
                    }
                    for (argument, slot) in arguments.iter_mut().zip(slots) {
                        if let (None, Some((keyword @ Op::Keyword(_), _))) =
                            (named(argument).0, slot.as_held())
                        {
                            *argument = PartialValue::held(keyword.clone(), vec![argument.clone()]);
                        }
                    }
                    inner
                }
                (_, Some((Op::If(_), [PartialValue::Tensor(condition), then, otherwise]))) => {
                    return self.branch(*condition, [then, otherwise], &arguments, time, tail);
                }
                (_, Some((Op::Grad(grad), operands))) => {
                    return self.gradient(grad, operands, arguments, time).map(Flow::returning);
                }
                _ => return self.fault(format!("{} cannot be called", function.describe())),
            };
        }
    }

    /// Keeps nothing of the arguments but their number and keywords.
    pub(super) fn unpack_graph(&self, inputs: &[PartialValue<'g>]) -> PartialValue<'g> {
        let slot = |argument: &PartialValue<'g>| match argument.as_held() {
            Some((keyword @ Op::Keyword(_), _)) => PartialValue::held(keyword.clone(), Vec::new()),
            _ => PartialValue::tuple(Vec::new()),
        };
        let slots = inputs[1..].iter().map(slot);
        PartialValue::held(ops::UnpackGraph {}, [inputs[0].clone()].into_iter().chain(slots).collect())
    }

    pub(super) fn spread(&self, arguments: &[PartialValue<'g>]) -> Specialised<Vec<PartialValue<'g>>> {
        let mut flat = Vec::new();
        for argument in arguments {
            match argument.as_held() {
                Some((Op::Spread(_), [tuple])) => match tuple.as_tuple() {
                    Some(items) => flat.extend_from_slice(items),
                    None => {
                        return self.fault(format!("only a tuple can be spread, not {}", tuple.describe()));
                    }
                },
                _ => flat.push(argument.clone()),
            }
        }
        Ok(flat)
    }

    /// One argument for each parameter, by position, by name or by default.
    fn match_parameters(
        &self,
        graph: Graph,
        wrappers: &[(&ops::WithSignature, &[PartialValue<'g>])],
        keywords: Option<&str>,
        arguments: &[PartialValue<'g>],
    ) -> Specialised<Vec<PartialValue<'g>>> {
        let complain = |why: String| format!("in a call of `{}`: {why}", self.source[graph].name);
        let names: Vec<_> = self.source.parameters(graph).map(|(name, _)| name).collect();
        let position = |name: &str| match names.iter().position(|other| *other == name) {
            Some(at) => Ok(at),
            None => self.fault(complain(format!("there is no parameter `{name}`"))),
        };
        let variadic = wrappers.iter().find_map(|(signature, _)| signature.variadic.as_deref());
        let variadic = variadic.map(position).transpose()?;

        let keywords = keywords.map(position).transpose()?;

        let mut positional: Vec<_> =
            arguments.iter().filter(|argument| named(argument).0.is_none()).cloned().collect();
        let rest = positional.split_off(variadic.or(keywords).unwrap_or(names.len()).min(positional.len()));
        let mut slots: Vec<_> = positional.into_iter().map(Some).collect();
        slots.resize(names.len(), None);
        match variadic {
            Some(at) => slots[at] = Some(PartialValue::tuple(rest)),
            None if rest.is_empty() => {}
            None => {
                return self.fault(complain(format!(
                    "expected {} arguments, found {}",
                    keywords.unwrap_or(names.len()),
                    arguments.len()
                )));
            }
        }
        let mut others = Vec::new();
        for argument in arguments {
            let (Some(name), value) = named(argument) else { continue };
            let is_repeated = if keywords.is_some_and(|at| names[at] == name || !names.contains(&name)) {
                others.push(argument.clone());
                others.iter().filter(|other| named(other).0 == Some(name)).count() > 1
            } else {
                slots[position(name)?].replace(value.clone()).is_some()
            };
            if is_repeated {
                return self.fault(complain(format!("`{name}` is given twice")));
            }
        }
        if let Some(at) = keywords {
            slots[at] = Some(PartialValue::tuple(others));
        }
        for (name, value) in
            wrappers.iter().flat_map(|(signature, values)| signature.defaults.iter().zip(*values))
        {
            slots[position(name)?].get_or_insert_with(|| value.clone());
        }
        match slots.iter().position(Option::is_none) {
            Some(at) if names[at].is_empty() => {
                self.fault(complain(format!("argument {} is missing", at + 1)))
            }
            Some(at) => self.fault(complain(format!("`{}` is missing", names[at]))),
            None => Ok(slots.into_iter().flatten().collect()),
        }
    }

    /// Brings arguments to their parameters' types, and finds what the graph's symbols stand for.
    fn convert(
        &mut self,
        graph: Graph,
        outer: &Bindings,
        may_cast: bool,
        mut arguments: Vec<PartialValue<'g>>,
        time: Time,
    ) -> Specialised<(Vec<PartialValue<'g>>, Rc<Bindings>)> {
        let declared = self.source.signature(graph).parameters;
        let mut sizes = outer.clone();
        for (argument, declared) in arguments.iter_mut().zip(&declared) {
            forget_symbols(declared, &mut sizes);
            if let Type::Tensor(declared) = declared {
                let value = self.tensor(argument, time);
                *argument = PartialValue::of(match &value.data().op {
                    Op::Literal(literal) => self.b.constant(literal.beside(Some(declared.dtype))),
                    _ if may_cast && declared.dtype.holds_every_value_of(value.dtype()) => {
                        value.cast(declared.dtype)
                    }
                    _ => value,
                });
            }
        }
        self.b.check()?;
        // Symbols that only an enclosing function binds keep their meaning in the parameters' types.
        let declared: Vec<_> = declared.iter().map(|ty| ty.substitute(&sizes)).collect();
        match Type::unify(&declared, &arguments.iter().map(PartialValue::ty).collect::<Vec<_>>()) {
            Ok(own) => sizes.extend(own),
            Err(why) => return self.fault(format!("in a call of `{}`: {why}", self.source[graph].name)),
        }
        Ok((arguments, Rc::new(sizes)))
    }
}
