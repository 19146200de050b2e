//! The kernels that a GPU has loaded.

use std::ffi::{CString, c_int};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use rustc_hash::FxHashMap;

use super::cache::Cache;
use super::gpu::{PrimaryContext, check};
use super::{KernelCompiler, Result, in_parallel, lock};
use crate::source::{self, KernelSource};

/// Beyond this many kernels, those that no program uses are unloaded.
const MOST_LOADED: usize = 4096;

/// A loaded kernel, with the module that holds it.
pub struct Function {
    context: Arc<PrimaryContext>,
    module: usize,
    pub handle: usize,
    pub threads: u32,
    pub shared_bytes: u32,
}

impl Drop for Function {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: whatever could launch the function held it, and has waited and gone.
        unsafe { sys::cuModuleUnload(self.module as sys::CUmodule) };
    }
}

pub struct Modules {
    context: Arc<PrimaryContext>,
    compiler: KernelCompiler,
    cache: Cache,
    loaded: Mutex<FxHashMap<KernelSource, Arc<Function>>>,
}

impl Modules {
    pub fn new(context: Arc<PrimaryContext>, compiler: KernelCompiler) -> Self {
        Self { context, compiler, cache: Cache::for_user(), loaded: Mutex::default() }
    }

    pub fn functions(&self, sources: &[KernelSource]) -> Result<Vec<Arc<Function>>> {
        let functions = in_parallel(sources, |source| {
            if let Some(function) = lock(&self.loaded).get(source) {
                return Ok(function.clone());
            }
            let text = source::unit(&[source]);
            let key = format!("// {}\n{text}", self.compiler.identity);
            let function =
                self.load(source, &self.cache.get_or_make(&key, || self.compiler.compile(&text))?)?;
            Ok(lock(&self.loaded).entry(source.clone()).or_insert(Arc::new(function)).clone())
        });
        self.cache.prune();
        let mut loaded = lock(&self.loaded);
        if loaded.len() > MOST_LOADED {
            loaded.retain(|_, function| Arc::strong_count(function) > 1);
        }
        functions
    }

    fn load(&self, source: &KernelSource, image: &[u8]) -> Result<Function> {
        let (_entered, name) = (self.context.enter()?, CString::new(source.name()).unwrap_or_default());
        let (mut module, mut handle, shared_bytes) = (null_mut(), null_mut(), source.shared_bytes as u32);
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the image is NVRTC's, and it has passed its checksum if it came from the cache.
        unsafe {
            check(sys::cuModuleLoadData(&mut module, image.as_ptr().cast()), "load a kernel")?;
            check(sys::cuModuleGetFunction(&mut handle, module, name.as_ptr()), "find a kernel")?;
            check(
                sys::cuFuncSetAttribute(handle, limit, shared_bytes as c_int),
                "give a kernel its shared memory",
            )?;
        }
        let (module, handle, threads) = (module as usize, handle as usize, source.threads as u32);
        Ok(Function { context: self.context.clone(), module, handle, threads, shared_bytes })
    }
}
