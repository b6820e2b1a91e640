"""Analysis of adapters. Each function returns a pandas object that `plots` can draw."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from ctx_to_lora.context_model import ContextModel
from ctx_to_lora.data import Document
from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.eval.likelihood import compute_answer_losses
from ctx_to_lora.hypernet.contract import Chunks
from ctx_to_lora.hypernet.memory.network import MemoryHypernet
from ctx_to_lora.hypernet.pointer.network import PointerHypernet
from ctx_to_lora.model.adapter import Adapter
from ctx_to_lora.model.base import parse_layer_index


def spectrum(adapter: Adapter) -> pd.DataFrame:
    """Return the singular values of each module's weight update: one column per module, in descending order.

    Args:
        adapter: The adapter to analyze.
    """
    names = sorted(adapter.weights, key=lambda name: (parse_layer_index(name), name))
    cores = {name: torch.linalg.qr(b).R @ torch.linalg.qr(a.T).R.T for name, (a, b) in adapter.weights.items()}
    return pd.DataFrame({_shorten_name(name): pd.Series(torch.linalg.svdvals(cores[name]).numpy()) for name in names})


def norms(adapter: Adapter) -> pd.Series:
    """Return the Frobenius norm of each module's weight update.

    Args:
        adapter: The adapter to analyze.
    """
    return (spectrum(adapter) ** 2).sum() ** 0.5


def similarity(adapters: Mapping[str, Adapter], *, reference: Sequence[Adapter] = ()) -> pd.DataFrame:
    """Return the cosine between the weight updates of each pair of adapters. It does not depend on the other entries.

    Args:
        adapters: Two or more adapters, by label.
        reference: Adapters of unrelated documents. Their mean, which is what the hypernetwork adds for any document,
            is subtracted from each update first.
    """

    def compute_inner_product(one: Adapter, other: Adapter) -> float:
        pairs = ((one.weights[name], other.weights[name]) for name in one.weights.keys() & other.weights.keys())
        return sum(float(((a.double() @ c.double().T) * (b.double().T @ d.double())).sum()) for (a, b), (c, d) in pairs)

    require(len(adapters) > 1, "Give two or more adapters to compare.")
    require(
        not set(reference).intersection(adapters.values()),
        "`reference` holds an adapter that is being compared, which biases the cosines. Use other documents' adapters.",
    )
    operands = [*adapters.values(), *reference]
    gram = np.zeros((len(operands), len(operands)))
    for row, column in zip(*np.triu_indices(len(operands)), strict=True):
        gram[row, column] = gram[column, row] = compute_inner_product(operands[row], operands[column])
    coefficients = np.eye(len(adapters), len(operands))
    coefficients[:, len(adapters) :] = -1 / max(len(reference), 1)
    gram = coefficients @ gram @ coefficients.T
    magnitudes = np.sqrt(np.diag(gram))
    cosines = pd.DataFrame(gram / np.outer(magnitudes, magnitudes), list(adapters), list(adapters))
    return cosines.rename_axis(index="adapter", columns="adapter")


def layer_ablation(model: ContextModel, documents: Sequence[Document]) -> pd.Series:
    """Return the mean answer loss with the whole adapter, and with each of its layers removed in turn.

    Args:
        model: The base model and the hypernetwork.
        documents: Documents with QAs. The loss is on the first answer to each question.
    """
    require(
        model.hypernet.is_scalable,
        f"layer_ablation does not apply to the {model.hypernet.config.kind} hypernetwork, whose layers work only "
        "together. Use token_strengths or evaluate.",
    )
    adapters = model.internalize([document.context for document in documents])
    qas = [qa for document in documents for qa in document.qas]
    require(qas, "The documents have no questions to score.")

    def compute_ablated_loss(layer: int | None) -> float:
        ablated = [
            replace(
                each, weights={name: lora for name, lora in each.weights.items() if parse_layer_index(name) != layer}
            )
            for each in adapters
        ]
        attached = [adapter for adapter, document in zip(ablated, documents, strict=True) for _ in document.qas]
        return float(
            compute_answer_losses(model, [qa.prompt for qa in qas], [qa.answers[0] for qa in qas], attached).mean()
        )

    layers = sorted(set(map(parse_layer_index, model.hypernet.targets)))
    return pd.Series(
        {"whole": compute_ablated_loss(None)} | {f"without {layer}": compute_ablated_loss(layer) for layer in layers}
    )


@torch.no_grad()
def token_strengths(model: ContextModel, text: str) -> pd.DataFrame:
    """Return a table with the columns `token` and `strength`: how strongly each token of a document is stored.

    For the memory hypernetwork, the strength is a gate that is initialized to 1. For the pointer, it is the predicted
    probability that an answer copies the token, which decides whether the token gets a slot.

    Args:
        model: A model with a memory or pointer hypernetwork.
        text: The document.
    """
    hypernet = model.hypernet.eval()
    chat = model.context_chat
    if not isinstance(hypernet, MemoryHypernet | PointerHypernet):
        raise CtxToLoraError(f"The {hypernet.config.kind} hypernetwork does not store a document token by token.")
    tokens = []
    strengths = []
    for ids in model.split_chunks([text])[0]:
        tokens += [chat.detokenize([token]) for token in ids[chat.header_length :]]
        strengths += hypernet.compute_strengths(hypernet.encode([ids]), Chunks([ids], chat.header_length)).tolist()
    return pd.DataFrame({"token": tokens, "strength": strengths})


def _shorten_name(name: str) -> str:
    return f"{parse_layer_index(name)} {name.rpartition('.')[2]}"
