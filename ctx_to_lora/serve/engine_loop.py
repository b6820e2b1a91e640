"""The thread that steps the scheduler, and streams each request's text."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import dataclass, field
from threading import Event, Thread
from typing import NamedTuple, TypeVar, cast

from torch import Tensor

from ctx_to_lora.engine.preemption import allow_preemption, call_in_steps
from ctx_to_lora.engine.runtime import Runtime
from ctx_to_lora.engine.scheduler import Scheduler, SchedulerLimits, Task
from ctx_to_lora.engine.sequence import SequenceGroup, SequenceState
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.batching import get_device_type
from ctx_to_lora.serve.config import Limits
from ctx_to_lora.serve.detokenizer import Detokenizer

log = logging.getLogger(__name__)

PREFILL_TOKENS = {"cpu": 256, "cuda": 2048}  # in one forward pass; a longer prompt is prefilled in chunks

Result = TypeVar("Result")


class Delta(NamedTuple):
    choice: int
    text: str
    finish_reason: str | None


@dataclass(eq=False)
class Candidate(SequenceState):
    """One of a request's candidate answers, of which there are `best_of` or `n`."""

    choice: int = field(kw_only=True)
    detokenizer: Detokenizer = field(kw_only=True)
    emit: Callable[[Delta | None], None] = field(kw_only=True)  # gets a delta for each token, or None on a failure
    needs_logprob: bool = False
    text: str = ""
    finish_reason: str | None = None
    logprob: float = 0.0  # the sum over its tokens, before any sampling parameter is applied

    def decode_last_token(self, logits: Tensor) -> Delta:
        """Update the text with the token that was just sampled from `logits`. A stop string ends the sequence."""
        if self.needs_logprob:
            self.logprob += float(logits.log_softmax(-1)[self.last_token_id])
        piece = self.detokenizer.add(self.last_token_id, self.is_finished)
        self.text += piece
        self.is_aborted = self.is_aborted or self.detokenizer.stopped
        if self.is_finished:
            self.finish_reason = "stop" if self.detokenizer.stopped or self.is_stopped else "length"
        return Delta(self.choice, piece, self.finish_reason)


class EngineLoop:
    """Its methods may be called from any thread. The sequences of each group must be `Candidate`s."""

    def __init__(self, base: Base, encoder: Base, limits: Limits, runtime: Runtime) -> None:
        """`encoder` is the model that reads documents. It may be `base`."""
        prefill_tokens = PREFILL_TOKENS[get_device_type(base.device)]
        scheduler_limits = SchedulerLimits(
            limits.max_rows, limits.max_batch_tokens, prefill_tokens, chunked_prefill=True
        )
        self.scheduler = Scheduler(base, scheduler_limits, self._collect_deltas, runtime)
        self._deltas: list[tuple[Candidate, Delta | None]] = []
        self._is_open = True
        self._wakeup = Event()
        self._thread = Thread(target=self._run_steps, args=[encoder], name="engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit_group(self, group: SequenceGroup) -> None:
        self.scheduler.add_group(group)
        self._wakeup.set()

    async def run_task(self, function: Callable[[], Result]) -> Result:
        """Call `function` in steps that are interleaved with decoding. Cancelling stops it at its next layer."""
        future: Future[Result] = Future()
        self.scheduler.add_task(_resolve_future(future, function))
        self._wakeup.set()
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._is_open = False
        self._wakeup.set()
        self._thread.join()

    def _run_steps(self, encoder: Base) -> None:
        with allow_preemption(encoder):
            while self._is_open:
                if self.scheduler.has_work:
                    self._run_step()
                else:
                    self._wakeup.wait()
                    self._wakeup.clear()
            self.scheduler.close_tasks()

    def _run_step(self) -> None:
        try:
            self.scheduler.run_step()
        except Exception:  # such as running out of memory; later requests get a new batch
            log.exception("A batch failed")
            groups = self.scheduler.abort_running_groups()
            self._deltas = [(cast(Candidate, group.sequences[0]), None) for group in groups]
        for candidate, delta in self._deltas:
            candidate.emit(delta)
        self._deltas = []

    def _collect_deltas(self, sequences: list[SequenceState], logits: Tensor) -> None:
        for candidate, candidate_logits in zip(cast(list[Candidate], sequences), logits, strict=True):
            self._deltas.append((candidate, candidate.decode_last_token(candidate_logits)))


def _resolve_future(future: Future[Result], function: Callable[[], Result]) -> Task:
    # The future may be cancelled during the last step.
    with suppress(InvalidStateError), closing(call_in_steps(function)) as steps:
        try:
            while not future.cancelled():
                yield next(steps)
        except StopIteration as stop:
            future.set_result(stop.value)
        except Exception as error:
            future.set_exception(error)
