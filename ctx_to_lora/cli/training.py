"""Steps shared by `train` and `sft`: loading the base model and running the training loop."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ctx_to_lora.cli.run_directory import STATE, get_published_path, is_main_process
from ctx_to_lora.cli.schemas import TrainingJobConfig
from ctx_to_lora.data import Corpus
from ctx_to_lora.model.base import Base
from ctx_to_lora.tensor_files import read_tensors
from ctx_to_lora.train.loop import Metrics, fit, join_processes
from ctx_to_lora.train.objective import Objective
from ctx_to_lora.train.tracking import Tracker, track_run

_REFINED_PREFIX = "refined:"  # marks the `inputs` metadata of a state saved with refined packs


def print_on_main_process(text: str) -> None:
    if is_main_process():
        print(text)


def track_job(job: TrainingJobConfig) -> AbstractContextManager[Tracker]:
    """wandb uses a separate subdirectory for each run, so it can write directly into the published directory."""
    settings = asdict(job) | {"out": get_published_path(job.out)}
    return track_run(job.out, job.wandb, settings, active=is_main_process())


def load_base(job: TrainingJobConfig, corpus: Corpus) -> Base:
    """Load the base model. Packing is checked first, so unusable data is rejected before any weights are read."""
    for reason, count in corpus.packs(job.packing).skipped.items():
        print_on_main_process(f"Skipped {count:,}: {reason}")
    world = join_processes(job.model.device)
    base = Base.load(replace(job.model, device=str(world.device)) if world.num_processes > 1 else job.model)
    torch.manual_seed(job.seed)
    return base


def _uses_refined_packs(state_path: Path) -> bool:
    """A run that release 0.1.0 saved resumes on the packs that it started with."""
    return not state_path.exists() or read_tensors(state_path)[1].get("inputs", "").startswith(_REFINED_PREFIX)


@contextmanager
def run_training(
    job: TrainingJobConfig,
    objective: Objective,
    corpus: Corpus,
    save: Callable[[Path], None],
    name: str,
    validate: Callable[[], Metrics] | None,
) -> Iterator[dict[str, Any]]:
    """Train or resume, then yield the result so far. What the block adds to it is logged too.

    Args:
        job: The settings.
        objective: What to train.
        corpus: The training data.
        save: Writes the current weights to a directory.
        name: The directory in `job.out` for the last weights. Those with the lowest validation loss go to `best_NAME`.
        validate: Scores the current weights. Its metrics include `loss`.
    """
    base = objective.base
    parameters = sum(weight.numel() for weight in objective.parameters())
    print_on_main_process(f"Training {parameters:,} parameters for {job.model.name} ({base.device}, {base.dtype}).")
    refine = _uses_refined_packs(job.out / STATE)
    with track_job(job) as tracker:

        def log_step(metrics: Metrics) -> None:
            if "validation_loss" in metrics:
                best = tracker.find_best_row()
                if best is None or metrics["validation_loss"] < best["validation_loss"]:
                    save(job.out / f"best_{name}")
            tracker.log(metrics)

        fit(
            objective,
            lambda epoch, width: corpus.packs(
                job.packing, seed=job.seed, epoch=epoch, multiple_of=width, refine=refine
            ),
            seed=job.seed,
            state_path=job.out / STATE,
            inputs=_REFINED_PREFIX * refine + corpus.fingerprint,
            on_step=log_step,
            on_save=lambda: save(job.out / name),
            validate=validate,
        )
        if not is_main_process():
            yield {}
            return
        save(job.out / name)  # the run may have been killed after saving its last state, before saving weights
        skipped = corpus.packs(job.packing).skipped
        result = {"parameters": parameters, "skipped": skipped, "train": tracker.read_history()[-1]}
        if best := tracker.find_best_row():
            result["best"] = {key: value for key, value in best.items() if key.startswith(("step", "validation_"))}
            directory = get_published_path(job.out / f"best_{name}")
            print(f"Lowest validation loss: {best['validation_loss']:.3f} at step {best['step']}, in {directory}")
        yield result
        tracker.summarize(result, tracker.plot_loss())
