//! What crosses between C and Rust: statuses, messages, strings and tensors.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use anfora::{DType, Error, Tensor};

pub type Status = i32;
const OK: Status = 0;
const BAD_ARGUMENT: Status = 1;
const BAD_FILE: Status = 2;
pub const NON_FINITE_LOSS: Status = 3;
const DEVICE_FAILED: Status = 4;
pub const INTERNAL_ERROR: Status = 5;

/// By their numbers in the header.
const DTYPES: [DType; 7] =
    [DType::Bool, DType::I32, DType::I64, DType::F16, DType::BF16, DType::F32, DType::F64];

pub struct Failure(pub Status, pub String);

pub type CResult<T = ()> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::File(_) => BAD_FILE,
            Error::NonFiniteLoss | Error::NonFiniteGradient => NON_FINITE_LOSS,
            Error::Device(_) => DEVICE_FAILED,
            _ => BAD_ARGUMENT,
        };
        Self(status, error.to_string())
    }
}

pub fn bad(why: impl ToString) -> Failure {
    Failure(BAD_ARGUMENT, why.to_string())
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

pub fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Runs `call`, and turns a failure or a panic into a status and a message.
pub fn guarded(call: impl FnOnce() -> CResult) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        let why =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Failure(INTERNAL_ERROR, format!("a fault in Anfora: {}", why.unwrap_or("it has no message"))))
    });
    let Err(Failure(status, message)) = outcome else { return OK };
    _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status
}

/// # Safety
/// A pointer that is not null must start a string that outlives the result.
pub unsafe fn text<'a>(pointer: *const c_char, what: &str) -> CResult<&'a CStr> {
    // SAFETY: the caller's promise.
    (!pointer.is_null())
        .then(|| unsafe { CStr::from_ptr(pointer) })
        .ok_or_else(|| bad(format!("`{what}` is NULL")))
}

pub fn path(text: &CStr) -> CResult<PathBuf> {
    #[cfg(unix)]
    return Ok(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(text.to_bytes()).into());
    #[cfg(not(unix))]
    text.to_str().map(PathBuf::from).map_err(|_| bad("a path must be UTF-8"))
}

/// # Safety
/// A pointer that is not null must start `count` items that outlive the result.
unsafe fn items<'a, T>(pointer: *const T, count: usize, what: &str) -> CResult<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if pointer.is_null() => Err(bad(format!("{what} is NULL"))),
        _ if count > isize::MAX as usize / size_of::<T>() => Err(bad(format!("{what} is too large"))),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(pointer, count) }),
    }
}

/// `anfora_tensor`.
#[repr(C)]
pub struct CTensor {
    dtype: i32,
    rank: usize,
    shape: *const i64,
    data: *const c_void,
}

impl CTensor {
    pub fn new(dtype: DType, shape: &[i64], data: *const u8) -> Self {
        let dtype = DTYPES.iter().position(|&known| known == dtype).map_or(-1, |at| at as i32);
        Self { dtype, rank: shape.len(), shape: shape.as_ptr(), data: data.cast() }
    }

    /// # Safety
    /// `shape` and `data` must be null, or as long as the fields say.
    unsafe fn to_tensor(&self) -> CResult<Tensor> {
        let dtype = DTYPES
            .get(self.dtype as usize)
            .ok_or_else(|| bad(format!("there is no element type {}", self.dtype)))?;
        // SAFETY: the caller's promise.
        let sizes = unsafe { items(self.shape, self.rank, "the shape") }?;
        let shape: Option<Vec<usize>> = sizes.iter().map(|&size| size.try_into().ok()).collect();
        let shape = shape.ok_or_else(|| bad(format!("the shape {sizes:?} has a negative size")))?;
        let length = shape.iter().fold(dtype.size(), |length, &size| length.saturating_mul(size));
        // SAFETY: the caller's promise.
        let bytes = unsafe { items(self.data.cast::<u8>(), length, "the data") }?;
        Tensor::from_bytes(*dtype, &shape, bytes).map_err(bad)
    }
}

/// # Safety
/// `views` must be null, or start `count` valid tensors.
pub unsafe fn tensors(views: *const CTensor, count: usize) -> CResult<Vec<Tensor>> {
    // SAFETY: the caller's promise.
    let views = unsafe { items(views, count, "the list of tensors") }?;
    let copy = |(at, view): (usize, &CTensor)| {
        // SAFETY: the caller's promise.
        unsafe { view.to_tensor() }.map_err(|why| bad(format!("tensor {at}: {}", why.1)))
    };
    views.iter().enumerate().map(copy).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(guarded(|| panic!("at {}", "\0".len())), INTERNAL_ERROR);
        assert_eq!(LAST_ERROR.take().to_str(), Ok("a fault in Anfora: at 1"));
    }
}
