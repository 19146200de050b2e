//! The processor's fast cores, and the sizes of their caches.
//!
//! Block sizes follow from the caches, and the order of sums from those. So they are asked of one core, not of
//! the current one: where cores differ, results must not depend on where a thread happens to run.

use std::sync::LazyLock;

use anfora_program::{Caches, Target};

#[derive(Clone, Copy)]
pub struct Topology {
    /// If some cores have less than half the speed of the fastest, the number of the others.
    pub fast_cores: Option<usize>,
    pub caches: Caches,
}

pub fn of_this_processor() -> Topology {
    static TOPOLOGY: LazyLock<Topology> = LazyLock::new(|| {
        let usual = Target::default().caches;
        // Beyond these bounds the system is likely to be wrong, or the cache to be shared by many cores.
        let size = |level: u8, usual: usize, most: usize| {
            system::data_cache(level).map_or(usual, |bytes| bytes.clamp(usual / 2, most))
        };
        let caches =
            Caches { first: size(1, usual.first, 128 << 10), private: size(2, usual.private, 2 << 20) };
        Topology { fast_cores: system::fast_cores(), caches }
    });
    *TOPOLOGY
}

/// Linux and Android. Other systems lack these files.
#[cfg(not(any(windows, target_vendor = "apple")))]
mod system {
    fn read(core: usize, name: &str) -> Option<String> {
        let text = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/{name}")).ok()?;
        Some(text.trim().into())
    }

    /// Each core's speed, as the scheduler rates it. Only Arm has cores so slow that it matters.
    fn capacities() -> Vec<usize> {
        let cores = 0..if cfg!(target_arch = "aarch64") { usize::MAX } else { 0 };
        cores.map_while(|core| read(core, "cpu_capacity")?.parse().ok()).collect()
    }

    pub fn fast_cores() -> Option<usize> {
        let capacities = capacities();
        let most = capacities.iter().max()?;
        let fast = capacities.iter().filter(|&capacity| 2 * capacity >= *most).count();
        (fast < capacities.len()).then_some(fast)
    }

    /// In bytes, of one of the fastest cores.
    pub fn data_cache(level: u8) -> Option<usize> {
        let core = capacities().into_iter().zip(0..).max().map_or(0, |(_, core)| core);
        let read =
            |index: usize, name: &str| read(core, &format!("cache/index{index}/{name}")).unwrap_or_default();
        let index = (0..4).find(|&index| {
            read(index, "level").parse() == Ok(level) && read(index, "type") != "Instruction"
        })?;
        read(index, "size").strip_suffix('K')?.parse::<usize>().ok()?.checked_mul(1024)
    }
}

/// The kinds of core are numbered from the fastest.
#[cfg(target_vendor = "apple")]
mod system {
    use std::ffi::CString;

    /// The value, and zeros after it.
    fn read(kind: usize, name: &str) -> Option<[u8; 32]> {
        let name = CString::new(format!("hw.perflevel{kind}.{name}")).ok()?;
        let (mut value, mut room) = ([0; 32], 32);
        // SAFETY: the name ends in a zero, and the call writes no more than it has room for.
        let status = unsafe {
            libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut room, std::ptr::null_mut(), 0)
        };
        (status == 0).then_some(value)
    }

    fn number(kind: usize, name: &str) -> Option<usize> {
        Some(usize::from_le_bytes(*read(kind, name)?.first_chunk()?))
    }

    pub fn fast_cores() -> Option<usize> {
        let slow =
            (0..).map_while(|kind| read(kind, "name")).position(|name| name.starts_with(b"Efficiency"))?;
        (0..slow).map(|kind| number(kind, "logicalcpu")).sum()
    }

    /// In bytes. Of a cache that a cluster shares, it is one core's part.
    pub fn data_cache(level: u8) -> Option<usize> {
        match level {
            1 => number(0, "l1dcachesize"),
            _ => number(0, "l2cachesize")?.checked_div(number(0, "cpusperl2")?),
        }
    }
}

#[cfg(windows)]
mod system {
    use windows_sys::Win32::System::SystemInformation::{
        CacheInstruction, GetLogicalProcessorInformation, RelationCache,
        SYSTEM_LOGICAL_PROCESSOR_INFORMATION as Record,
    };

    /// Windows ranks its cores, but does not rate them.
    pub fn fast_cores() -> Option<usize> {
        None
    }

    /// In bytes, of the first core.
    pub fn data_cache(level: u8) -> Option<usize> {
        // It describes one group, which has at most 64 processors and a few records for each.
        let mut records = vec![Record::default(); 1024];
        let mut bytes = size_of_val(&records[..]) as u32;
        // SAFETY: the call writes no more than `bytes`, and a cache's record has that field of the union.
        unsafe {
            let is_filled = GetLogicalProcessorInformation(records.as_mut_ptr(), &mut bytes) != 0;
            let is_own =
                |it: &&Record| is_filled && it.Relationship == RelationCache && it.ProcessorMask & 1 != 0;
            let mut caches = records.iter().filter(is_own).map(|record| record.Anonymous.Cache);
            Some(caches.find(|cache| cache.Level == level && cache.Type != CacheInstruction)?.Size as usize)
        }
    }
}
