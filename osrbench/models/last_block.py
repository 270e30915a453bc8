"""A vision transformer's last block, computed for the class token only, from the cached output of the frozen blocks.

With x the tokens after the block's first layer norm without its gain g and shift s, each attention head computes

    q = (W_q (g * x_0 + s) + b_q) / sqrt(head_dim)
    a = softmax over j of (g * W_k^T q) . x_j
    o = W_v (g * sum over j of a_j x_j + s) + b_v

This is exact, because the keys' terms that are equal for all j cancel in the softmax. No weight is applied to any other
token than the class token.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear

from osrbench.errors import ConfigError

CPU_CHUNK_ELEMENTS = 1 << 18  # Token values that are converted and pooled at a time, so that they stay in the cache.


class TokenEncoder(nn.Module):
    """The frozen blocks of a timm vision transformer.

    Args:
        transformer: The model, which `check_supports_last_block` accepts. Its modules are shared and not copied.
    """

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, images: Tensor) -> Tensor:
        """Map images to shape (N, n_tokens + 1, dim): the normalized tokens, followed by the raw class token."""
        transformer = self.transformer
        tokens = transformer.blocks[:-1](transformer.norm_pre(transformer._pos_embed(transformer.patch_embed(images))))
        normalized = layer_norm(tokens, tokens.shape[-1:], eps=transformer.blocks[-1].norm1.eps)
        return torch.cat([normalized, tokens[:, :1]], 1)


class LastBlock(nn.Module):
    """Maps the output of `TokenEncoder` to the transformer's pooled features.

    Args:
        transformer: The model, which `check_supports_last_block` accepts. Its modules are shared and not copied.
    """

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.block = transformer.blocks[-1]
        self.norm = transformer.norm
        self.fc_norm = transformer.fc_norm

    def forward(self, tokens: Tensor) -> Tensor:
        """Map tokens of shape (N, n_tokens + 1, dim), in any precision, to features of shape (N, dim)."""
        block = self.block
        attention = block.attn
        gain, shift = block.norm1.weight, block.norm1.bias  # The affine part, which the cached tokens lack.
        dim = tokens.shape[2]
        query_weight, key_weight, value_weight = attention.qkv.weight.view(3, attention.num_heads, -1, dim)
        biases = gain.new_zeros(3 * dim) if attention.qkv.bias is None else attention.qkv.bias
        query_bias, _, value_bias = biases.chunk(3)

        normalized_class_token = tokens[:, 0].to(gain.dtype) * gain + shift
        queries = linear(normalized_class_token, query_weight.flatten(0, 1), query_bias) * attention.scale
        queries = queries.unflatten(1, (attention.num_heads, -1)).transpose(0, 1)  # (heads, N, head_dim)
        probes = (queries @ key_weight * gain).transpose(0, 1)  # (N, heads, dim)
        pooled = _pool_tokens(probes, tokens[:, :-1]) * gain + shift
        values = (pooled.transpose(0, 1) @ value_weight.mT).transpose(0, 1).flatten(1) + value_bias

        features = tokens[:, -1].to(gain.dtype) + block.ls1(attention.proj(values))
        features = features + block.ls2(block.mlp(block.norm2(features)))
        pooled_features: Tensor = self.fc_norm(self.norm(features))
        return pooled_features


def check_supports_last_block(transformer: Any, name: str) -> None:
    """Check that `LastBlock` computes the features of the timm model `transformer` exactly.

    Raises:
        ConfigError: If it does not. The message names the part that prevents it.
    """
    if reason := _find_unsupported_part(transformer):
        raise ConfigError(f"The budget last-block cannot train {name}, which {reason}; use `budget=finetune`.")


def _find_unsupported_part(transformer: Any) -> str | None:
    from timm.layers.attention import Attention
    from timm.models.vision_transformer import Block, VisionTransformer

    if getattr(transformer, "rope", None) is not None:
        return "has rotary positions"
    if type(transformer) is not VisionTransformer:
        return f"is a {type(transformer).__name__} and not a plain vision transformer"
    if transformer.global_pool != "token":
        return f"pools its tokens by {transformer.global_pool!r} instead of using the class token"
    block = transformer.blocks[-1]
    if type(block) is not Block or type(block.attn) is not Attention:
        return f"has blocks of the type {type(block).__name__}"
    if not isinstance(block.norm1, nn.LayerNorm) or block.norm1.bias is None:
        return f"normalizes its tokens by {type(block.norm1).__name__}"
    if not all(isinstance(getattr(block.attn, part), nn.Identity) for part in ("q_norm", "k_norm", "norm")):
        return "has a norm on its keys, queries or attention output"
    return None


def _pool_tokens(probes: Tensor, tokens: Tensor) -> Tensor:
    """Average tokens of shape (N, n_tokens, dim) by the softmax of their products with each of (N, heads, dim)."""
    if tokens.is_cpu:
        pooled: Tensor = _ChunkedAttentionPool.apply(probes, tokens)
        return pooled
    tokens = tokens.to(probes.dtype)
    return (probes @ tokens.mT).softmax(2) @ tokens


class _ChunkedAttentionPool(torch.autograd.Function):
    """The same on a CPU, where converting a whole batch of float16 tokens would take longer than the products."""

    @staticmethod
    def forward(ctx: Any, probes: Tensor, tokens: Tensor) -> Tensor:
        probes = probes.contiguous()
        weights = probes.new_empty((*probes.shape[:2], tokens.shape[1]))
        pooled = torch.empty_like(probes)
        for rows, chunk in _iter_converted_chunks(tokens, probes.dtype):
            weights[rows] = (probes[rows] @ chunk.mT).softmax(2)
            torch.bmm(weights[rows], chunk, out=pooled[rows])
        ctx.save_for_backward(weights, tokens)
        return pooled

    @staticmethod
    def backward(ctx: Any, pooled_gradient: Tensor) -> tuple[Tensor, None]:
        weights, tokens = ctx.saved_tensors
        pooled_gradient = pooled_gradient.contiguous()
        probe_gradient = torch.empty_like(pooled_gradient)
        for rows, chunk in _iter_converted_chunks(tokens, weights.dtype):
            weighted = (pooled_gradient[rows] @ chunk.mT).mul_(weights[rows])
            logit_gradient = weighted.addcmul_(weights[rows], weighted.sum(2, keepdim=True), value=-1)
            torch.bmm(logit_gradient, chunk, out=probe_gradient[rows])
        return probe_gradient, None


def _iter_converted_chunks(tokens: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yield consecutive rows of `tokens` in `dtype`, in one buffer that each chunk overwrites."""
    chunk_size = max(1, CPU_CHUNK_ELEMENTS * torch.get_num_threads() // tokens[0].numel())
    buffer = torch.empty((chunk_size, *tokens.shape[1:]), dtype=dtype)
    for start in range(0, len(tokens), chunk_size):
        chunk = tokens[start : start + chunk_size]
        yield slice(start, start + chunk_size), buffer[: len(chunk)].copy_(chunk)
