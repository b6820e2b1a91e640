"""The training loop, on one process or many."""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import broadcast
from torch import Tensor
from tqdm.auto import tqdm

from ctx_to_lora.errors import CtxToLoraError, ResumeError
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.muon import Muon, is_matrix
from ctx_to_lora.train.objective import Objective
from ctx_to_lora.train.state import load_state, save_state
from ctx_to_lora.train.steps import PacksOf, Step, StepSchedule

log = logging.getLogger(__name__)

Metrics = dict[str, float]
# Job schedulers send these signals before a time limit. Windows has neither.
_USER_SIGNALS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


def join_processes(device: str) -> Any:
    """Join the other processes that `torchrun` started, if there are any. Call it before loading the base."""
    # Without cpu=True, accelerate does not connect CPU processes, and each runs as a single process.
    on_cpu = device == "cpu" or not torch.cuda.is_available()
    return PartialState(cpu=on_cpu and int(os.environ.get("WORLD_SIZE", 1)) > 1)


def build_optimizers(weights: Sequence[Tensor], config: TrainConfig) -> list[torch.optim.Optimizer]:
    """AdamW, and then Muon for the matrices if `config` chooses it. Saved states depend on that order."""
    uses_muon = config.optimizer == "muon"
    optimizers: list[torch.optim.Optimizer] = []
    if others := [weight for weight in weights if not (uses_muon and is_matrix(weight))]:
        optimizers.append(
            torch.optim.AdamW(others, config.lr, config.betas, weight_decay=config.weight_decay, fused=True)
        )
    if matrices := [weight for weight in weights if uses_muon and is_matrix(weight)]:
        optimizers.append(Muon(matrices, config.lr, config.betas[0], config.weight_decay))
    return optimizers


def fit(
    objective: Objective,
    packs_of: PacksOf,
    *,
    seed: int = 0,
    state_path: Path | None = None,
    inputs: str = "",
    on_step: Callable[[Metrics], None] = lambda metrics: None,
    on_save: Callable[[], None] = lambda: None,
    validate: Callable[[], Metrics] | None = None,
) -> Metrics:
    """Train `objective` in place under its config, and return the last step's metrics.

    Args:
        objective: The module whose parameters are trained, and which computes a pack's loss.
        packs_of: Returns an epoch's packs, given the epoch index and the number of packs per step.
        seed: Seeds the initialization and each step's random draws.
        state_path: If it exists, the run resumes from it, and ends as it would have without the interruption. It is
            written every few minutes, at the end, and on a signal to stop, which then raises `KeyboardInterrupt`.
        inputs: Identifies the data, so that a run is never resumed on other data.
        on_step: Receives each step's metrics. Like the other callbacks, it runs on the main process alone.
        on_save: Called after the state is written.
        validate: Scores the current weights, as often as `eval_steps` says. Its metrics join the step's, with the
            prefix `validation_`, and those of step 0 go to `on_step` alone.
    """
    config = objective.config
    world = join_processes(objective.base.device.type)
    steps = StepSchedule(packs_of, config, world.process_index, world.num_processes)
    weights = [weight for weight in objective.parameters() if weight.requires_grad]
    optimizers = build_optimizers(weights, config)
    inputs = f"{inputs} {objective.base.identity.fingerprint} {steps.width}"
    world.wait_for_everyone()
    if state_path and state_path.exists():
        first = load_state(state_path, objective, optimizers, inputs)
        _check_run_length(first, steps, state_path)
    else:
        first = 0
        torch.manual_seed(seed)
        objective.start(iter(steps.packs(0)))
        broadcast(list(objective.state_dict().values()))

    def compute_validation_metrics(step_count: int) -> Metrics:
        if not (validate and world.is_main_process and steps.is_validated(step_count)):
            return {}
        objective.eval()
        scores = validate()
        objective.train()
        return {f"validation_{name}": score for name, score in scores.items()}

    metrics: Metrics = {"step": first}
    if first == 0 and (scores := compute_validation_metrics(0)):
        on_step(metrics | scores)
    bar = tqdm(total=steps.total, initial=first, desc="Training", unit="step", disable=not world.is_main_process)
    meter = _Meter()
    saved_at = time.monotonic()
    objective.train()
    with bar, _stop_requests() as stop:
        for step in steps.iterate_from(first):
            objective.progress = step.number / steps.total
            gradient, totals = _accumulate_gradients(objective, weights, step, seed, world, stop)
            gradient_norm = torch.nn.utils.clip_grad_norm_(weights, config.max_grad_norm)
            # The host sees a non-finite value only after the update, which must therefore leave the weights finite.
            gradient.masked_fill_(~(totals[0] + gradient_norm).isfinite(), 0)
            rate = steps.compute_learning_rate(step.number)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = rate
                optimizer.step()

            loss_sum, loss_weight, tokens, sequences, stop_count, norm = torch.cat(
                [totals, gradient_norm[None]]
            ).tolist()
            loss = loss_sum / loss_weight
            stopping = stop_count > 0
            if not math.isfinite(loss + norm):
                raise CtxToLoraError(
                    f"The loss or its gradient is not finite at step {step.number + 1}. Nothing saved was "
                    "changed. Try a lower train.lr, or model.dtype=float32."
                )

            done = step.number + 1
            metrics = {"step": done, "epoch": step.epochs_done, "loss": loss, "grad_norm": norm, "lr": rate}
            metrics |= {"processes": world.num_processes, **meter.update(loss, tokens, sequences)}
            bar.set_postfix_str(f"loss {metrics['mean_loss']:.3f}, {metrics['tokens_per_s']:,.0f} tokens/s", False)
            bar.update()
            if world.is_main_process:
                if not stopping or done == steps.total:  # after a stop signal there is time only to save
                    with meter.pause():
                        metrics |= compute_validation_metrics(done)
                on_step(metrics)
                due = time.monotonic() - saved_at >= 60 * config.save_minutes
                if state_path and (due or stopping or done == steps.total):
                    save_state(state_path, objective, optimizers, done, inputs)
                    on_save()
                    saved_at = time.monotonic()
            if stopping:
                world.wait_for_everyone()  # torchrun terminates all processes as soon as one exits
                raise KeyboardInterrupt(f"Stopped after step {done}. Run the same command to resume.")
    objective.eval()
    return metrics


def _check_run_length(step_count: int, steps: StepSchedule, state_path: Path) -> None:
    """Check a resumed run's length. It may differ from the original, but not be below the `step_count` reached."""
    config = steps.config
    if step_count > steps.total:
        raise ResumeError(
            f"{state_path} is at step {step_count}, and train.max_steps={config.max_steps} with "
            f"train.epochs={config.epochs} ends at step {steps.total}. Raise those, or choose another `out`."
        )
    if step_count == steps.total < (config.max_steps or 0):
        log.warning(
            "train.epochs=%d ends the run at step %d, which it has reached. Raise train.epochs to reach "
            "train.max_steps=%d.",
            *(config.epochs, steps.total, config.max_steps),
        )


def _accumulate_gradients(
    objective: Objective, weights: list[Any], step: Step, seed: int, world: Any, stop: threading.Event
) -> tuple[Tensor, Tensor]:
    """Set each of `weights`' `.grad` to the gradient of the step's mean loss, without waiting for the device.

    Returns the flat tensor that those gradients are views of, and five totals: the loss, its denominator, the tokens,
    the sequences, and the processes that received a stop signal. Each process makes exactly one all-reduce per step,
    even if it has no packs, so none can deadlock.
    """
    objective.zero_grad()
    total = torch.zeros(1, device=objective.base.device)
    counts = np.zeros(3)
    for index, pack in step.packs.items():
        # Dropout then depends neither on which process has the pack nor on where a run resumed.
        torch.manual_seed(int(np.random.SeedSequence([seed, step.number, index]).generate_state(1)[0]))
        loss = objective(pack)
        loss.total.backward()
        total += loss.total.detach()
        counts += (loss.weight, len(pack.input_ids) + len(pack.context_ids), len(pack.qa_document))
    gradients: list[Tensor] = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
    device_counts = objective.base.to_tensor(np.array([*counts, stop.is_set()], np.float32))
    sums = torch.cat([*(g.flatten() for g in gradients), total, device_counts])
    if world.num_processes > 1:
        torch.distributed.all_reduce(sums)
    gradient, totals = sums.tensor_split([-5])
    for w, part in zip(weights, gradient.div_(totals[1]).split([w.numel() for w in weights]), strict=True):
        w.grad = part.view_as(w)
    return gradient, totals


class _Meter:
    """Tracks throughput since the start, and a moving average of the loss over about 20 steps."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.steps = 0
        self.loss = 0.0
        self.tokens = 0.0
        self.sequences = 0.0

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Exclude the time spent in the block from the throughput."""
        paused_at = time.monotonic()
        yield
        self.started += time.monotonic() - paused_at

    def update(self, loss: float, tokens: float, sequences: float) -> Metrics:
        self.steps, self.tokens, self.sequences = (
            self.steps + 1,
            self.tokens + tokens,
            self.sequences + sequences,
        )
        self.loss += (loss - self.loss) / min(self.steps, 20)
        seconds = time.monotonic() - self.started
        speeds = {"tokens_per_s": self.tokens / seconds, "samples_per_s": self.sequences / seconds}
        return {"mean_loss": self.loss, "seconds": seconds, **speeds}


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn SIGTERM, SIGINT, SIGUSR1 and SIGUSR2 into an event, so that the current step can finish and be saved.

    SIGUSR1 and SIGUSR2 are then forwarded to their previous handlers, which is how submitit requeues a job.
    """
    stop = threading.Event()
    received: set[int] = set()

    def request_stop(signal_number: int, _: object) -> None:
        received.add(signal_number)
        stop.set()

    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = [signal.SIGINT, signal.SIGTERM, *_USER_SIGNALS] if is_main_thread else []
    previous = {signal_number: signal.signal(signal_number, request_stop) for signal_number in signals}
    try:
        yield stop
    finally:
        for signal_number, handler in previous.items():
            signal.signal(signal_number, handler)
        for signal_number in received.intersection(_USER_SIGNALS):
            if callable(previous[signal_number]):
                signal.raise_signal(signal_number)
