//! Convolutions by cuDNN, through its graph interface. Engines are chosen by its heuristic and never by timing,
//! so every run has the same bits.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::rc::Rc;

use anfora_core::DType;
use anfora_program::{ConvResult, RunError};
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Kind,
    cudnnBackendDescriptorType_t as Class, cudnnBackendHeurMode_t as Heuristic,
    cudnnBackendNumericalNote_t as Note, cudnnConvolutionMode_t as Mode, cudnnDataType_t as DataType,
};
use cudarc::driver::sys::CUstream;
use rustc_hash::FxHashMap;

use super::Result;
use super::library::{self, functions};
use crate::lower::DenseConv;
use crate::memory::PACK_BYTES;

type Handle = *mut c_void;

functions!(Cudnn {
    cudnnCreate(*mut Handle);
    cudnnDestroy(Handle);
    cudnnSetStream(Handle, CUstream);
    cudnnBackendCreateDescriptor(Class, *mut Handle);
    cudnnBackendDestroyDescriptor(Handle);
    cudnnBackendSetAttribute(Handle, Name, Kind, i64, *const c_void);
    cudnnBackendGetAttribute(Handle, Name, Kind, i64, *mut i64, *mut c_void);
    cudnnBackendFinalize(Handle);
    cudnnBackendExecute(Handle, Handle, Handle);
});

/// The names of `x`, the weight and `y` within a plan.
const IDS: [i64; 3] = [1, 2, 3];
/// How many of the heuristic's engines are looked at.
const CANDIDATES: usize = 64;
/// An engine may ask for this much workspace, and as much again as its arrays take.
const SPARE_WORKSPACE_BYTES: usize = 64 << 20;

/// The library must be used and dropped with its device's context current.
pub struct Dnn {
    /// Each with the bytes of its workspace. A graph may use its plan's code, so plans stay.
    plans: FxHashMap<DenseConv, (Rc<Descriptor>, usize)>,
    /// Made for the first plan, because that loads the engines.
    handle: Handle,
    cudnn: &'static Cudnn,
}

// SAFETY: cuDNN's handles and descriptors are tied to no thread, and no `Rc` leaves this value.
unsafe impl Send for Dnn {}

/// It keeps alive those that it was made from.
struct Descriptor(Handle, &'static Cudnn, Vec<Rc<Descriptor>>);

/// An attribute's elements.
enum Value<'a> {
    Integers(&'a [i64]),
    Float(f32),
    /// One of cuDNN's enumerations.
    Choice(Kind, u32),
    Pointers(Kind, &'a [u64]),
    Part(&'a Rc<Descriptor>),
}

fn check(status: c_int, action: &str) -> Result {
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
        check(unsafe { (cudnn.cudnnBackendCreateDescriptor)(class, &mut handle) }, "set up a convolution")?;
        Ok(Self(handle, cudnn, Vec::new()))
    }

    fn new(cudnn: &'static Cudnn, class: Class, attributes: &[(Name, Value)]) -> Result<Rc<Self>> {
        let mut descriptor = Self::empty(cudnn, class)?;
        for (name, value) in attributes {
            let (kind, count, elements): (_, _, *const c_void) = match value {
                Value::Integers(all) => (Kind::CUDNN_TYPE_INT64, all.len(), all.as_ptr().cast()),
                Value::Float(one) => (Kind::CUDNN_TYPE_FLOAT, 1, std::ptr::from_ref(one).cast()),
                Value::Choice(kind, one) => (*kind, 1, std::ptr::from_ref(one).cast()),
                Value::Pointers(kind, all) => (*kind, all.len(), all.as_ptr().cast()),
                Value::Part(part) => {
                    descriptor.2.push(Rc::clone(part));
                    (Kind::CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, (&raw const part.0).cast())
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

    /// Fills as much of `elements` as the attribute has, and gives that count.
    ///
    /// # Safety
    /// `T` must be the type of `kind`.
    unsafe fn get<T>(&self, name: Name, kind: Kind, elements: &mut [T]) -> Result<usize> {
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
    fn parts(self: &Rc<Self>, name: Name, class: Class, most: usize) -> Result<Vec<Rc<Self>>> {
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

impl Dnn {
    pub fn open(newest: u32) -> Result<Self> {
        let library = library::open(library::CUDNN, Some(newest))?;
        // SAFETY: the signature is that of cudnn_graph.h.
        let built_for = unsafe {
            library.get::<unsafe extern "C" fn() -> usize>("cudnnGetCudartVersion").map(|get| get())
        };
        if !built_for.is_ok_and(|version| version / 1000 <= newest as usize) {
            return Err(RunError::Device("cuDNN is built for a later CUDA than the driver runs".into()));
        }
        let cudnn = Box::leak(Box::new(Cudnn::load(library)?));
        Ok(Self { plans: FxHashMap::default(), handle: null_mut(), cudnn })
    }

    /// Chooses an engine, and gives the bytes of its workspace.
    pub fn prepare(&mut self, conv: &DenseConv) -> Result<usize> {
        if self.handle.is_null() {
            // SAFETY: it writes one handle.
            check(unsafe { (self.cudnn.cudnnCreate)(&mut self.handle) }, "start")?;
        }
        if !self.plans.contains_key(conv) {
            self.plans.insert(*conv, self.plan(conv)?);
        }
        Ok(self.plans[conv].1)
    }

    fn plan(&self, conv: &DenseConv) -> Result<(Rc<Descriptor>, usize)> {
        let handle = [self.handle as u64];
        let handle = || Value::Pointers(Kind::CUDNN_TYPE_HANDLE, &handle);
        let operation = self.operation(conv)?;
        let graph = [
            (Name::CUDNN_ATTR_OPERATIONGRAPH_OPS, Value::Part(&operation)),
            (Name::CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle()),
        ];
        let graph = Descriptor::new(self.cudnn, Class::CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &graph)?;
        let elements: usize =
            conv.arrays().iter().map(|(extents, _)| extents.iter().product::<usize>()).sum();
        let (room, mut least) =
            (SPARE_WORKSPACE_BYTES + elements * conv.dtype.size(), None::<(Rc<Descriptor>, usize)>);
        for mode in [Heuristic::CUDNN_HEUR_MODE_A, Heuristic::CUDNN_HEUR_MODE_FALLBACK] {
            let query = [
                (Name::CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Value::Part(&graph)),
                (Name::CUDNN_ATTR_ENGINEHEUR_MODE, Value::Choice(Kind::CUDNN_TYPE_HEUR_MODE, mode as u32)),
            ];
            let Ok(query) = Descriptor::new(self.cudnn, Class::CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, &query)
            else {
                continue;
            };
            let found = query.parts(
                Name::CUDNN_ATTR_ENGINEHEUR_RESULTS,
                Class::CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                CANDIDATES,
            );
            for engine in found.iter().flatten().filter(|engine| is_faithful(engine, conv) == Ok(true)) {
                let plan = [
                    (Name::CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle()),
                    (Name::CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Value::Part(engine)),
                ];
                // An engine says only here that it cannot do the job.
                let Ok(plan) =
                    Descriptor::new(self.cudnn, Class::CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &plan)
                else {
                    continue;
                };
                let mut bytes = [0i64];
                // SAFETY: the kind is that of `i64`.
                unsafe {
                    plan.get(
                        Name::CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                        Kind::CUDNN_TYPE_INT64,
                        &mut bytes,
                    )?
                };
                let bytes = bytes[0] as usize;
                if bytes <= room {
                    return Ok((plan, bytes));
                }
                least = least.into_iter().chain([(plan, bytes)]).min_by_key(|&(_, bytes)| bytes);
            }
        }
        least.ok_or_else(|| {
            RunError::Device(format!(
                "cuDNN has no engine for {conv:?}; disabling `claims` does without cuDNN"
            ))
        })
    }

    fn operation(&self, conv: &DenseConv) -> Result<Rc<Descriptor>> {
        let data_type = |dtype: DType| {
            let known = match dtype {
                DType::F16 => DataType::CUDNN_DATA_HALF,
                DType::BF16 => DataType::CUDNN_DATA_BFLOAT16,
                _ => DataType::CUDNN_DATA_FLOAT,
            };
            Value::Choice(Kind::CUDNN_TYPE_DATA_TYPE, known as u32)
        };
        let array = |((extents, strides), id): ((Vec<usize>, Vec<isize>), i64)| {
            let extents: Vec<_> = extents.into_iter().map(|extent| extent as i64).collect();
            let strides: Vec<_> = strides.into_iter().map(|stride| stride as i64).collect();
            let attributes = [
                (Name::CUDNN_ATTR_TENSOR_DATA_TYPE, data_type(conv.dtype)),
                (Name::CUDNN_ATTR_TENSOR_DIMENSIONS, Value::Integers(&extents)),
                (Name::CUDNN_ATTR_TENSOR_STRIDES, Value::Integers(&strides)),
                (Name::CUDNN_ATTR_TENSOR_UNIQUE_ID, Value::Integers(&[id])),
                (Name::CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Value::Integers(&[PACK_BYTES as i64])),
            ];
            Descriptor::new(self.cudnn, Class::CUDNN_BACKEND_TENSOR_DESCRIPTOR, &attributes)
        };
        let arrays = conv.arrays().into_iter().zip(IDS).map(array).collect::<Result<Vec<_>>>()?;
        let [strides, dilations, pads] = [0, 1, 2].map(|at| {
            Vec::from_iter(
                conv.axes()
                    .iter()
                    .map(|axis| [axis.stride as i64, axis.dilation as i64, axis.pad as i64][at]),
            )
        });
        let correlation =
            Value::Choice(Kind::CUDNN_TYPE_CONVOLUTION_MODE, Mode::CUDNN_CROSS_CORRELATION as u32);
        let attributes = [
            (Name::CUDNN_ATTR_CONVOLUTION_COMP_TYPE, data_type(DType::F32)),
            (Name::CUDNN_ATTR_CONVOLUTION_CONV_MODE, correlation),
            (Name::CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Value::Integers(&[pads.len() as i64])),
            (Name::CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Value::Integers(&pads)),
            (Name::CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Value::Integers(&pads)),
            (Name::CUDNN_ATTR_CONVOLUTION_DILATIONS, Value::Integers(&dilations)),
            (Name::CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Value::Integers(&strides)),
        ];
        let window = Descriptor::new(self.cudnn, Class::CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, &attributes)?;
        let (class, names) = attributes_of(conv.result);
        let values =
            arrays.iter().chain([&window]).map(Value::Part).chain([Value::Float(1.0), Value::Float(0.0)]);
        Descriptor::new(self.cudnn, class, &Vec::from_iter(names.into_iter().zip(values)))
    }

    fn arguments(&self, pointers: &[u64]) -> Result<Rc<Descriptor>> {
        let attributes = [
            (
                Name::CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                Value::Pointers(Kind::CUDNN_TYPE_VOID_PTR, &pointers[..3]),
            ),
            (Name::CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Value::Integers(&IDS)),
            (
                Name::CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
                Value::Pointers(Kind::CUDNN_TYPE_VOID_PTR, &pointers[3..]),
            ),
        ];
        Descriptor::new(self.cudnn, Class::CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &attributes)
    }

    /// Queues a convolution that has been prepared. The pointers are `x`, the weight, `y` and the workspace.
    ///
    /// # Safety
    /// The stream must be live, and the pointers valid whenever the convolution runs.
    pub unsafe fn convolve(&self, conv: &DenseConv, pointers: &[u64], stream: CUstream) -> Result {
        let arguments = self.arguments(pointers)?;
        // SAFETY: the caller's promise. The handle forgets the stream, which may not outlive this call.
        unsafe {
            check((self.cudnn.cudnnSetStream)(self.handle, stream), "use a stream")?;
            let status = (self.cudnn.cudnnBackendExecute)(self.handle, self.plans[conv].0.0, arguments.0);
            (self.cudnn.cudnnSetStream)(self.handle, null_mut());
            check(status, &format!("start {conv:?}"))
        }
    }
}

impl Drop for Dnn {
    fn drop(&mut self) {
        self.plans.clear();
        if !self.handle.is_null() {
            // SAFETY: the handle was created, and its plans are gone.
            unsafe { (self.cudnn.cudnnDestroy)(self.handle) };
        }
    }
}

/// Whether an engine gives the same bits in every run, and rounds no more than was asked for.
fn is_faithful(configuration: &Rc<Descriptor>, conv: &DenseConv) -> Result<bool> {
    let engines =
        configuration.parts(Name::CUDNN_ATTR_ENGINECFG_ENGINE, Class::CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?;
    let Some(engine) = engines.first() else { return Ok(false) };
    let mut notes = [0u32; Note::CUDNN_NUMERICAL_NOTE_TYPE_COUNT as usize];
    // SAFETY: a note is an enumeration of this size.
    let count = unsafe {
        engine.get(Name::CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, Kind::CUDNN_TYPE_NUMERICAL_NOTE, &mut notes)?
    };
    let has = |note: Note| notes[..count].contains(&(note as u32));
    let rounds = has(Note::CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS)
        || has(Note::CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION)
        || has(Note::CUDNN_NUMERICAL_NOTE_TENSOR_CORE) && conv.dtype == DType::F32 && !conv.tf32;
    Ok(!rounds && !has(Note::CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC))
}

/// An operation's class, and what it calls `x`, the weight, `y`, the window, and the factors of new and old results.
fn attributes_of(result: ConvResult) -> (Class, [Name; 6]) {
    match result {
        ConvResult::Y => (
            Class::CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
        ConvResult::InputGradient => (
            Class::CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        ConvResult::WeightGradient => (
            Class::CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
    }
}
