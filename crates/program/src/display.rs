//! Programs as text, for people.

use std::fmt::{self, Display, Formatter};

use crate::{
    Attention, Collective, CollectiveHalf, Destination, Inst, Kernel, Matmul, Place, Program, Ragged,
    Scatter, Step, Value, View,
};

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.0)
    }
}

impl Display for View {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "b{}", self.buffer.0)?;
        if self.offset > 0 {
            write!(f, "+{}", self.offset)?;
        }
        write!(f, "{:?}", self.strides)
    }
}

impl Display for Inst {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Const(dtype, value) => write!(f, "{dtype} {value}"),
            Self::Index { dtype, start, strides } => write!(f, "index {dtype} {start}+{strides:?}"),
            Self::Load(view) => write!(f, "load {view}"),
            Self::Gather { view, index, extent, stride } => {
                write!(f, "load {view} + {index} (< {extent}) * {stride}")
            }
            Self::Matmul(_) => f.write_str("matmul"),
            Self::Unary(function, a) => write!(f, "{} {a}", function.name()),
            Self::Binary(function, a, b) => write!(f, "{} {a} {b}", function.name()),
            Self::Select(condition, a, b) => write!(f, "select {condition} {a} {b}"),
            Self::Cast(dtype, a) => write!(f, "cast {dtype} {a}"),
            Self::ReduceRow(reduction, a) => write!(f, "row {} {a}", reduction.name()),
        }
    }
}

impl Step {
    /// One line that says what the step does.
    pub fn summary(&self) -> String {
        let traffic = |kernel: &Kernel| {
            format!(
                "{} instructions, {} in, {} out",
                kernel.body.len(),
                kernel.reads().count(),
                kernel.outputs.len()
            )
        };
        let list = |views: Vec<&View>| views.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let views = || format!("of {}: {}", list(self.reads()), list(self.writes()));
        match self {
            Self::Kernel(kernel) => {
                let (rows, row) = kernel.extents.split_at(kernel.row_axis);
                format!("kernel {rows:?} x {row:?}: {}", traffic(kernel))
            }
            Self::Matmul(Matmul { batch, m, n, k, a, b, ragged, precision, accumulator, destination }) => {
                let narrowed =
                    if precision == accumulator { String::new() } else { format!(" as {precision}") };
                let destination = match destination {
                    Destination::Store(view) => view.to_string(),
                    Destination::Epilogue(kernel) => traffic(kernel),
                };
                let rows = match ragged {
                    None => String::new(),
                    Some(Ragged::Live(live)) => format!(" where {live}"),
                    Some(Ragged::Groups { ends, count, .. }) => format!(" in {count} groups up to {ends}"),
                    Some(Ragged::Ranges(ranges)) => format!(" over {ranges}"),
                };
                format!(
                    "matmul {batch:?} x {m}x{n}x{k} of {a} and {b}{narrowed}{rows} in {accumulator}: {destination}"
                )
            }
            Self::Attention(attention) => {
                let Attention { batch, group, queries, keys, width, value_width, .. } = &**attention;
                let features = [
                    (attention.gradients.is_some(), " backward"),
                    (attention.causal, " causal"),
                    (attention.mask.is_some(), " masked"),
                    (attention.dropout.is_some(), " dropout"),
                ];
                let features: String = features.into_iter().filter(|it| it.0).map(|it| it.1).collect();
                let heads = format!("{batch:?} x {group} heads, {queries}x{keys}x{width}x{value_width}");
                format!("attention{features} {heads} {}", views())
            }
            Self::Conv(conv) => format!("conv {:?} {:?} {}", conv.result, conv.extents(), views()),
            Self::Scatter(Scatter { how, outer, count, inner, target, indices, updates, .. }) => {
                format!("scatter {} {outer}x{count}x{inner} of {updates} at {indices}: {target}", how.name())
            }
            Self::Check(check) => {
                format!("check {} values of {} in {:?}", check.len, check.values, check.allowed)
            }
            Self::Collective(Collective { kind, half, bucket }) => {
                let half = if *half == CollectiveHalf::Start { "start" } else { "wait" };
                format!("{} {half} b{}", kind.name(), bucket.buffer.0)
            }
            Self::If { condition, .. } => format!("if {condition}"),
            Self::While { condition, .. } => format!("while {condition}"),
            Self::Repeat { count, independent: true, .. } => format!("repeat {count} times, side by side"),
            Self::Repeat { count, .. } => format!("repeat {count} times"),
        }
    }
}

fn write_steps(f: &mut Formatter<'_>, steps: &[Step], indent: &str) -> fmt::Result {
    for step in steps {
        writeln!(f, "{indent}{}", step.summary())?;
        match step {
            Step::Kernel(kernel)
            | Step::Matmul(Matmul { destination: Destination::Epilogue(kernel), .. }) => {
                for (at, inst) in kernel.body.iter().enumerate() {
                    writeln!(f, "{indent}    v{at} = {inst}")?;
                }
                for output in &kernel.outputs {
                    let verb = output.across_rows.map_or("store", |reduction| reduction.name());
                    writeln!(f, "{indent}    {verb} {} into {}", output.value, output.view)?;
                }
            }
            Step::Repeat { inductions, .. } => inductions.iter().try_for_each(|induction| {
                let (buffer, base) = (induction.buffer.0, induction.base.0);
                writeln!(
                    f,
                    "{indent}    b{buffer} = b{base} + {} + iteration * {}",
                    induction.start, induction.advance
                )
            })?,
            _ => {}
        }
        for (at, block) in step.blocks().into_iter().enumerate() {
            if at > 0 {
                writeln!(f, "{indent}{}", if matches!(step, Step::If { .. }) { "else" } else { "do" })?;
            }
            write_steps(f, block, &format!("{indent}    "))?;
        }
    }
    Ok(())
}

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "arena of {} bytes", self.arena_bytes)?;
        for (id, buffer) in self.buffers.iter().enumerate() {
            let place = match &buffer.place {
                Place::Argument(role) => format!("{role:?}").to_lowercase(),
                Place::Constant(_) => "constant".into(),
                Place::Arena(offset) => format!("arena+{offset}"),
                Place::Induction => "induction".into(),
                Place::Bucket => "bucket".into(),
            };
            writeln!(f, "b{id}: {}[{}] {place}", buffer.dtype, buffer.len)?;
        }
        write_steps(f, &self.steps, "")
    }
}
