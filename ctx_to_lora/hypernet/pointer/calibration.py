"""What the pointer hypernetwork measures of its base, so that it matches words before any training."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch

from ctx_to_lora.errors import require
from ctx_to_lora.hypernet.calibration import (
    Activations,
    TokenSelector,
    compute_median_rms,
    compute_output_scale,
    get_norm_weight,
    sample_activations,
    select_answer_tokens,
    select_document_tokens,
)
from ctx_to_lora.hypernet.contract import CalibrationBatch
from ctx_to_lora.hypernet.pointer.keys import CONTEXT_CODE_RATE, WORD_CODE_RATE
from ctx_to_lora.hypernet.pointer.steering import STEERING_RATE
from ctx_to_lora.hypernet.pointer.token_basis import fit_token_basis, sample_embeddings
from ctx_to_lora.hypernet.pointer.whitening import compute_moment, fit_shared_code, fit_whitening
from ctx_to_lora.model.base import module_name
from ctx_to_lora.model.layout import Layout

if TYPE_CHECKING:
    from ctx_to_lora.hypernet.pointer.network import PointerHypernet

DOCUMENT_TOKENS = 6144
ANSWER_TOKENS = 2048
TEMPLATE_TOKENS = 512
TEMPLATE_WEIGHT = 10.0  # of the chat template's values, as noise that a word's code must ignore
POOLED_AMPLITUDE = 6.0  # of one word's code in the query, in standard deviations of what the base has there


def calibrate_pointer(hypernet: "PointerHypernet", examples: Iterable[CalibrationBatch]) -> None:
    """Set the buffers of `hypernet`, and the first values of the weights that match words and contexts."""
    base = hypernet.base
    slot_layer = hypernet.slot_layer
    key_encoder = hypernet.key_encoder
    token_counts: dict[TokenSelector, int] = {
        select_document_tokens: DOCUMENT_TOKENS,
        select_answer_tokens: ANSWER_TOKENS,
        _select_template_tokens: TEMPLATE_TOKENS,
    }
    documents, answers, templates = sample_activations(
        base, examples, token_counts, hypernet.targets, hypernet.feature_depths
    )
    require(len(documents.ids) > 1, "The training documents have one token in all, too few to calibrate on. Add text.")
    gate_name = slot_layer.targets[0]
    _calibrate_slot_layer(hypernet, documents, answers)
    for scales, name in zip(hypernet.steering.scales, hypernet.steering.targets, strict=True):
        inputs = answers.inputs[name]
        scales[0] = STEERING_RATE / compute_median_rms(inputs)
        scales[1] = STEERING_RATE * compute_median_rms(base.linears[name](inputs))
    features = hypernet.join_features(documents.states).float()
    key_encoder.feature_mean = features.mean(0)
    key_encoder.feature_scale = features.std(0) + 1e-3 * compute_median_rms(features)

    embeddings = slot_layer.embed_tokens(documents.ids)
    states, _ = key_encoder.standardize(features)
    context_inputs = key_encoder.get_context_inputs(states, embeddings)
    queries = slot_layer.compute_queries(documents.inputs[gate_name])
    to_code, from_code = fit_shared_code(context_inputs, queries, key_encoder.context_code_size)
    key_encoder.to_context_code[: len(to_code)] = to_code / CONTEXT_CODE_RATE
    key_encoder.from_context_code.copy_(from_code.T / CONTEXT_CODE_RATE)

    # Each query layer writes its code into the query's last dimensions, where the base itself has least.
    block = base.decoder.layers[-1]
    mlp_norm = getattr(block, "pre_feedforward_layernorm", block.post_attention_layernorm)
    to_residual = (slot_layer.query_basis / slot_layer.query_basis.square().sum(0)).T / get_norm_weight(mlp_norm)
    to_residual = POOLED_AMPLITUDE * slot_layer.output_scale * to_residual
    size = key_encoder.word_code_size
    head_count = len(hypernet.config.layers)
    for head, layer in enumerate(hypernet.config.layers):
        value_name = module_name(layer, "v_proj")
        output_name = module_name(layer, "o_proj")
        to_values = base.linears[value_name].weight[: hypernet.steering.pooled_width].float().T
        noise = TEMPLATE_WEIGHT**0.5 * templates.inputs[value_name].float() @ to_values
        _, to_code = fit_shared_code(embeddings, documents.inputs[value_name].float() @ to_values, size, noise)
        dimensions = len(to_residual) - 1 - head - head_count * torch.arange(size, device=base.device)
        value_scales = key_encoder.feature_scale[-key_encoder.value_size :].chunk(head_count)[head]
        from_values = key_encoder.to_word_code[: key_encoder.value_size].chunk(head_count)[head]
        from_values[:, head * size : (head + 1) * size] = value_scales[:, None] * to_code / WORD_CODE_RATE
        key_encoder.from_word_code[head * size + torch.arange(size, device=base.device), dimensions] = (
            1 / WORD_CODE_RATE
        )
        to_output = to_residual[dimensions] * compute_output_scale(base, output_name, answers.inputs[output_name])
        hypernet.steering.initialize_pooling(layer, to_code, to_output)


def _calibrate_slot_layer(hypernet: "PointerHypernet", documents: Activations, answers: Activations) -> None:
    base = hypernet.base
    slot_layer = hypernet.slot_layer
    rank = hypernet.config.rank
    gate_name, _, down_name = slot_layer.targets
    mlp_inputs = torch.cat([answers.inputs[gate_name], documents.inputs[gate_name]])
    slot_layer.query_basis = fit_whitening(compute_moment(mlp_inputs.float()), rank)
    slot_layer.unit_key = slot_layer.compute_queries(mlp_inputs).mean(0)  # least squares, since queries are whitened

    slot_layer.embedding_mean = mean = base.model.lm_head.weight.mean(0, dtype=torch.float32)
    slot_layer.embedding_basis, hypernet.copy_rate = fit_token_basis(base, mean, rank, documents.ids, answers)
    down_inputs = answers.inputs[down_name]
    final_weight = get_norm_weight(base.decoder.norm)
    to_output = compute_output_scale(base, down_name, down_inputs) / final_weight
    slot_layer.output_basis = slot_layer.embedding_basis.T * to_output

    down_weight = base.linears[down_name].weight.float()
    logit_effects = (sample_embeddings(base, mean)[:4096] / to_output @ down_weight).std(0)
    activations = torch.cat([down_inputs, documents.inputs[down_name]]).float()
    slot_layer.neuron_order = (activations.square().mean(0).sqrt() * logit_effects).argsort()
    slot_layer.output_scale = compute_median_rms(answers.final)


def _select_template_tokens(batch: CalibrationBatch) -> tuple[Layout, np.ndarray]:
    """A token that occurs as often as there are sequences is taken to be part of the chat template."""
    qas = batch.qas
    indices = np.concatenate(qas.sequence_indices)
    ids = qas.ids[indices]
    return qas, indices[np.bincount(ids)[ids] >= len(qas.sequence_indices)]
