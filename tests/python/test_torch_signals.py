"""A signal waits for the end of a compiled call."""

import os
import signal
import threading

import pytest
import torch
from torch import nn
from torch_loops import batches, classify, net

import anfora.torch


@pytest.fixture(autouse=True)
def interruptible():
    """A shell's background job ignores Ctrl-C, and these tests would wait for it forever."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.parametrize("changes", [False, True])
def test_ctrl_c_never_tears_a_step(changes):
    model = nn.Sequential(nn.BatchNorm1d(6), net())
    optimizer, (batch,), calls = torch.optim.Adam(model.parameters()), batches(64, count=1), []
    step = anfora.torch.train_step(
        model, optimizer, lambda m, x, y: [changes and calls.append(1), classify(m, x, y)][1]
    )
    step(*batch)
    for attempt in range(20):
        timer = threading.Timer(0.002 + attempt / 7000, os.kill, [os.getpid(), signal.SIGINT])
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while True:
                step(*batch)
        timer.join()
        counts = {int(state["step"]) for state in optimizer.state.values()}
        assert counts == {int(model[0].num_batches_tracked)} and (not changes or counts == {len(calls)})
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
