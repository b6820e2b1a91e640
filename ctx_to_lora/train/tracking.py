"""Run tracking: every step in metrics.jsonl, a plot of the loss, and wandb if the user enables it."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.files import write_atomically, write_text
from ctx_to_lora.train.config import WandbConfig

METRICS = "metrics.jsonl"
WANDB_RUN_ID = "wandb_run_id.txt"


@dataclass
class Tracker:
    path: Path
    wandb_run: Any = None

    def log(self, metrics: dict[str, float]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")
        if self.wandb_run:
            self.wandb_run.log(metrics)

    def read_history(self) -> list[dict[str, float]]:
        """Return one row per step. A killed run may have left a partial line, and steps that were later repeated."""
        lines = self.path.read_text(encoding="utf-8").splitlines() if self.path.exists() else []
        rows = (json.loads(line[line.rindex("{") :]) for line in lines if line.endswith("}"))
        return list({row["step"]: row for row in rows}.values())

    def find_best_row(self) -> dict[str, float] | None:
        """The first step with the lowest validation loss."""
        rows = (row for row in self.read_history() if "validation_loss" in row)
        return min(rows, key=lambda row: row["validation_loss"], default=None)

    def plot_loss(self) -> Path:
        """Plot the training and validation losses, and beside them the validation F1 if there is one."""
        from matplotlib.figure import Figure

        history = self.read_history()

        def get_curve(key: str) -> tuple[list[float], list[float]]:
            rows = [row for row in history if key in row]
            return [row["step"] for row in rows], [row[key] for row in rows]

        column_count = 2 if any("validation_f1" in row for row in history) else 1
        figure = Figure(figsize=(3 + 4 * column_count, 4), layout="constrained")
        axes = figure.add_subplot(1, column_count, 1)
        axes.plot(*get_curve("loss"), color="lightsteelblue", label="training, each step")
        axes.plot(*get_curve("mean_loss"), color="navy", label="training, running mean")
        if any("validation_loss" in row for row in history):
            axes.plot(*get_curve("validation_loss"), "o-", color="darkorange", label="validation")
        axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
        axes.legend(frameon=False)
        if column_count == 2:
            axes = figure.add_subplot(1, 2, 2)
            axes.plot(*get_curve("validation_f1"), "o-", color="darkorange")
            axes.set(xlabel="step", ylabel="validation F1 (%)", ylim=(0, None))
        plot_path = self.path.with_name("loss.png")
        with write_atomically(plot_path) as temporary_path:
            figure.savefig(temporary_path, dpi=110)
        return plot_path

    def summarize(self, result: dict[str, Any], picture: Path) -> None:
        """Log the final metrics and the plot to wandb."""
        if self.wandb_run:
            import wandb

            self.wandb_run.log({picture.stem + "_plot": wandb.Image(str(picture))})
            self.wandb_run.summary.update(result)


@contextmanager
def track_run(
    output_directory: Path, config: WandbConfig, settings: dict[str, Any], active: bool = True
) -> Iterator[Tracker]:
    """Yield the tracker of the run in `output_directory`. A resumed run continues the wandb run stored there."""
    with ExitStack() as stack:
        tracker = Tracker(output_directory / METRICS)
        if active and config.mode != "disabled":
            tracker.wandb_run = stack.enter_context(_start_wandb(output_directory, config, settings))
        yield tracker


def _start_wandb(directory: Path, config: WandbConfig, settings: dict[str, Any]) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it would report even when offline
    import wandb

    if not (directory / WANDB_RUN_ID).exists():
        write_text(directory / WANDB_RUN_ID, secrets.token_hex(6))
    published_directory = Path(settings.get("out", directory))
    try:
        run = wandb.init(
            id=(directory / WANDB_RUN_ID).read_text().strip(),
            resume="allow" if config.mode == "online" else None,
            allow_val_change=True,  # such as a larger train.max_steps
            dir=published_directory,
            name=published_directory.name,
            config=settings,
            **asdict(config),
        )
    except wandb.errors.Error as error:
        raise CtxToLoraError(f"wandb did not start: {error} Or use wandb.mode=offline.") from error
    run.define_metric("*", step_metric="step")  # wandb's own step counter cannot rewind on resume
    return run
