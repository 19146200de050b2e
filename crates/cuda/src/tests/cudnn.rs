//! The real cuDNN chooses and compiles engines for GPUs that are only described to it.

use std::process::Command;

use anfora_conformance::attention::plain;
use anfora_conformance::conv;
use anfora_core::DType::{BF16, F16};

use super::attention::{ampere, cudnn_calls};
use super::schedule_for;
use crate::runtime::Dnn;

/// What cuDNN needs of a driver to load its kernels, and the rest that it looks up.
const SUCCEEDING: &str = "cuLibraryUnload cuKernelSetAttribute cuKernelGetAttribute";
const GIVING_HANDLES: &str = "cuLibraryLoadData cuLibraryGetKernel cuKernelGetFunction";
const FAILING: &str = "cuGetErrorName cuGetErrorString cuDriverGetVersion cuDeviceGet cuDeviceGetCount cuCtxGetCurrent \
    cuCtxGetLimit cuCtxPopCurrent cuCtxPushCurrent cuStreamGetCtx cuLinkCreate cuLinkAddData cuLinkComplete cuLinkDestroy \
    cuLaunchKernel cuLaunchKernelEx cuLaunchCooperativeKernel cuLibraryLoadFromFile cuModuleGetFunction cuModuleLoadData \
    cuModuleUnload cuOccupancyMaxPotentialClusterSize cuTensorMapEncodeIm2col cuTensorMapEncodeTiled";
/// Set in the process that has the hollow driver.
const HAS_DRIVER: &str = "ANFORA_HOLLOW_DRIVER";

fn properties(capability: u32, shared_kibibytes: usize) -> String {
    format!(
        r#"{{"deviceName": "described", "deviceVer": {capability}0, "driverVer": 13000, "cudaDeviceId": 0, "pciDeviceId": 0,
        "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": 108, "smCountOrigin": 0, "warpSize": 32,
        "maxCtasPerSM": 32, "maxThreadsPerSM": 2048, "maxThreadsPerBlock": 1024, "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2147483647, 65535, 65535], "maxRegistersPerSM": 65536, "regsPerBlock": 65536,
        "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": {}, "reservedSharedMemoryPerBlock": 1024,
        "oversizedSharedMemoryPerBlock": 0, "l2CacheSize": 41943040, "totalGlobalMem": 42949672960,
        "smClockRateKHz": 1410000, "memClockRateKHz": 1215000, "memoryBusWidth": 5120}}"#,
        shared_kibibytes << 10
    )
}

/// Runs this thread's test in a process of its own, as the other tests must find no driver.
fn rerun_with_hollow_driver() {
    let folder = tempfile::tempdir().unwrap();
    let bodies =
        [(SUCCEEDING, "return 0"), (GIVING_HANDLES, "*handle = handle; return 0"), (FAILING, "return 100")];
    let define = |(names, body): (&'static str, &'static str)| {
        names
            .split_whitespace()
            .map(move |name| format!("extern \"C\" int {name}(void** handle) {{ {body}; }}\n"))
    };
    std::fs::write(folder.path().join("driver.cpp"), String::from_iter(bodies.into_iter().flat_map(define)))
        .unwrap();
    let flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "driver.cpp", "-o", "libcuda.so.1"];
    assert!(Command::new("g++").args(flags).current_dir(&folder).status().unwrap().success());
    let mut test = Command::new(std::env::current_exe().unwrap());
    test.args(["--exact", std::thread::current().name().unwrap()]).env(HAS_DRIVER, "1");
    let output = test.env("LD_PRELOAD", folder.path().join("libcuda.so.1")).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("1 passed"), "{said}{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn cudnn_plans_for_each_architecture() {
    if std::env::var_os(HAS_DRIVER).is_none() {
        return rerun_with_hollow_driver();
    }
    let dnn = Dnn::open(u32::MAX).unwrap();
    assert!(dnn.has_attention(), "this test needs a later cuDNN");
    for case in [plain(BF16, [512; 2], [192, 128], true), plain(F16, [1024, 512], [80, 64], false)] {
        let [call] = cudnn_calls(&schedule_for(&case, ampere()))[..] else { panic!("{}", case.name) };
        for (capability, shared) in [(80, 163), (89, 99), (90, 227), (100, 227), (120, 99)] {
            let workspace = dnn.prepare_for(&call, &properties(capability, shared));
            assert!(matches!(workspace, Ok(..=0x10000)), "sm_{capability}: {workspace:?}");
        }
    }
    for case in (0..12).map(conv::random) {
        for call in cudnn_calls(&schedule_for(&case, ampere())) {
            dnn.prepare_for(&call, &properties(90, 227)).unwrap_or_else(|why| panic!("{}: {why}", case.name));
        }
    }
}
