//! From a kernel to a nest.

use anfora_core::DType::{self, F32, I32, I64};
use anfora_core::{Binary, Scalar};
use anfora_program::{Inst, Kernel, Level, Program, Value, View};

use super::builder::{Bounds, NestBuilder, fits_i32};
use super::{Access, Base, Nest, NestOutput};
use crate::sweep::{Id, Signs, SweepNode, SweepOp};

impl Access {
    /// A view of a box with these extents, without the axes of extent 1.
    pub fn of_view(view: &View, extents: &[usize], program: &Program) -> Self {
        let dtype = program.buffer(view.buffer).dtype;
        let strides = extents.iter().zip(&view.strides).filter(|(extent, _)| **extent > 1);
        let strides = strides.map(|(_, stride)| stride * dtype.size() as isize);
        Self::new(Base::Buffer(view.buffer), (view.offset * dtype.size()) as isize, strides.collect(), dtype)
    }
}

impl Nest {
    /// Keeps the kernel's axes in order, less those of extent 1. A matmul is a load from
    /// [`Base::Matmul`], whose strides are left for [`read_matmul_from`](Self::read_matmul_from).
    pub fn from_kernel(kernel: &Kernel, program: &Program) -> Self {
        let kernel = &kernel.clone().simplified();
        let mut lowering = Lowering { kernel, program, builder: NestBuilder::default(), ids: Vec::new() };
        let nest = &mut lowering.builder.nest;
        (nest.extents, nest.row_axis) = (kernel.extents.clone(), kernel.row_axis);
        for inst in &kernel.body {
            let id = lowering.inst(inst);
            lowering.ids.push(id);
        }
        let mut nest = lowering.builder.nest;
        for output in &kernel.outputs {
            let per_row = !nest.is_flat() && kernel.level_of(&output.view.strides) < Level::Element;
            let access = nest.add_access(Access::of_view(&output.view, &kernel.extents, program));
            let value = lowering.ids[output.value.index()];
            nest.outputs.push(NestOutput { access, value, combine: output.across_rows, per_row });
        }
        nest.pruned().contracted().pruned()
    }

    pub fn read_matmul_from(&mut self, source: &Access) {
        self.accesses
            .iter_mut()
            .filter(|access| access.base == Base::Matmul)
            .for_each(|old| *old = source.clone());
    }

    /// Fuses each product into the sum that alone uses it. A product with other users must stay rounded:
    /// `x · s - max(x · s)` has to be exactly zero at the maximum.
    fn contracted(mut self) -> Self {
        let mut uses = vec![0; self.body.len()];
        let inputs = self.body.iter().flat_map(|node| node.op.inputs());
        inputs.chain(self.outputs.iter().map(|output| output.value)).for_each(|id| uses[id] += 1);
        let varying = self.varying_axes();
        for id in 0..self.body.len() {
            let SweepNode { op: SweepOp::Binary(function, left, right), dtype: F32 } = self.body[id] else {
                continue;
            };
            let signs = match function {
                Binary::Add => [Signs::Add, Signs::Add],
                Binary::Sub => [Signs::Subtract, Signs::SubtractFrom],
                _ => continue,
            };
            for (signs, product, addend) in [(signs[0], left, right), (signs[1], right, left)] {
                if let SweepOp::Binary(Binary::Mul, a, b) = self.body[product].op
                    && uses[product] == 1
                    && varying[product] == varying[id]
                {
                    self.body[id].op = SweepOp::Fused(signs, a, b, addend);
                }
            }
        }
        self
    }
}

struct Lowering<'a> {
    kernel: &'a Kernel,
    program: &'a Program,
    builder: NestBuilder,
    /// The node for each instruction so far.
    ids: Vec<Id>,
}

impl Lowering<'_> {
    /// The bytes that an instruction takes out of words. Read as they lie, they fill whole vectors.
    fn bytes(&self, inst: &Inst) -> Option<Access> {
        let (Kernel { body, extents, .. }, &Inst::Binary(Binary::And, shifted, mask)) = (self.kernel, inst)
        else {
            return None;
        };
        let Inst::Binary(Binary::ShiftRight, words, shifts) = body[shifted.index()] else { return None };
        let (Inst::Load(view), Inst::Index { start: 0, strides, .. }, Inst::Const(I32, Scalar::Int(255))) =
            (&body[words.index()], &body[shifts.index()], &body[mask.index()])
        else {
            return None;
        };
        let axis = strides.iter().position(|&stride| stride == 8)?;
        let is_alone = strides.iter().filter(|&&stride| stride != 0).count() == 1;
        let mut access = Access { dtype: DType::Bool, ..Access::of_view(view, extents, self.program) };
        (is_alone && extents[axis] == 4 && std::mem::replace(&mut access.strides[axis], 1) == 0)
            .then_some(access)
    }

    fn inst(&mut self, inst: &Inst) -> Id {
        if let Some(bytes) = self.bytes(inst) {
            let access = self.builder.access(bytes);
            return self.builder.push(SweepOp::Byte(access), I32);
        }
        let (extents, builder) = (&self.kernel.extents, &mut self.builder);
        let id = |value: &Value| self.ids[value.index()];
        match inst {
            Inst::Const(dtype, value) => builder.constant(*dtype, *value),
            Inst::Index { dtype, start, strides } => builder.index(*dtype, *start, strides.clone()),
            Inst::Load(view) => builder.load(Access::of_view(view, extents, self.program)),
            Inst::Gather { view, index, extent, stride } => {
                builder.gather(Access::of_view(view, extents, self.program), id(index), *extent, *stride)
            }
            Inst::Matmul(dtype) => {
                builder.load(Access::new(Base::Matmul, 0, vec![1; builder.nest.rank()], *dtype))
            }
            Inst::Unary(function, a) => builder.function(*function, id(a)),
            Inst::Binary(Binary::Pow, a, b) if builder.dtype(id(a)) == F32 => builder.pow(id(a), id(b)),
            Inst::Binary(Binary::Atan2, a, b) if builder.dtype(id(a)) == F32 => builder.atan2(id(a), id(b)),
            Inst::Binary(function, a, b) => builder.binary(*function, id(a), id(b)),
            Inst::Select(test, a, b) => builder.select(id(test), id(a), id(b)),
            Inst::Cast(dtype, a) => builder.cast(id(a), *dtype),
            Inst::ReduceRow(reduction, a) => {
                builder.push(SweepOp::ReduceRow(*reduction, id(a)), builder.dtype(id(a)))
            }
        }
    }
}

impl NestBuilder {
    fn load(&mut self, access: Access) -> Id {
        let (dtype, access) = (access.dtype, self.access(access));
        self.push(SweepOp::Load(access), dtype)
    }

    fn index(&mut self, dtype: DType, start: i64, strides: Vec<isize>) -> Id {
        let mut bounds: Bounds = [start.into(); 2];
        for (&extent, &stride) in self.nest.extents.iter().zip(&strides) {
            bounds[usize::from(stride > 0)] += (extent as i128 - 1) * stride as i128;
        }
        let computed = if fits_i32(bounds) { I32 } else { dtype };
        let access = self.access(Access::new(Base::Number, start as isize, strides, computed));
        let index = self.push(SweepOp::Index(access), computed);
        if computed == dtype { index } else { self.widen(index, bounds) }
    }

    fn gather(&mut self, access: Access, index: Id, extent: usize, stride: isize) -> Id {
        if extent == 1 || stride == 0 {
            return self.load(access);
        }
        // Half of the 32-bit range is left for the distances between lanes.
        let offset_type = if (extent - 1) * stride.unsigned_abs() < 1 << 30 { I32 } else { I64 };
        let index = if offset_type == I64 { self.cast(index, I64) } else { index };
        let index = self.clamp(index, 0, extent as i64 - 1);
        let index = self.cast(index, offset_type);
        let offset = if stride == 1 { index } else { self.with(Binary::Mul, index, stride as i64) };
        let (dtype, access) = (access.dtype, self.access(access));
        self.push(SweepOp::Gather(access, offset), dtype)
    }
}
