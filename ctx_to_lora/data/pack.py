"""The pack: the data of one forward pass in training."""

from abc import ABCMeta
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from ctx_to_lora.data.ragged import compute_offsets
from ctx_to_lora.top_k import TopKLogprobs

IGNORE = -100

_TOKEN_FIELDS = ("input_ids", "labels", "position_ids", "context_ids", "context_mask", "context_position_ids")
_DTYPES = {"cu_seqlens": np.int32, "context_cu_seqlens": np.int32, "context_mask": bool, "teacher_logprobs": np.float32}
_CU_SEQLENS_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k")
_MAX_LENGTH_KEYS = ("max_length_q", "max_length_k")


class _PackType(ABCMeta):
    """Makes `Pack(mapping)` work: torch and `Trainer` rebuild a mapping as `type(data)(converted_items)`."""

    def __call__(cls, *arguments: Any, **arrays: Any) -> Any:
        if len(arguments) != 1 or not isinstance(arguments[0], Mapping):
            return super().__call__(*arguments, **arrays)
        items = {**arguments[0], "cu_seqlens": arguments[0]["cu_seq_lens_q"]}
        items |= {name: items[name][0] for name in _TOKEN_FIELDS}
        return super().__call__(**{field.name: items.get(field.name) for field in fields(Pack)})


@dataclass(frozen=True)
class Pack(Mapping[str, Any], metaclass=_PackType):
    """Two flat streams with no padding: S sequences with T tokens in total, and K chunks with C tokens in total.

    A sequence is one QA (or one chat, or one plain text). A chunk is the chat's document header followed by part of a
    document. Documents are indexed from zero within the pack, and both streams are in that order. Without contexts
    (plain fine-tuning), C and K are zero, and `qa_document` still groups the sequences.

    A pack is also a mapping of torch tensors, so that `model(**pack)` takes transformers' padding-free path. There,
    each per-token field has a batch dimension of one, and `cu_seqlens` appears as `cu_seq_lens_q` and `cu_seq_lens_k`,
    with `max_length_q` and `max_length_k`. `use_cache` is False: with a KV cache, SDPA and eager attention would let a
    sequence attend to those before it.

    Args:
        input_ids: [T] int64. The token ids of the sequences.
        labels: [T] int64. The token id where it contributes to the loss, else `IGNORE`. Not shifted.
        position_ids: [T] int64, from zero in each sequence.
        cu_seqlens: [S + 1] int32. The sequence boundaries.
        qa_document: [S] int64. The document whose adapter each sequence uses.
        context_ids: [C] int64. The token ids of the chunks.
        context_mask: [C] bool, false on template tokens.
        context_position_ids: [C] int64, from zero in each chunk.
        context_cu_seqlens: [K + 1] int32. The chunk boundaries.
        chunk_document: [K] int64. The document of each chunk.
        teacher_ids: [N, k] int64. With `use_kl_loss`, the teacher's top k tokens for each of the N labelled tokens, in
            stream order.
        teacher_logprobs: [N, k] float32. Their log-probabilities, not renormalized.
    """

    input_ids: np.ndarray
    labels: np.ndarray
    position_ids: np.ndarray
    cu_seqlens: np.ndarray
    qa_document: np.ndarray

    context_ids: np.ndarray
    context_mask: np.ndarray
    context_position_ids: np.ndarray
    context_cu_seqlens: np.ndarray
    chunk_document: np.ndarray

    teacher_ids: np.ndarray | None = None
    teacher_logprobs: np.ndarray | None = None

    def __iter__(self) -> Iterator[str]:
        yield from (name for name, array in vars(self).items() if array is not None and name != "cu_seqlens")
        yield from (*_CU_SEQLENS_KEYS, *_MAX_LENGTH_KEYS, "use_cache")

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: str) -> Any:
        if key not in iter(self):
            raise KeyError(key)
        if key == "use_cache":
            return False
        if key in _MAX_LENGTH_KEYS:
            return int(self["cu_seq_lens_q"].diff().max())
        name = "cu_seqlens" if key in _CU_SEQLENS_KEYS else key
        tensor = _to_tensor(name, getattr(self, name))
        return tensor[None] if name in _TOKEN_FIELDS else tensor

    def to(self, device: Any, non_blocking: bool = False) -> "Pack":
        """Return the pack with torch tensors.

        Args:
            device: The device to put them on.
            non_blocking: Passed to `Tensor.to`.
        """
        return self._convert(lambda name, array: _to_tensor(name, array).to(device, non_blocking=non_blocking))

    def numpy(self) -> "Pack":
        """Return the pack with NumPy arrays, which share memory with CPU tensors."""
        return self._convert(_to_array)

    def tolist(self) -> "Pack":
        """Return the pack with Python lists."""
        return self._convert(lambda name, array: _to_array(name, array).tolist())

    def _convert(self, convert: Callable[[str, Any], Any]) -> "Pack":
        return replace(self, **{name: convert(name, array) for name, array in vars(self).items() if array is not None})


def collate_packs(packs: Sequence[Pack]) -> Pack:
    """Concatenate packs into one pack of torch tensors. Use it as a `collate_fn` or `data_collator`.

    Args:
        packs: The packs whose sequences and documents are concatenated, in order.
    """
    packs = [pack.numpy() for pack in packs]
    arrays = {name: np.concatenate([getattr(pack, name) for pack in packs]) for name in _TOKEN_FIELDS}
    for name in ("cu_seqlens", "context_cu_seqlens"):
        arrays[name] = compute_offsets(np.concatenate([np.diff(getattr(pack, name)) for pack in packs]))
    first_documents = compute_offsets([pack.qa_document.max() + 1 for pack in packs])
    for name in ("qa_document", "chunk_document"):
        arrays[name] = np.concatenate([getattr(pack, name) + first_documents[i] for i, pack in enumerate(packs)])
    teachers = [
        TopKLogprobs(pack.teacher_ids, pack.teacher_logprobs)
        for pack in packs
        if pack.teacher_ids is not None and pack.teacher_logprobs is not None
    ]
    if teachers:
        teacher = TopKLogprobs.concatenate(teachers)
        arrays |= {"teacher_ids": teacher.ids, "teacher_logprobs": teacher.logprobs}
    return Pack(**arrays).to("cpu")


def _to_array(name: str, values: Any) -> np.ndarray:
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values, _DTYPES.get(name, np.int64))


def _to_tensor(name: str, values: Any) -> Any:
    import torch  # imported lazily, so that `packing-stats` runs without it

    return values if torch.is_tensor(values) else torch.from_numpy(_to_array(name, values))
