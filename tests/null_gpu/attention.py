"""CUDA's fused attention kernels in plain math.

As in the real ones, a dropout mask follows from a seed and from positions within the call's own tensors. Forward
returns the seed, and backward draws the mask again from it.
"""

import math

import torch

aten = torch.ops.aten
# For each forward kernel, which of its results holds the seed.
_SEED_SLOTS = {
    aten._scaled_dot_product_flash_attention.default: 6,
    aten._scaled_dot_product_efficient_attention.default: 2,
    aten._scaled_dot_product_cudnn_attention.default: 6,
}
KERNELS = (*_SEED_SLOTS, *(getattr(aten, f"{op.overloadpacket.__name__}_backward").default for op in _SEED_SLOTS))


def _scores(named):
    query, key = named["query"].float(), _for_each_head(named["key"], named)
    scores = query @ key.mT * _scale(named)
    if named.get("attn_bias") is not None:
        scores = scores + named["attn_bias"]
    if named.get("is_causal"):
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -math.inf)
    return scores


def _scale(named):
    return named.get("scale") or named["query"].shape[-1] ** -0.5


def _for_each_head(tensor, named):
    return tensor.float().repeat_interleave(named["query"].shape[1] // tensor.shape[1], 1)


def _kept(shape, named, seed):
    """The dropout mask, with its scale."""
    if not (chance := named.get("dropout_p")):
        return 1.0
    generator = torch.Generator().manual_seed(int(seed.view(torch.int64).flatten()[0]))
    return (torch.rand(shape, generator=generator) >= chance) / (1 - chance)


def compute(op, args, kwargs, results):
    """Fills in `results`. All tensors are on the CPU."""
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    with torch.device("cpu"):
        (_forward if op in _SEED_SLOTS else _backward)(op, named, results)


def _forward(op, named, results):
    scores, seed = _scores(named), results[_SEED_SLOTS[op]]
    if named.get("dropout_p"):
        seed.view(torch.int64).random_(1 << 31)
    logsumexp = scores.logsumexp(-1, keepdim=True).nan_to_num(neginf=0.0)
    weights = (scores - logsumexp).exp() * _kept(scores.shape, named, seed)
    results[0].copy_(weights @ _for_each_head(named["value"], named))
    if results[1] is not None and results[1].numel():
        results[1].fill_(math.inf).flatten(2)[..., : scores.shape[2]] = logsumexp.squeeze(-1)


def _backward(op, named, results):
    """From the saved result and log-sum-exp, which may be those of more keys than it is given."""
    scores, gradient = _scores(named), named.get("grad_out", named.get("grad_out_")).float()
    weights = (scores - named["logsumexp"].flatten(2)[..., : scores.shape[2], None]).exp()
    kept = _kept(scores.shape, named, named["philox_seed"])
    of_weights = gradient @ _for_each_head(named["value"], named).mT * kept
    of_scores = weights * (of_weights - (gradient * named["out"]).sum(-1, keepdim=True))

    def for_key_heads(tensor):
        return tensor.unflatten(1, (named["key"].shape[1], -1)).sum(2)

    gradients = (
        of_scores @ _for_each_head(named["key"], named) * _scale(named),
        for_key_heads(of_scores.mT @ named["query"].float() * _scale(named)),
        for_key_heads((weights * kept).mT @ gradient),
        of_scores,
    )
    for result, values in zip(results, gradients, strict=False):
        if result is not None:
            result.copy_(values)
