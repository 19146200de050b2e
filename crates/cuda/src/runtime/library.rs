//! Finds NVRTC and cuBLASLt. cudarc looks for one major version on the loader's path only, and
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

/// Declares a table of a library's functions, which return a status that is zero for success.
macro_rules! functions {
    ($table:ident { $($function:ident($($parameter:ty),*);)* }) => {
        #[allow(non_snake_case)]
        struct $table { $($function: unsafe extern "C" fn($($parameter),*) -> std::ffi::c_int,)* }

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

/// Opens the library `name`, which the pip package `package` holds, for good. A driver cannot run
/// what a later major version makes, so `newest` caps the version.
pub fn open(name: &str, package: &str, newest: Option<u32>) -> Result<&'static Library> {
    let versions: Vec<_> =
        MAJOR_VERSIONS.into_iter().filter(|&v| newest.is_none_or(|newest| v <= newest)).collect();
    let files: Vec<_> =
        versions.iter().map(|version| format!("{DLL_PREFIX}{name}{DLL_SUFFIX}.{version}")).collect();
    let mut candidates =
        folders().into_iter().flat_map(|folder| files.iter().map(move |file| folder.join(file)));
    let library = candidates.find_map(|path| load(&path).inspect(|_| load_builtins(&path, name)));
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
    let prefix = format!("{DLL_PREFIX}{name}-builtins{DLL_SUFFIX}.");
    for path in library.parent().into_iter().flat_map(children) {
        if path.file_name().is_some_and(|file| file.to_string_lossy().starts_with(&prefix)) {
            load(&path);
        }
    }
}

/// In the order of preference. The empty path stands for the loader's own search.
fn folders() -> Vec<PathBuf> {
    let mut folders: Vec<_> = var_os(VARIABLE).iter().flat_map(split_paths).collect();
    let in_pip = |nvidia: &Path| children(nvidia).into_iter().map(|package| package.join("lib"));
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mut loaded: Vec<_> = (maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..]))))
        .filter_map(|file| {
            file.ancestors()
                .find(|folder| folder.ends_with("site-packages") || folder.ends_with("dist-packages"))
        })
        .collect();
    loaded.sort_unstable();
    loaded.dedup();
    folders.extend(loaded.into_iter().flat_map(|packages| in_pip(&packages.join("nvidia"))));
    folders.push(PathBuf::new());
    for prefix in ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(var_os) {
        let lib = Path::new(&prefix).join("lib");
        folders.extend(
            children(&lib).into_iter().flat_map(|python| in_pip(&python.join("site-packages/nvidia"))),
        );
        folders.push(lib);
    }
    let toolkits =
        ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(var_os).chain(["/usr/local/cuda".into()]);
    folders.extend(toolkits.map(|toolkit| Path::new(&toolkit).join("lib64")));
    folders
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut children: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    children.sort();
    children
}
