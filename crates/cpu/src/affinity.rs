//! The cores that the process may use.
//!
//! Asked to bind its threads, as by `OMP_PROC_BIND`, OpenMP pins the main thread to one core, and every
//! thread that it starts inherits that core. OpenMP's list of places still has all of the process's.

pub fn cores() -> usize {
    let own = std::thread::available_parallelism().map_or(1, usize::from);
    own.max(openmp::processors().len())
}

pub use openmp::{leave_the_callers_core, symbol as openmp_symbol};

#[cfg(target_os = "linux")]
mod openmp {
    use std::ffi::{CStr, c_int, c_void};
    use std::mem::transmute;

    pub fn symbol(name: &CStr) -> Option<*mut c_void> {
        // SAFETY: the name ends in a zero.
        Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).filter(|at| !at.is_null())
    }

    /// Empty unless the process has an OpenMP that binds its threads.
    pub fn processors() -> Vec<usize> {
        let [Some(places), Some(size), Some(list)] =
            [c"omp_get_num_places", c"omp_get_place_num_procs", c"omp_get_place_proc_ids"].map(symbol)
        else {
            return Vec::new();
        };
        // SAFETY: these are the signatures in the OpenMP standard, and each list has the size that it asks for.
        let mut all: Vec<_> = unsafe {
            let places = transmute::<*mut c_void, extern "C" fn() -> c_int>(places);
            let size = transmute::<*mut c_void, extern "C" fn(c_int) -> c_int>(size);
            let list = transmute::<*mut c_void, extern "C" fn(c_int, *mut c_int)>(list);
            let of_place = |place| {
                let mut processors = vec![0; size(place).max(0) as usize];
                list(place, processors.as_mut_ptr());
                processors
            };
            (0..places()).flat_map(of_place).filter_map(|id| usize::try_from(id).ok()).collect()
        };
        all.sort_unstable();
        all.dedup();
        all
    }

    /// Lets this thread run on any of OpenMP's places.
    pub fn leave_the_callers_core() {
        let processors = processors();
        if processors.is_empty() {
            return;
        }
        // SAFETY: zeros are the empty set, no member is past its size, and the call is given that size.
        unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            processors
                .into_iter()
                .filter(|&id| id < libc::CPU_SETSIZE as usize)
                .for_each(|id| libc::CPU_SET(id, &mut set));
            libc::sched_setaffinity(0, size_of_val(&set), &set);
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod openmp {
    pub fn symbol(_: &std::ffi::CStr) -> Option<*mut std::ffi::c_void> {
        None
    }

    pub fn processors() -> Vec<usize> {
        Vec::new()
    }

    pub fn leave_the_callers_core() {}
}
