"""Naive attention behind the `flash_attn_varlen_func` of flash-attn 2, 3 and 4, whose signatures and results differ."""

import sys
import types

import torch


def compute_naive_attention(q, k, v, scale, softcap, window):
    """[T, heads, D] each. The last query is aligned with the last key, and attends to at most `window` keys."""
    dtype = q.dtype
    q, k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    masked = (distance < 0) | (distance >= (window or len(k)))
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(masked, -torch.inf).softmax(-1), v).to(dtype)


def run_version_2_or_3(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    *,
    softmax_scale,
    causal,
    window_size=(-1, -1),
    softcap=0.0,
):
    """Offsets are int32, the window's bounds are inclusive, and a soft cap of 0 means none."""
    for offsets, max_length, x in ((cu_seqlens_q, max_seqlen_q, q), (cu_seqlens_k, max_seqlen_k, k)):
        assert (offsets.dtype, type(max_length), x.dim(), x.stride(-1)) == (torch.int32, int, 3, 1)
        assert (offsets[0], offsets[-1], offsets.diff().max()) == (0, len(x), max_length)
    assert causal and isinstance(softcap, float) and window_size[1] in (-1, 0)
    window = None if window_size[0] == -1 else window_size[0] + 1
    query_lengths = cu_seqlens_q.diff().tolist()
    key_lengths = cu_seqlens_k.diff().tolist()
    sequences = zip(q.split(query_lengths), k.split(key_lengths), v.split(key_lengths), strict=True)
    return torch.cat([compute_naive_attention(*sequence, softmax_scale, softcap, window) for sequence in sequences])


def run_version_4(q, k, v, qv=None, *, window_size=(None, None), **arguments):
    """Its fourth parameter is not `cu_seqlens_q`, None means no window, and it returns `(output, logsumexp)`."""
    assert qv is None and -1 not in window_size
    window_size = tuple(-1 if bound is None else bound for bound in window_size)
    return run_version_2_or_3(q, k, v, window_size=window_size, **arguments), None


PACKAGES = {
    2: ("flash_attn", "flash_attn", run_version_2_or_3),
    3: ("flash_attn_3", "flash_attn_interface", run_version_2_or_3),
    4: ("flash_attn_4", "flash_attn.cute", run_version_4),
}


def install_flash_attn(monkeypatch, site_directory, versions):
    """Give each of `versions` its module, and its distribution metadata in `site_directory`."""
    for version in versions:
        distribution_name, module_name, function = PACKAGES[version]
        metadata_path = site_directory / f"{distribution_name}-{version}.0.dist-info" / "METADATA"
        metadata_path.parent.mkdir()
        metadata_path.write_text(f"Name: {distribution_name}\nVersion: {version}.0\n")
        monkeypatch.setitem(sys.modules, module_name, types.SimpleNamespace(flash_attn_varlen_func=function))
    monkeypatch.syspath_prepend(site_directory)
