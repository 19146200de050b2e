"""Runs Python code on stand-in tensors, below autograd, and follows its operators in the tree of calls.

Below autograd, operators such as `linear` and `lstm` arrive whole. Nothing is computed until a flush: at
the end of the call, or where the code needs a value or an operator that only PyTorch has.
"""

import contextlib
import gc
from collections.abc import Iterator

import torch

from anfora.torch._record import patches
from anfora.torch._record.dispatch import Dispatch
from anfora.torch._record.recorder import Recorder, active
from anfora.torch._record.tensor_api import TensorApi


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """What is still on the tape afterwards is the caller's to flush or abandon."""
    recorder.dispatch, recorder.api = Dispatch(recorder), TensorApi(recorder)
    # Garbage of this call stays young, and so can be collected quickly before a flush.
    recorder.holds_collector = gc.isenabled()
    gc.disable()
    # A cast that was made before has a history that the tape cannot see.
    torch.clear_autocast_cache()
    outer, active.recorder = active.recorder, recorder
    patches.apply()
    try:
        with torch._C._AutoDispatchBelowADInplaceOrView(), recorder.dispatch, recorder.api:
            yield
    finally:
        patches.remove()
        active.recorder = outer
        recorder.dispatch = recorder.api = None
        recorder.release_collector()
