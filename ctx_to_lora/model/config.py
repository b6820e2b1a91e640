"""Which base to load, and how."""

from dataclasses import dataclass

from ctx_to_lora.errors import require_choice


@dataclass
class ModelConfig:
    """Which base to load, and how.

    Args:
        name: A Hub id or a directory.
        device: A torch device. "auto" is CUDA if it is available, else the CPU.
        dtype: "float32", "bfloat16" or "auto", which is bfloat16 where the hardware supports it, else float32.
        attention: "flash", "flex", "portable" or "auto". On CUDA, "auto" is the first of those three that works;
            elsewhere it is "portable".
        compile_layers: Whether to `torch.compile` each decoder layer with its adapters, on first use.
    """

    name: str = "google/gemma-2-2b-it"
    device: str = "auto"
    dtype: str = "auto"
    attention: str = "auto"
    compile_layers: bool = False

    def __post_init__(self) -> None:
        require_choice("model.dtype", self.dtype, ("auto", "float32", "bfloat16"))
        require_choice("model.attention", self.attention, ("auto", "flash", "flex", "portable"))
