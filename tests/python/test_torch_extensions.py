"""C++ extensions, which reach a tensor's memory with no operator. One stays loaded, so cases run apart."""

import functools
import gc
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import dlpack

import anfora.torch

pytestmark = pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning")

SOURCE = """
#include <ATen/ops/empty_like.h>
#include <torch/csrc/utils/pybind.h>

PYBIND11_MODULE(squares, module) {
  module.def("first", [](at::Tensor x) { return x.data_ptr<float>()[0]; });
  module.def("square", [](at::Tensor x) {
    TORCH_CHECK(x.dim() == 1, "a vector");
    auto y = at::empty_like(x);
    const auto from = (const float*)x.const_data_ptr();
    for (long at = 0; at < x.numel(); at++) ((float*)y.data_ptr())[at] = from[at] * from[at];
    return y;
  });
}
"""

TRAIN = """
import contextlib, cProfile, sys, torch, anfora.torch

if sys.argv[1] != "late":
    import squares

class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        import squares
        context.save_for_backward(x)
        with contextlib.suppress(RuntimeError):
            squares.square(x[None])
        return squares.square(x)

    @staticmethod
    def backward(context, dy):
        import squares
        return 2 * squares.square(context.saved_tensors[0].sqrt()) * dy

def train(compile):
    w = torch.arange(3.0).requires_grad_()
    optimizer = torch.optim.SGD([w], 0.01)

    @compile
    def step(x):
        optimizer.zero_grad()
        Square.apply(w + x).sum().backward()
        optimizer.step()
        return sys.modules["squares"].first(w)

    return [step(torch.ones(3)) for _ in range(4)], w

with cProfile.Profile() if sys.argv[1] == "profiled" else contextlib.nullcontext():
    found = train(anfora.torch.compile)
torch.testing.assert_close(found, train(lambda step: step))
assert sys.getprofile() is None
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("extension"), Path(torch.__file__).parent
    (folder / "squares.cpp").write_text(SOURCE)
    headers = [root / "include", root / "include/torch/csrc/api/include", sysconfig.get_path("include")]
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "squares.cpp", "-o", "squares.so"]
    libraries = [f"-L{root / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"]
    subprocess.run([*command, *(f"-I{path}" for path in headers), *libraries], cwd=folder, check=True)
    return folder


@pytest.mark.needs("Linux")
@pytest.mark.parametrize("how", ["early", "late", "profiled"])
def test_an_extension_gets_real_and_current_tensors(folder, how):
    subprocess.run([sys.executable, "-c", TRAIN, how], cwd=folder, check=True)


def test_a_capsule_has_the_values():
    compiled = anfora.torch.compile(lambda x: torch.from_dlpack(dlpack.to_dlpack(x + 1)) * 2)
    assert [compiled(torch.ones(2)).tolist() for _ in range(3)] == [[4, 4]] * 3


def test_a_capsule_by_an_imported_name_has_the_latest_values(monkeypatch):
    weight = torch.zeros(2)

    @anfora.torch.compile
    def step(x):
        weight.add_(x)
        return [torch.from_dlpack(globals()["capsule"](y)).tolist() for y in (weight, x + 1)]

    monkeypatch.setitem(globals(), "capsule", dlpack.to_dlpack)
    assert [step(torch.ones(2)) for _ in range(3)] == [[[n, n], [2, 2]] for n in (1, 2, 3)]
    assert isinstance(globals()["capsule"], type(len))


def test_a_capsule_by_a_closure_has_the_latest_values():
    weight, to_dlpack = torch.zeros(2), dlpack.to_dlpack

    @anfora.torch.compile
    def step(x):
        weight.add_(x)
        return [np.from_dlpack(torch.from_dlpack(to_dlpack(y))).tolist() for y in (weight, x + 1)]

    assert [step(torch.ones(2)) for _ in range(3)] == [[[n, n], [2, 2]] for n in (1, 2, 3)]
    to_dlpack = None


def test_python_is_not_slowed_for_a_function_that_only_modules_hold():
    gc.collect()
    assert anfora.torch.compile(lambda: sys.getprofile())() is None


def test_native_code_that_is_not_seen_fails_and_does_not_crash():
    from_c = functools.partial(dlpack.to_dlpack)
    with pytest.raises(RuntimeError, match="data pointer"):
        anfora.torch.compile(lambda x: from_c(x + 1))(torch.ones(2))
    from_c = None
