//! Compiles CUDA source to machine code.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use anfora_program::RunError;

use super::Result;
use super::library::{self, functions};

type ProgramHandle = *mut c_void;

functions!(Nvrtc {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcCreateProgram(*mut ProgramHandle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    nvrtcCompileProgram(ProgramHandle, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(ProgramHandle, *mut usize);
    nvrtcGetProgramLog(ProgramHandle, *mut u8);
    nvrtcGetCUBINSize(ProgramHandle, *mut usize);
    nvrtcGetCUBIN(ProgramHandle, *mut u8);
    nvrtcGetPTXSize(ProgramHandle, *mut usize);
    nvrtcGetPTX(ProgramHandle, *mut u8);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetSupportedArchs(*mut c_int);
    nvrtcDestroyProgram(*mut ProgramHandle);
});

const COMPILATION_FAILED: c_int = 6;

pub struct KernelCompiler {
    nvrtc: Nvrtc,
    options: Vec<CString>,
    /// The compute capability whose instructions the code uses.
    pub capability: u32,
    /// Whether it gives PTX, which the driver compiles for the GPU, in place of machine code.
    gives_ptx: bool,
    /// Everything but the source that the code depends on.
    pub identity: String,
}

impl KernelCompiler {
    /// Compiles for a GPU of this capability, with no instructions later than those of `latest`, or than NVRTC
    /// knows. `newest` is the latest major version of CUDA that the driver can run, if there is a driver.
    pub fn new(of_gpu: u32, latest: u32, newest: Option<u32>) -> Result<Self> {
        let nvrtc = Nvrtc::load(library::open(library::NVRTC, newest)?)?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: each writes its integers, and the list has the length that NVRTC asks for.
        let known = unsafe {
            (nvrtc.nvrtcVersion)(&mut major, &mut minor);
            (nvrtc.nvrtcGetNumSupportedArchs)(&mut count);
            let mut known = vec![0; count as usize];
            (nvrtc.nvrtcGetSupportedArchs)(known.as_mut_ptr());
            known
        };
        let usable = known.into_iter().map(|known| known as u32).filter(|&known| known <= of_gpu.min(latest));
        let capability = usable.max().ok_or_else(|| {
            RunError::Device(format!("NVRTC {major}.{minor} cannot compile CUDA code for sm_{of_gpu}"))
        })?;
        let gives_ptx = capability != of_gpu;
        let architecture = match capability {
            _ if gives_ptx => format!("compute_{capability}"),
            // Hopper's tensor cores have instructions that no other GPU has.
            90 => "sm_90a".into(),
            _ => format!("sm_{capability}"),
        };
        // `--minimal` leaves out textures and the like, which shortens every compilation.
        let minimal = if (major, minor) >= (12, 4) { "--minimal" } else { "" };
        let options = format!("-arch={architecture} -std=c++17 --fmad=false -w {minimal}");
        let identity = format!("NVRTC {major}.{minor} {options}");
        let options = options.split_whitespace().flat_map(CString::new).collect();
        Ok(Self { nvrtc, options, capability, gives_ptx, identity })
    }

    /// Whether the code may use Hopper's own instructions.
    pub fn is_hopper(&self) -> bool {
        self.capability == 90 && !self.gives_ptx
    }

    pub fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let text = CString::new(source).map_err(|error| RunError::Invalid(error.to_string()))?;
        let options: Vec<_> = self.options.iter().map(|option| option.as_ptr()).collect();
        let (nvrtc, mut program) = (&self.nvrtc, null_mut());
        // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asks for, and the
        // program is used only between its creation and its destruction.
        let (status, bytes) = unsafe {
            let mut status = (nvrtc.nvrtcCreateProgram)(
                &mut program,
                text.as_ptr(),
                c"anfora.cu".as_ptr(),
                0,
                null(),
                null(),
            );
            let mut bytes = Vec::new();
            if status == 0 {
                status = (nvrtc.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
                let (get_size, get) = match status {
                    0 if self.gives_ptx => (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
                    0 => (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
                    _ => (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog),
                };
                let mut size = 0;
                if get_size(program, &mut size) == 0 {
                    bytes.resize(size, 0);
                    status = status.max(get(program, bytes.as_mut_ptr()));
                }
                (nvrtc.nvrtcDestroyProgram)(&mut program);
            }
            (status, bytes)
        };
        if status == 0 && !bytes.is_empty() {
            return Ok(bytes);
        }
        let log = String::from_utf8_lossy(&bytes);
        let message =
            format!("{} failed with status {status}: {}", self.identity, log.trim_end_matches(['\0', '\n']));
        Err(if status == COMPILATION_FAILED { RunError::Invalid(message) } else { RunError::Device(message) })
    }
}
