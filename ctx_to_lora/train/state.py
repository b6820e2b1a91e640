"""Everything that a run needs to resume, in one file that is replaced atomically."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from ctx_to_lora.errors import CtxToLoraError, ResumeError, require
from ctx_to_lora.files import require_format_version, write_atomically
from ctx_to_lora.tensor_files import read_tensors, write_tensors

FORMAT_VERSION = 1


def save_state(path: Path, model: nn.Module, optimizers: Sequence[Optimizer], step: int, inputs: str) -> None:
    """Save the training state. The learning rate, the RNG state and the data position are derived from `step`.

    `inputs` identifies the run's other dependencies, such as its data. Weights are indexed consecutively across
    `optimizers`.
    """
    tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    states = (optimizer.state.get(weight, {}) for optimizer in optimizers for weight in _list_weights(optimizer))
    for index, moments in enumerate(states):
        tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in moments.items()}
    metadata = {"format_version": str(FORMAT_VERSION), "step": str(step), "inputs": inputs}
    try:
        with write_atomically(path) as temporary_path:
            write_tensors(temporary_path, tensors, metadata)
    except OSError as error:
        raise CtxToLoraError(
            f"Cannot write {path} ({error}). The last saved state is intact: free some disk space, then run "
            "the same command to resume."
        ) from error


def load_state(path: Path, model: nn.Module, optimizers: Sequence[Optimizer], inputs: str) -> int:
    """Restore `model` and `optimizers` in place, and return the number of steps done."""
    tensors, metadata = read_tensors(path)
    require({"format_version", "step", "inputs"} <= metadata.keys(), f"{path} is not the state of a training run.")
    require_format_version(path, int(metadata["format_version"]), FORMAT_VERSION)
    if metadata["inputs"] != inputs:
        raise ResumeError(
            f"{path} was saved with other data, other base weights or another number of packs per step. Restore "
            "them to resume, choose another `out`, or pass overwrite=true."
        )
    model.load_state_dict({name[6:]: tensor for name, tensor in tensors.items() if name.startswith("model.")})
    moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if name.startswith("optimizer."):
            _, index, moment = name.split(".")
            moments[int(index)][moment] = tensor.clone()
    offset = 0
    for optimizer in optimizers:
        weight_count = len(_list_weights(optimizer))
        state = {index: moments[offset + index] for index in range(weight_count) if offset + index in moments}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        offset += weight_count
    return int(metadata["step"])


def _list_weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
