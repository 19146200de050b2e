//! A driver that runs the generated source on the CPU, under `shim.h` and `shim.cpp`. `CXXFLAGS` adds to
//! the flags of g++: `-O1` pays for large steps.

pub mod attention;
mod libraries;
mod ranks;

pub use libraries::DNN_WORKSPACE_BYTES;

use std::alloc::{self, Layout};
use std::ffi::{CStr, c_char};
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex};

use anfora_program::{Communicator, Rendezvous, RunError};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};
use rustc_hash::FxHashMap;

use crate::lower::{BlasGemm, DeviceWork, DnnCall};
use crate::runtime::{Driver, GraphNode, Residence, Result};
use crate::source::{self, KernelSource, TiledMatrix};

type RunGrid =
    unsafe extern "C" fn(usize, *const u64, *const TiledMatrix, usize, usize, usize, usize) -> *const c_char;

/// The scheduler's state is global, so one grid runs at a time.
static SCHEDULER: LazyLock<Mutex<RunGrid>> = LazyLock::new(|| {
    let library = build(include_str!("shim.cpp"), &["-O2"], RTLD_GLOBAL);
    // SAFETY: the signature is the one in the source.
    Mutex::new(unsafe { *library.get("run_grid").unwrap() })
});
static FUNCTIONS: LazyLock<Mutex<FxHashMap<KernelSource, Function>>> = LazyLock::new(Mutex::default);

/// Poison around each allocation, to catch writes that stray.
const GUARD_BYTES: usize = 256;

fn build(text: &str, flags: &[&str], visibility: i32) -> &'static Library {
    let folder = tempfile::tempdir().unwrap();
    let (source, library) = (folder.path().join("unit.cpp"), folder.path().join("unit.so"));
    std::fs::write(&source, text).unwrap();
    std::fs::write(folder.path().join("tiles.h"), include_str!("tiles.h")).unwrap();
    std::fs::write(folder.path().join("hopper.h"), include_str!("hopper.h")).unwrap();
    let mut command = Command::new("g++");
    command.args(["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-nodefaultlibs"]).args(flags);
    command.args(std::env::var("CXXFLAGS").unwrap_or_default().split_whitespace());
    let output = command.arg(&source).arg("-o").arg(&library).output().expect("these tests need g++");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // The C library is in the process already, but the maths library need not be.
    // SAFETY: neither has initialisers that could do harm.
    unsafe {
        std::mem::forget(Library::open(Some("libm.so.6"), RTLD_NOW | RTLD_GLOBAL).unwrap());
        Box::leak(Box::new(Library::open(Some(&library), RTLD_NOW | visibility).unwrap()))
    }
}

#[derive(Clone, Copy)]
pub struct Function {
    address: usize,
    threads: usize,
    shared_bytes: usize,
}

/// Compiles, in one unit, those of the sources that no emulator has seen yet.
pub fn compile<'s>(sources: impl IntoIterator<Item = &'s KernelSource>) {
    LazyLock::force(&SCHEDULER);
    let mut fresh: Vec<&KernelSource> = Vec::new();
    for source in sources {
        if !fresh.contains(&source) && !FUNCTIONS.lock().unwrap().contains_key(source) {
            fresh.push(source);
        }
    }
    if fresh.is_empty() {
        return;
    }
    // A misaligned access or an overflowing offset ends the process.
    let checks =
        "-fsanitize=alignment,signed-integer-overflow,shift,integer-divide-by-zero,float-cast-overflow";
    let flags = [
        checks,
        "-fsanitize-undefined-trap-on-error",
        "-fno-exceptions",
        "-fno-strict-aliasing",
        "-ffp-contract=off",
        "-lgcc",
        "-Wl,-u,__truncsfhf2,-u,__extendhfsf2,-u,__popcountdi2",
    ];
    let library = build(&(include_str!("shim.h").to_owned() + &source::unit(&fresh)), &flags, RTLD_LOCAL);
    for source @ &KernelSource { threads, shared_bytes, .. } in fresh {
        // SAFETY: only the address is taken.
        let address = unsafe { library.get::<*const ()>(&source.name()) }.unwrap().into_raw() as usize;
        FUNCTIONS.lock().unwrap().insert(source.clone(), Function { address, threads, shared_bytes });
    }
}

#[derive(Default)]
pub struct Emulator {
    allocations: Mutex<FxHashMap<u64, Layout>>,
}

pub enum EmulatedLaunch {
    Kernel(Function, usize, usize, [TiledMatrix; 2]),
    Gemm(BlasGemm),
    Dnn(DnnCall),
}

impl Driver for Emulator {
    type Function = Function;
    type Graph = Vec<(EmulatedLaunch, Vec<u64>)>;

    fn allocate(&self, bytes: usize, _: Residence) -> Result<u64> {
        let layout = Layout::from_size_align(bytes.saturating_add(2 * GUARD_BYTES), GUARD_BYTES);
        let layout = layout.ok().filter(|_| bytes < 1 << 32).ok_or(RunError::OutOfMemory { bytes })?;
        // SAFETY: the layout is not empty, and the allocation is as long as it.
        let address = unsafe {
            let start = alloc::alloc(layout);
            start.write_bytes(0xff, layout.size());
            start.add(GUARD_BYTES) as u64
        };
        self.allocations.lock().unwrap().insert(address, layout);
        Ok(address)
    }

    unsafe fn free(&self, address: u64, _: Residence) {
        let layout = self.allocations.lock().unwrap().remove(&address).unwrap();
        // SAFETY: undoes `allocate`.
        unsafe {
            let start = (address as *mut u8).sub(GUARD_BYTES);
            let bytes = std::slice::from_raw_parts(start, layout.size());
            let mut guards = bytes[..GUARD_BYTES].iter().chain(&bytes[bytes.len() - GUARD_BYTES..]);
            assert!(guards.all(|&byte| byte == 0xff), "a write left its allocation");
            alloc::dealloc(start, layout);
        }
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result {
        // SAFETY: the caller's promise.
        unsafe { (to as *mut u8).copy_from(from as *const u8, bytes) };
        Ok(())
    }

    fn compile(&self, sources: &[KernelSource]) -> Result<Vec<Function>> {
        compile(sources);
        Ok(sources.iter().map(|source| FUNCTIONS.lock().unwrap()[source]).collect())
    }

    fn prepare(&self, _: &DeviceWork) -> Result<usize> {
        Ok(DNN_WORKSPACE_BYTES)
    }

    /// Always takes the last node that is ready, so that a missing dependency shows.
    fn record(&self, nodes: &[GraphNode], functions: &[Function], _: bool) -> Result<Self::Graph> {
        let mut done = vec![false; nodes.len()];
        let next = || {
            let at = (0..nodes.len())
                .rfind(|&at| !done[at] && nodes[at].after.iter().all(|&other| done[other]))?;
            done[at] = true;
            let action = match nodes[at].work {
                DeviceWork::Kernel { source, blocks, copies } => {
                    EmulatedLaunch::Kernel(functions[source], blocks, copies, Default::default())
                }
                DeviceWork::Pipeline { source, blocks, operands } => {
                    EmulatedLaunch::Kernel(functions[source], blocks, 1, operands)
                }
                DeviceWork::Gemm(gemm) => EmulatedLaunch::Gemm(gemm),
                DeviceWork::Dnn(call) => EmulatedLaunch::Dnn(call),
            };
            Some((action, nodes[at].pointers.clone()))
        };
        Ok(std::iter::from_fn(next).collect())
    }

    unsafe fn launch(&self, graph: &Self::Graph) -> Result {
        let run_grid = SCHEDULER.lock().unwrap();
        for (action, pointers) in graph {
            // SAFETY: the caller's promise; a complaint is a static string.
            unsafe {
                match *action {
                    EmulatedLaunch::Gemm(gemm) => libraries::multiply(gemm, pointers),
                    EmulatedLaunch::Dnn(call) => libraries::run_cudnn(&call, pointers),
                    EmulatedLaunch::Kernel(
                        Function { address, threads, shared_bytes },
                        blocks,
                        copies,
                        tiled,
                    ) => {
                        let (words, tiled) = (pointers.as_ptr(), tiled.as_ptr());
                        let run = |copy| run_grid(address, words, tiled, copy, blocks, threads, shared_bytes);
                        if let Some(complaint) = (0..copies).map(run).find(|complaint| !complaint.is_null()) {
                            return Err(RunError::Device(CStr::from_ptr(complaint).to_string_lossy().into()));
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn queue(&self, work: impl FnOnce(usize) -> Result) -> Result {
        work(0)
    }

    fn finish(&self) -> Result {
        Ok(())
    }

    fn is_finished(&self) -> Result<bool> {
        Ok(true)
    }

    fn may_overlap(&self) -> bool {
        false
    }

    fn connect(self: Arc<Self>, rendezvous: Rendezvous<'_>) -> Result<Box<dyn Communicator + Send>> {
        Ok(Box::new(ranks::ThreadRanks::connect(rendezvous)?))
    }
}
