//! The sizes of the processor's caches.
//!
//! Block sizes follow from them, and the order of sums from those. So they are asked of the first core, not
//! of the current one: where cores differ, results must not depend on where a thread happens to run.

use std::sync::LazyLock;

use anfora_program::{Caches, Target};

pub fn of_this_processor() -> Caches {
    static CACHES: LazyLock<Caches> = LazyLock::new(|| {
        let usual = Target::default().caches;
        // Beyond these bounds the system is likely to be wrong, or the cache to be shared by many cores.
        let size = |level: &str, usual: usize, most: usize| {
            data_cache(level).map_or(usual, |bytes| bytes.clamp(usual / 2, most))
        };
        Caches { first: size("1", usual.first, 128 << 10), private: size("2", usual.private, 2 << 20) }
    });
    *CACHES
}

/// In bytes, as Linux reports it.
fn data_cache(level: &str) -> Option<usize> {
    let read = |index: usize, name: &str| {
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}"))
            .unwrap_or_default()
    };
    let index = (0..4)
        .find(|&index| read(index, "level").trim() == level && read(index, "type").trim() != "Instruction")?;
    read(index, "size").trim().strip_suffix('K')?.parse::<usize>().ok()?.checked_mul(1024)
}
