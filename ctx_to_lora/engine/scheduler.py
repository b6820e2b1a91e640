"""The scheduler: which sequence groups enter the running batch, and which work runs next.

Groups are admitted in order of arrival, within `SchedulerLimits`. Decoding is one task. Each chunked prefill is
another, and so is any work that the caller adds, such as reading a document. Tasks share time equally, by start-time
fair queuing, so a long task slows a short one by a bounded factor instead of blocking it.
"""

import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from threading import Lock

from torch import Tensor
from tqdm.auto import tqdm

from ctx_to_lora.engine.chunked_prefill import prefill_in_chunks
from ctx_to_lora.engine.running_batch import RunningBatch
from ctx_to_lora.engine.runtime import Runtime
from ctx_to_lora.engine.sequence import SequenceGroup, SequenceState
from ctx_to_lora.model.adapter import Adapter, stack_adapters
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.batching import get_device_type
from ctx_to_lora.model.layout import Layout

StepCallback = Callable[[list[SequenceState], Tensor], None]
Task = Generator[None, None, None]  # each `next` does a short step of work


@dataclass(frozen=True)
class SchedulerLimits:
    """A group that exceeds these limits on its own is still admitted, once no other group is running."""

    max_sequences: int
    max_tokens: int  # the most that the running groups can grow to; a group's common prefix counts once
    max_prefill_tokens: int  # in one forward pass
    max_adapter_bytes: int = sys.maxsize  # admission stops once the running groups' adapters reach it
    chunked_prefill: bool = False  # whether a group with more than `max_prefill_tokens` is prefilled as its own task
    min_free_fraction: float = 0.0  # of each limit, required to admit; each admission copies the KV cache


OFFLINE_LIMITS = {
    "cpu": SchedulerLimits(128, 2**15, 2**13, max_adapter_bytes=2**30, min_free_fraction=0.25),
    "cuda": SchedulerLimits(512, 2**17, 2**16, max_adapter_bytes=2**33, min_free_fraction=0.25),
}


class Scheduler:
    """One thread calls `run_step`. Any thread may add groups and tasks, or abort a group."""

    def __init__(
        self, base: Base, limits: SchedulerLimits, on_step: StepCallback, runtime: Runtime | None = None
    ) -> None:
        """
        Args:
            base: The model.
            limits: What the running batch may hold.
            on_step: Called after each decoding step, with the sequences that gained a token and their logits.
            runtime: The state to share with other schedulers of `base`. The default is a new one.
        """
        self.batch = RunningBatch(base, runtime)
        self.waiting: deque[SequenceGroup] = deque()
        self._base = base
        self._limits = limits
        self._on_step = on_step
        self._running: dict[SequenceGroup, int] = {}  # the admitted groups, with the bytes of their adapters
        self._start_times: dict[Task, float] = {}  # the virtual time of each task's next step
        self._virtual_time = 0.0
        self._decode_task: Task | None = None
        self._lock = Lock()  # for `waiting` and `_start_times`

    @property
    def has_work(self) -> bool:
        return bool(self._start_times) or self._needs_decoding

    def add_group(self, group: SequenceGroup) -> None:
        with self._lock:
            self.waiting.append(group)

    def abort_group(self, group: SequenceGroup) -> None:
        """Remove `group` from the queue at once, or from the batch before the next step."""
        with self._lock:
            for sequence in group.sequences:
                sequence.is_aborted = True
            if group in self.waiting:
                self.waiting.remove(group)

    def add_task(self, task: Task) -> None:
        with self._lock:
            self._start_times[task] = self._virtual_time

    def run_step(self) -> None:
        """Run one step of the task that has had the least time."""
        if self._decode_task not in self._start_times and self._needs_decoding:
            self._decode_task = self._decode_groups()
            self.add_task(self._decode_task)
        while self._start_times:  # after a task ends, the next one runs, so that a blocked queue cannot spin
            with self._lock:
                task = min(self._start_times, key=self._start_times.__getitem__)
                self._virtual_time = self._start_times.pop(task)
            start = time.perf_counter()
            if next(task, StopIteration) is not StopIteration:
                with self._lock:
                    self._start_times[task] = self._virtual_time + time.perf_counter() - start
                return

    def close_tasks(self) -> None:
        """Close all unfinished tasks. Call it on the thread that runs the steps."""
        while self._start_times:
            self._start_times.popitem()[0].close()

    def abort_running_groups(self) -> list[SequenceGroup]:
        """Discard the batch after a failed step, and return the groups that had been admitted."""
        groups = list(self._running)
        for group in groups:
            self.abort_group(group)
        self._running.clear()
        self.batch = RunningBatch(self._base, self.batch.runtime)
        return groups

    @property
    def _needs_decoding(self) -> bool:
        return bool(self.waiting or self.batch.sequences)

    def _decode_groups(self) -> Task:
        while True:
            self.batch.remove_finished_sequences()
            self._admit_groups()
            if not (sequences := self.batch.sequences):
                return
            logits = self.batch.compute_logits()
            self.batch.sample_tokens(logits)
            self._on_step(sequences, logits)
            self.batch.remove_finished_sequences()  # `on_step` may abort some
            self._release_finished_groups()
            yield

    def _prefill_group(self, group: SequenceGroup, adapter: Adapter | None) -> Task:
        loras = stack_adapters([adapter], self._base)
        prompts = [sequence.prompt_ids[:-1] for sequence in group.sequences]  # decoding the last token gives logits
        for result in prefill_in_chunks(self._base, prompts, loras, self._limits.max_prefill_tokens):
            if not group.unfinished_sequences:
                break
            if result:
                self.batch.add_sequences([group.sequences], loras, result)
            yield
        self._release_finished_groups()

    def _release_finished_groups(self) -> None:
        self._running = {group: size for group, size in self._running.items() if group.unfinished_sequences}

    def _admit_groups(self) -> None:
        self._release_finished_groups()
        if self._compute_usage(list(self._running)) > 1 - self._limits.min_free_fraction:
            return
        prefill_token_count = 0
        while group := self._pop_admissible_group(prefill_token_count):
            self._running[group] = 0  # so that `abort_running_groups` reports it if loading fails
            adapter = group.load_adapter()
            self._running[group] = adapter.nbytes if adapter else 0
            if self._needs_chunking(group):
                self.add_task(self._prefill_group(group, adapter))
            else:
                prompts = [sequence.prompt_ids for sequence in group.sequences]
                prefix = self.batch.runtime.prefix_cache.load_prefix(prompts, adapter)
                self.batch.add_sequences([group.sequences], stack_adapters([adapter], self._base), prefix=prefix)
                prefill_token_count += group.prefill_token_count - (prefix[0].shape[1] if prefix else 0)

    def _pop_admissible_group(self, prefill_token_count: int) -> SequenceGroup | None:
        """Pop the first waiting group if it fits in a step that already prefills `prefill_token_count` tokens."""
        with self._lock:
            if not self.waiting:
                return None
            group = self.waiting[0]
            if self._running and self._compute_usage([*self._running, group]) > 1:
                return None
            if (
                prefill_token_count
                and prefill_token_count + group.prefill_token_count > self._limits.max_prefill_tokens
            ):
                return None
            return self.waiting.popleft()

    def _needs_chunking(self, group: SequenceGroup) -> bool:
        shortest = min(len(sequence.prompt_ids) for sequence in group.sequences)
        return self._limits.chunked_prefill and shortest > self._limits.max_prefill_tokens

    def _compute_usage(self, groups: list[SequenceGroup]) -> float:
        """Return the largest fraction of any limit that `groups` use."""
        return max(
            sum(len(group.unfinished_sequences) for group in groups) / self._limits.max_sequences,
            sum(group.max_token_count for group in groups) / self._limits.max_tokens,
            sum(self._running.values()) / self._limits.max_adapter_bytes,
        )


def generate_groups(
    base: Base,
    groups: Sequence[SequenceGroup],
    on_step: StepCallback | None = None,
    description: str = "Generating",
    runtime: Runtime | None = None,
) -> None:
    """Decode every sequence to its end, for throughput, under a progress bar.

    Args:
        base: The model.
        groups: Groups of any size. Each sequence's tokens are appended to its `output_ids`.
        on_step: Called after each step, with the sequences that gained a token and their logits.
        description: The label of the progress bar.
        runtime: The state to share with other calls for `base`. The default is a new one.
    """
    limits = OFFLINE_LIMITS[get_device_type(base.device)]
    total = sum(len(group.sequences) for group in groups)
    with tqdm(total=total, desc=description, unit="answer", delay=3, leave=False) as progress:

        def report_step(sequences: list[SequenceState], logits: Tensor) -> None:
            if on_step:
                on_step(sequences, logits)
            progress.update(sum(sequence.is_finished for sequence in sequences))

        scheduler = Scheduler(base, limits, report_step, runtime)
        for group in groups:
            for part in _split_group(group, limits):
                scheduler.add_group(part)
        while scheduler.has_work:
            scheduler.run_step()


def _split_group(group: SequenceGroup, limits: SchedulerLimits) -> list[SequenceGroup]:
    """Split `group` into parts that use about half of the limits at most, apart from their common prefix."""
    sequences = group.sequences
    if not sequences:
        return []
    suffix_lengths = Layout.from_groups([[sequence.prompt_ids for sequence in sequences]]).lengths[-len(sequences) :]
    longest = suffix_lengths.max() + max(sequence.sampling.max_new_tokens for sequence in sequences)
    size = max(1, min(limits.max_sequences, limits.max_tokens // longest) // 2)
    return [replace(group, sequences=sequences[start : start + size]) for start in range(0, len(sequences), size)]
