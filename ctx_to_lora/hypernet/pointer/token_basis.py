"""Choosing the output direction with which a slot raises its token's logit.

A whitened embedding raises its own token's logit and hardly any other. That is enough where a slot's output can grow
without bound. Gemma normalizes the MLP's output, so a firing slot adds a vector of fixed norm to the residual stream.
Whitening spends that norm on directions that change the logits little, so there it is regularized.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctx_to_lora.hypernet.calibration import Activations, get_norm_weight, get_output_norm
from ctx_to_lora.hypernet.pointer.whitening import compute_moment, fit_whitening
from ctx_to_lora.model.base import Base, module_name

RIDGES = (1e-3, 0.3, 3.0, 30.0)  # from whitened to nearly plain embeddings; without an output norm, the first is used
SAMPLED_EMBEDDINGS = 32768
TRIAL_COUNT = 256  # pairs of an answer position and a document token
MARGIN_QUANTILE = 0.05  # the ridge is chosen to maximize this quantile of the trials' margins


def sample_embeddings(base: Base, mean: Tensor) -> Tensor:
    """Return output embeddings at a constant stride through the vocabulary, less their `mean`."""
    embeddings = base.model.lm_head.weight
    return embeddings[:: max(1, len(embeddings) // SAMPLED_EMBEDDINGS)].float() - mean


def fit_token_basis(
    base: Base, mean: Tensor, rank: int, document_ids: Tensor, answers: Activations
) -> tuple[Tensor, float]:
    """Return a basis M [hidden, rank], and its copy rate.

    A slot for the embedding e adds a multiple of `(e - mean) @ M @ M.T` to the final norm's output. The copy rate is
    the share of trials in which a firing slot makes its token the most probable one. Without an output norm it is one.

    Args:
        base: The frozen model.
        mean: The mean output embedding.
        rank: The width of a token's code.
        document_ids: A sample of document tokens.
        answers: Activations at answer positions, with the inputs of the last `down_proj`.
    """
    embeddings = base.model.lm_head.weight
    sampled = sample_embeddings(base, mean)
    frequent = embeddings[document_ids.unique()].float() - mean
    down_name = module_name(base.depth - 1, "down_proj")
    norm = get_output_norm(base, down_name)
    if norm is None:
        return _fit_basis(sampled, frequent, rank, RIDGES[0]), 1.0

    # The logit of e changes by `(e * gain) @ y` for a normalized MLP output y, so the ridge applies in that space.
    gain = get_norm_weight(norm) * get_norm_weight(base.decoder.norm)
    bases = [gain[:, None] * _fit_basis(sampled * gain, frequent * gain, rank, ridge) for ridge in RIDGES]
    trials = torch.arange(TRIAL_COUNT, device=base.device)
    positions = trials % len(answers.ids)
    residuals = answers.final[positions] - norm(base.linears[down_name](answers.inputs[down_name][positions]))
    ids = document_ids[trials % len(document_ids)]
    codes = embeddings[ids].float() - mean
    margins = [_compute_margins(base, norm, residuals, codes @ basis @ basis.T / gain, ids) for basis in bases]
    best = int(torch.stack(margins).quantile(MARGIN_QUANTILE, dim=1).argmax())
    return bases[best] / (sampled @ bases[best]).square().mean().sqrt(), float((margins[best] > 0).float().mean())


def _fit_basis(sampled: Tensor, frequent: Tensor, rank: int, ridge: float) -> Tensor:
    """The rank may be below the hidden size. Keep the directions that distinguish frequent tokens."""
    whitening = fit_whitening(compute_moment(sampled), ridge=ridge)
    units = [F.normalize(each @ whitening, dim=-1) for each in (frequent, sampled)]
    return whitening @ torch.linalg.eigh(sum(map(compute_moment, units))).eigenvectors[:, -rank:]


def _compute_margins(base: Base, norm: nn.Module, residuals: Tensor, outputs: Tensor, ids: Tensor) -> Tensor:
    """[N]: each token's logit less the highest other logit, if the last MLP outputs large multiples of `outputs`."""
    logits = base.compute_raw_logits(residuals + norm(F.rms_norm(outputs, outputs.shape[1:])).to(base.dtype)).float()
    return logits.gather(1, ids[:, None])[:, 0] - logits.scatter(1, ids[:, None], -torch.inf).amax(1)
