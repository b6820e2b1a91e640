from dataclasses import replace

import numpy as np
import pytest
import torch

from ctx_to_lora.engine.runtime import Runtime
from ctx_to_lora.engine.sampling import SamplingParams
from ctx_to_lora.engine.scheduler import Scheduler, SchedulerLimits
from ctx_to_lora.engine.sequence import SequenceGroup, SequenceState
from ctx_to_lora.model.base import module_name
from tests.hypernet.pointer.models import create_pointer_model

PREFIX = np.arange(20, 32)
DOCUMENTS = ["The access code is 4821.", "The office opens at nine."]


@pytest.fixture(scope="module")
def pointer(base_directory):
    return create_pointer_model(base_directory)


def test_a_cached_prefix_changes_no_logits_and_is_not_computed_again(pointer, monkeypatch):
    one, other = pointer.internalize(DOCUMENTS)
    adapters = [one, None, other, one.scaled(0), other, one, None]
    rng = np.random.default_rng(0)
    prompts = [[np.r_[PREFIX, rng.integers(10, 1000, 1 + n)] for n in range(1 + g % 3)] for g in range(len(adapters))]
    prompts[4] = [PREFIX]
    prompts[5][1][3] = 7

    def compute_logits(runtime):
        """With 6 sequences at most, later prompts are prefilled while others decode."""
        logits = []
        token_counts = []
        monkeypatch.setattr(runtime.runner, "record_step", token_counts.append)
        scheduler = Scheduler(pointer.base, SchedulerLimits(6, 999, 999), lambda _, rows: logits.append(rows), runtime)
        for g, adapter in enumerate(adapters):
            sequences = [SequenceState(ids, (), SamplingParams(2 + g), None) for ids in prompts[g]]
            scheduler.add_group(SequenceGroup(sequences, lambda adapter=adapter: adapter))
        while scheduler.has_work:
            scheduler.run_step()
        return torch.cat(logits), sum(token_counts)

    expected, plain_token_count = compute_logits(Runtime(pointer.base))
    actual, token_count = compute_logits(Runtime(pointer.base, PREFIX))
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)
    assert plain_token_count - token_count == 4 * len(PREFIX)  # groups 0, 1, 2 and 6


def test_only_adapters_with_the_same_keys_and_values_share_a_prefix(pointer, model):
    one, other = pointer.internalize(DOCUMENTS)
    cache = Runtime(pointer.base, PREFIX).prefix_cache
    prompts = [np.r_[PREFIX, 5]]
    assert cache.load_prefix(prompts, one) is cache.load_prefix(prompts, other) is not cache.load_prefix(prompts, None)
    name = module_name(pointer.base.depth - 1, "v_proj")
    without_module = {key: pair for key, pair in one.weights.items() if key != name}
    a, b = one.weights[name]
    for weights in (without_module, {**one.weights, name: (a, 2 * b)}):
        assert cache.load_prefix(prompts, replace(one, weights=weights)) is None
    assert cache.load_prefix(prompts, model.internalize(DOCUMENTS[0])) is None
