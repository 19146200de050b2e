"""What the step needs of a library that connects processes, and the adapter for MPI."""

import math
import threading
import time
from collections import deque
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike

from anfora._native import Error

TIMEOUT = 600.0
# A smaller vector needs no thread to move it along.
_LARGE_BYTES = 64 << 10
_POLL_SECONDS = 2e-4
# How long a rank polls without a pause, before it takes the others to be busy.
_EAGER_SECONDS = 0.02
# Requests that were given up. MPI may still write to their arrays.
_UNFINISHED: list[object] = []

CollectiveKind = Literal["all-reduce", "reduce-scatter", "all-gather", "broadcast"]


class Collective(Protocol):
    """Python's side of the Rust trait. A vector is changed in place, and borrowed until the wait ends."""

    rank: int
    ranks: int

    def start(self, kind: CollectiveKind, vector: ArrayLike) -> None: ...

    def wait(self) -> None: ...


class Mpi:
    """Most MPI libraries move data only inside their calls, so a thread polls while the step computes."""

    def __init__(self, comm: Any, timeout: float) -> None:
        if not hasattr(comm, "Iallreduce") or not comm or comm.Is_inter():
            raise Error(f"`comm` must be an mpi4py intracommunicator, but is {comm!r}")
        if not isinstance(timeout, int | float) or math.isnan(timeout) or timeout <= 0:
            raise Error(f"`timeout` must be a number of seconds above 0, but is {timeout!r}")
        from mpi4py import MPI

        self.rank: int = comm.Get_rank()
        self.ranks: int = comm.Get_size()
        self._comm, self.timeout, self._in_place = comm, timeout, MPI.IN_PLACE
        self._may_poll = MPI.Query_thread() >= MPI.THREAD_SERIALIZED
        # Each request with its array and a reduce-scatter's result, which must outlive it.
        self._away: deque[tuple[Any, Any, Any]] = deque()
        self._lock = threading.Lock()
        self._poller: threading.Thread | None = None
        self._is_awaited = threading.Event()

    def start(self, kind: CollectiveKind, vector: ArrayLike) -> None:
        array, share = np.asarray(vector), None
        with self._lock:
            if kind == "broadcast":
                request = self._comm.Ibcast(array)
            elif kind == "reduce-scatter":
                share = np.empty_like(array, shape=len(array) // self.ranks)
                request = self._comm.Ireduce_scatter_block(array, share)
            else:
                start = self._comm.Iallreduce if kind == "all-reduce" else self._comm.Iallgather
                request = start(self._in_place, array)
            self._away.append((request, array, share))
        if self._may_poll and self._poller is None and array.nbytes >= _LARGE_BYTES:
            self._is_awaited.clear()
            self._poller = threading.Thread(target=self._poll, name="anfora-mpi", daemon=True)
            self._poller.start()

    def _poll(self) -> None:
        while not self._is_awaited.wait(_POLL_SECONDS):
            with self._lock:
                all(request.Test() for request, *_ in self._away)

    def wait(self) -> None:
        try:
            self._await(self._away[0][0])
        except BaseException:
            from mpi4py.run import set_abort_status

            # MPI cannot cancel a collective, and would wait for it forever when the process ends.
            _UNFINISHED.append(self._away)
            set_abort_status(1)
            raise
        _, array, share = self._away.popleft()
        if share is not None:
            array.reshape(self.ranks, len(share))[self.rank] = share

    def _await(self, request: Any) -> None:
        if self._poller is not None:
            self._is_awaited.set()
            self._poller.join()
            self._poller = None
        start = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited > self.timeout:
                raise Error(f"some rank has not answered in {self.timeout:g} s")
            time.sleep(_POLL_SECONDS if waited > _EAGER_SECONDS else 0)
