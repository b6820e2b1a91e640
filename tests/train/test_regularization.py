from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from ctx_to_lora.train import regularization
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.loop import fit
from ctx_to_lora.train.objective import HypernetObjective
from ctx_to_lora.train.regularization import UnrelatedRegularizer
from tests.tiny_models import build_context_model, build_fact_packs

SOURCES = [["Name a river.", "Write about maps.", "Is the mill old?"], ["What is north?"]]


@pytest.fixture(scope="module")
def model(llama):
    return build_context_model(llama)


@pytest.fixture(scope="module")
def unrelated(model):
    return UnrelatedRegularizer(SOURCES, model.base, model.chat, size=2)


@torch.no_grad()
def compute_divergence(objective, batch, loras):
    answers = batch.answers
    return batch.compute_divergence(objective.base, objective.compute_hidden_states(answers, loras)) / len(
        answers.targets
    )


def test_a_batch_holds_the_bare_bases_answer_to_a_prompt_of_each_source(model, unrelated):
    objective = HypernetObjective(model.hypernet, TrainConfig(cache_gb=0))
    asked = []
    for batch in unrelated.batches:
        first, second = map(model.chat.detokenize, batch.answers.groups[0])
        [prompt] = [prompt for prompt in SOURCES[0] if prompt in first]
        asked.append(prompt)
        assert SOURCES[1][0] in second
        answer = model.generate(prompt, max_new_tokens=TrainConfig.unrelated_tokens)
        assert model.chat.decode(batch.answers.targets).startswith(answer)
        assert compute_divergence(objective, batch, {}) < 1e-4
    assert sorted(asked) == sorted(SOURCES[0])


def test_training_with_unrelated_prompts_preserves_their_answers(llama, model, unrelated):
    config = TrainConfig(cache_gb=0, lr=1e-2, warmup_steps=1)
    packs = build_fact_packs(model.chat, documents=1)

    def measure_trained_divergence(batches):
        objective = HypernetObjective(
            build_context_model(llama).hypernet, replace(config, epochs=30), unrelated=batches
        )
        fit(objective, lambda epoch, width: packs)
        return sum(
            compute_divergence(objective, batch, objective.compute_loras(packs[0])) for batch in unrelated.batches
        )

    assert measure_trained_divergence(unrelated) < 0.5 * measure_trained_divergence(None)


def test_cached_answers_are_reused_only_for_the_same_prompts_and_length(model, unrelated, tmp_path):
    def create_regularizer(sources, answer_tokens=TrainConfig.unrelated_tokens):
        return UnrelatedRegularizer(sources, model.base, model.chat, 2, answer_tokens, tmp_path)

    create_regularizer(SOURCES)
    with patch.object(regularization, "generate_groups", side_effect=regularization.generate_groups) as generate:
        for cached, expected in zip(create_regularizer(SOURCES).batches, unrelated.batches, strict=True):
            torch.testing.assert_close(cached.teacher, expected.teacher)
            assert cached.answers.layout.ids.tolist() == expected.answers.layout.ids.tolist()
        assert generate.call_count == 0
        [path] = tmp_path.iterdir()
        path.write_bytes(path.read_bytes()[:-9])
        create_regularizer(SOURCES)
        create_regularizer(SOURCES[:1])
        create_regularizer(SOURCES, 2)
        assert generate.call_count == 3
