//! Tells, in microseconds, whether Python's objects are still as they were.
//!
//! A step's kernels have emptied the caches, so the checks compare pointers and do not follow them.

use std::ptr::null_mut;

use pyo3::ffi;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PySet, PyString};

type Object = Py<PyAny>;

/// A dictionary, its length, and where an iteration stands before its last key. With the same length and
/// last key, it has gained no other.
type KeySet = (Py<PyDict>, usize, Option<(isize, Object)>);

/// Guards on Python objects. Each method adds one, which holds while its argument stays as it is now.
#[pyclass(module = "anfora._native")]
#[derive(Default)]
pub struct Guards {
    key_sets: Vec<KeySet>,
    /// A dictionary, where an iteration stands before a key, that key, and its value.
    entries: Vec<(Py<PyDict>, isize, Object, Object)>,
    absences: Vec<(Py<PyDict>, Object)>,
    lists: Vec<(Object, Vec<Object>)>,
    /// An object, its class, and its dictionary if it has one.
    instances: Vec<(Object, Object, Option<Object>)>,
    attributes: Vec<(Object, Py<PyString>, Object)>,
    /// A function without arguments, and its result.
    results: Vec<(Object, Object)>,
    /// Addresses that the checks are likely to read. They are never followed here.
    prefetched: Vec<usize>,
}

/// The addresses of the next key and value.
fn advance(dict: &Py<PyDict>, position: &mut isize) -> Option<(*mut ffi::PyObject, *mut ffi::PyObject)> {
    let (mut key, mut value) = (null_mut(), null_mut());
    // SAFETY: the callers are attached, and it is a dictionary. Any position that an earlier iteration gave
    // is checked against its size.
    (unsafe { ffi::PyDict_Next(dict.as_ptr(), position, &mut key, &mut value) } != 0).then_some((key, value))
}

fn positions<'py>(
    dict: &Bound<'py, PyDict>,
) -> impl Iterator<Item = (isize, Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let mut position = 0;
    dict.iter().map(move |(key, value)| {
        let before = position;
        advance(dict.as_unbound(), &mut position);
        (before, key, value)
    })
}

fn dict_of<'py>(object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    // SAFETY: it gives a new reference, or null with an error set. No method of the object's class runs.
    unsafe {
        Bound::from_owned_ptr_or_err(object.py(), ffi::PyObject_GenericGetDict(object.as_ptr(), null_mut()))
            .ok()
    }
}

/// Whether both are a `functools.partial` of the same function and arguments. Libraries make these anew at each step.
fn is_same_partial(found: &Bound<'_, PyAny>, expected: &Bound<'_, PyAny>) -> PyResult<bool> {
    let partial = found.py().import("functools")?.getattr("partial")?;
    let parts = |value: &Bound<'_, PyAny>| -> PyResult<(usize, Vec<Object>)> {
        let (function, arguments) = (value.getattr("func")?, value.getattr("args")?);
        let mut parts = vec![function.unbind()];
        for name in ["keywords", "__dict__"] {
            let entries = value.getattr(name)?.cast_into::<PyDict>()?;
            parts.extend(entries.iter().flat_map(|(key, value)| [key.unbind(), value.unbind()]));
            parts.push(value.py().None());
        }
        parts.extend(arguments.extract::<Vec<Object>>()?);
        Ok((arguments.len()?, parts))
    };
    if !found.is_exact_instance(&partial) || !expected.is_exact_instance(&partial) {
        return Ok(false);
    }
    let ((count, ours), (other_count, theirs)) = (parts(found)?, parts(expected)?);
    Ok((count, ours.len()) == (other_count, theirs.len()) && ours.iter().zip(&theirs).all(|(a, b)| a.is(b)))
}

/// The same object, or the same number, text or partial function.
fn is_same(found: &Bound<'_, PyAny>, expected: &Object) -> bool {
    let expected = expected.bind(found.py());
    if let (Ok(a), Ok(b)) = (found.cast_exact::<PyFloat>(), expected.cast_exact::<PyFloat>()) {
        return a.value().to_bits() == b.value().to_bits();
    }
    let is_value = || found.is_exact_instance_of::<PyInt>() || found.is_exact_instance_of::<PyString>();
    found.is(expected)
        || is_value() && found.get_type().is(expected.get_type()) && found.eq(expected).unwrap_or(false)
        || is_same_partial(found, expected).unwrap_or(false)
}

impl Guards {
    /// Notes a dictionary and the start of its table, whose address CPython keeps in the fifth word.
    fn will_read(&mut self, dict: &Bound<'_, PyDict>) {
        // SAFETY: no dictionary is shorter than six words. If another version puts something else there, a
        // prefetch of it does no harm.
        let table = unsafe { dict.as_ptr().cast::<usize>().add(4).read() };
        let lines = if dict.is_empty() { 0 } else { (2 + dict.len() / 3).min(8) };
        self.prefetched.push(dict.as_ptr() as usize);
        self.prefetched.extend((0..lines).map(|line| table.wrapping_add(64 * line)));
    }

    /// Prefetches the guarded objects, so that their cache misses overlap.
    fn prefetch(&self) {
        #[cfg(target_arch = "x86_64")]
        for &address in &self.prefetched {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: a prefetch never faults.
            unsafe { _mm_prefetch(address as *const i8, _MM_HINT_T0) };
        }
    }
}

#[pymethods]
impl Guards {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Which keys it has, and the values of those that are `watched`, or else of all.
    #[pyo3(signature = (dict, watched=None))]
    fn dictionary(&mut self, dict: Bound<'_, PyDict>, watched: Option<Bound<'_, PySet>>) -> PyResult<()> {
        self.will_read(&dict);
        let mut last = None;
        for (position, key, value) in positions(&dict) {
            if watched.as_ref().map_or(Ok(true), |watched| watched.contains(&key))? {
                self.entries.push((dict.clone().unbind(), position, key.clone().unbind(), value.unbind()));
            }
            last = Some((position, key.unbind()));
        }
        self.key_sets.push((dict.clone().unbind(), dict.len(), last));
        Ok(())
    }

    /// The values of these keys, or their absence. Other keys may come and go.
    fn entries(&mut self, dict: Bound<'_, PyDict>, keys: Bound<'_, PySet>) -> PyResult<()> {
        self.will_read(&dict);
        for (position, key, value) in positions(&dict) {
            if keys.contains(&key)? {
                self.entries.push((dict.clone().unbind(), position, key.unbind(), value.unbind()));
            }
        }
        for key in keys {
            if !dict.contains(&key)? {
                self.absences.push((dict.clone().unbind(), key.unbind()));
            }
        }
        Ok(())
    }

    /// What iterating over it gives.
    fn items(&mut self, container: Bound<'_, PyAny>) -> PyResult<()> {
        let items = container.try_iter()?.map(|item| Ok(item?.unbind())).collect::<PyResult<_>>()?;
        self.lists.push((container.unbind(), items));
        Ok(())
    }

    /// Its class, and which dictionary holds its attributes.
    fn instance(&mut self, object: Bound<'_, PyAny>) {
        let (class, dict) = (object.get_type().into_any().unbind(), dict_of(&object).map(Bound::unbind));
        self.prefetched.push(object.as_ptr() as usize);
        self.instances.push((object.unbind(), class, dict));
    }

    fn attribute(&mut self, object: Bound<'_, PyAny>, name: &str) -> PyResult<()> {
        let name = PyString::intern(object.py(), name);
        let value = object.getattr(&name)?.unbind();
        self.prefetched.extend([object.as_ptr() as usize, value.as_ptr() as usize]);
        self.attributes.push((object.unbind(), name.unbind(), value));
        Ok(())
    }

    fn result(&mut self, function: Bound<'_, PyAny>) -> PyResult<()> {
        let result = function.call0()?.unbind();
        self.results.push((function.unbind(), result));
        Ok(())
    }

    fn hold(&self, py: Python<'_>) -> bool {
        self.prefetch();
        let has_keys = |(dict, length, last): &KeySet| {
            dict.bind(py).len() == *length
                && last.as_ref().is_none_or(|&(mut position, ref key)| {
                    advance(dict, &mut position).is_some_and(|(found, _)| found == key.as_ptr())
                        && advance(dict, &mut position).is_none()
                })
        };
        let has_entry =
            |&(ref dict, mut position, ref key, ref value): &(Py<PyDict>, isize, Object, Object)| {
                match advance(dict, &mut position) {
                    Some(found) if found == (key.as_ptr(), value.as_ptr()) => true,
                    Some((found, _)) if found == key.as_ptr() => {
                        dict.bind(py).get_item(key).ok().flatten().is_some_and(|found| is_same(&found, value))
                    }
                    _ => false,
                }
            };
        let has_items = |(container, items): &(Object, Vec<Object>)| {
            let container = container.bind(py);
            let same = |(found, item)| is_same(&found, item);
            match container.cast_exact::<PyList>() {
                Ok(list) => list.len() == items.len() && list.iter().zip(items).all(same),
                Err(_) => container
                    .try_iter()
                    .and_then(Iterator::collect::<PyResult<Vec<_>>>)
                    .is_ok_and(|found| found.len() == items.len() && found.into_iter().zip(items).all(same)),
            }
        };
        self.key_sets.iter().all(has_keys)
            && self.entries.iter().all(has_entry)
            && self.absences.iter().all(|(dict, key)| matches!(dict.bind(py).contains(key), Ok(false)))
            && self.lists.iter().all(has_items)
            && self.instances.iter().all(|(object, class, dict)| {
                let object = object.bind(py);
                object.get_type_ptr().cast() == class.as_ptr()
                    && dict.as_ref().is_none_or(|dict| dict_of(object).is_some_and(|found| found.is(dict)))
            })
            && self.attributes.iter().all(|(object, name, value)| {
                object.bind(py).getattr(name).is_ok_and(|found| is_same(&found, value))
            })
            && self.results.iter().all(|(function, result)| {
                function.bind(py).call0().is_ok_and(|found| is_same(&found, result))
            })
    }

    // A model that holds its own compiled step makes a cycle.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let key_sets = self
            .key_sets
            .iter()
            .flat_map(|(dict, _, last)| [dict.as_any()].into_iter().chain(last.iter().map(|(_, key)| key)));
        key_sets
            .chain(self.entries.iter().flat_map(|(dict, _, key, value)| [dict.as_any(), key, value]))
            .chain(self.absences.iter().flat_map(|(dict, key)| [dict.as_any(), key]))
            .chain(self.lists.iter().flat_map(|(container, items)| items.iter().chain([container])))
            .chain(self.instances.iter().flat_map(|(object, class, dict)| dict.iter().chain([object, class])))
            .chain(self.attributes.iter().flat_map(|(object, _, value)| [object, value]))
            .chain(self.results.iter().flat_map(|(function, result)| [function, result]))
            .try_for_each(|object| visit.call(object))
    }

    fn __clear__(&mut self) {
        *self = Self::default();
    }
}
