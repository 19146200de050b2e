use std::str::FromStr;
use std::sync::Arc;

use anfora_cpu::Vectors;

use crate::Error;
use crate::engine::{Buckets, Compiler};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    #[default]
    Cpu,
    /// The NVIDIA GPU with this number.
    Cuda(usize),
    /// For tests: a GPU's programs, run on the CPU.
    #[cfg(feature = "emulator")]
    #[doc(hidden)]
    Emulated,
}

/// Reads `cpu`, `cuda` or `cuda:1`.
impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            _ => name.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| crate::error::unknown("device", name, ["cpu", "cuda", "cuda:N"]))
    }
}

/// How a model is compiled and where it runs. Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    pub device: Device,
    /// By default, as many as the process may use. Results do not depend on it.
    pub threads: Option<usize>,
    /// For weights that start at random values.
    pub seed: u64,
    /// Optimisations to switch off: optional passes by name, `claims`, `winograd`, `skip_masked_blocks`,
    /// `fusion`, `epilogues`, `sparse_rows`, `blocks`, `in_place`, `jit` or `buckets`.
    pub disable: Vec<String>,
    /// More rewrite rules. They run on the model as it was written, and again on the simplified step.
    pub rules: Vec<crate::rewrite::Rule>,
    /// The most bytes that a step may take for its temporaries, beside the weights and the optimizer's
    /// state. Values are dropped and computed again to meet it, which changes no result.
    pub memory_budget: Option<usize>,
}

impl Options {
    /// The compiler's settings, with a device that is ready to use.
    #[doc(hidden)]
    pub fn compiler(&self) -> Result<Compiler, Error> {
        if self.threads == Some(0) {
            return Err(Error::Usage("the number of threads must be at least 1".into()));
        }
        self.compiler_on(match self.device {
            Device::Cpu => Arc::new(self.cpu()),
            Device::Cuda(ordinal) => {
                Arc::new(anfora_cuda::Cuda::new(anfora_cuda::Options { ordinal, ..Default::default() })?)
            }
            #[cfg(feature = "emulator")]
            Device::Emulated => anfora_cuda::emulated(None, None),
        })
    }

    #[doc(hidden)]
    pub fn cpu(&self) -> anfora_cpu::Cpu {
        let is_narrow = std::env::var_os("ANFORA_AVX512").is_some_and(|value| value == "0");
        let vectors = if is_narrow { Vectors::Avx2 } else { Vectors::default() };
        anfora_cpu::Cpu::new(anfora_cpu::Options { threads: self.threads, jit: self.allows("jit"), vectors })
    }

    #[doc(hidden)]
    pub fn compiler_on(&self, device: Arc<dyn anfora_program::Device>) -> Result<Compiler, Error> {
        const LATER: [&str; 8] =
            ["fusion", "epilogues", "rematerialise", "sparse_rows", "blocks", "in_place", "jit", "buckets"];
        let optional = anfora_passes::passes().iter().filter(|pass| pass.is_optional).map(|pass| pass.name);
        let known = optional.chain(anfora_passes::SWITCHES).chain(LATER);
        let is_rule = |name: &String| {
            let (disabled, rules) = (vec![name.clone()], self.rules.clone());
            anfora_passes::Options { disabled, rules, ..Default::default() }.check().is_ok()
        };
        if let Some(name) =
            self.disable.iter().find(|name| !known.clone().any(|known| known == *name) && !is_rule(name))
        {
            return Err(crate::error::unknown("optional pass", name, known));
        }
        let disabled = self.disable.iter().filter(|name| !LATER.contains(&name.as_str())).cloned().collect();
        let target = device.target();
        let usual = anfora_plan::Options::of(&target);
        // Only there do all matmuls skip the padding.
        let skips_rows = target.live_rows_from(anfora_core::DType::F32).is_some();
        Ok(Compiler {
            device,
            steady: Default::default(),
            buckets: if skips_rows && self.allows("buckets") {
                Buckets::WhereTheyPay
            } else {
                Buckets::Never
            },
            passes: anfora_passes::Options {
                disabled,
                rules: self.rules.clone(),
                target,
                ..Default::default()
            },
            plan: anfora_plan::Options {
                fuse: self.allows("fusion"),
                epilogues: self.allows("epilogues"),
                rematerialise_from: usual.rematerialise_from.filter(|_| self.allows("rematerialise")),
                sparse_rows: self.allows("sparse_rows"),
                blocks: usual.blocks.filter(|_| self.allows("blocks")),
                in_place_from: usual.in_place_from.filter(|_| self.allows("in_place")),
                memory_budget: self.memory_budget,
                ..usual
            },
        })
    }

    fn allows(&self, optimisation: &str) -> bool {
        !self.disable.iter().any(|name| name == optimisation)
    }
}
