//! cuDNN's descriptors, of which its graphs are made.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::rc::Rc;

use anfora_core::DType;
use anfora_program::RunError;
use cudarc::cudnn::sys::cudnnDataType_t as DataType;

use super::{Class, Cudnn, Handle, Kind, Name, Result};
use crate::memory::PACK_BYTES;

/// It keeps alive those that it was made from.
pub(super) struct Descriptor(pub Handle, &'static Cudnn, Vec<Rc<Descriptor>>);

/// An attribute's elements.
#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Integers(&'a [i64]),
    Float(f32),
    Flag(bool),
    #[cfg(test)]
    Text(&'a str),
    /// One of cuDNN's enumerations.
    Choice(Kind, u32),
    Pointers(Kind, &'a [u64]),
    Part(&'a Rc<Descriptor>),
    Parts(&'a [Rc<Descriptor>]),
}

impl Value<'_> {
    pub fn data_type(dtype: DType) -> Self {
        let known = match dtype {
            DType::F16 => DataType::CUDNN_DATA_HALF,
            DType::BF16 => DataType::CUDNN_DATA_BFLOAT16,
            _ => DataType::CUDNN_DATA_FLOAT,
        };
        Self::Choice(Kind::CUDNN_TYPE_DATA_TYPE, known as u32)
    }
}

/// Where an array's elements are.
#[derive(Clone, Copy)]
pub enum Kept {
    OnDevice,
    /// A scalar, which is read when the call is queued.
    OnHost,
    /// It only joins two operations.
    Nowhere,
}

pub fn check(status: c_int, action: &str) -> Result {
    if status == 0 {
        Ok(())
    } else {
        Err(RunError::Device(format!("cuDNN could not {action}: status {status}")))
    }
}

impl Descriptor {
    fn empty(cudnn: &'static Cudnn, class: Class) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: it writes one handle.
        check(unsafe { (cudnn.cudnnBackendCreateDescriptor)(class, &mut handle) }, "make a descriptor")?;
        Ok(Self(handle, cudnn, Vec::new()))
    }

    pub fn new(cudnn: &'static Cudnn, class: Class, attributes: &[(Name, Value)]) -> Result<Rc<Self>> {
        let mut descriptor = Self::empty(cudnn, class)?;
        for (name, value) in attributes {
            let parts = match value {
                Value::Part(part) => std::slice::from_ref(*part),
                Value::Parts(parts) => parts,
                _ => &[],
            };
            descriptor.2.extend_from_slice(parts);
            let handles = Vec::from_iter(parts.iter().map(|part| part.0));
            let (kind, count, elements): (_, _, *const c_void) = match value {
                Value::Integers(all) => (Kind::CUDNN_TYPE_INT64, all.len(), all.as_ptr().cast()),
                Value::Float(one) => (Kind::CUDNN_TYPE_FLOAT, 1, std::ptr::from_ref(one).cast()),
                Value::Flag(one) => (Kind::CUDNN_TYPE_BOOLEAN, 1, std::ptr::from_ref(one).cast()),
                #[cfg(test)]
                Value::Text(text) => (Kind::CUDNN_TYPE_CHAR, text.len(), text.as_ptr().cast()),
                Value::Choice(kind, one) => (*kind, 1, std::ptr::from_ref(one).cast()),
                Value::Pointers(kind, all) => (*kind, all.len(), all.as_ptr().cast()),
                Value::Part(_) | Value::Parts(_) => {
                    (Kind::CUDNN_TYPE_BACKEND_DESCRIPTOR, handles.len(), handles.as_ptr().cast())
                }
            };
            // SAFETY: there are `count` elements of this kind, which the library copies.
            let status = unsafe {
                (cudnn.cudnnBackendSetAttribute)(descriptor.0, *name, kind, count as i64, elements)
            };
            check(status, &format!("set {name:?}"))?;
        }
        // SAFETY: the descriptor is live.
        check(unsafe { (cudnn.cudnnBackendFinalize)(descriptor.0) }, &format!("make a {class:?}"))
            .map(|()| Rc::new(descriptor))
    }

    /// An array that is known as `id` within its plan.
    pub fn tensor(
        cudnn: &'static Cudnn,
        id: i64,
        dtype: DType,
        [extents, strides]: [&[usize]; 2],
        kept: Kept,
    ) -> Result<Rc<Self>> {
        let [extents, strides] =
            [extents, strides].map(|all| Vec::from_iter(all.iter().map(|&it| it as i64)));
        let id = [id];
        let mut attributes = vec![
            (Name::CUDNN_ATTR_TENSOR_DATA_TYPE, Value::data_type(dtype)),
            (Name::CUDNN_ATTR_TENSOR_DIMENSIONS, Value::Integers(&extents)),
            (Name::CUDNN_ATTR_TENSOR_STRIDES, Value::Integers(&strides)),
            (Name::CUDNN_ATTR_TENSOR_UNIQUE_ID, Value::Integers(&id)),
            (Name::CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Value::Integers(&[PACK_BYTES as i64])),
        ];
        attributes.extend(match kept {
            Kept::OnDevice => None,
            Kept::OnHost => Some((Name::CUDNN_ATTR_TENSOR_IS_BY_VALUE, Value::Flag(true))),
            Kept::Nowhere => Some((Name::CUDNN_ATTR_TENSOR_IS_VIRTUAL, Value::Flag(true))),
        });
        Self::new(cudnn, Class::CUDNN_BACKEND_TENSOR_DESCRIPTOR, &attributes)
    }

    /// Fills as much of `elements` as the attribute has, and gives that count.
    ///
    /// # Safety
    /// `T` must be the type of `kind`.
    pub unsafe fn get<T>(&self, name: Name, kind: Kind, elements: &mut [T]) -> Result<usize> {
        let (mut count, room) = (0, elements.len() as i64);
        // SAFETY: the caller's promise, and the library writes at most `room` elements.
        let status = unsafe {
            (self.1.cudnnBackendGetAttribute)(
                self.0,
                name,
                kind,
                room,
                &mut count,
                elements.as_mut_ptr().cast(),
            )
        };
        check(status, &format!("get {name:?}")).map(|()| count.min(room) as usize)
    }

    /// Up to `most` descriptors of an attribute.
    pub fn parts(self: &Rc<Self>, name: Name, class: Class, most: usize) -> Result<Vec<Rc<Self>>> {
        let mut parts = (0..most).map(|_| Self::empty(self.1, class)).collect::<Result<Vec<_>>>()?;
        let mut handles: Vec<_> = parts.iter().map(|part| part.0).collect();
        // SAFETY: these are live descriptors.
        parts.truncate(unsafe { self.get(name, Kind::CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut handles)? });
        parts.iter_mut().for_each(|part| part.2.push(self.clone()));
        Ok(parts.into_iter().map(Rc::new).collect())
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor was created, and this is its only owner.
        unsafe { (self.1.cudnnBackendDestroyDescriptor)(self.0) };
    }
}
