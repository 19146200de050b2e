//! Finds NVRTC, cuBLASLt, cuDNN and NCCL. cudarc looks for one major version on the loader's path only, and
//! PyTorch brings either version in pip's `nvidia` folder.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::env::{split_paths, var_os};
use std::path::{Path, PathBuf};

use anfora_program::RunError;
use libloading::Library;

use super::Result;

/// A list of folders, like `PATH`, that is searched first.
const VARIABLE: &str = "ANFORA_CUDA_PATH";
const MAJOR_VERSIONS: [u32; 2] = [13, 12];
/// Where the libraries lie in one of pip's packages, and in a toolkit.
const IN_PACKAGE: &[&str] = if cfg!(windows) { &["bin/x86_64", "bin"] } else { &["lib"] };
const IN_TOOLKIT: &[&str] = if cfg!(windows) { &["bin/x64", "bin"] } else { &["lib64"] };

#[derive(Clone, Copy)]
pub struct Named {
    file: &'static str,
    /// The Python packages that hold it, for each of [`MAJOR_VERSIONS`].
    packages: [&'static str; 2],
    /// The version in its file's name, if that is not CUDA's.
    version: Option<u32>,
}

pub const NVRTC: Named =
    Named { file: "nvrtc", packages: ["nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"], version: None };
pub const CUBLAS: Named =
    Named { file: "cublasLt", packages: ["nvidia-cublas", "nvidia-cublas-cu12"], version: None };
pub const CUDNN: Named =
    Named { file: "cudnn", packages: ["nvidia-cudnn-cu13", "nvidia-cudnn-cu12"], version: Some(9) };
pub const NCCL: Named =
    Named { file: "nccl", packages: ["nvidia-nccl-cu13", "nvidia-nccl-cu12"], version: Some(2) };

impl Named {
    /// The files to look for, and the package to advise. A driver cannot run what a later major version makes, so
    /// `newest` caps the version.
    pub fn for_driver(self, newest: Option<u32>) -> (Vec<String>, &'static str) {
        let first = usize::from(newest.is_some_and(|newest| newest < MAJOR_VERSIONS[0]));
        let versions = self.version.map_or(MAJOR_VERSIONS[first..].to_vec(), |version| vec![version]);
        (versions.into_iter().map(|version| self.file_name(version)).collect(), self.packages[first])
    }

    fn file_name(self, version: u32) -> String {
        match (cfg!(windows), self.file) {
            (true, "nvrtc") => format!("nvrtc64_{version}0_0.dll"),
            (true, file) => format!("{file}64_{version}.dll"),
            (false, file) => format!("{DLL_PREFIX}{file}{DLL_SUFFIX}.{version}"),
        }
    }
}

/// Declares a table of a library's functions, which unless it says otherwise return a status that is zero for success.
macro_rules! functions {
    (@result) => { std::ffi::c_int };
    (@result $result:ty) => { $result };
    ($table:ident { $($function:ident($($parameter:ty),*) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case)]
        struct $table { $($function: unsafe extern "C" fn($($parameter),*) -> functions!(@result $($result)?),)* }

        impl $table {
            fn load(library: &'static libloading::Library) -> Result<Self> {
                let missing = |error| RunError::Device(format!("a CUDA library is too old or damaged: {error}"));
                // SAFETY: the signatures are those of NVIDIA's headers, and the library is never unloaded.
                unsafe { Ok(Self { $($function: *library.get(stringify!($function)).map_err(missing)?,)* }) }
            }
        }
    };
}
pub(super) use functions;

/// Opens a library for good. `newest` is the latest major version of CUDA that the driver runs, if there is one.
pub fn open(named: Named, newest: Option<u32>) -> Result<&'static Library> {
    let (files, package) = named.for_driver(newest);
    let mut candidates =
        folders().into_iter().flat_map(|folder| files.iter().map(move |file| folder.join(file)));
    let library = candidates.find_map(|path| load(&path).inspect(|_| load_builtins(&path, named.file)));
    library.ok_or_else(|| {
        RunError::Device(format!(
            "the CUDA library {} was not found: install the CUDA toolkit or the Python package {package}, \
             and if need be name its folder in {VARIABLE}",
            files.join(" or ")
        ))
    })
}

fn load(path: &Path) -> Option<&'static Library> {
    // SAFETY: NVIDIA's libraries have no initialisers that we must prepare for.
    unsafe { Library::new(path) }.ok().map(|library| &*Box::leak(Box::new(library)))
}

/// NVRTC opens its companion by name alone, which works if it is already in the process.
fn load_builtins(library: &Path, name: &str) {
    let prefix = match cfg!(windows) {
        true => format!("{name}-builtins64_"),
        false => format!("{DLL_PREFIX}{name}-builtins{DLL_SUFFIX}."),
    };
    for path in library.parent().into_iter().flat_map(children) {
        if path.file_name().is_some_and(|file| file.to_string_lossy().starts_with(&prefix)) {
            load(&path);
        }
    }
}

/// In the order of preference. The empty path stands for the loader's own search.
fn folders() -> Vec<PathBuf> {
    let mut folders: Vec<_> = var_os(VARIABLE).iter().flat_map(split_paths).collect();
    let below = |parts: &'static [&str]| move |root: PathBuf| parts.iter().map(move |part| root.join(part));
    let in_pip = |packages: &Path| children(&packages.join("nvidia")).into_iter().flat_map(below(IN_PACKAGE));
    // Windows has no such list, but there PyTorch has loaded all its libraries, and the loader finds them by name.
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mut loaded: Vec<_> = (maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..]))))
        .filter_map(|file| {
            file.ancestors()
                .find(|folder| folder.ends_with("site-packages") || folder.ends_with("dist-packages"))
        })
        .collect();
    loaded.sort_unstable();
    loaded.dedup();
    folders.extend(loaded.into_iter().flat_map(in_pip));
    folders.push(PathBuf::new());
    for prefix in ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(var_os) {
        let lib = Path::new(&prefix).join("lib");
        let pythons = if cfg!(windows) { vec![lib.clone()] } else { children(&lib) };
        folders.extend(pythons.into_iter().flat_map(|python| in_pip(&python.join("site-packages"))));
        folders.push(lib);
    }
    let toolkits =
        ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(var_os).chain(["/usr/local/cuda".into()]);
    folders.extend(toolkits.map(PathBuf::from).flat_map(below(IN_TOOLKIT)));
    folders
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut children: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    children.sort();
    children
}
