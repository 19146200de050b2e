"""Complex numbers and Fourier transforms, against eager PyTorch."""

from functools import partial

import pytest
import torch
from torch import fft, nn, optim, randn, view_as_complex, view_as_real
from torch_support import Twins, holding, weighted

from anfora.torch import eval_step


def real(z):
    return view_as_real(z.resolve_conj()) if z.is_complex() else z


def filled(z):
    whole = torch.zeros(3, 8, dtype=torch.cfloat)
    whole[:, 1:7] = z
    whole[0].real.mul_(2)
    whole[1] *= 1j
    return whole


FUNCTIONS = {
    "rfft": lambda x, z: fft.rfft(x, norm="ortho"),
    "rfft, odd and padded": lambda x, z: fft.rfft(x, n=9, dim=0),
    "rfft2": lambda x, z: fft.rfft2(x, norm="forward"),
    "fftn of real": lambda x, z: fft.fftn(x),
    "ifft2": lambda x, z: fft.ifft2(z),
    "irfft": lambda x, z: fft.irfft(z),
    "irfft2, odd": lambda x, z: fft.irfft2(z, s=(4, 7)),
    "hfft": lambda x, z: fft.hfft(z),
    "ihfft": lambda x, z: fft.ihfft(x),
    "long": lambda x, z: fft.irfft(fft.rfft(x, n=600) * torch.arange(301).sin(), n=600),
    "long and prime": lambda x, z: fft.fft(z, n=257) / 50,
    "stft": lambda x, z: torch.stft(
        x.flatten(), 8, 2, window=torch.hann_window(8), return_complex=True
    ).abs(),
    "arithmetic": lambda x, z: (z * z.conj().flip(0) + 2j - x) / (z + 5) * 1j + x / (z - 4j) - z / 2,
    "polar": lambda x, z: torch.polar(z.abs(), z.angle() + x) + z.exp(),
    "zero has no gradient": lambda x, z: (z * 0).abs() + (z * 0).angle().sin() + z.imag,
    "matmuls": lambda x, z: torch.einsum("ij,kj->ik", z, z) + z @ x.mT.to(z.dtype),
    "shapes": lambda x, z: torch.cat([z, *z.chunk(2, 1), x], 1).mT.reshape(2, -1).sum(0),
    "writes": lambda x, z: filled(z),
    "write through a reshape": lambda x, z: [w := z * 2, w.view(-1)[3:9].mul_(1j), w][2],
    "adjoint": lambda x, z: z.mH @ z + z.H.sum() + torch.ones_like(z[0]) * torch.tensor(1 - 2j),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    def function(_, x, pairs):
        with torch.enable_grad():
            variables = [x.requires_grad_(), pairs.requires_grad_()]
            y = real(FUNCTIONS[name](x, view_as_complex(pairs)))
            return y, torch.autograd.grad(weighted(y), variables, materialize_grads=True)

    torch.manual_seed(0)
    inputs = randn(3, 6), randn(3, 6, 2)
    found = eval_step(nn.Module(), function, strict=True)(*inputs)
    torch.testing.assert_close(found, function(None, *inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "optimizer", [partial(optim.AdamW, lr=0.01), partial(optim.Adagrad, initial_accumulator_value=0.1)]
)
def test_a_fourier_layer_with_complex_weights_and_buffers(optimizer):
    def loss(m, x):
        modes = fft.rfft(x)
        mixed = torch.zeros_like(modes)
        mixed[..., :3] = torch.einsum("bik,iok->bok", modes[..., :3] * m.turns, m.mixing)
        return weighted(fft.irfft(mixed, n=x.shape[-1]).tanh())

    torch.manual_seed(0)
    model = holding({"turns": randn(3, dtype=torch.cfloat)}, mixing=randn(2, 2, 3, dtype=torch.cfloat))
    twins = Twins(model, loss, optimizer, max_grad_norm=0.5, strict=True)
    for length in (8, 9, 12):
        twins.train(randn(4, 2, length))
    assert twins.step.verify(randn(4, 2, 8)) < 1e-2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fft.fft(x),
        lambda x: fft.fft(x).log().real,
        lambda x: torch.cov(fft.fft(x).view(2, 2) * torch.tensor([1, 2j])),
        lambda x: fft.fft(x).as_strided((2, 2), (1, 1), 1) * 2,
        lambda x: [z := fft.fft(x), view_as_real(z).mul_(2)][0],
        lambda x: [z := fft.fft(x), z.conj(), z.mul_(2)][1],
    ],
)
@pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning")
def test_complex_results_and_writes(function):
    x = randn(4)
    torch.testing.assert_close(eval_step(nn.Module(), lambda _, x: function(x))(x), function(x))
