"""The RoPE functions of `vllm._custom_ops`. Each is one launch, works in place and returns None."""

import torch
from torch import Tensor

from ...call import private
from ...call.description import Call, Options
from ...call.validate import shown
from ...torch_ops.router import run
from .._shared import as_float, as_integer, check_rank, check_tensors, flat_call, pairing, same_dtype, split_qkv, unpack

# Each name's usual format, and its format on MI300.
_E4M3, _E5M2 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz), (torch.float8_e5m2, torch.float8_e5m2fnuz)
_FP8 = {"fp8": _E4M3, "fp8_e4m3": _E4M3, "fp8_e5m2": _E5M2}


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """Overwrite query and key with their rotation.

    Rounding is stepwise, as in vLLM's `forward_native`, if the table has query's dtype, and single otherwise.

    Args:
        positions: `[tokens]` or `[batch, seq]`.
        query, key: Those axes, then `[heads * head_size]` or `[heads, head_size]`, of any strides.
        cos_sin_cache: `[rows, rotary_dim]`: cosines, then sines.
        rope_dim_offset: The first value of a head that rotates.
        inverse: Negates sin.
    """
    run(_describe, (head_size, is_neox, rope_dim_offset, inverse, None), (positions, query, key, cos_sin_cache, None))


def rotary_embedding_neox(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor
) -> None:
    """`rotary_embedding` with `is_neox=True`, under its first name."""
    run(_describe, (head_size, True, 0, False, None), (positions, query, key, cos_sin_cache, None))


def batched_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rot_dim: int,
    cos_sin_cache_offsets: Tensor,
) -> None:
    """`rotary_embedding` from row `positions + cos_sin_cache_offsets`. The offsets are flat, or shaped as positions."""
    tensors = (positions, query, key, cos_sin_cache, cos_sin_cache_offsets)
    run(_describe, (head_size, is_neox, 0, False, rot_dim), tensors)


def fused_qk_norm_rope(
    qkv: Tensor,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    position_ids: Tensor,
    forced_token_heads_per_warp: int = -1,
) -> None:
    """RMS-normalise and rotate the q and k heads of qkv, `[tokens, all heads * head_dim]`, with single rounding.

    The weights are `[head_dim]`, and position_ids `[tokens]`. v is untouched. `forced_token_heads_per_warp` tunes
    vLLM's kernel without changing its results, and has no effect here.
    """
    settings = (num_heads_q, num_heads_k, num_heads_v, head_dim, eps, is_neox)
    run(_describe_normed, settings, (qkv, q_weight, k_weight, cos_sin_cache, position_ids))


def concat_and_cache_mla_rope_fused(
    positions: Tensor,
    q_pe: Tensor,
    k_pe: Tensor,
    kv_c: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    slot_mapping: Tensor,
    kv_cache: Tensor,
    kv_cache_dtype: str,
    kv_cache_scale: Tensor,
) -> None:
    """Rotate q_pe and k_pe in place, rounding as `rotary_embedding` does, and write kv_c, then k_pe, to the cache.

    Args:
        q_pe, k_pe, kv_c: `[tokens, heads, rotary_dim]`, `[tokens, rotary_dim]` and `[tokens, rank]`.
        slot_mapping: `[tokens]`. A negative slot skips the store. If it is shorter, the other tokens are untouched.
        kv_cache: `[blocks, block_size, rank + rotary_dim]`. An FP8 one may have dtype uint8, and is then in the
            format that vLLM uses on this machine: fnuz on MI300.
        kv_cache_dtype: "auto" copies. "fp8", "fp8_e4m3" and "fp8_e5m2" store `x / kv_cache_scale`, saturated.
    """
    tensors = (positions, q_pe, k_pe, kv_c, cos_sin_cache, slot_mapping, kv_cache, kv_cache_scale)
    run(_describe_mla, (is_neox, kv_cache_dtype), tensors)


def _describe(
    head_size: int,
    is_neox: bool,
    start: int,
    inverse: bool,
    rot_dim: int | None,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    table: Tensor,
    offsets: Tensor | None,
) -> Call:
    cos, sin = unpack(table)
    if rot_dim is not None and rot_dim != table.shape[1]:
        raise ValueError(f"rot_dim is {shown(rot_dim)}, but cos_sin_cache has shape {list(table.shape)}")
    start = as_integer("rope_dim_offset", start)
    options = Options(
        q_start=start,
        k_start=start,
        pairing=pairing(is_neox),
        inverse=bool(inverse),
        stepwise=same_dtype(query, cos, sin),
        inplace=True,
    )
    return flat_call(Call(options, query, key, cos, sin, positions, offsets), head_size)


def _describe_normed(
    q_heads: int,
    k_heads: int,
    v_heads: int,
    head_dim: int,
    eps: float,
    is_neox: bool,
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    table: Tensor,
    positions: Tensor,
) -> Call:
    check_tensors(q_weight=q_weight, k_weight=k_weight, position_ids=positions)
    q, k, _ = split_qkv(qkv, q_heads, k_heads, v_heads, head_dim)
    cos, sin = unpack(table)
    options = Options(rotary_dim=table.shape[1], pairing=pairing(is_neox), eps=as_float("eps", eps), inplace=True)
    return Call(options, q, k, cos, sin, positions, q_weight=q_weight, k_weight=k_weight)


def _describe_mla(
    is_neox: bool,
    cache_dtype: str,
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    kv_c: Tensor,
    table: Tensor,
    slots: Tensor,
    cache: Tensor,
    scale: Tensor | None,
) -> Call:
    check_tensors(positions=positions, k_pe=k)
    check_rank("q_pe", q, 3, "[tokens, heads, rotary_dim]")
    check_rank("kv_c", kv_c, 2, "[tokens, rank]")
    check_rank("slot_mapping", slots, 1, "[tokens]")
    rank, rotary_dim = kv_c.shape[1], k.shape[-1]
    expected = f"[blocks, block_size, {rank} + {rotary_dim}]"
    check_rank("kv_cache", cache, 3, expected)
    if cache.shape[2] != rank + rotary_dim:
        raise ValueError(f"kv_cache has shape {list(cache.shape)}, expected {expected}")
    cache = _typed_cache(cache, cache_dtype).unsqueeze(2)
    if scale is not None:
        check_tensors(kv_cache_scale=scale)
    scale = scale if cache_dtype in _FP8 else None
    k, v = k.unsqueeze(1) if k.dim() == 2 else k, kv_c.unsqueeze(1)
    if slots.shape[0] < q.shape[0]:  # The others pad a CUDA graph's batch.
        positions, q, k, v = [x[: slots.shape[0]] for x in (positions, q, k, v)]
    cos, sin = unpack(table)
    options = Options(
        rotary_dim=table.shape[1], pairing=pairing(is_neox), stepwise=same_dtype(q, cos, sin), inplace=True
    )
    return Call(
        options,
        q,
        k,
        cos,
        sin,
        positions,
        v=v,
        k_cache=cache[..., rank:],
        v_cache=cache[..., :rank],
        slots=slots,
        k_scale=scale,
        v_scale=scale,
    )


def _typed_cache(cache: Tensor, name: str) -> Tensor:
    known = {"auto": (cache.dtype,), "float16": (torch.float16,), "bfloat16": (torch.bfloat16,), **_FP8}
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"kv_cache_dtype is {shown(name)}, expected one of {list(known)}")
    if name in _FP8 and cache.dtype == torch.uint8:
        return cache.view(_FP8[name][1 if _has_fnuz_card() else 0])
    if cache.dtype not in known[name]:
        raise TypeError(f"kv_cache has dtype {cache.dtype}, but kv_cache_dtype is {name!r}")
    return cache


@private.assume_constant_result
def _has_fnuz_card() -> bool:
    """Like vLLM, it asks the first card and not the cache, which may be a stand-in."""
    is_rocm = torch.version.hip is not None and torch.cuda.is_available()
    return is_rocm and "gfx94" in torch.cuda.get_device_properties(0).gcnArchName
