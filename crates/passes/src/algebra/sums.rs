//! The sums and transposes that differentiation leaves, in forms that move less memory.

use anfora_ir::{Op, Val, ops};
use anfora_rewrite::{Rule, Site};

use super::{number, operand_of};

/// How many terms of a sum are searched for neighbours, which keeps a long sum linear.
const MAX_TERMS: usize = 16;

pub fn rules() -> Vec<Rule> {
    vec![
        Rule::visitor("join_unslices", &["add"], join_unslices),
        Rule::visitor("scatter_onto_sum", &["add"], |site| {
            (0..2).find_map(|at| {
                let (scatter, x) = (site.inputs[at], site.inputs[1 - at]);
                let base = number(operand_of("scatter_add", scatter)?)?;
                (base == 0.0 && x.ty() == scatter.ty() && !site.is_shared(scatter)).then(|| {
                    site.b.apply(scatter.data().op.clone(), &[x, scatter.input(1), scatter.input(2)])
                })
            })
        }),
        transpose_into_matmul(),
    ]
}

pub fn transpose_into_matmul() -> Rule {
    Rule::visitor("transpose_into_matmul", &["transpose"], |site| {
        let (Op::Transpose(transpose), matmul) = (site.op, site.inputs[0]) else { return None };
        if let Some(rows) = operand_of("grouped_matmul_grad", matmul) {
            let swaps =
                transpose.axes.iter().map(|axis| axis.index()).eq([0, 2, 1]) && !site.is_shared(matmul);
            return swaps
                .then(|| site.b.apply(matmul.data().op.clone(), &[matmul.input(1), rows, matmul.input(2)]));
        }
        let (a, b, rank) = (operand_of("matmul", matmul)?, matmul.input(1), matmul.rank());
        if a.rank() < 2 || b.rank() < 2 || site.is_shared(matmul) {
            return None;
        }
        let swapped = (0..rank - 2).chain([rank - 1, rank - 2]);
        // A batch that shares one matrix is a single matmul only in this order.
        let is_shared_matrix = a.rank() > 2 && b.rank() == 2;
        (transpose.axes.iter().map(|axis| axis.index()).eq(swapped) && !is_shared_matrix)
            .then(|| b.t().matmul(a.t()))
    })
}

/// Two terms that fill neighbouring stretches of an axis, or its even and odd places, become one. Once they tile it, the `unslice`
/// is idle and a `concat` remains.
fn join_unslices<'g>(site: &Site<'_, 'g>) -> Option<Val<'g>> {
    site.inputs.iter().find_map(|&input| operand_of("unslice", input))?;
    let (mut terms, mut open) = (Vec::new(), site.inputs.to_vec());
    while let Some(term) = open.pop() {
        if terms.len() + open.len() < MAX_TERMS && operand_of("add", term).is_some() && !site.is_shared(term)
        {
            open.extend(term.inputs());
        } else {
            terms.push(term);
        }
    }
    let ty = site.root.ty();
    let stretch = |(at, term): (usize, &Val<'g>)| match &term.data().op {
        Op::Unslice(unslice) if matches!(unslice.step, 1 | 2) && term.ty() == ty => {
            Some((at, unslice.clone(), term.input(0)))
        }
        _ => None,
    };
    let stretches: Vec<_> = terms.iter().enumerate().filter_map(stretch).collect();
    let mut pairs = stretches.iter().flat_map(|first| stretches.iter().map(move |second| (first, second)));
    let ((first, op, x), (second, _, y)) = pairs.find(|((i, a, x), (j, b, y))| {
        let adjoins = match (a.step, b.step) {
            (1, 1) => &a.start + x.dim(a.axis) == b.start,
            (2, 2) => &a.start + 1 == b.start && x.ty() == y.ty(),
            _ => false,
        };
        i != j && a.axis == b.axis && adjoins
    })?;
    let at = op.axis.index();
    let both = match op.step {
        1 => site.b.concat(&[*x, *y], op.axis),
        _ => site.b.stack(&[*x, *y], at + 1).flatten(at..at + 2),
    };
    let joined = both.apply(ops::Unslice { step: 1, ..op.clone() });
    let others =
        terms.iter().enumerate().rev().filter(|(at, _)| at != first && at != second).map(|(_, &term)| term);
    others.chain([joined]).reduce(|total, term| total + term)
}
