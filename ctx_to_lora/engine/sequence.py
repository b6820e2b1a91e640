"""The units of generation: a sequence, and a group of sequences that is scheduled as one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ctx_to_lora.engine.sampling import SamplingParams
from ctx_to_lora.model.adapter import Adapter
from ctx_to_lora.model.layout import Layout


@dataclass(eq=False)
class SequenceState:
    """One prompt and the tokens generated for it so far, including any stop token."""

    prompt_ids: np.ndarray
    stop_ids: Collection[int]
    sampling: SamplingParams
    rng: np.random.Generator
    output_ids: list[int] = field(default_factory=list)
    is_prefilled: bool = False  # whether the KV cache holds all its tokens but the last
    is_aborted: bool = False  # once set, from any thread, the scheduler drops it before the next step

    @property
    def last_token_id(self) -> int:
        return self.output_ids[-1] if self.output_ids else int(self.prompt_ids[-1])

    @property
    def is_stopped(self) -> bool:
        return bool(self.output_ids) and self.output_ids[-1] in self.stop_ids

    @property
    def is_finished(self) -> bool:
        return self.is_aborted or self.is_stopped or len(self.output_ids) >= self.sampling.max_new_tokens


@dataclass(eq=False)
class SequenceGroup:
    """Sequences that use one adapter and are admitted together. The common prefix of their prompts is computed once.

    `load_adapter` is called on admission, so a long queue of groups does not hold its adapters in memory.
    """

    sequences: list[SequenceState]
    load_adapter: Callable[[], Adapter | None] = lambda: None

    @cached_property
    def prefill_token_count(self) -> int:
        return len(Layout.from_groups([[sequence.prompt_ids for sequence in self.sequences]]).ids)

    @cached_property
    def max_token_count(self) -> int:
        """The number of tokens that the group holds if every sequence reaches `max_new_tokens`."""
        return self.prefill_token_count + sum(sequence.sampling.max_new_tokens for sequence in self.sequences)

    @property
    def unfinished_sequences(self) -> list[SequenceState]:
        return [sequence for sequence in self.sequences if not sequence.is_finished]
