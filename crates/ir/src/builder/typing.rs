//! Finds the types of new nodes. A model repeats a few operations many times, and a composite's type
//! costs a whole expansion, so each is worked out once.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHasher};

use crate::{Module, Node, Op, Operation, Type, list};

/// An operator as it was given, and what it came to on operands of these types.
struct TypedOp {
    given: Op,
    operands: Vec<Arc<Operation>>,
    result: Arc<Operation>,
}

/// By a hash of the operator and its operands' types.
#[derive(Default)]
pub(super) struct Typing(FxHashMap<u64, TypedOp>);

impl Typing {
    pub fn operation(&mut self, module: &Module, op: Op, inputs: &[Node]) -> Result<Arc<Operation>, String> {
        let ty = match &op {
            Op::Function(function) => Type::Function(Arc::new(module.signature(function.graph))),
            Op::WeightRef(reference) => Type::Weight(module[reference.weight].ty.clone()),
            Op::Constant(constant) if constant.value.len() > 1 => return check(module, op, inputs),
            _ => return self.remembered(module, op, inputs),
        };
        ty.check_nesting(&mut 0, 0).map(|()| Operation::new(op, ty))
    }

    fn remembered(&mut self, module: &Module, given: Op, inputs: &[Node]) -> Result<Arc<Operation>, String> {
        let operands = || inputs.iter().map(|&input| &module[input].operation);
        let mut hasher = FxHasher::default();
        given.hash(&mut hasher);
        operands().for_each(|operand| hasher.write_u64(operand.type_hash));
        let key = hasher.finish();
        if let Some(known) = self.0.get(&key)
            && known.given == given
            && known.operands.len() == inputs.len()
            && known.operands.iter().zip(operands()).all(|(known, operand)| known.has_type_of(operand))
        {
            return Ok(known.result.clone());
        }
        let result = check(module, given.clone(), inputs)?;
        self.0
            .insert(key, TypedOp { given, operands: operands().cloned().collect(), result: result.clone() });
        Ok(result)
    }
}

fn check(module: &Module, mut op: Op, inputs: &[Node]) -> Result<Arc<Operation>, String> {
    let types: Vec<_> = inputs.iter().map(|&input| module[input].ty.clone()).collect();
    let ty = op.type_check(&types).and_then(|ty| within_limits(&op).map(|()| ty));
    match ty {
        Ok(ty) => ty.check_nesting(&mut 0, 0).map(|()| Operation::new(op, ty)),
        Err(why) => Err(format!("{}({}): {why}", op.name(), list(&types))),
    }
}

/// A size in an attribute need not show in the result's type.
fn within_limits(op: &Op) -> Result<(), String> {
    op.attributes().iter().try_for_each(|(_, attr, _)| attr.validate())
}
