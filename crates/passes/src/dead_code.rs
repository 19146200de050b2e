//! Drops the outputs, carried values and captures of branches and loops that nothing needs.
//!
//! Other dead nodes need no pass: only what a result reaches is alive.

use anfora_ir::{Builder, Error, Graph, Module, Node, Op, Type, Val, ops};
use anfora_rewrite::Trace;
use rustc_hash::{FxHashMap, FxHashSet};

pub fn run(mut module: Module, trace: &mut Trace) -> Result<Module, Error> {
    loop {
        let graphs = module.reachable_graphs(module.entry);
        if graphs.len() == 1 {
            return Ok(module);
        }
        let (b, before) = (Builder::new(module), trace.total());
        graphs.into_iter().for_each(|graph| b.within(graph, || prune_graph(&b, graph, trace)));
        module = b.finish()?;
        if trace.total() == before {
            return Ok(module);
        }
        module = crate::algebra::tidy(module, trace)?;
    }
}

/// Users come before what they use, so a loop that only fed a dropped output shrinks in the same walk.
fn prune_graph(b: &Builder, graph: Graph, trace: &mut Trace) {
    let body = b.module().body(graph);
    let mut used_whole: FxHashSet<Node> = body.last().copied().into_iter().collect();
    let mut used_items = FxHashMap::<Node, Vec<usize>>::default();
    for value in body.into_iter().rev().map(|node| b.val(node)) {
        let (data, is_whole) = (value.data(), used_whole.contains(&value.node()));
        let items = used_items.remove(&value.node()).unwrap_or_default();
        if let Op::Get(get) = &data.op
            && (is_whole || !items.is_empty())
        {
            used_items.entry(data.inputs[0]).or_default().push(get.index);
        } else if is_whole || !items.is_empty() {
            let mut used = vec![is_whole; data.ty.items().len()];
            items.into_iter().for_each(|at| used[at] = true);
            let first_new = b.module().node_count();
            let smaller = b.with_origin(data.origin.clone(), || prune(value, used));
            let Some(smaller) = smaller else {
                used_whole.extend(&data.inputs);
                continue;
            };
            let is_new = |node: Node| node.as_u32() as usize >= first_new;
            used_whole.extend(b.module().post_order([smaller.node()], is_new));
            b.redirect(value, smaller);
            trace.record(&format!("prune_{}", data.op.name()).into(), &data.origin);
        }
    }
}

/// A pure function operand in the form that specialisation leaves.
struct Closure<'g> {
    graph: Graph,
    captured: Vec<Val<'g>>,
    /// The parameters after the captured ones.
    parameters: Vec<Val<'g>>,
    result: Val<'g>,
}

impl<'g> Closure<'g> {
    fn open(closure: Val<'g>) -> Option<Self> {
        let (b, (graph, captured)) = (closure.builder(), closure.as_closure()?);
        let (mut parameters, result) = (b.parameters(graph), b.val(b.module()[graph].result?));
        let is_exact = parameters.len() >= captured.len()
            && parameters.iter().zip(&captured).all(|(a, b)| a.ty() == b.ty());
        is_exact.then(|| Self { graph, parameters: parameters.split_off(captured.len()), captured, result })
    }

    fn results(&self) -> Option<Vec<Val<'g>>> {
        matches!(self.result.data().op, Op::Tuple(_)).then(|| self.result.inputs())
    }

    fn reach(&self, results: impl IntoIterator<Item = Val<'g>>) -> FxHashSet<Node> {
        self.result
            .builder()
            .module()
            .post_order(results.into_iter().map(Val::node), |_| true)
            .into_iter()
            .collect()
    }

    /// Whether it captures a value twice, for nothing, or that it could make itself.
    fn has_idle_capture(&self) -> bool {
        let (reached, mut seen) = (self.reach([self.result]), FxHashSet::default());
        let parameters = self.result.builder().parameters(self.graph);
        self.captured.iter().zip(parameters).any(|(value, parameter)| {
            !reached.contains(&parameter.node()) || !seen.insert(value.node()) || value.as_uniform().is_some()
        })
    }

    /// The captured value that a result merely passes on.
    fn passed_on(&self, result: Val<'g>) -> Option<Val<'g>> {
        self.captured
            .get(result.builder().parameters(self.graph).iter().position(|&other| other == result)?)
            .copied()
    }

    /// A closure with the `kept` parameters and `results`, or its whole result. `fixed` has the values
    /// of those dropped parameters that are still read.
    fn reduced(&self, kept: &[bool], fixed: &[Option<Val<'g>>], results: Option<Vec<Val<'g>>>) -> Val<'g> {
        let b = self.result.builder();
        let own = select(&self.parameters, kept);
        let (name, parameters) = (b.module()[self.graph].name.clone(), b.parameters(self.graph));
        let outer = self.captured.iter().copied().map(Some).chain(fixed.iter().copied());
        let outer: FxHashMap<_, _> =
            parameters.iter().zip(outer).filter_map(|(at, value)| Some((at.node(), value?))).collect();
        b.lambda(&name, &own.iter().map(|parameter| parameter.ty()).collect::<Vec<_>>(), |arguments| {
            let mut copies: FxHashMap<_, _> =
                own.iter().map(|old| old.node()).zip(arguments.iter().copied()).collect();
            let roots = results.clone().unwrap_or_else(|| vec![self.result]);
            let order = b.module().post_order(roots.iter().map(|root| root.node()), |_| true);
            for node in order {
                let data = b.val(node).data();
                let copy = match outer.get(&node) {
                    _ if copies.contains_key(&node) => continue,
                    Some(value) => value.as_uniform().map_or(*value, |uniform| value.full_like(uniform)),
                    None => {
                        b.reapply(&data, &data.inputs.iter().map(|input| copies[input]).collect::<Vec<_>>())
                    }
                };
                copies.insert(node, copy);
            }
            let roots: Vec<_> = roots.iter().map(|root| copies[&root.node()]).collect();
            if results.is_some() { b.tuple(&roots) } else { roots[0] }
        })
    }
}

fn select<T: Copy>(items: &[T], kept: &[bool]) -> Vec<T> {
    items.iter().zip(kept).filter(|(_, kept)| **kept).map(|(item, _)| *item).collect()
}

/// A smaller branch or loop that gives the `used` items of `value`.
fn prune<'g>(value: Val<'g>, used: Vec<bool>) -> Option<Val<'g>> {
    let (b, data) = (value.builder(), value.data());
    if !matches!(data.op, Op::If(_) | Op::While(_) | Op::Scan(_)) {
        return None;
    }
    let inputs = value.inputs();
    if inputs.iter().any(|input| input.ty() == Type::State) || !data.ty.is_decided() {
        return None;
    }
    let (smaller, kept, known) = match &data.op {
        Op::If(_) => prune_branch(&inputs, used)?,
        Op::Scan(scan) => prune_loop(Some(scan), None, inputs[0], &inputs[1..], used)?,
        _ => prune_loop(None, Some(inputs[0]), inputs[1], &inputs[2..], used)?,
    };
    let mut items = smaller.items().into_iter();
    let item = |(at, ty): (usize, &Type)| match (kept[at], known.get(at), ty) {
        (true, ..) => items.next(),
        (_, Some(&Some(known)), _) => Some(known),
        (.., Type::Tensor(tensor)) => Some(b.full(tensor.dtype, &tensor.shape, 0)),
        _ => None,
    };
    let tuple = b.tuple(&data.ty.items().iter().enumerate().map(item).collect::<Option<Vec<_>>>()?);
    Some(tuple).filter(|tuple| tuple.ty() == data.ty)
}

/// The new node, which items it still gives, and the values of those that are known without it.
type Pruned<'g> = (Val<'g>, Vec<bool>, Vec<Option<Val<'g>>>);

fn prune_branch<'g>(inputs: &[Val<'g>], mut kept: Vec<bool>) -> Option<Pruned<'g>> {
    let arms = [Closure::open(inputs[1])?, Closure::open(inputs[2])?];
    let results = [arms[0].results()?, arms[1].results()?];
    let same = |at: usize| {
        arms[0].passed_on(results[0][at]).filter(|&value| arms[1].passed_on(results[1][at]) == Some(value))
    };
    let known: Vec<_> = (0..kept.len()).map(same).collect();
    kept.iter_mut().zip(&known).for_each(|(kept, known)| *kept &= known.is_none());
    if !kept.contains(&false) && !arms.iter().any(Closure::has_idle_capture) {
        return None;
    }
    let [then, otherwise] =
        [0, 1].map(|side| arms[side].reduced(&[], &[], Some(select(&results[side], &kept))));
    Some((inputs[0].builder().apply_exact(ops::If {}, &[inputs[0], then, otherwise]), kept, known))
}

fn prune_loop<'g>(
    scan: Option<&ops::Scan>,
    test: Option<Val<'g>>,
    body: Val<'g>,
    values: &[Val<'g>],
    mut kept: Vec<bool>,
) -> Option<Pruned<'g>> {
    let (b, body, carried) =
        (body.builder(), Closure::open(body)?, scan.map_or(values.len(), |scan| scan.carried));
    let (test, results) = (test.map_or(Some(None), |test| Closure::open(test).map(Some))?, body.results()?);
    let functions = || [&body].into_iter().chain(&test);
    let is_exact = |function: &Closure<'g>| {
        function.parameters.len() == values.len()
            && (0..carried).all(|at| function.parameters[at].ty() == values[at].ty())
    };
    if !functions().all(is_exact) {
        return None;
    }
    // A value that each iteration hands on unchanged is a capture.
    let fixed: Vec<_> =
        (0..carried).map(|at| (results[at] == body.parameters[at]).then_some(values[at])).collect();
    let tested = test.as_ref().map(|test| test.reach([test.result])).unwrap_or_default();
    for at in 0..carried {
        let is_tested = test.as_ref().is_some_and(|test| tested.contains(&test.parameters[at].node()));
        kept[at] = fixed[at].is_none() && (kept[at] || is_tested);
    }
    let reached = loop {
        let reached = body.reach(select(&results, &kept));
        let more: Vec<_> = (0..carried)
            .filter(|&at| !kept[at] && fixed[at].is_none() && reached.contains(&body.parameters[at].node()))
            .collect();
        if more.is_empty() {
            break reached;
        }
        more.into_iter().for_each(|at| kept[at] = true);
    };
    let is_read =
        |at: usize| if at < carried { kept[at] } else { reached.contains(&body.parameters[at].node()) };
    let read: Vec<_> = (0..values.len()).map(is_read).collect();
    if !kept.contains(&false) && !read.contains(&false) && !functions().any(Closure::has_idle_capture) {
        return None;
    }
    let test = test.as_ref().map(|test| test.reduced(&read, &fixed, None));
    let body = body.reduced(&read, &fixed, Some(select(&results, &kept)));
    let operands: Vec<_> = test.into_iter().chain([body]).chain(select(values, &read)).collect();
    let carried = kept[..carried].iter().filter(|kept| **kept).count();
    let op = scan.map_or(ops::While {}.into(), |scan| Op::from(ops::Scan { carried, ..scan.clone() }));
    Some((b.apply_exact(op, &operands), kept, fixed))
}
