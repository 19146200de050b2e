//! The graphs under construction: their parameters, captures and state tokens.

use rustc_hash::FxHashMap;

use crate::{Builder, Effect, Graph, GraphData, Node, Op, Origin, Type, Val, Weight, ops};

#[derive(Default)]
pub(super) struct Scope {
    graph: Graph,
    /// Whether values of the enclosing scope may be used.
    is_closure: bool,
    /// The outer values that became leading parameters.
    captured: Vec<Node>,
    /// For each outer value in use, its stand-in here.
    stand_ins: FxHashMap<Node, Node>,
    entry_state: Option<Node>,
    /// The token after the last write, if there has been one.
    state: Option<Node>,
    /// Loads at the current token.
    loads: FxHashMap<Weight, Node>,
    effect: Effect,
}

impl Builder {
    /// The graph that nodes are added to.
    pub fn graph(&self) -> Graph {
        self.in_scope(|scope| scope.graph)
    }

    /// Adds a graph with no body yet, so that it can be named before [`define`](Self::define).
    pub fn declare(&self, name: &str, parameters: &[(&str, Type)]) -> Graph {
        // Until its body is known, a function may do anything to the weights that there are.
        let effect = if self.module().weights.is_empty() { Effect::None } else { Effect::Writes };
        let graph =
            self.module_mut().graphs.push(GraphData { name: name.into(), effect, ..GraphData::default() });
        let parameters =
            self.within(graph, || parameters.iter().map(|(name, ty)| self.parameter(name, ty)).collect());
        self.module_mut()[graph].parameters = parameters;
        graph
    }

    /// Builds the body of a declared graph from its parameters.
    pub fn define<'g>(&'g self, graph: Graph, body: impl FnOnce(&[Val<'g>]) -> Val<'g>) {
        self.build(Scope { graph, ..Scope::default() }, body);
    }

    /// Builds the graph that running the module calls.
    #[track_caller]
    pub fn main<'g>(
        &'g self,
        parameters: &[(&str, Type)],
        body: impl FnOnce(&[Val<'g>]) -> Val<'g>,
    ) -> Graph {
        let caller = std::panic::Location::caller();
        let origin = Some(self.origin()).filter(|origin| !origin.source.is_empty());
        self.with_origin(origin.unwrap_or_else(|| Origin::new(caller.to_string())), || {
            let graph = self.declare("main", parameters);
            self.define(graph, body);
            self.module_mut().entry = graph;
            graph
        })
    }

    /// Builds a function that may use the values around it.
    pub fn closure<'g>(
        &'g self,
        name: &str,
        parameters: &[(&str, Type)],
        body: impl FnOnce(&[Val<'g>]) -> Val<'g>,
    ) -> Val<'g> {
        let graph = self.declare(name, parameters);
        let scope = self.build(Scope { graph, is_closure: true, ..Scope::default() }, body);
        self.function(graph).partial(&scope.captured.iter().map(|&node| self.val(node)).collect::<Vec<_>>())
    }

    /// A closure whose parameters have no names.
    pub fn lambda<'g>(
        &'g self,
        name: &str,
        types: &[Type],
        body: impl FnOnce(&[Val<'g>]) -> Val<'g>,
    ) -> Val<'g> {
        self.closure(name, &types.iter().map(|ty| ("", ty.clone())).collect::<Vec<_>>(), body)
    }

    /// Adds nodes to an existing graph. The state token starts as the one it was entered with.
    pub fn within<T>(&self, graph: Graph, build: impl FnOnce() -> T) -> T {
        self.scopes.borrow_mut().push(Scope { graph, ..Scope::default() });
        let built = build();
        self.scopes.borrow_mut().pop();
        built
    }

    /// Adds nodes to the graph of a closure whose leading parameters are `captured`. Other outer values
    /// that it uses become parameters too, and are appended there.
    pub fn within_closure<T>(&self, graph: Graph, captured: &mut Vec<Node>, build: impl FnOnce() -> T) -> T {
        let stand_ins = captured.iter().copied().zip(self.module()[graph].parameters.clone()).collect();
        let scope =
            Scope { graph, is_closure: true, captured: captured.clone(), stand_ins, ..Scope::default() };
        self.scopes.borrow_mut().push(scope);
        let built = build();
        *captured = self.scopes.borrow_mut().pop().unwrap_or_default().captured;
        built
    }

    /// Runs `build` in a new graph with parameters of these types, leaving the graph without a result.
    pub fn scratch<'g, T>(&'g self, types: &[Type], build: impl FnOnce(&[Val<'g>]) -> T) -> (Graph, T) {
        let graph = self.declare("scratch", &types.iter().map(|ty| ("", ty.clone())).collect::<Vec<_>>());
        (graph, self.within(graph, || build(&self.parameters(graph))))
    }

    /// Gives the current graph one more parameter, after the others.
    pub fn add_parameter(&self, name: &str, ty: &Type) -> Val<'_> {
        let (graph, parameter) = (self.graph(), self.parameter(name, ty));
        self.module_mut()[graph].parameters.push(parameter);
        self.val(parameter)
    }

    pub fn parameters(&self, graph: Graph) -> Vec<Val<'_>> {
        self.module()[graph].parameters.iter().map(|&node| self.val(node)).collect()
    }

    /// The token after the writes built so far.
    pub fn state(&self) -> Val<'_> {
        self.in_scope(|scope| scope.state).map_or_else(|| self.entry_state(), |node| self.val(node))
    }

    /// The token with which the current graph was entered.
    pub fn entry_state(&self) -> Val<'_> {
        let known = self.in_scope(|scope| scope.entry_state);
        let node = known.unwrap_or_else(|| self.apply_exact(ops::State {}, &[]).node());
        self.in_scope(|scope| scope.entry_state = Some(node));
        self.val(node)
    }

    /// Orders the reads and writes that follow, and the graph's result, after `token`.
    pub fn set_state(&self, token: Val<'_>) {
        self.in_scope(|scope| {
            scope.state = Some(token.node());
            scope.loads.clear();
        });
    }

    pub(super) fn load<'g>(&'g self, reference: Val<'g>) -> Val<'g> {
        let Op::WeightRef(ops::WeightRef { weight }) = reference.data().op else {
            return self.apply(ops::Load {}, &[reference]);
        };
        let known = self.in_scope(|scope| scope.loads.get(&weight).copied());
        let node = known.unwrap_or_else(|| self.apply(ops::Load {}, &[reference]).node());
        self.in_scope(|scope| scope.loads.insert(weight, node));
        self.val(node)
    }

    pub(super) fn note_effect(&self, effect: Effect) {
        self.in_scope(|scope| scope.effect = scope.effect.max(effect));
    }

    /// `value` as a node of the current graph, captured if it belongs to an enclosing one.
    pub fn capture<'g>(&'g self, value: Val<'g>) -> Val<'g> {
        let graph = self.graph();
        if self.module()[value.node()].graph == graph {
            return value;
        }
        let data = value.data();
        if let Some(node) = self.in_scope(|scope| scope.stand_ins.get(&value.node()).copied()) {
            return self.val(node);
        }
        // What is known at compile time is rebuilt inside, so that only run-time values are passed.
        let is_static = matches!(data.ty, Type::Function(_) | Type::Weight(_)) && !data.op.is_unique()
            || matches!(data.op, Op::Constant(_) | Op::Literal(_) | Op::Tuple(_));
        let stand_in = if is_static && !matches!(data.op.class(), crate::Class::Calls) {
            let depth = self.capturing.replace(self.capturing.get() + 1);
            let rebuilt = self.with_origin(data.origin.clone(), || match crate::check_nesting(0, depth) {
                Ok(()) => self.apply_exact(data.op.clone(), &value.inputs()),
                Err(why) => self.fail(why),
            });
            self.capturing.set(depth);
            rebuilt.node()
        } else if self.in_scope(|scope| scope.is_closure) {
            let parameter = self.with_origin(data.origin.clone(), || self.parameter("", &data.ty));
            let (graph, position) = self.in_scope(|scope| {
                scope.captured.push(value.node());
                (scope.graph, scope.captured.len() - 1)
            });
            self.module_mut()[graph].parameters.insert(position, parameter);
            parameter
        } else {
            return self.fail("a value is used outside the function that computes it");
        };
        self.in_scope(|scope| scope.stand_ins.insert(value.node(), stand_in));
        self.val(stand_in)
    }

    fn parameter(&self, name: &str, ty: &Type) -> Node {
        if let Some(Err(why)) = ty.as_tensor().ok().map(|tensor| tensor.validate()) {
            self.fail(why);
        }
        self.push_leaf(ops::Parameter { name: name.into() }.into(), ty.clone()).node()
    }

    fn build<'g>(&'g self, scope: Scope, body: impl FnOnce(&[Val<'g>]) -> Val<'g>) -> Scope {
        let graph = scope.graph;
        self.scopes.borrow_mut().push(scope);
        let mut result = self.capture(body(&self.parameters(graph)).loaded());
        if let Some(token) = self.in_scope(|scope| scope.state) {
            result = result.depend(self.val(token));
        }
        let scope = self.scopes.borrow_mut().pop().unwrap_or_default();
        let data = &mut self.module_mut()[graph];
        (data.result, data.effect) = (Some(result.node()), scope.effect);
        scope
    }

    /// Outside every graph, what is built goes to one that nothing can name.
    fn in_scope<T>(&self, visit: impl FnOnce(&mut Scope) -> T) -> T {
        let mut scopes = self.scopes.borrow_mut();
        if scopes.is_empty() {
            scopes.push(Scope {
                graph: self.module_mut().graphs.push(GraphData::default()),
                ..Scope::default()
            });
        }
        let innermost = scopes.len() - 1;
        visit(&mut scopes[innermost])
    }
}
