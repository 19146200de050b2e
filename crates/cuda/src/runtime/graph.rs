//! Builds CUDA graphs. Library calls can only be captured, so everything is: on a private stream,
//! since the caller's may be the legacy one, and with each node's dependencies set by hand.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use anfora_program::RunError;
use cudarc::driver::sys;

use super::blas::Blas;
use super::dnn::Dnn;
use super::gpu::{PrimaryContext, check};
use super::modules::Function;
use super::{GraphNode, Result};
use crate::lower::DeviceWork;
use crate::source::{TILE, TiledMatrix};

const RECORD: &str = "record a step";

pub type Libraries<'a> = (Option<&'a Blas>, Option<&'a Dnn>);

pub struct CudaGraph {
    context: Arc<PrimaryContext>,
    executable: usize,
}

impl CudaGraph {
    /// The context must be current, and the libraries prepared for every call among the nodes.
    pub fn record(
        context: &Arc<PrimaryContext>,
        nodes: &[GraphNode],
        functions: &[Arc<Function>],
        libraries: Libraries,
        early_launch: bool,
    ) -> Result<Self> {
        let (mut stream, mut graph, mut executable) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the stream and the graph are destroyed after their last use. Work that is captured
        // does not run, so no pointer of a node is followed here.
        unsafe {
            check(
                sys::cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32),
                RECORD,
            )?;
            let begun = sys::cuStreamBeginCapture_v2(
                stream,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            );
            let outcome = check(begun, RECORD).and_then(|()| {
                let captured = capture(stream, nodes, functions, libraries, early_launch);
                captured.and(check(sys::cuStreamEndCapture(stream, &mut graph), RECORD))?;
                let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
                check(sys::cuGraphInstantiateWithFlags(&mut executable, graph, flags.0.into()), RECORD)
            });
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            sys::cuStreamDestroy_v2(stream);
            outcome.map(|()| Self { context: context.clone(), executable: executable as usize })
        }
    }

    pub fn raw(&self) -> sys::CUgraphExec {
        self.executable as sys::CUgraphExec
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: this is its only owner, and the driver lets a launch in flight finish first.
        unsafe { sys::cuGraphExecDestroy(self.raw()) };
    }
}

/// # Safety
/// The stream must be capturing.
unsafe fn capture(
    stream: sys::CUstream,
    nodes: &[GraphNode],
    functions: &[Arc<Function>],
    libraries: Libraries,
    early_launch: bool,
) -> Result {
    let set = sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES as u32;
    // The last graph nodes of each operation; a library call may make several.
    let mut ends: Vec<Vec<sys::CUgraphNode>> = Vec::new();
    for node in nodes {
        let mut earlier: Vec<_> = node.after.iter().flat_map(|&earlier| &ends[earlier]).copied().collect();
        let list = if earlier.is_empty() { null_mut() } else { earlier.as_mut_ptr() };
        // SAFETY: the nodes belong to this capture.
        check(unsafe { sys::cuStreamUpdateCaptureDependencies(stream, list, earlier.len(), set) }, RECORD)?;
        let (mut status, mut last, mut count) =
            (sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, null(), 0);
        let early = early_launch && node.urgent && !node.after.is_empty();
        // SAFETY: the caller's promise. The driver's list of nodes is copied before its next call.
        unsafe {
            match (node.work, libraries) {
                (DeviceWork::Kernel { source, blocks, copies }, _) => {
                    launch(stream, &functions[source], [blocks, copies], node, &[], early)?;
                }
                (DeviceWork::Pipeline { source, blocks, operands: [a, b] }, _) => {
                    let maps = [tensor_map(a, node.pointers[0])?, tensor_map(b, node.pointers[1])?];
                    launch(stream, &functions[source], [blocks, 1], node, &maps, early)?;
                }
                (DeviceWork::Gemm(gemm), (Some(blas), _)) => blas.multiply(gemm, &node.pointers, stream)?,
                (DeviceWork::Dnn(call), (_, Some(dnn))) => dnn.run(&call, &node.pointers, stream)?,
                _ => return Err(RunError::Invalid("a library call was not prepared".into())),
            }
            let info = sys::cuStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                null_mut(),
                null_mut(),
                &mut last,
                &mut count,
            );
            check(info, RECORD)?;
            ends.push((0..count).map(|at| *last.add(at)).collect());
        }
    }
    Ok(())
}

/// Describes a matrix of half floats to the copy engine, which reads zeros beyond its edges.
fn tensor_map(matrix: TiledMatrix, address: u64) -> Result<sys::CUtensorMap> {
    let TiledMatrix { lines, length, stride, tile_lines } = matrix;
    let mut map = sys::CUtensorMap { opaque: [0; 16] };
    // SAFETY: each list has the length that two axes call for, and the address is not followed.
    let status = unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,
            address as *mut c_void,
            [length as u64, lines as u64].as_ptr(),
            [(stride * size_of::<u16>()) as u64].as_ptr(),
            [TILE as u32, tile_lines as u32].as_ptr(),
            [1, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    check(status, "describe a matrix").map(|()| map)
}

/// # Safety
/// The stream must be capturing.
unsafe fn launch(
    stream: sys::CUstream,
    function: &Function,
    [blocks, copies]: [usize; 2],
    node: &GraphNode,
    maps: &[sys::CUtensorMap],
    early: bool,
) -> Result {
    let too_large =
        |_| RunError::Device(format!("a kernel needs {blocks} blocks, which is more than CUDA allows"));
    let mut attributes = [
        sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PRIORITY,
        sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
    ]
    .map(|id| sys::CUlaunchAttribute {
        id,
        pad: [0; 4],
        value: sys::CUlaunchAttributeValue { pad: [0; 64] },
    });
    attributes[0].value.priority = -i32::from(node.urgent);
    attributes[1].value.programmaticStreamSerializationAllowed = 1;
    let config = sys::CUlaunchConfig {
        gridDimX: i32::try_from(blocks).map_err(too_large)? as u32,
        gridDimY: copies as u32,
        gridDimZ: 1,
        blockDimX: function.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: function.shared_bytes,
        hStream: stream,
        attrs: attributes.as_mut_ptr(),
        numAttrs: 1 + u32::from(early),
    };
    let mut parameters = [node.pointers.as_ptr() as *mut c_void, maps.as_ptr() as *mut c_void];
    // SAFETY: the function's parameters are an array of this many words, and the maps if there are any. The
    // driver copies them.
    let status =
        unsafe { sys::cuLaunchKernelEx(&config, function.handle as _, parameters.as_mut_ptr(), null_mut()) };
    check(status, "record a kernel")
}
