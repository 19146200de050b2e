"""Runs Python code on stand-in tensors, below autograd, and follows its operators in the tree of calls.

Below autograd, operators such as `linear` and `lstm` arrive whole. Nothing is computed until a flush: at
the end of the call, or where the code needs a value or an operator that only PyTorch has.
"""

import gc
from typing import Any

import torch

from anfora.torch import _private
from anfora.torch._record import patches
from anfora.torch._record.dispatch import Dispatch
from anfora.torch._record.extensions import Watch
from anfora.torch._record.recorder import Recorder, active
from anfora.torch._record.tensor_api import TensorApi


class Recording:
    """What is still on the tape afterwards is the caller's to flush or abandon."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._outer = recorder, active.recorder

    def __enter__(self) -> None:
        recorder = self._recorder
        self._modes: Any = (
            _private.BelowAutograd(),
            Dispatch(recorder),
            TensorApi(recorder),
        )
        below, recorder.dispatch, recorder.api = self._modes
        # Garbage of this call stays young, and so can be collected quickly before a flush.
        recorder.holds_collector = gc.isenabled()
        gc.disable()
        # A cast that was made before has a history that the tape cannot see.
        torch.clear_autocast_cache()
        active.recorder, recorder.extensions = recorder, Watch()
        patches.apply()
        below.__enter__()
        recorder.dispatch.__enter__()
        _private.push_on_torch_function_stack(recorder.api)

    def __exit__(self, *_: object) -> None:
        recorder, (below, dispatch, _api) = self._recorder, self._modes
        recorder.extensions.stop()
        try:
            _private.pop_torch_function_stack()
            dispatch.__exit__(None, None, None)
        finally:
            below.__exit__(None, None, None)
            patches.remove()
            active.recorder = self._outer
            recorder.dispatch = recorder.api = None
            recorder.release_collector()
