//! Runs a list of rules until none fires.

use std::collections::BTreeSet;
use std::fmt;

use anfora_ir::{Builder, Error, Module, Origin};

use crate::sweep::GraphSweep;
use crate::{Rule, Survey, Trace};

/// Rules that still fire after this many sweeps are taken to undo each other.
const MAX_SWEEPS: usize = 100;

/// A list of rules and how to run it. At each node, the first rule that gives a replacement wins.
#[derive(Clone, Debug, Default)]
pub struct Rewriter {
    pub(crate) rules: Vec<Rule>,
    pub(crate) cse: bool,
    budget: Option<usize>,
}

/// A rule, offered a node with an operator at which it can start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub rule: String,
    pub operator: &'static str,
    pub origin: Origin,
    /// Why it does not apply, for the way of matching that got furthest.
    pub obstacle: Option<String>,
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: `{}` ", self.origin, self.rule)?;
        match &self.obstacle {
            Some(why) => write!(f, "does not match this `{}`: {why}", self.operator),
            None => write!(f, "matches this `{}`", self.operator),
        }
    }
}

impl Rewriter {
    pub fn new(rules: impl IntoIterator<Item = Rule>) -> Self {
        Self { rules: rules.into_iter().collect(), ..Self::default() }
    }

    /// Whether to merge nodes that apply the same operator to the same operands.
    pub fn with_cse(self, cse: bool) -> Self {
        Self { cse, ..self }
    }

    /// The most firings allowed. By default it is 10,000, and 20 more for each node.
    pub fn with_budget(self, firings: usize) -> Self {
        Self { budget: Some(firings), ..self }
    }

    /// Rewrites every live graph to a fixed point. Replaced nodes stay until [`Module::compact`].
    pub fn run(&self, module: Module, trace: &mut Trace) -> Result<Module, Error> {
        self.run_surveyed(module, &mut None, trace)
    }

    /// The same, for one of a series of runs. `survey` is what the last left, if nothing else has
    /// changed the module since.
    #[doc(hidden)]
    pub fn run_surveyed(
        &self,
        module: Module,
        survey: &mut Option<Survey>,
        trace: &mut Trace,
    ) -> Result<Module, Error> {
        if self.rules.is_empty() && !self.cse {
            return Ok(module);
        }
        let mut budget = self.budget.unwrap_or(10_000 + 20 * module.node_count());
        let b = Builder::new(module);
        for _ in 0..MAX_SWEEPS {
            let current = survey.take().unwrap_or_else(|| Survey::of(&b.module()));
            let mut sweep = GraphSweep::new(&b, self, &current, trace, budget);
            sweep.run()?;
            let (is_final, has_changed) = (sweep.is_final, sweep.has_changed);
            budget = sweep.budget;
            *survey = (!has_changed).then_some(current);
            if is_final {
                return b.finish();
            }
        }
        Err(no_fixed_point(trace))
    }

    /// Answers "why did this rule not match here?" for every node at which a rule could start.
    pub fn attempts(&self, module: &Module) -> Result<Vec<Attempt>, Error> {
        // Merging comes first, as it changes who uses what.
        let merged = Self::default().with_cse(self.cse).run(module.clone(), &mut Trace::default())?;
        let (survey, b, mut trace) = (Survey::of(&merged), Builder::new(merged), Trace::default());
        let mut sweep = GraphSweep::new(&b, self, &survey, &mut trace, 0);
        sweep.attempts = Some(Vec::new());
        sweep.run()?;
        Ok(sweep.attempts.unwrap_or_default())
    }
}

pub(crate) fn no_fixed_point(trace: &Trace) -> Error {
    let rules: BTreeSet<_> = trace.recent().map(|(rule, _)| format!("`{rule}`")).collect();
    let at = trace.recent().next_back().map(|(_, at)| at.clone()).unwrap_or_default();
    let rules = rules.into_iter().collect::<Vec<_>>().join(", ");
    Error::new(&at, format!("the rewrites do not end; these rules keep firing: {rules}"))
}
