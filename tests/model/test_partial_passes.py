"""Forward passes that skip tokens, against the full pass."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from ctx_to_lora.model.base import MODEL_TYPES, PROJECTIONS, Base, module_name
from ctx_to_lora.model.deduplication import DeduplicatedAttention, find_distinct_tokens
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Lora, Routing
from tests.tiny_models import FAMILY_SETTINGS, SHAPE, build_random_model


@pytest.fixture(scope="module", params=MODEL_TYPES)
def base(request):
    config = AutoConfig.for_model(request.param, **SHAPE | FAMILY_SETTINGS[request.param])
    return Base(build_random_model(config), request.param)


def build_layout(seed):
    """Sequences over two token ids, so that many prefixes are equal."""
    rng = np.random.default_rng(seed)
    return Layout.from_groups(
        [[rng.choice([3, 259], rng.integers(1, 14)) for _ in range(size)] for size in (4, 1, 2, 6)]
    )


@pytest.mark.parametrize("seed", range(20))
def test_each_distinct_prefix_has_one_token(seed):
    layout = build_layout(seed)
    prefixes = {
        index: tuple(layout.ids[indices[: position + 1]])
        for indices in layout.sequence_indices
        for position, index in enumerate(indices)
    }
    distinct, inverse = find_distinct_tokens(layout)
    assert len(distinct) == len(set(prefixes.values()))
    assert all(prefixes[distinct[inverse[index]]] == prefix for index, prefix in prefixes.items())


def test_deduplicated_tokens_give_the_same_states(base):
    hidden, attention = base.prepare_inputs(build_layout(0))
    distinct = DeduplicatedAttention(attention)
    states = base.run(distinct.select_distinct(hidden), distinct)
    assert states.shape[1] < hidden.shape[1]
    torch.testing.assert_close(distinct.restore_duplicates(states), base.run(hidden, attention), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("recompute", [False, True])
def test_output_indices_give_the_same_states_and_gradients(base, recompute):
    layout = build_layout(1)
    indices = np.concatenate([each[-2:] for each in layout.sequence_indices])
    torch.manual_seed(0)
    shapes = {name: base.linears[name].weight.shape for name in (module_name(3, each) for each in PROJECTIONS)}
    loras = {name: Lora(torch.randn(4, n, 2) / 9, torch.randn(4, 2, m) / 9) for name, (m, n) in shapes.items()}
    factors = [factor.requires_grad_() for lora in loras.values() for factor in lora]
    arguments = (*base.prepare_inputs(layout), Routing(loras, layout.group_lengths))
    results = [
        (states, torch.autograd.grad(states.square().mean(), factors))
        for states in (
            base.run(*arguments, output_indices=indices, recompute=recompute),
            base.run(*arguments)[:, indices],
        )
    ]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
