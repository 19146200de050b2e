"""The private parts of PyTorch that recording rests on. One that a version lacks fails the self-check."""

import pkgutil
from typing import Any

MISSING: list[str] = []


class _Absent(type):
    """Stands for a missing name, as the front end must still be imported to leave its calls to PyTorch."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        MISSING.append(path)
        return _Absent(path, (), {})


assert_async = _find("torch._assert_async")
foreach_add_ = _find("torch._foreach_add_")
foreach_mul_ = _find("torch._foreach_mul_")
pad_packed_sequence = _find("torch._pad_packed_sequence")

forbid_data_pointer = _find("torch._C._set_throw_on_mutable_data_ptr")
make_wrapper_subclass = _find("torch.Tensor._make_wrapper_subclass")

BelowAutograd = _find("torch._C._AutoDispatchBelowADInplaceOrView")
storage_at = _find("torch._C._construct_storage_from_data_pointer")
current_graph_task_id = _find("torch._C._current_graph_task_id")
DisableAutocast = _find("torch._C._DisableAutocast")
DisableTorchDispatch = _find("torch._C._DisableTorchDispatch")
DisableTorchFunction = _find("torch._C.DisableTorchFunction")
DisableTorchFunctionSubclass = _find("torch._C.DisableTorchFunctionSubclass")
dispatch_keys = _find("torch._C._dispatch_keys")
dispatch_tls_local_exclude_set = _find("torch._C._dispatch_tls_local_exclude_set")
dispatch_tls_local_include_set = _find("torch._C._dispatch_tls_local_include_set")
DispatchKey = _find("torch._C.DispatchKey")
DispatchKeySet = _find("torch._C.DispatchKeySet")
EnableTorchFunction = _find("torch._C._EnableTorchFunction")
ForceDispatchKeyGuard = _find("torch._C._ForceDispatchKeyGuard")
get_fp32_precision_getter = _find("torch._C._get_fp32_precision_getter")
get_function_stack_at = _find("torch._C._get_function_stack_at")
get_tracing_state = _find("torch._C._get_tracing_state")
has_any_kernel = _find("torch._C._dispatch_has_kernel")
has_kernel = _find("torch._C._dispatch_has_kernel_for_dispatch_key")
has_storage = _find("torch._C._has_storage")
increment_version = _find("torch._C._increment_version")
InferenceMode = _find("torch._C._InferenceMode")
is_any_autocast_enabled = _find("torch._C._is_any_autocast_enabled")
is_fwd_grad_enabled = _find("torch._C._is_fwd_grad_enabled")
is_torch_function_enabled = _find("torch._C._is_torch_function_enabled")
len_torch_dispatch_stack = _find("torch._C._len_torch_dispatch_stack")
len_torch_function_stack = _find("torch._C._len_torch_function_stack")
no_torch_function = _find("torch._C._disabled_torch_function_impl")
pop_torch_dispatch_stack = _find("torch._C._pop_torch_dispatch_stack")
pop_torch_function_stack = _find("torch._C._pop_torch_function_stack")
push_on_torch_dispatch_stack = _find("torch._C._push_on_torch_dispatch_stack")
push_on_torch_function_stack = _find("torch._C._push_on_torch_function_stack")
RestorePythonTLSSnapshot = _find("torch._C._RestorePythonTLSSnapshot")
set_grad_enabled = _find("torch._C._set_grad_enabled")
storage_address = _find("torch._C._storage_address")
storage_use_count = _find("torch._C._storage_Use_Count")
swap_tensor_impl = _find("torch._C._swap_tensor_impl")
TensorBase = _find("torch._C.TensorBase")
VariableFunctions = _find("torch._C._VariableFunctions")

# Only a build for CUDA has this.
current_raw_stream: Any = getattr(_find("torch._C"), "_cuda_getCurrentRawStream", None)
# A version that lacks this has no need of it.
ensure_device_guard: Any = getattr(_find("torch._C"), "_ensureCUDADeviceGuardSet", lambda: None)

keeps_graph = _find("torch._C._autograd._get_current_graph_task_keep_graph")
pop_saved_tensor_hooks = _find("torch._C._autograd._pop_saved_tensors_default_hooks")
profiler_enabled = _find("torch._C._autograd._profiler_enabled")
push_saved_tensor_hooks = _find("torch._C._autograd._push_saved_tensors_default_hooks")
saved_tensor_hooks = _find("torch._C._autograd._top_saved_tensors_default_hooks")

GlobalStateGuard = _find("torch._C._dynamo.guards.GlobalStateGuard")
TensorGuards = _find("torch._C._dynamo.guards.TensorGuards")

DelayedError = _find("torch._C._functions.DelayedError")

peek_interpreter_stack = _find("torch._C._functorch.peek_interpreter_stack")

decomposition_table = _find("torch._decomp.decomposition_table")

enable_python_dispatcher = _find("torch._dispatch.python.enable_python_dispatcher")

ConstantSource = _find("torch._dynamo.source.ConstantSource")

eager_transforms = _find("torch._functorch.eager_transforms")
functorch_apis = _find("torch._functorch.apis")

slice_argnums = _find("torch._functorch.eager_transforms._slice_argnums")

higher_order_utils = _find("torch._higher_order_ops.utils")

HigherOrderOperator = _find("torch._ops.HigherOrderOperator")
OpOverload = _find("torch._ops.OpOverload")
OpOverloadPacket = _find("torch._ops.OpOverloadPacket")

DataDependentOutputException = _find("torch._subclasses.fake_tensor.DataDependentOutputException")
DynamicOutputShapeException = _find("torch._subclasses.fake_tensor.DynamicOutputShapeException")
FakeTensor = _find("torch._subclasses.fake_tensor.FakeTensor")
FakeTensorMode = _find("torch._subclasses.fake_tensor.FakeTensorMode")

DimDynamic = _find("torch.fx.experimental.symbolic_shapes.DimDynamic")
shape_config = _find("torch.fx.experimental._config")
ShapeEnv = _find("torch.fx.experimental.symbolic_shapes.ShapeEnv")

get_active_ddp_module = _find("torch.nn.parallel.DistributedDataParallel._get_active_ddp_module")

global_optimizer_post_hooks = _find("torch.optim.optimizer._global_optimizer_post_hooks")
global_optimizer_pre_hooks = _find("torch.optim.optimizer._global_optimizer_pre_hooks")

current_dispatch_mode = _find("torch.utils._python_dispatch._get_current_dispatch_mode")
pop_mode_temporarily = _find("torch.utils._python_dispatch._pop_mode_temporarily")
TorchDispatchMode = _find("torch.utils._python_dispatch.TorchDispatchMode")

tree_flatten = _find("torch.utils._pytree.tree_flatten")
tree_leaves = _find("torch.utils._pytree.tree_leaves")
tree_map_only = _find("torch.utils._pytree.tree_map_only")
tree_unflatten = _find("torch.utils._pytree.tree_unflatten")

# What `checkpoint` advances before and after its function. Later versions have two, and use the second.
CHECKPOINT_GENERATOR = "_checkpoint_without_reentrant_generator"
if hasattr(_find("torch.utils.checkpoint"), f"{CHECKPOINT_GENERATOR}_impl"):
    CHECKPOINT_GENERATOR += "_impl"


def checkpoint_body() -> tuple[Any, str]:
    """The owner and the name of what `checkpoint` calls, as its own name is bound at import time."""
    module = _find("torch.utils.checkpoint")
    if hasattr(module, "_checkpoint_impl"):
        return module, "_checkpoint_impl"
    body = module.checkpoint.__wrapped__
    vars(body).setdefault("__dynamo_disable", _find("torch._dynamo.disable")(body))
    return body, "__dynamo_disable"


# These are used where they are, as attributes.
for _path in (
    *(
        f"Tensor.{name}"
        for name in ("_version", "_use_count", "_backward_hooks", "_post_accumulate_grad_hooks")
    ),
    *(f"nn.Module.{name}" for name in ("_call_impl", "_compiled_call_impl")),
    "autograd.forward_ad._current_level",
    f"utils.checkpoint.{CHECKPOINT_GENERATOR}",
):
    _find(f"torch.{_path}")
