"""A decode step whose tensors have fixed shapes and addresses, so that it compiles once and replays as a CUDA graph.

Each sequence has a row of the buffers, with its own keys, values and LoRA factors. The row count and the capacity are
powers of two, so a few decoders serve all small batches. A pool keeps them between batches.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from ctx_to_lora.engine.kv_cache import PrefillResult
from ctx_to_lora.engine.model_runner import ModelRunner
from ctx_to_lora.model.attention import Attention, KernelSpec, LayerAttention, Settings, attend_dense, to_bias
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.lora import Lora, Loras, Routing

log = logging.getLogger(__name__)

MAX_ROWS = 32
MIN_CAPACITY = 256  # tokens in a row
MAX_RELATIVE_ERROR = 0.01  # a replay runs the eager step's kernels, so only their order of summation can differ

Step = Callable[[], Tensor]


class DecoderShape(NamedTuple):
    row_count: int
    capacity: int
    factor_shapes: tuple[tuple[str, tuple[int, ...], tuple[int, ...]], ...]  # each module's name, A and B

    @classmethod
    def from_batch(cls, lengths: Sequence[int], loras: Loras) -> "DecoderShape":
        """The smallest shape for sequences that have `lengths` cached tokens, and for their stacked `loras`."""
        row_count = 1 << (len(lengths) - 1).bit_length()

        def get_factor_shape(factor: Tensor) -> tuple[int, ...]:
            return (1 if len(factor) == 1 else row_count, *factor.shape[1:])

        factor_shapes = tuple((name, get_factor_shape(a), get_factor_shape(b)) for name, (a, b) in loras.items())
        return cls(row_count, max(MIN_CAPACITY, 1 << max(lengths).bit_length()), factor_shapes)

    def compute_bytes(self, base: Base) -> int:
        spec = base.kernel_spec
        cache_size = 2 * base.depth * spec.kv_head_count * self.row_count * self.capacity * spec.head_dim
        return (cache_size + sum(prod(a) + prod(b) for _, a, b in self.factor_shapes)) * base.dtype.itemsize


class StaticDecoder:
    """Call `load_sequences`, then `compute_logits` for each step until `is_full`, then `export_sequences`."""

    def __init__(self, runner: ModelRunner, shape: DecoderShape) -> None:
        base = runner.base
        spec = base.kernel_spec
        create_buffer = partial(torch.zeros, dtype=base.dtype, device=base.device)
        cache_shape = (spec.kv_head_count, shape.row_count * shape.capacity, spec.head_dim)
        self.shape = shape
        self.replay_step: Step | None = None  # replaces `run_step`
        self._runner = runner
        self._inputs = torch.zeros(2, shape.row_count, dtype=torch.long, device=base.device)  # ids and positions
        self._tensors = [create_buffer(cache_shape) for _ in range(2 * base.depth)]
        self._loras = {name: Lora(create_buffer(a), create_buffer(b)) for name, a, b in shape.factor_shapes}
        self._rows = np.zeros(0, np.int64)  # of each sequence
        self._lengths = np.zeros(0, np.int64)  # the number of cached tokens of each sequence

    @property
    def nbytes(self) -> int:
        """The size of the keys and values."""
        return sum(tensor.nbytes for tensor in self._tensors)

    @property
    def is_full(self) -> bool:
        return bool(self._lengths.max() == self.shape.capacity)

    def load_sequences(self, cached: PrefillResult, loras: Loras, documents: Sequence[int]) -> None:
        """Copy in the keys and values of some sequences. Sequence s gets the LoRAs of `documents[s]`."""
        base = self._runner.base
        self._rows = np.arange(len(documents))
        self._lengths = np.array([len(slots) for slots in cached.slots])
        sources = np.zeros(self.shape[:2], np.int64)  # unused slots repeat slot 0, and so stay finite
        for row, slots in enumerate(cached.slots):
            sources[row, : len(slots)] = slots
        source_slots = base.to_tensor(sources.ravel())
        for buffer, tensor in zip(self._tensors, cached.tensors, strict=True):
            torch.index_select(tensor, 1, source_slots, out=buffer)
        row_documents = base.to_tensor(np.resize(documents, self.shape.row_count))
        for name, lora in loras.items():
            for buffer, factor in zip(self._loras[name], lora, strict=True):
                buffer.copy_(factor if len(factor) == 1 else factor[row_documents])

    def export_sequences(self) -> PrefillResult:
        """Return a copy of the keys and values."""
        starts = self._rows * self.shape.capacity
        slots = [start + np.arange(length) for start, length in zip(starts, self._lengths, strict=True)]
        return PrefillResult([tensor.clone() for tensor in self._tensors], slots)

    def keep_sequences(self, indices: Sequence[int]) -> None:
        self._rows = self._rows[list(indices)]
        self._lengths = self._lengths[list(indices)]

    def write_inputs(self, ids: np.ndarray) -> None:
        """Set each sequence's next token. An unused row decodes token 0 at position 0."""
        inputs = np.zeros(self._inputs.shape, np.int64)
        inputs[:, self._rows] = ids, self._lengths
        self._inputs.copy_(torch.from_numpy(inputs))

    def compute_logits(self, ids: np.ndarray) -> Tensor:
        """Append `ids`, one for each sequence, and return their logits [sequences, vocabulary]."""
        self.write_inputs(ids)
        rows = self._runner.base.to_tensor(self._rows)
        self._lengths = self._lengths + 1
        return (self.replay_step or self.run_step)()[rows]  # a copy: the next replay overwrites its output

    def run_step(self) -> Tensor:
        """Return the logits of all rows. It reads only the buffers, and repeating it changes nothing."""
        ids, positions = self._inputs
        attention = _RowAttention(self._tensors, positions, self.shape.capacity)
        routing = Routing(self._loras, [1] * self.shape.row_count)
        return self._runner.compute_logits(self._runner.compute_hidden(ids, attention, routing))


class StaticDecoderPool:
    """Thread-safe. It lends decoders whose step is captured, and lends none after a capture has failed or differed."""

    def __init__(self, runner: ModelRunner, capture_step: Callable[[Step], Step], max_bytes: int) -> None:
        """
        Args:
            runner: The model.
            capture_step: Records a step, and returns a function that replays it.
            max_bytes: The limit on the buffers of all idle decoders. One decoder may have half of it.
        """
        self.is_enabled = True
        self._runner = runner
        self._capture_step = capture_step
        self._idle: LRUCache[DecoderShape, StaticDecoder] = LRUCache(
            max_bytes, lambda decoder: decoder.shape.compute_bytes(runner.base)
        )
        self._lock = Lock()

    def acquire_decoder(
        self, ids: np.ndarray, cached: PrefillResult, loras: Loras, documents: Sequence[int]
    ) -> StaticDecoder | None:
        """Return a decoder after its `load_sequences`. A new one is verified on `ids`, the next step's tokens."""
        shape = DecoderShape.from_batch([len(slots) for slots in cached.slots], loras)
        with self._lock:
            if decoder := self._idle.pop(shape, None):
                decoder.load_sequences(cached, loras, documents)
                return decoder
            try:
                decoder = StaticDecoder(self._runner, shape)
                # The buffers are still zero, so a value that the capture wrongly keeps makes the replay differ.
                decoder.replay_step = self._capture_step(decoder.run_step)
                decoder.load_sequences(cached, loras, documents)
                decoder.write_inputs(ids)
                actual = decoder.replay_step()
                expected = decoder.run_step()
                error = float((actual - expected).norm() / expected.norm())
                if error <= MAX_RELATIVE_ERROR:
                    return decoder
                failure = f"differs from the eager step (relative error {error:.2f})"
            except Exception as exception:  # allocation, compilation and capture errors have no common type
                summary = str(exception).strip().partition("\n")[0]
                failure = f"failed ({type(exception).__name__}: {summary})"
            log.warning("The CUDA graph of the decode step %s. Falling back to eager decoding.", failure)
            self.is_enabled = False
            self._idle.clear()
            return None

    def release_decoder(self, decoder: StaticDecoder) -> None:
        with self._lock:
            self._idle[decoder.shape] = decoder

    def accepts_batch(self, lengths: Sequence[int], loras: Loras) -> bool:
        """Whether `acquire_decoder` may be called for sequences that have `lengths` cached tokens."""
        return (
            self.is_enabled
            and len(lengths) <= MAX_ROWS
            and 2 * DecoderShape.from_batch(lengths, loras).compute_bytes(self._runner.base) <= self._idle.maxsize
        )


class _RowAttention(Attention):
    """Attention for one token of each row. A token's slot in its row is its position."""

    def __init__(self, tensors: Sequence[Tensor], positions: Tensor, capacity: int) -> None:
        self.positions = positions[None]
        self._tensors = tensors
        self._slots = torch.arange(len(positions), device=positions.device) * capacity + positions
        self._distances = positions[:, None] - torch.arange(capacity, device=positions.device)
        self._biases: dict[int | None, Tensor] = {}  # by sliding window

    def bind_layer(self, settings: Settings, spec: KernelSpec) -> LayerAttention:
        return self._bind_tensors(settings, spec.dtype)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
        return self._bind_tensors(settings, q.dtype)(q, k, v)

    def _bind_tensors(self, settings: Settings, dtype: torch.dtype) -> LayerAttention:
        if settings.window not in self._biases:
            visible = (self._distances >= 0) & (self._distances < (settings.window or self._distances.shape[1]))
            self._biases[settings.window] = to_bias(visible, dtype)[None, :, None]
        keys, values = self._tensors[2 * settings.layer : 2 * settings.layer + 2]
        return partial(_attend_rows, keys, values, self._slots, self._biases[settings.window], settings)


def _attend_rows(
    keys: Tensor, values: Tensor, slots: Tensor, bias: Tensor, settings: Settings, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    _, kv_heads, row_count, head_dim = k.shape
    keys.index_copy_(1, slots, k[0])
    values.index_copy_(1, slots, v[0])
    # Key heads are the batch axis and rows the head axis. The query heads of a key head are more queries.
    queries = q.view(kv_heads, -1, row_count, head_dim).transpose(1, 2)
    cache_shape = (kv_heads, row_count, -1, head_dim)
    output = attend_dense(queries, keys.view(cache_shape), values.view(cache_shape), bias, settings)
    return output.permute(2, 0, 1, 3).reshape(1, row_count, -1, head_dim)
