//! Matmuls by cuBLASLt.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use anfora_core::DType;
use anfora_program::RunError;
use cudarc::cublaslt::sys::{
    cublasComputeType_t as Compute, cublasLtEpilogue_t as Epilogue, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDescAttributes_t as Operation, cublasLtMatmulHeuristicResult_t as Heuristic,
    cublasLtMatmulPreferenceAttributes_t as Preference, cublasLtMatrixLayoutAttribute_t as Layout,
    cublasLtReductionScheme_t as Reduction, cudaDataType_t as DataType,
};
use cudarc::driver::sys::CUstream;
use rustc_hash::FxHashMap;

use super::Result;
use super::library::{self, functions};
use crate::lower::BlasGemm;

type Handle = *mut c_void;
type Setter = unsafe extern "C" fn(Handle, u32, *const c_void, usize) -> c_int;

functions!(Lt {
    cublasLtCreate(*mut Handle);
    cublasLtDestroy(Handle);
    cublasLtMatmulDescCreate(*mut Handle, Compute, DataType);
    cublasLtMatmulDescSetAttribute(Handle, u32, *const c_void, usize);
    cublasLtMatmulDescDestroy(Handle);
    cublasLtMatrixLayoutCreate(*mut Handle, DataType, u64, u64, i64);
    cublasLtMatrixLayoutSetAttribute(Handle, u32, *const c_void, usize);
    cublasLtMatrixLayoutDestroy(Handle);
    cublasLtMatmulPreferenceCreate(*mut Handle);
    cublasLtMatmulPreferenceSetAttribute(Handle, u32, *const c_void, usize);
    cublasLtMatmulPreferenceDestroy(Handle);
    cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle, Handle, c_int, *mut Heuristic, *mut c_int);
    cublasLtMatmul(
        Handle, Handle, *const c_void, u64, Handle, u64, Handle, *const c_void, u64, Handle, u64, Handle,
        *const Algorithm, u64, usize, CUstream
    );
});

/// The library must be used and dropped with its device's context current.
pub struct Blas {
    lt: Lt,
    /// By matmul and by the alignment of its three matrices.
    plans: FxHashMap<(BlasGemm, [u32; 3]), BlasPlan>,
    handle: Owned,
}

// SAFETY: cuBLASLt's handles and descriptors are tied to no thread.
unsafe impl Send for Blas {}

struct BlasPlan {
    operation: Owned,
    layouts: [Owned; 3],
    algorithm: Algorithm,
}

/// An object of the library, and the function that destroys it.
struct Owned(Handle, unsafe extern "C" fn(Handle) -> c_int);

impl Owned {
    fn new(
        create: impl FnOnce(*mut Handle) -> c_int,
        destroy: unsafe extern "C" fn(Handle) -> c_int,
    ) -> Result<Self> {
        let mut handle = null_mut();
        check(create(&mut handle), "set up a matmul").map(|()| Self(handle, destroy))
    }

    /// # Safety
    /// `setter` must suit the object, and `T` the attribute.
    unsafe fn set<T>(&self, setter: Setter, attribute: u32, value: T) -> Result {
        // SAFETY: the caller's promise; the library copies the value.
        check(
            unsafe { setter(self.0, attribute, (&raw const value).cast(), size_of::<T>()) },
            "describe a matmul",
        )
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object was created, and this is its only owner.
        unsafe { (self.1)(self.0) };
    }
}

fn check(status: c_int, action: &str) -> Result {
    if status == 0 {
        Ok(())
    } else {
        Err(RunError::Device(format!("cuBLASLt could not {action}: status {status}")))
    }
}

fn data_type(dtype: DType) -> DataType {
    match dtype {
        DType::F16 => DataType::CUDA_R_16F,
        DType::BF16 => DataType::CUDA_R_16BF,
        DType::F64 => DataType::CUDA_R_64F,
        _ => DataType::CUDA_R_32F,
    }
}

fn alignments(pointers: &[u64]) -> [u32; 3] {
    std::array::from_fn(|at| 1 << pointers[at].trailing_zeros().min(4))
}

impl Blas {
    pub fn open(newest: u32) -> Result<Self> {
        let lt = Lt::load(library::open(library::CUBLAS, Some(newest))?)?;
        // SAFETY: it writes one handle.
        let handle = Owned::new(|handle| unsafe { (lt.cublasLtCreate)(handle) }, lt.cublasLtDestroy)?;
        Ok(Self { lt, plans: FxHashMap::default(), handle })
    }

    /// Chooses an algorithm, which is best done before a capture starts.
    pub fn prepare(&mut self, gemm: BlasGemm, pointers: &[u64]) -> Result {
        let key = (gemm, alignments(pointers));
        if !self.plans.contains_key(&key) {
            self.plans.insert(key, self.plan(gemm, key.1, pointers.get(4))?);
        }
        Ok(())
    }

    fn plan(&self, gemm: BlasGemm, [a, b, c]: [u32; 3], bias: Option<&u64>) -> Result<BlasPlan> {
        let lt = &self.lt;
        let compute = match gemm.dtype {
            DType::F64 => Compute::CUBLAS_COMPUTE_64F,
            _ if gemm.tf32 => Compute::CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => Compute::CUBLAS_COMPUTE_32F,
        };
        // SAFETY: every handle is live, and each attribute has the type that cublasLt.h gives it.
        unsafe {
            let operation = Owned::new(
                |to| (lt.cublasLtMatmulDescCreate)(to, compute, data_type(gemm.dtype.computed_as())),
                lt.cublasLtMatmulDescDestroy,
            )?;
            for (attribute, matrix) in [
                (Operation::CUBLASLT_MATMUL_DESC_TRANSA, gemm.a),
                (Operation::CUBLASLT_MATMUL_DESC_TRANSB, gemm.b),
            ] {
                operation.set(
                    lt.cublasLtMatmulDescSetAttribute,
                    attribute as u32,
                    i32::from(matrix.transposed),
                )?;
            }
            if let Some(&bias) = bias {
                let (set, epilogue) =
                    (lt.cublasLtMatmulDescSetAttribute, Epilogue::CUBLASLT_EPILOGUE_BIAS as u32);
                operation.set(set, Operation::CUBLASLT_MATMUL_DESC_EPILOGUE as u32, epilogue)?;
                operation.set(set, Operation::CUBLASLT_MATMUL_DESC_BIAS_POINTER as u32, bias)?;
            }
            let matrices = [(gemm.a, gemm.dtype), (gemm.b, gemm.dtype), (gemm.c, gemm.result)];
            let [left, right, result] = matrices.map(|(matrix, dtype)| -> Result<Owned> {
                let (rows, columns, leading) =
                    (matrix.rows as u64, matrix.columns as u64, matrix.leading as i64);
                let create =
                    |to| (lt.cublasLtMatrixLayoutCreate)(to, data_type(dtype), rows, columns, leading);
                let (layout, set) = (
                    Owned::new(create, lt.cublasLtMatrixLayoutDestroy)?,
                    lt.cublasLtMatrixLayoutSetAttribute,
                );
                layout.set(set, Layout::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT as u32, gemm.batch as i32)?;
                layout.set(
                    set,
                    Layout::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET as u32,
                    matrix.batch_stride as i64,
                )?;
                Ok(layout)
            });
            let layouts = [left?, right?, result?];
            let preference =
                Owned::new(|to| (lt.cublasLtMatmulPreferenceCreate)(to), lt.cublasLtMatmulPreferenceDestroy)?;
            let set = lt.cublasLtMatmulPreferenceSetAttribute;
            preference.set(
                set,
                Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES as u32,
                gemm.workspace_bytes as u64,
            )?;
            if gemm.result.is_half() {
                // The other schemes round each part of a sum to the result's type.
                let wide = Reduction::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
                preference.set(set, Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK as u32, wide)?;
            }
            for (attribute, alignment) in [
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a),
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b),
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c),
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c),
            ] {
                preference.set(set, attribute as u32, alignment)?;
            }
            let (mut best, mut found, [a, b, c]) =
                (std::mem::zeroed(), 0, layouts.each_ref().map(|layout| layout.0));
            let search = lt.cublasLtMatmulAlgoGetHeuristic;
            let status =
                search(self.handle.0, operation.0, a, b, c, c, preference.0, 1, &mut best, &mut found);
            check(status, &format!("find an algorithm for {gemm:?}"))?;
            if found == 0 {
                return Err(RunError::Device(format!("cuBLASLt has no algorithm for {gemm:?}")));
            }
            Ok(BlasPlan { operation, layouts, algorithm: best.algo })
        }
    }

    /// Queues a matmul that has been prepared with these pointers.
    ///
    /// # Safety
    /// The stream must be live, and the pointers valid whenever the matmul runs.
    pub unsafe fn multiply(&self, gemm: BlasGemm, pointers: &[u64], stream: CUstream) -> Result {
        let BlasPlan { operation, layouts, algorithm } = &self.plans[&(gemm, alignments(pointers))];
        let one: *const c_void = if gemm.dtype == DType::F64 {
            std::ptr::from_ref(&1f64).cast()
        } else {
            std::ptr::from_ref(&1f32).cast()
        };
        // Zero has the same bits in both types.
        let beta = if gemm.adds { one } else { std::ptr::from_ref(&0f64).cast() };
        let [(a, left), (b, right), (c, result)] = std::array::from_fn(|at| (pointers[at], layouts[at].0));
        let (handle, matmul, workspace) = (self.handle.0, self.lt.cublasLtMatmul, pointers[3]);
        // SAFETY: the caller's promise, and the plan's descriptors are live.
        let status = unsafe {
            if let Some(&bias) = pointers.get(4) {
                let attribute = Operation::CUBLASLT_MATMUL_DESC_BIAS_POINTER as u32;
                operation.set(self.lt.cublasLtMatmulDescSetAttribute, attribute, bias)?;
            }
            matmul(
                handle,
                operation.0,
                one,
                a,
                left,
                b,
                right,
                beta,
                c,
                result,
                c,
                result,
                algorithm,
                workspace,
                gemm.workspace_bytes,
                stream,
            )
        };
        check(status, "start a matmul")
    }
}
