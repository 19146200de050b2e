//! What a step touches and costs, with the steps nested in it.

use crate::{BufferId, Destination, Inst, Kernel, Program, Ragged, Step, View};

/// The buffers that a step uses. An induction pointer of its own stands for the buffer that it moves over.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    /// Ascending.
    pub reads: Vec<BufferId>,
    /// Ascending.
    pub writes: Vec<BufferId>,
    /// Whether there is a check or a collective among the steps.
    pub may_fail: bool,
}

impl Footprint {
    /// The footprint of several steps together.
    pub fn of(steps: &[Step]) -> Self {
        let mut all = Self::default();
        steps.iter().for_each(|step| all.add(step));
        for buffers in [&mut all.reads, &mut all.writes] {
            buffers.sort_unstable();
            buffers.dedup();
        }
        all
    }

    fn add(&mut self, step: &Step) {
        let (reads, writes) = (self.reads.len(), self.writes.len());
        self.reads.extend(step.reads().iter().map(|view| view.buffer));
        self.writes.extend(step.writes().iter().map(|view| view.buffer));
        self.may_fail |= matches!(step, Step::Check(_) | Step::Collective(_));
        step.blocks().into_iter().flatten().for_each(|inner| self.add(inner));
        if let Step::Repeat { inductions, .. } = step {
            for id in self.reads[reads..].iter_mut().chain(&mut self.writes[writes..]) {
                *id = inductions
                    .iter()
                    .find(|induction| induction.buffer == *id)
                    .map_or(*id, |induction| induction.base);
            }
        }
    }

    /// The buffers read, and then those written. One may come twice.
    pub fn buffers(&self) -> impl Iterator<Item = BufferId> + '_ {
        self.reads.iter().chain(&self.writes).copied()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// Arithmetic operations.
    pub operations: f64,
    /// Bytes read or written, once for each view.
    pub bytes: f64,
}

impl Step {
    pub fn footprint(&self) -> Footprint {
        Footprint::of(std::slice::from_ref(self))
    }

    /// A branch or a `while` counts each of its steps once.
    pub fn work(&self, program: &Program) -> Work {
        let count = |extents: &[usize]| extents.iter().map(|&extent| extent as f64).product::<f64>();
        let bytes = |view: &View, extents: &[usize]| {
            let moving = extents.iter().zip(&view.strides).filter(|(_, stride)| **stride != 0);
            let buffer = program.buffer(view.buffer);
            moving.map(|(&extent, _)| extent as f64).product::<f64>().min(buffer.len as f64)
                * buffer.dtype.size() as f64
        };
        let of_kernel = |kernel: &Kernel| {
            let is_arithmetic =
                |inst: &&Inst| matches!(inst, Inst::Unary(..) | Inst::Binary(..) | Inst::ReduceRow(..));
            Work {
                operations: count(&kernel.extents) * kernel.body.iter().filter(is_arithmetic).count() as f64,
                bytes: kernel.reads().chain(kernel.writes()).map(|view| bytes(view, &kernel.extents)).sum(),
            }
        };
        let with_operands = |operations: f64| Work {
            operations,
            bytes: self.operands().iter().map(|x| bytes(x.view, &x.extents)).sum(),
        };
        match self {
            Self::Kernel(kernel) => of_kernel(kernel),
            Self::Attention(attention) => with_operands(attention.operations()),
            Self::Conv(conv) => with_operands(conv.operations()),
            Self::Matmul(matmul) => {
                let with = |matrix: [usize; 2]| [&matmul.batch[..], &matrix].concat();
                let (m, n, k) = (matmul.m, matmul.n, matmul.k);
                // The ranges of a batch usually share out the terms.
                let k = if matches!(matmul.ragged, Some(Ragged::Ranges(_))) {
                    k.div_ceil(count(&matmul.batch) as usize)
                } else {
                    k
                };
                let sink = match &matmul.destination {
                    Destination::Store(view) => Work { operations: 0.0, bytes: bytes(view, &with([m, n])) },
                    Destination::Epilogue(kernel) => of_kernel(kernel),
                };
                Work {
                    operations: sink.operations + 2.0 * count(&with([m, n])) * k as f64,
                    bytes: sink.bytes + bytes(&matmul.a, &with([m, k])) + bytes(&matmul.b, &with([k, n])),
                }
            }
            _ => {
                let iterations = if let Self::Repeat { count, .. } = self { *count as f64 } else { 1.0 };
                let own = self.reads().into_iter().chain(self.writes());
                let bytes = own.map(|view| program.buffer(view.buffer).bytes() as f64).sum();
                let inner = self.blocks().into_iter().flatten().map(|inner| inner.work(program));
                inner.fold(Work { operations: 0.0, bytes }, |total, part| Work {
                    operations: total.operations + iterations * part.operations,
                    bytes: total.bytes + iterations * part.bytes,
                })
            }
        }
    }
}
