//! What follows from the range of an integer, and from how it was packed.

use anfora_ir::{Binary, DType, Op, Val, ops};
use anfora_rewrite::Rule;

use super::views::unbroadcast;

/// How many operators back a range is traced.
const MAX_DEPTH: usize = 12;

type Range = [i64; 2];

pub fn rules() -> Vec<Rule> {
    vec![
        Rule::visitor("drop_proven_check", &["check_range"], |site| {
            let (Op::CheckRange(check), [low, high]) = (site.op, range(site.inputs[0], MAX_DEPTH)?) else {
                return None;
            };
            (check.low.known()? <= low && high < check.high.known()?).then_some(site.inputs[0])
        }),
        Rule::visitor("decide_less", &["lt"], |site| {
            let ([a, b], [c, d]) = (range(site.inputs[0], MAX_DEPTH)?, range(site.inputs[1], MAX_DEPTH)?);
            (b < c || a >= d).then(|| site.root.full_like(b < c))
        }),
        // A quantised embedding is never unpacked whole.
        Rule::visitor("gather_words", &["gather"], |site| {
            let (Op::Gather(gather), &[table, rows]) = (site.op, site.inputs) else { return None };
            let Op::Unpack(ops::Unpack { bits, signed }) = table.data().op else { return None };
            (gather.axis.index() + 1 < table.rank())
                .then(|| site.b.apply(gather.clone(), &[table.input(0), rows]).unpack(bits, signed))
        }),
    ]
}

/// The least and the greatest value that an integer can have, if that says more than its type does.
fn range(x: Val<'_>, depth: usize) -> Option<Range> {
    let dtype = x.ty().as_tensor().ok().map(|ty| ty.dtype).filter(|dtype| dtype.is_integer())?;
    if let Some(value) = x.as_uniform() {
        return Some([value.as_i64(); 2]);
    }
    let operand = |at: usize| range(x.input(at), depth.checked_sub(1)?);
    let mask = |at: usize| Some(x.input(at).as_uniform()?.as_i64()).filter(|&mask| mask >= 0);
    let found = match &x.data().op {
        Op::Unpack(unpack) => unpack.range(),
        Op::Cast(_) | Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) | Op::CheckRange(_) => operand(0)?,
        Op::Binary(Binary::And) => {
            let mask = mask(1).or_else(|| mask(0))?;
            [0, operand(0).filter(|&[low, _]| low >= 0).map_or(mask, |[_, high]| high.min(mask))]
        }
        Op::Binary(Binary::ShiftRight) => {
            let count = mask(1).filter(|&count| count < 32)?;
            operand(0).filter(|&[low, _]| low >= 0)?.map(|bound| bound >> count)
        }
        _ => range(unbroadcast(x)?, depth.checked_sub(1)?)?,
    };
    (dtype == DType::I64 || found.iter().all(|&bound| i32::try_from(bound).is_ok())).then_some(found)
}
