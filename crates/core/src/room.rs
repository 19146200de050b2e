//! Memory that may not be there. Rust aborts the process when an ordinary allocation fails.

/// Less than this is not worth asking the system about.
const SMALL: usize = 64 << 10;

/// For what an estimate leaves out. Asking for this much also keeps glibc from tuning itself to the question.
const MARGIN: usize = 32 << 20;

/// Refuses work that is about to take `bytes` in many ordinary allocations, if the system would not
/// grant that much now. `what` names the work.
pub fn require_room(bytes: usize, what: &str) -> Result<(), String> {
    if bytes >= SMALL {
        std::hint::black_box(try_with_capacity::<u8>(bytes.saturating_add(MARGIN), what)?);
    }
    Ok(())
}

/// An empty list with room for `count` items.
pub fn try_with_capacity<T>(count: usize, what: &str) -> Result<Vec<T>, String> {
    let (mut items, megabytes) = (Vec::new(), count.saturating_mul(size_of::<T>()).div_ceil(1_000_000));
    match items.try_reserve_exact(count) {
        Ok(()) => Ok(items),
        Err(_) => Err(format!("not enough memory for {what}: about {megabytes} MB more are needed")),
    }
}
