"""Sampling the base's activations, and the scales of its norms, for any hypernetwork's `calibrate`."""

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ctx_to_lora.hypernet.contract import CalibrationBatch
from ctx_to_lora.model.base import Base, parse_layer_index
from ctx_to_lora.model.layout import Layout

MAX_EXAMPLES = 64
MIN_NORM_WEIGHT = 0.3  # in magnitude

TokenSelector = Callable[[CalibrationBatch], tuple[Layout, np.ndarray]]  # a layout of the batch, and indices into it


class Activations(NamedTuple):
    """The activations of the base, without an adapter, at N tokens."""

    ids: Tensor  # [N]
    inputs: dict[str, Tensor]  # [N, width], by module name
    states: dict[int, Tensor]  # [N, hidden], by the number of layers run
    final: Tensor  # [N, hidden]: the last layer's output


def select_document_tokens(batch: CalibrationBatch) -> tuple[Layout, np.ndarray]:
    documents = Layout.from_groups([[ids] for ids in batch.chunks.ids])
    return documents, np.flatnonzero(documents.positions >= batch.chunks.header_length)


def select_answer_tokens(batch: CalibrationBatch) -> tuple[Layout, np.ndarray]:
    return batch.qas, batch.answer_indices


def sample_activations(
    base: Base,
    examples: Iterable[CalibrationBatch],
    token_counts: Mapping[TokenSelector, int],
    targets: Collection[str],
    depths: Collection[int] = (),
) -> list[Activations]:
    """Return one sample for each selector in `token_counts`. The base runs at most once on each layout.

    Args:
        base: The frozen model to run.
        examples: Batches of training data. At most MAX_EXAMPLES are consumed.
        token_counts: The maximum number of tokens to sample with each selector.
        targets: The modules whose inputs are sampled.
        depths: The numbers of layers after which the hidden states are sampled.
    """
    remaining_counts = dict(token_counts)
    parts: dict[TokenSelector, list[Activations]] = {select: [] for select in token_counts}
    for batch in islice(examples, MAX_EXAMPLES):
        selections = {select: select(batch) for select, count in remaining_counts.items() if count > 0}
        for layout in {id(layout): layout for layout, _ in selections.values()}.values():
            indices = {
                select: np.random.default_rng(0).permutation(candidates)[: remaining_counts[select]]
                for select, (selected_layout, candidates) in selections.items()
                if selected_layout is layout
            }
            samples = _capture_activations(base, layout, list(indices.values()), targets, depths)
            for select, sample in zip(indices, samples, strict=True):
                parts[select].append(sample)
                remaining_counts[select] -= len(sample.ids)
        if not any(remaining_counts.values()):
            break
    return [
        Activations(
            torch.cat([part.ids for part in each]),
            {name: torch.cat([part.inputs[name] for part in each]) for name in targets},
            {depth: torch.cat([part.states[depth] for part in each]) for depth in depths},
            torch.cat([part.final for part in each]),
        )
        for each in parts.values()
    ]


def _capture_activations(
    base: Base, layout: Layout, index_sets: list[np.ndarray], targets: Collection[str], depths: Collection[int]
) -> list[Activations]:
    """Run the base one layer at a time, and keep only the activations at each array of indices in `index_sets`."""
    selections = list(map(base.to_tensor, index_sets))
    inputs: list[dict[str, Tensor]] = [{} for _ in selections]
    states: list[dict[int, Tensor]] = [{} for _ in selections]
    hidden, attention = base.prepare_inputs(layout)
    for depth in range(base.depth + 1):
        captured: dict[str, list[Tensor]] = {name: [] for name in targets}
        if depth:
            hidden = base.run(hidden, attention, layers=[depth - 1], captured_inputs=captured)
        for index, selected in enumerate(selections):
            inputs[index] |= {name: each[0][0, selected] for name, each in captured.items() if each}
            if depth in depths:
                states[index][depth] = hidden[0, selected]
    ids = base.to_tensor(layout.ids)
    return [
        Activations(ids[selected], inputs[index], states[index], hidden[0, selected])
        for index, selected in enumerate(selections)
    ]


def get_output_norm(base: Base, name: str) -> nn.Module | None:
    """Return the norm that Gemma applies to the output of module `name`, an `o_proj` or a `down_proj`, or None."""
    block = base.decoder.layers[parse_layer_index(name)]
    if not hasattr(block, "post_feedforward_layernorm"):
        return None
    return block.post_feedforward_layernorm if ".mlp." in name else block.post_attention_layernorm


def compute_output_scale(base: Base, name: str, inputs: Tensor) -> Tensor:
    """Return the scale [hidden] with which a vector added to module `name`'s output reaches the residual unchanged.

    Gemma normalizes that output first: it divides by the output's RMS and multiplies by a weight.
    """
    norm = get_output_norm(base, name)
    if norm is None:
        return torch.ones(base.config.hidden_size, device=base.device)
    return compute_median_rms(base.linears[name](inputs)) / get_norm_weight(norm)


def get_norm_weight(norm: nn.Module) -> Tensor:
    """Return a norm's effective weight (`1 + weight` in Gemma), clamped away from zero for use as a divisor."""
    weight = norm(torch.ones_like(next(norm.parameters()), dtype=torch.float32)).float()
    return weight.abs().clamp(min=MIN_NORM_WEIGHT).copysign(weight)


def compute_median_rms(x: Tensor) -> Tensor:
    """Return the median over rows of their root mean square, which is robust to a few outlying rows."""
    return x.float().square().mean(-1).sqrt().median()
