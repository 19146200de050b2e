"""A spread of PyTorch's OpInfo samples. `python tests/python/torch_opinfo.py` runs them all."""

from itertools import cycle

import pytest
import torch
from torch import randn
from torch_opinfo import AGREES, HALVES, UNDEFINED, entries, name_of, outcomes

from anfora import _native
from anfora.torch import PerformanceWarning, compile, eval_step
from anfora.torch._tape.operators import aten

FUNCTIONAL = """
    adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d batch_norm binary_cross_entropy
    binary_cross_entropy_with_logits conv1d conv2d conv_transpose2d cosine_similarity cross_entropy elu
    embedding embedding_bag gelu group_norm hardswish huber_loss instance_norm interpolate.bilinear
    interpolate.nearest kl_div layer_norm max_pool2d max_unpool1d nll_loss normalize pad.constant
    pad.reflect pdist pixel_shuffle prelu rms_norm scaled_dot_product_attention softplus unfold ctc_loss
    gaussian_nll_loss pad.replicate pad.replicate_negative
"""
OTHERS = """
    __getitem__ addmm amax argmin as_strided atan2 baddbmm cat cdist clamp cummax cumprod cumsum
    diagonal digamma div.floor_rounding einsum erfinv flip gather grid_sampler_2d index_add index_put
    kthvalue lerp lgamma linalg.vector_norm log_softmax logsumexp masked_fill masked_scatter matmul
    max.reduction_with_dim median native_batch_norm pow prod remainder repeat roll scatter
    scatter_reduce.amax scatter_reduce.mean slice sort split std topk triu unfold var_mean where
    grid_sampler_3d linalg.cholesky linalg.slogdet linalg.solve linalg.solve_triangular nonzero_static
"""
NAMES = [f"nn.functional.{name}" for name in FUNCTIONAL.split()] + OTHERS.split()
INFOS = {name_of(info): info for info in entries()}
# The two types take turns.
HALF_CASES = [(name, t) for name, t in zip(NAMES, cycle(HALVES)) if t in INFOS[name].supported_dtypes("cpu")]


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients_agree(name):
    results = [result for result in outcomes(INFOS[name], limit=4) if result[0] != UNDEFINED]
    assert results
    assert [(why, sample.summary()) for outcome, why, sample in results if outcome != AGREES] == []


AT_ZEROS = """
    clamp clamp_min clamp_max div.floor_rounding div.trunc_rounding fmax fmin lgamma logit polar sinc
    special.entr special.xlog1py xlogy
"""


@pytest.mark.parametrize("name", AT_ZEROS.split())
def test_gradients_agree_at_zeros(name):
    results = outcomes(INFOS[name], limit=4, zeros=2)
    assert [(why, sample.summary()) for outcome, why, sample in results if outcome != AGREES] == []


@pytest.mark.parametrize(("name", "dtype"), HALF_CASES)
def test_half_floats_are_as_accurate_as_eagers(name, dtype):
    results = outcomes(INFOS[name], 2, dtype)
    assert [
        (why, sample.summary()) for outcome, why, sample in results if outcome not in (AGREES, UNDEFINED)
    ] == []


UNDER_AUTOCAST = """
    _batch_norm_with_update native_batch_norm native_group_norm native_layer_norm normal einsum cdist
    nn.functional.nll_loss nn.functional.cross_entropy nn.functional.prelu nn.functional.interpolate.bilinear
"""


@pytest.mark.parametrize("halves", [0, 1, 9])
@pytest.mark.parametrize("name", UNDER_AUTOCAST.split())
def test_autocast_gives_eagers_types(name, halves):
    results = outcomes(INFOS[name], 3, autocast=halves)
    assert [
        (why, sample.summary()) for outcome, why, sample in results if outcome not in (AGREES, UNDEFINED)
    ] == []


@pytest.mark.parametrize("name", ["scatter_reduce.amax", "scatter_reduce.amin", "tril", "triu"])
def test_booleans_agree(name):
    assert {outcome for outcome, *_ in outcomes(INFOS[name], 3, torch.bool)} == {AGREES}


def agree(function, *inputs, **tolerance):
    found = eval_step(torch.nn.Module(), lambda _, *inputs: function(*inputs))(*inputs)
    torch.testing.assert_close(found, function(*inputs), equal_nan=True, **tolerance)


@pytest.mark.parametrize("function", [torch.asin, torch.acos, torch.asinh, torch.acosh, torch.erfinv])
def test_slopes_at_the_ends_of_a_domain_and_curvatures_inside(function):
    def derivatives(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            [slope] = torch.autograd.grad(function(x).sum(), x, create_graph=True)
            return slope.detach(), torch.autograd.grad(slope.sum(), x)[0][:3]

    agree(derivatives, torch.tensor([0.3, -0.8, 1.5, 1, -1, torch.inf]), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("bounds", [(0, 1), (0, None), (None, 1), (1, 1), (1, 0)])
@pytest.mark.parametrize("are_tensors", [False, True])
def test_the_gradient_of_clamp_at_its_bounds(bounds, are_tensors):
    def gradients(x):
        with torch.enable_grad():
            x, *own = [b if b is None else (x * 0 + b).requires_grad_() for b in (x, *bounds)]
            y = x.clamp(*own if are_tensors else bounds)
            variables = [v for v in [x, *own] if v is not None]
            return y.detach(), torch.autograd.grad(y.sum(), variables, materialize_grads=True)

    agree(gradients, torch.tensor([-1, 0, 0.5, 1, 2]))


@pytest.mark.parametrize("margin", [None, 0.0, 0.25, 0.75])
def test_logit_at_and_beyond_its_ends(margin):
    def gradient(x):
        with torch.enable_grad():
            y = (x := x.detach().requires_grad_()).logit(margin)
            return y.detach(), torch.autograd.grad(y.sum(), x)

    agree(gradient, torch.tensor([-1, 0, 0.1, 0.25, 0.5, 0.75, 1, 2]))


def with_ties(*shape, dtype=torch.float32):
    """Few distinct values, among them the extremes of the type."""
    torch.manual_seed(0)
    if dtype.is_floating_point:
        special = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0], dtype=dtype)
    else:
        special = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
    values = torch.cat([special, torch.arange(-40, 40).to(dtype)])
    return values[torch.randint(len(values), shape)]


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 50_001), torch.float32),
        ((9, 65), torch.float32),
        ((3, 1024), torch.int64),
        ((2, 300), torch.float64),
    ],
)
def test_long_sorts_are_stable_and_count_nan_as_largest(shape, dtype, descending):
    x = with_ties(*shape, dtype=dtype)
    if dtype.is_floating_point:
        x[0, 8:48] = torch.nan
    counts = [1, 3, shape[1] // 17, shape[1] // 2]

    def orders(_, x):
        firsts = [x.topk(count, largest=descending)[1] for count in counts]
        return [*firsts, x.T.argsort(dim=0, stable=True, descending=descending).T]

    expected = x.argsort(stable=True, descending=descending)
    for found in eval_step(torch.nn.Module(), orders)(x):
        assert torch.equal(found, expected[:, : found.shape[1]])


def test_a_sort_follows_a_length_that_varies():
    step = eval_step(torch.nn.Module(), lambda _, x: (x.sort()[0], x.topk(2)[0], x.median(0)[0]))
    for length in (5, 70, 900, 6):
        x = randn(length)
        torch.testing.assert_close(step(x), (x.sort()[0], x.topk(2)[0], x.median(0)[0]))
    assert step.captures == 2


@pytest.mark.parametrize("right", [False, True])
def test_a_long_search(right):
    boundaries, values = torch.randint(90, (2, 300)).sort()[0], torch.randint(-3, 93, (2, 50))
    agree(lambda b, v: torch.searchsorted(b, v, right=right), boundaries, values)
    agree(lambda b, v: torch.bucketize(v, b[0], right=right), boundaries, values)


def test_a_diagonal_of_any_length_is_compiled():
    def without_diagonal(x):
        y = (x @ x.T).fill_diagonal_(-1) * (1 - torch.eye(300)) + torch.eye(300, 1)
        return torch.autograd.grad(y.square().sum(), x)

    x = randn(300, 2, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(compile(without_diagonal, strict=True)(x), without_diagonal(x))


@pytest.mark.parametrize("solve", [torch.linalg.solve, lambda a, b: torch.cholesky_solve(b, a)])
def test_a_large_system_is_left_to_pytorch(solve):
    a, b = torch.eye(129) + randn(129, 129) / 99, randn(129, 2)
    with pytest.warns(PerformanceWarning, match="more than 128 rows"):
        agree(solve, a, b)


def test_the_multilabel_margin_loss_of_one_example_is_a_scalar():
    loss = torch.nn.MultiLabelMarginLoss(reduction="none")
    agree(loss, randn(4), torch.tensor([3, 0, -1, 1]))


def test_hann_windows():
    agree(
        lambda x: [x * torch.hann_window(n, periodic) for n in (0, 1, 7) for periodic in (False, True)],
        randn(1),
    )


def test_repeats_that_are_data():
    agree(lambda x, repeats: x.repeat_interleave(repeats, 0), randn(4, 2), torch.tensor([2, 0, 1, 3]))


def convolution_gradients(x, weight, transposed, mask):
    settings = [2, 1], [1, 0], [1, 2], transposed, [0, 0], 2
    dy = aten.convolution(x, weight, None, *settings).sin()
    gradients = aten.convolution_backward(dy, x, weight, [dy.shape[1]], *settings, mask)
    return [gradient for gradient, is_wanted in zip(gradients, mask, strict=True) if is_wanted]


def pooling_gradients(x):
    largest, positions = aten.max_pool2d_with_indices(x, [3, 2], [2, 1], [1, 0])
    mean = [3, 2], [2, 2], [1, 1], True, False, None
    return (
        aten.max_pool2d_with_indices_backward(largest, x, [3, 2], [2, 1], [1, 0], [1, 1], False, positions),
        aten.avg_pool2d_backward(aten.avg_pool2d(x, *mean), x, *mean),
        aten._adaptive_avg_pool2d_backward(x[..., :3, :4].contiguous(), x),
    )


def test_backward_operators():
    x, weight = randn(2, 4, 7, 6), randn(4, 2, 3, 2)
    for case in [(False, [True] * 3), (False, [False, True, False]), (True, [True, False, True])]:
        agree(convolution_gradients, x, weight, *case, rtol=1e-4, atol=1e-4)
    agree(pooling_gradients, x)
    agree(pooling_gradients, x[0])


def test_the_core_aten_set_is_covered():
    from torch._decomp import decomposition_table

    from anfora.torch._tape.decompositions import DECOMPOSITIONS

    packets = (name[6:].split(".") for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::")
    overloads = [getattr(getattr(aten, name), rest[0] if rest else "default") for name, *rest in packets]
    core = [overload for overload in overloads if torch.Tag.core in overload.tags]
    assert len(core) > 180
    missing = {
        overload.overloadpacket.__name__
        for overload in core
        if not _native.supports_aten(overload.__name__, False)
        and not (overload in decomposition_table or overload in DECOMPOSITIONS or overload._can_decompose())
    }
    # The recorder has code of its own for these, and tests of their own call them.
    assert missing <= {"resize_", "nonzero", "_local_scalar_dense", "_fft_r2c", "_fft_c2r", "_fft_c2c"}
