//! The real cuDNN chooses and compiles engines for GPUs that are only described to it.

use std::process::Command;

use anfora_conformance::attention::PlainCase;
use anfora_conformance::conv;
use anfora_core::DType::{BF16, F16};

use super::attention::ampere;
use super::libraries::cudnn_calls;
use super::schedule_for;
use crate::lower::Limits;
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
    let cases =
        [PlainCase::new(BF16, [2048; 2], [128; 2], true), PlainCase::new(F16, [4096, 2048], [80, 64], false)];
    for (capability, shared, stages) in
        [(80, 163, None), (89, 99, None), (90, 227, Some(4)), (100, 227, Some(2)), (120, 99, None)]
    {
        let (dnn, properties) = (Dnn::open(u32::MAX, capability).unwrap(), properties(capability, shared));
        assert_eq!(dnn.attends(), [true, stages.is_some()], "this test needs cuDNN 9.28");
        let wide = PlainCase::new(BF16, [512; 2], [192, 128], true).build();
        let [call] = cudnn_calls(&schedule_for(&wide, ampere()))[..] else { panic!("{}", wide.name) };
        assert!(matches!(dnn.prepare_for(&call, &properties), Ok((..=0x10000, _))), "sm_{capability}");
        for case in cases.map(|case| case.with_backward().build()) {
            let calls =
                cudnn_calls(&schedule_for(&case, Limits { cudnn_attends: dnn.attends(), ..ampere() }));
            assert_eq!(calls.len(), 1 + usize::from(stages.is_some()));
            let plan = |at: usize| {
                dnn.prepare_for(&calls[at], &properties)
                    .unwrap_or_else(|why| panic!("sm_{capability}: {why}"))
            };
            assert!(plan(0).0 <= 64 << 10);
            if let Some(stages) = stages {
                let (bytes, text) = plan(1);
                // The scores would take 64 MiB or more.
                assert!(bytes <= 32 << 20 && text.contains(&format!(r#""CUDNN_KNOB_TYPE_STAGES":{stages}"#)));
            }
        }
    }
    let dnn = Dnn::open(u32::MAX, 90).unwrap();
    for case in (0..12).map(conv::random) {
        for call in cudnn_calls(&schedule_for(&case, ampere())) {
            dnn.prepare_for(&call, &properties(90, 227)).unwrap_or_else(|why| panic!("{}: {why}", case.name));
        }
    }
}
