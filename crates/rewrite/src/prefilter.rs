//! Quick tests that rule out most matches by the names of operators alone. They allocate nothing per node.

use std::sync::Arc;

use anfora_ir::{Module, Node, Op};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Pattern;
use crate::pattern::PatternForm;

impl Pattern {
    /// Whether some way of matching uses only these operators. `known` keeps a shared part from being
    /// walked twice.
    pub(crate) fn is_within(
        &self,
        operators: &FxHashSet<&str>,
        known: &mut FxHashMap<*const PatternForm, bool>,
    ) -> bool {
        if let Some(&answer) = known.get(&Arc::as_ptr(&self.0)) {
            return answer;
        }
        let mut parts = self.parts().iter().map(|part| part.is_within(operators, known));
        let answer = match &*self.0 {
            PatternForm::Call(call) if !operators.contains(call.operator.as_str()) => false,
            PatternForm::Either(_) => parts.any(|is_within| is_within),
            _ => parts.all(|is_within| is_within),
        };
        known.insert(Arc::as_ptr(&self.0), answer);
        answer
    }

    /// Whether the first `depth` levels of operators agree.
    pub(crate) fn resembles(&self, module: &Module, node: Node, depth: usize) -> bool {
        match &*self.0 {
            _ if depth == 0 => true,
            PatternForm::Call(call) => {
                let data = &module[node];
                let fits = |(operand, &input): (&Pattern, &Node)| operand.resembles(module, input, depth - 1);
                data.name() == call.operator
                    && (call.operands.iter().any(|operand| matches!(*operand.0, PatternForm::Sequence(_)))
                        || call.operands.iter().zip(&data.inputs).all(fits)
                        || matches!(data.op, Op::Binary(function) if function.is_commutative())
                            && call.operands.iter().zip(data.inputs.iter().rev()).all(fits))
            }
            PatternForm::Named(..) | PatternForm::Either(_) | PatternForm::Outputs(_) => {
                self.parts().iter().any(|part| part.resembles(module, node, depth))
            }
            _ => true,
        }
    }
}
