"""The packs and the learning rate of each step. Both are determined by the step index alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from ctx_to_lora.data.pack import Pack
from ctx_to_lora.errors import require
from ctx_to_lora.train.config import TrainConfig

DEFAULT_VALIDATION_COUNT = 5
MIN_DEFAULT_EVAL_STEPS = 200

PacksOf = Callable[[int, int], Sequence[Pack]]  # maps (epoch, packs per step) to that epoch's packs


class Step(NamedTuple):
    number: int  # zero-based
    epochs_done: float  # after this step
    packs: dict[int, Pack]  # this process's packs, by their index in the step


class StepSchedule:
    def __init__(self, packs_of: PacksOf, config: TrainConfig, rank: int = 0, processes: int = 1) -> None:
        self.config = config
        self.rank = rank
        self.processes = processes
        self.width = math.ceil(config.packs_per_step / processes) * processes
        self.packs = lru_cache(maxsize=1)(lambda epoch: packs_of(epoch, self.width))
        self.per_epoch: list[int] = []
        while len(self.per_epoch) < config.epochs and sum(self.per_epoch) < (config.max_steps or math.inf):
            self.per_epoch.append(math.ceil(len(self.packs(len(self.per_epoch))) / self.width))
            require(self.per_epoch[-1], "There is nothing to train on. Run `ctx-to-lora packing-stats` to see why.")
        self.total = min(sum(self.per_epoch), config.max_steps or sum(self.per_epoch))

    def compute_learning_rate(self, step: int) -> float:
        warmup = min(self.config.warmup_steps, self.total // 2)
        if step < warmup:
            return self.config.lr * (step + 1) / warmup
        done = (step - warmup) / (self.total - warmup)
        return self.config.lr * (1 - done if self.config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2)

    def is_validated(self, step_count: int) -> bool:
        """Whether validation runs after `step_count` steps: at the start, at each interval, and at the end."""
        interval = max(MIN_DEFAULT_EVAL_STEPS, math.ceil(self.total / DEFAULT_VALIDATION_COUNT))
        if self.config.eval_steps is not None:
            interval = self.config.eval_steps
        return interval > 0 and (step_count % interval == 0 or step_count == self.total)

    def iterate_from(self, first: int) -> Iterator[Step]:
        """Yield the steps from index `first`. A background thread builds each step's packs during the previous step."""
        positions = ((epoch, index) for epoch, count in enumerate(self.per_epoch) for index in range(count))
        with ThreadPoolExecutor(1) as loader:
            ready = None
            for item_index, (epoch, index) in islice(enumerate(positions), first, self.total):
                next_step = loader.submit(self._load, item_index, epoch, index)
                if ready:
                    yield ready.result()
                ready = next_step
            if ready:
                yield ready.result()

    def _load(self, item_index: int, epoch: int, index: int) -> Step:
        packs = self.packs(epoch)
        start = index * self.width
        local_indices = range(self.rank, min(self.width, len(packs) - start), self.processes)
        return Step(
            item_index, epoch + (index + 1) / self.per_epoch[epoch], {i: packs[start + i] for i in local_indices}
        )
