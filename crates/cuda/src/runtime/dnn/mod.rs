//! Calls cuDNN, through its graph interface. Engines are chosen by its heuristic and never by timing,
//! so every run has the same bits.

mod attention;
mod conv;
mod descriptor;

use std::ffi::c_void;
use std::ptr::null_mut;
use std::rc::Rc;

use anfora_core::DType;
use anfora_program::RunError;
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Kind,
    cudnnBackendDescriptorType_t as Class, cudnnBackendHeurMode_t as Heuristic,
    cudnnBackendNumericalNote_t as Note,
};
use cudarc::driver::sys::CUstream;
use rustc_hash::FxHashMap;

use self::descriptor::{Descriptor, Value, check};
use super::Result;
use super::library::{self, functions};
use crate::lower::DnnCall;

type Handle = *mut c_void;

functions!(Cudnn {
    cudnnGetVersion() -> usize;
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

/// How many of the heuristic's engines are looked at.
const CANDIDATES: usize = 64;
/// An engine may ask for this much workspace, and as much again as its arrays take.
const SPARE_WORKSPACE_BYTES: usize = 64 << 20;

/// The library must be used and dropped with its device's context current.
pub struct Dnn {
    /// Each with the bytes of its workspace. A graph may use its plan's code, so plans stay. So do
    /// refusals, which may take as long to come by.
    plans: FxHashMap<DnnCall, Result<(Rc<Descriptor>, usize)>>,
    /// Made for the first plan, because that loads the engines.
    handle: Handle,
    cudnn: &'static Cudnn,
    /// The GPU's compute capability.
    capability: u32,
}

// SAFETY: cuDNN's handles and descriptors are tied to no thread, and no `Rc` leaves this value.
unsafe impl Send for Dnn {}

impl Dnn {
    pub fn open(newest: u32, capability: u32) -> Result<Self> {
        let library = library::open(library::CUDNN, Some(newest))?;
        // SAFETY: the signature is that of cudnn_graph.h.
        let built_for = unsafe {
            library.get::<unsafe extern "C" fn() -> usize>("cudnnGetCudartVersion").map(|get| get())
        };
        if !built_for.is_ok_and(|version| version / 1000 <= newest as usize) {
            return Err(RunError::Device("cuDNN is built for a later CUDA than the driver runs".into()));
        }
        let cudnn = Box::leak(Box::new(Cudnn::load(library)?));
        Ok(Self { plans: FxHashMap::default(), handle: null_mut(), cudnn, capability })
    }

    /// Whether it takes attention's forward pass, and its backward pass.
    pub fn attends(&self) -> [bool; 2] {
        // SAFETY: it takes nothing.
        let version = unsafe { (self.cudnn.cudnnGetVersion)() };
        let [forward, backward] = attention::FIRST_VERSIONS.map(|first| version >= first);
        [forward, backward && attention::stages_for_fixed_order(self.capability).is_some()]
    }

    /// Chooses an engine, and gives the bytes of its workspace.
    pub fn prepare(&mut self, call: &DnnCall) -> Result<usize> {
        if self.handle.is_null() {
            // SAFETY: it writes one handle.
            check(unsafe { (self.cudnn.cudnnCreate)(&mut self.handle) }, "start")?;
        }
        if !self.plans.contains_key(call) {
            let handle = [self.handle as u64];
            let names = [
                Some(Name::CUDNN_ATTR_OPERATIONGRAPH_HANDLE),
                None,
                Some(Name::CUDNN_ATTR_EXECUTION_PLAN_HANDLE),
            ];
            self.plans
                .insert(*call, self.plan(call, Value::Pointers(Kind::CUDNN_TYPE_HANDLE, &handle), names));
        }
        self.plans[call].clone().map(|(_, bytes)| bytes)
    }

    /// The same for a GPU that need not be there, and is described in cuDNN's JSON. It gives the plan in JSON too.
    #[cfg(test)]
    pub fn prepare_for(&self, call: &DnnCall, properties: &str) -> Result<(usize, String)> {
        let properties = [(Name::CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, Value::Text(properties))];
        let device = Descriptor::new(self.cudnn, Class::CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &properties)?;
        let names = [
            None,
            Some(Name::CUDNN_ATTR_ENGINEHEUR_DEVICEPROP),
            Some(Name::CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP),
        ];
        let ((plan, bytes), mut text) = (self.plan(call, Value::Part(&device), names)?, vec![0u8; 16 << 20]);
        // SAFETY: the kind is that of `u8`.
        let len = unsafe {
            plan.get(Name::CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, Kind::CUDNN_TYPE_CHAR, &mut text)
        };
        Ok((bytes, String::from_utf8_lossy(&text[..len.unwrap_or(0)]).into()))
    }

    /// The names are those under which the graph, the heuristic and the plan are told of the device.
    fn plan(
        &self,
        call: &DnnCall,
        device: Value,
        names: [Option<Name>; 3],
    ) -> Result<(Rc<Descriptor>, usize)> {
        let make = |stage: usize, class: Class, own: &[(Name, Value)]| {
            let attributes = own.iter().copied().chain(names[stage].map(|name| (name, device)));
            Descriptor::new(self.cudnn, class, &Vec::from_iter(attributes))
        };
        let (operation, array_bytes) = match call {
            DnnCall::Conv(conv) => {
                let elements = conv.arrays().map(|(extents, _)| extents.iter().product::<usize>());
                (conv::operation(self.cudnn, conv)?, elements.iter().sum::<usize>() * conv.dtype.size())
            }
            DnnCall::Attention(it) => {
                let elements = it.arrays().into_iter().map(|(extents, _)| extents.iter().product::<usize>());
                (attention::operation(self.cudnn, it)?, elements.sum::<usize>() * it.dtype.size())
            }
        };
        let in_fixed_order = |engine: Rc<Descriptor>| match call {
            DnnCall::Attention(it) if it.is_backward => {
                let stages = attention::stages_for_fixed_order(self.capability)?;
                attention::with_stages(self.cudnn, &engine, stages).ok()
            }
            _ => Some(engine),
        };
        let graph = [(Name::CUDNN_ATTR_OPERATIONGRAPH_OPS, Value::Part(&operation))];
        let graph = make(0, Class::CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &graph)?;
        let (room, mut least) = (SPARE_WORKSPACE_BYTES + array_bytes, None::<(Rc<Descriptor>, usize)>);
        for mode in [Heuristic::CUDNN_HEUR_MODE_A, Heuristic::CUDNN_HEUR_MODE_FALLBACK] {
            let query = [
                (Name::CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Value::Part(&graph)),
                (Name::CUDNN_ATTR_ENGINEHEUR_MODE, Value::Choice(Kind::CUDNN_TYPE_HEUR_MODE, mode as u32)),
            ];
            let Ok(query) = make(1, Class::CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, &query) else {
                continue;
            };
            let found = query.parts(
                Name::CUDNN_ATTR_ENGINEHEUR_RESULTS,
                Class::CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                CANDIDATES,
            );
            let faithful = found.into_iter().flatten().filter(|engine| is_faithful(engine, call) == Ok(true));
            for engine in faithful.filter_map(in_fixed_order) {
                let plan = [(Name::CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Value::Part(&engine))];
                // An engine says only here that it cannot do the job.
                let Ok(plan) = make(2, Class::CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &plan) else {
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
        // An attention that would store its scores is left to the generated kernels.
        least.filter(|_| matches!(call, DnnCall::Conv(_))).ok_or_else(|| {
            RunError::Device(format!(
                "cuDNN has no engine for {call:?}; disabling `claims` does without cuDNN"
            ))
        })
    }

    /// Queues a call that has been prepared. The pointers are its arrays, whose ids count from one, and the workspace.
    ///
    /// # Safety
    /// The stream must be live, and the pointers valid whenever the call runs.
    pub unsafe fn run(&self, call: &DnnCall, pointers: &[u64], stream: CUstream) -> Result {
        /// As every array is said to be.
        #[repr(align(16))]
        struct Aligned(f32);
        let scalars = match call {
            DnnCall::Conv(_) => Vec::new(),
            DnnCall::Attention(attention) => attention::scalars(attention).into_iter().map(Aligned).collect(),
        };
        let (arrays, workspace) = pointers.split_at(pointers.len() - 1);
        let arrays =
            Vec::from_iter(arrays.iter().copied().chain(scalars.iter().map(|it| &raw const it.0 as u64)));
        let ids = Vec::from_iter(1..=arrays.len() as i64);
        let arguments = [
            (
                Name::CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                Value::Pointers(Kind::CUDNN_TYPE_VOID_PTR, &arrays),
            ),
            (Name::CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Value::Integers(&ids)),
            (Name::CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Value::Pointers(Kind::CUDNN_TYPE_VOID_PTR, workspace)),
        ];
        let arguments =
            Descriptor::new(self.cudnn, Class::CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &arguments)?;
        let (plan, _) = self.plans[call].clone()?;
        // SAFETY: the caller's promise. The handle forgets the stream, which may not outlive this call.
        unsafe {
            check((self.cudnn.cudnnSetStream)(self.handle, stream), "use a stream")?;
            let status = (self.cudnn.cudnnBackendExecute)(self.handle, plan.0, arguments.0);
            (self.cudnn.cudnnSetStream)(self.handle, null_mut());
            check(status, &format!("start {call:?}"))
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
fn is_faithful(configuration: &Rc<Descriptor>, call: &DnnCall) -> Result<bool> {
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
        || has(Note::CUDNN_NUMERICAL_NOTE_TENSOR_CORE)
            && matches!(call, DnnCall::Conv(conv) if conv.dtype == DType::F32 && !conv.tf32);
    Ok(!rounds && !has(Note::CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC))
}
