"""Statistics over clustered questions. A document's questions are correlated, so they are resampled together."""

from typing import Any

import numpy as np

from ctx_to_lora.eval.bootstrap import compute_bounds, resample_sums

MEAN_ELO = 1000


def compute_mean_and_error(scores: np.ndarray, groups: np.ndarray) -> dict[str, float | None]:
    """The mean and its cluster-robust standard error. A score of NaN is left out."""
    known = ~np.isnan(scores)
    if not known.any():
        return {"mean": None, "standard_error": None}
    mean = scores[known].mean()
    residuals = np.bincount(np.unique(groups[known], return_inverse=True)[1], scores[known] - mean)
    count = len(residuals)
    error = float(np.sqrt(count / (count - 1) * (residuals**2).sum()) / known.sum()) if count > 1 else None
    return {"mean": float(mean), "standard_error": error}


def compute_ratings(scores: np.ndarray, groups: np.ndarray) -> list[dict[str, Any]]:
    """Return each model's win ratio and Elo, with 95% bootstrap intervals, from `scores` [questions, models].

    Every pair of models is compared on each question. The higher score wins, and a tie is half a win for each.
    """
    own = scores[:, :, None]
    other = scores[:, None, :]
    outcomes = ((own > other) + 0.5 * (own == other)) * (1 - np.eye(scores.shape[1]))
    wins = np.concatenate([outcomes.sum(0, keepdims=True), resample_sums(outcomes, groups)])
    games = (wins + wins.mT).sum(-1)
    ratios = np.divide(wins.sum(-1), games, out=np.full_like(games, 0.5), where=games > 0)

    def describe_estimate(name: str, values: np.ndarray) -> dict[str, Any]:
        return {name: float(values[0]), f"{name}_interval": list(compute_bounds(values[1:]))}

    return [
        describe_estimate("win_ratio", r) | describe_estimate("elo", e)
        for r, e in zip(ratios.T, _fit_elo(wins).T, strict=True)
    ]


def _fit_elo(wins: np.ndarray) -> np.ndarray:
    """Fit a Bradley-Terry model to `wins` [..., models, models] by Newton's method. The game order is irrelevant.

    One tied game is added for each pair, so that a model that never loses has a finite rating.
    """
    eye = np.eye(wins.shape[-1])
    wins = wins + 0.5 * (1 - eye)
    games = wins + wins.mT
    strength = np.zeros(wins.shape[:-1])
    for _ in range(40):
        win_probability = 1 / (1 + np.exp(strength[..., None, :] - strength[..., None]))
        weights = games * win_probability * (1 - win_probability)
        curvature = eye * weights.sum(-1, keepdims=True) - weights + 1  # adding 1 fixes the mean at zero
        step = np.linalg.solve(curvature, (wins - games * win_probability).sum(-1, keepdims=True))[..., 0]
        strength += step / np.maximum(1, np.abs(step).max(-1, keepdims=True))
    return MEAN_ELO + 400 / np.log(10) * strength
