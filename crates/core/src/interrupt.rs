//! Lets the host program end a loop that may never end by itself.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

static QUESTION: OnceLock<fn() -> bool> = OnceLock::new();

/// A loop that takes less than this always finishes, and costs the host nothing.
const PATIENCE: Duration = Duration::from_millis(500);

/// Has long loops ask `is_interrupted`, on the thread that started them. The first call decides.
pub fn set_interrupt_test(is_interrupted: fn() -> bool) {
    QUESTION.get_or_init(|| is_interrupted);
}

/// Kept by a loop, which consults it in each round.
#[derive(Default)]
pub struct Interrupts {
    since: Option<Instant>,
}

impl Interrupts {
    /// Whether the loop should give up.
    pub fn has_come(&mut self) -> bool {
        QUESTION.get().is_some_and(|is_interrupted| {
            let now = Instant::now();
            self.since.get_or_insert(now);
            self.since.take_if(|since| now - *since >= PATIENCE).is_some() && is_interrupted()
        })
    }
}
