"""Kernels that do many layers at once, written in plain calls. These run beside them, to be counted."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    if (shared := query.shape[-3] // key.shape[-3]) > 1:
        key, value = (each.repeat_interleave(shared, -3) for each in (key, value))
    scores = query @ key.mT / query.shape[-1] ** 0.5
    if causal:
        mask = ~torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores.masked_fill(mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    return scores.softmax(-1) @ value


def _scaled_dot_product(named: dict[str, Any]) -> Tensor:
    mask = named.get("attn_mask", named.get("attn_bias"))
    return _attention(named["query"], named["key"], named["value"], mask, bool(named.get("is_causal")))


def _heads(named: dict[str, Any], inputs: list[Tensor], heads: int) -> Tensor:
    q, k, v = zip(inputs, named["qkv_weight"].chunk(3), named["qkv_bias"].chunk(3), strict=True)
    projected = F.linear(*q), F.linear(*k), F.linear(*v)  # in a loop they would be three steps of one layer
    query, key, value = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in projected)
    mask = named.get("mask")
    if mask is not None and named.get("mask_type") == 1:  # it pads the keys of each sample
        mask = mask[:, None, None]
    mixed = _attention(query, key, value, None if mask is None else mask != 0)
    return F.linear(mixed.transpose(1, 2).flatten(2), named["proj_weight"], named["proj_bias"])


def _multi_head(named: dict[str, Any]) -> Tensor:
    return _heads(named, [named[name] for name in ("query", "key", "value")], named["num_head"])


def _encoder_layer(named: dict[str, Any]) -> Tensor:
    def residual(x: Tensor, number: int, branch: Callable[[Tensor], Tensor]) -> Tensor:
        norm = x.shape[-1:], named[f"norm_weight_{number}"], named[f"norm_bias_{number}"], named["eps"]
        return (
            x + branch(F.layer_norm(x, *norm)) if named["norm_first"] else F.layer_norm(x + branch(x), *norm)
        )

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, named["ffn_weight_1"], named["ffn_bias_1"])
        hidden = F.gelu(hidden) if named["use_gelu"] else F.relu(hidden)
        return F.linear(hidden, named["ffn_weight_2"], named["ffn_bias_2"])

    attended = residual(named["src"], 1, lambda x: _heads(named, [x] * 3, named["num_heads"]))
    return residual(attended, 2, feed_forward)


def _biased(named: dict[str, Any], side: str) -> Tensor:
    gates, bias = named[f"{side}_gates"], named[f"{side}_bias"]
    return gates if bias is None else gates + bias


def _lstm_cell(named: dict[str, Any]) -> tuple[Tensor, Tensor]:
    enter, keep, new, show = (_biased(named, "hidden") + _biased(named, "input")).chunk(4, 1)
    cell = keep.sigmoid() * named["cx"] + enter.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru_cell(named: dict[str, Any]) -> Tensor:
    x, h = _biased(named, "input").chunk(3, 1), _biased(named, "hidden").chunk(3, 1)
    new = (x[2] + h[2] * (h[0] + x[0]).sigmoid()).tanh()
    return (named["hx"] - new) * (h[1] + x[1]).sigmoid() + new


_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
FUSED: dict[str, Callable[[dict[str, Any]], object]] = {
    **{f"_scaled_dot_product_{kernel}": _scaled_dot_product for kernel in _KERNELS},
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "_native_multi_head_attention": _multi_head,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
