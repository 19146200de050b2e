"""A spread of PyTorch's OpInfo samples. `python tests/python/torch_opinfo.py` runs them all."""

import pytest
from torch_opinfo import AGREES, UNDEFINED, entries, name_of, outcomes

FUNCTIONAL = """
    adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d batch_norm binary_cross_entropy
    binary_cross_entropy_with_logits conv1d conv2d conv_transpose2d cosine_similarity cross_entropy elu
    embedding embedding_bag gelu group_norm hardswish huber_loss instance_norm interpolate.bilinear
    interpolate.nearest kl_div layer_norm max_pool2d max_unpool1d nll_loss normalize pad.constant
    pad.reflect pdist pixel_shuffle prelu rms_norm scaled_dot_product_attention softplus unfold
"""
OTHERS = """
    __getitem__ addmm amax argmin as_strided atan2 baddbmm cat cdist clamp cummax cumprod cumsum
    diagonal digamma div.floor_rounding einsum erfinv flip gather grid_sampler_2d index_add index_put
    kthvalue lerp lgamma linalg.vector_norm log_softmax logsumexp masked_fill masked_scatter matmul
    max.reduction_with_dim median native_batch_norm pow prod remainder repeat roll scatter
    scatter_reduce.amax scatter_reduce.mean slice sort split std topk triu unfold var_mean where
"""
NAMES = [f"nn.functional.{name}" for name in FUNCTIONAL.split()] + OTHERS.split()
INFOS = {name_of(info): info for info in entries()}


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients_agree(name):
    results = [result for result in outcomes(INFOS[name], limit=4) if result[0] != UNDEFINED]
    assert results
    assert [(why, sample.summary()) for outcome, why, sample in results if outcome != AGREES] == []
