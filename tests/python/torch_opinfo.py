"""Runs PyTorch's own OpInfo samples through Anfora, and compares values and gradients with eager.

python tests/python/torch_opinfo.py [--samples N] [--dtype NAME] [--zeros N] [--part I/N] [--helped]
    [--autocast N] [--device cuda] [OPERATOR ...]
"""

import argparse
import collections
import contextlib
import logging
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import anfora
import anfora.torch

RTOL, ATOL = 1e-3, 1e-4
HALVES = (torch.float16, torch.bfloat16)
AGREES, REFUSED, FAILS, WRONG, UNDEFINED = (
    "agrees",
    "refused",
    "raises another error",
    "WRONG",
    "not comparable",
)

# Their elements are whatever the memory held.
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# They may put equal elements in any order, and half floats are often equal.
UNSTABLE = {"sort", "msort", "argsort", "topk"}


def name_of(info):
    return info.name + (f".{info.variant_test_name}" if info.variant_test_name else "")


def values_and_gradients(info, sample, autocast, device):
    """A function of the sample's tensors, and those tensors. With `autocast`, that many are in bf16."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def run(_, *tensors):
        items, variables = list(leaves), []
        with torch.enable_grad():
            for at, tensor in zip(places, tensors, strict=True):
                items[at] = tensor
                if leaves[at].requires_grad:
                    variables.append(tensor.requires_grad_())
            first, args, kwargs = pytree.tree_unflatten(items, structure)
            with torch.autocast(device, torch.bfloat16, enabled=autocast is not None):
                results = pytree.tree_leaves(info.op(first, *args, **kwargs))
            results = [y for y in results if isinstance(y, torch.Tensor | int | float)]
            outputs = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
            if not (outputs and variables):
                return results, []
            ramps = [torch.arange(y.numel(), device=y.device).reshape(y.shape) for y in outputs]
            seeds = [(ramp.cos() + 0.25).to(y.dtype) for ramp, y in zip(ramps, outputs, strict=True)]
            return results, torch.autograd.grad(outputs, variables, seeds, materialize_grads=True)

    halves = [at for at in places if leaves[at].dtype == torch.float32][: autocast or 0]
    return run, lambda: [
        leaves[at].detach().to(torch.bfloat16 if at in halves else leaves[at].dtype, copy=True)
        for at in places
    ]


def difference(found, expected):
    if not (found[1] and expected[1]):
        # One side finds that no gradient flows, and the other must then find zeros.
        sides = [[torch.zeros_like(x) for x in found[1] or expected[1]]] * 2
        found, expected = (found[0], found[1] or sides[0]), (expected[0], expected[1] or sides[1])
    for what, ours, theirs in zip(("value", "gradient"), found, expected, strict=True):
        try:
            torch.testing.assert_close(ours, theirs, rtol=RTOL, atol=ATOL, equal_nan=True)
        except AssertionError as error:
            return f"{what}: {error}"
    return None


def check(info, sample, strict, autocast, device):
    """The outcome, and what there is to say about it."""
    try:
        run, tensors = values_and_gradients(info, sample, autocast, device)
        torch.manual_seed(0)
        expected = run(None, *tensors())
    except Exception:
        return UNDEFINED, "eager raises"
    try:
        step = anfora.torch.eval_step(torch.nn.Module(), run, strict=strict)
        torch.manual_seed(0)
        found = step(*tensors())
    except anfora.Error as error:
        return REFUSED, str(error)
    except Exception as error:
        return FAILS, f"{type(error).__name__}: {error}"
    if (complaint := difference(found, expected)) is None:
        return AGREES, ""
    if step._cache.is_keyed or info.name in UNINITIALISED:
        return UNDEFINED, "random"
    if (
        info.name in UNSTABLE
        and tensors()[0].unique().numel() < sample.input.numel()
        and tensors()[0].dtype in HALVES
    ):
        return UNDEFINED, "ties"
    # Where a result is all rounding, as the gradient of a norm over one element is, f64 decides.
    with contextlib.suppress(Exception):
        exact = run(None, *(x.double() if x.is_floating_point() else x for x in tensors()))
        has_halves = autocast is not None or any(x.dtype in HALVES for x in tensors())
        if has_halves and is_as_accurate(found, expected, exact, autocast=autocast is not None):
            return AGREES, ""
        if not has_halves and difference(found, pytree.tree_map_only(torch.Tensor, in_single, exact)) is None:
            return AGREES, ""
    return WRONG, complaint


def is_as_accurate(*results, autocast):
    """Whether our largest error in each half float is within twice eager's, and two roundings.

    Under autocast those are of bf16, whatever the result's type.
    """
    for ours, theirs, exact in zip(*map(pytree.tree_leaves, results), strict=True):
        if not (isinstance(ours, torch.Tensor) and ours.is_floating_point() and ours.numel()):
            torch.testing.assert_close(ours, theirs)
            continue
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return False
        # Elsewhere ours is right, or the same as eager's.
        is_open = ~(ours.isclose(theirs, 0, 0, True) | ours.isclose(exact.to(ours.dtype), 0, 0, True))
        eagers, scale = (x.nan_to_num(0, 0, 0).abs().max() for x in (theirs - exact, exact))
        allowed = 2 * eagers + torch.finfo(torch.bfloat16 if autocast else ours.dtype).eps * scale
        if not ((ours - exact).abs()[is_open] <= allowed).all():
            return False
    return True


def in_single(x):
    return x.float() if x.dtype == torch.float64 else x


def with_zeros(sample, every):
    """Zeros are common after a ReLU and in padding, and the derivative of a formula often fails there."""

    def zeroed(x):
        if not (isinstance(x, torch.Tensor) and x.requires_grad and x.layout == torch.strided):
            return x
        is_zero = torch.arange(x.numel(), device=x.device).reshape(x.shape) % every == 0
        return x.detach().masked_fill(is_zero, 0).requires_grad_()

    return sample.transform(zeroed)


def outcomes(info, limit=None, dtype=torch.float32, strict=True, zeros=None, autocast=None, device="cpu"):
    torch.manual_seed(0)
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    samples = list(info.sample_inputs(device, dtype, requires_grad=has_gradient))
    if limit and len(samples) > limit:
        samples = [samples[at * (len(samples) - 1) // max(limit - 1, 1)] for at in range(limit)]
    samples = [with_zeros(sample, zeros) for sample in samples] if zeros else samples
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("ignore")
        return [(*check(info, sample, strict, autocast, device), sample) for sample in samples]


def entries(names=(), dtype=torch.float32, device="cpu"):
    chosen = [info for info in op_db if not names or info.name in names or name_of(info) in names]
    return [info for info in chosen if dtype in info.supported_dtypes(device)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operators", nargs="*")
    parser.add_argument("--samples", type=int, help="at most this many of each operator's, evenly spread")
    parser.add_argument("--dtype", default=torch.float32, type=lambda name: getattr(torch, name))
    parser.add_argument("--zeros", type=int, help="make every Nth element of each variable zero")
    parser.add_argument("--autocast", type=int, help="run under autocast, with the first N tensors in bf16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--part", default="1/1", help="every Nth operator, from the Ith")
    parser.add_argument("--verbose", action="store_true", help="show refusals too")
    parser.add_argument("--helped", action="store_true", help="let PyTorch run what Anfora lacks")
    args = parser.parse_args()
    logging.disable()
    samples, operators = collections.Counter(), collections.Counter()
    first, stride = map(int, args.part.split("/"))
    for info in entries(args.operators, args.dtype, args.device)[first - 1 :: stride]:
        options = args.samples, args.dtype, not args.helped, args.zeros, args.autocast, args.device
        results = outcomes(info, *options)
        counts = collections.Counter(outcome for outcome, *_ in results)
        samples.update(counts)
        operators["agree in every sample" if set(counts) - {UNDEFINED} == {AGREES} else "do not"] += 1
        for shown in (WRONG, FAILS, REFUSED)[: 3 if args.verbose else 2]:
            for _, why, sample in [result for result in results if result[0] == shown][:1]:
                summary = " ".join(f"{why[-260:]} | {sample.summary() if shown == WRONG else ''}".split())
                print(
                    f"{name_of(info)}: {shown} in {counts[shown]} of {len(results)}: {summary[:520]}",
                    flush=True,
                )
    print(f"PyTorch {torch.__version__}: operators {dict(operators)}; samples {dict(samples)}")
    sys.exit(bool(samples[WRONG]))


if __name__ == "__main__":
    main()
