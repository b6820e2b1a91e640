"""Evaluation with control conditions, and analysis of adapters. See docs/evaluation.md."""

from importlib import import_module
from typing import Any

# Loaded on first use, so that `--help` and `score` do not wait for torch.
_NAMES = {
    "config": ["EvalConfig"],
    "evaluation": ["evaluate"],
    "needle_grid": ["needle_recall"],
    "analysis": ["layer_ablation", "norms", "similarity", "spectrum", "token_strengths"],
    "plots": [
        "highlighted",
        "plot_ablation",
        "plot_evaluation",
        "plot_grid",
        "plot_length_curve",
        "plot_spectrum",
    ],
    "runs": ["compare_runs", "read_training_curves"],
    "run_plots": ["plot_runs", "plot_training_curves"],
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
