//! Ctrl-C, and the like, as a request to stop after the current step.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anfora::Error;
#[cfg(windows)]
use signal_hook::consts::SIGBREAK;
#[cfg(unix)]
use signal_hook::consts::SIGHUP;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::fault;

pub struct Signals(Arc<AtomicUsize>);

impl Signals {
    pub fn catch() -> Result<Self, Error> {
        let (caught, is_second) = (Arc::<AtomicUsize>::default(), Arc::<AtomicBool>::default());
        let register = || {
            // A second Ctrl-C does not wait. The last checkpoint is whole at any moment.
            flag::register_conditional_default(SIGINT, is_second.clone())?;
            flag::register(SIGINT, is_second.clone())?;
            for signal in [SIGINT, SIGTERM] {
                flag::register_usize(signal, caught.clone(), signal as usize)?;
            }
            // Ctrl-Break is the only signal that Windows can send to one process.
            #[cfg(windows)]
            flag::register_usize(SIGBREAK, caught.clone(), SIGBREAK as usize)?;
            #[cfg(unix)]
            if !is_under_nohup() {
                flag::register_usize(SIGHUP, caught.clone(), SIGHUP as usize)?;
            }
            // A limit on the size of files then fails the write, as a full disk does.
            #[cfg(unix)]
            flag::register(signal_hook::consts::SIGXFSZ, Arc::default())?;
            Ok(())
        };
        register().map_err(|why: std::io::Error| fault("cannot catch Ctrl-C", why))?;
        Ok(Self(caught))
    }

    /// The number of a signal that has come.
    pub fn caught(&self) -> Option<u8> {
        Some(self.0.load(Ordering::SeqCst) as u8).filter(|&signal| signal != 0)
    }
}

/// Whether the run was started so as to outlive its terminal, which catching SIGHUP would undo. Linux
/// lists the signals that are ignored. Elsewhere, `nohup` shows in that it takes the output off the terminal.
#[cfg(unix)]
fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored
        .map_or(!std::io::IsTerminal::is_terminal(&std::io::stdout()), |mask| mask >> (SIGHUP - 1) & 1 == 1)
}
