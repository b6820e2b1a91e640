import random
from os.path import commonprefix

import pytest
import torch

from ctx_to_lora.model.batching import PROMPT_SEQUENCES, PROMPT_TOKENS, batch_prompts


@pytest.mark.parametrize("seed", range(5))
def test_each_prompt_is_in_one_batch_within_the_limits(seed):
    rng = random.Random(seed)
    documents = [[index] * rng.choice([0, 200, 3000]) for index in range(6)]
    prompts = [rng.choice(documents) + rng.choices(range(99), k=rng.randint(1, 60)) for _ in range(400)]
    adapters = rng.choices([None, "a", "b"], k=len(prompts))
    batches = list(batch_prompts(prompts, adapters, torch.device("cpu")))
    assert sorted(index for batch in batches for group in batch for index in group) == list(range(400))
    for batch in batches:
        assert all(len({adapters[index] for index in group}) == 1 for group in batch)
        groups = [[prompts[index] for index in group] for group in batch]
        tokens = sum(sum(map(len, group)) - (len(group) - 1) * len(commonprefix(group)) for group in groups)  # noqa: RUF071
        assert tokens <= PROMPT_TOKENS["cpu"] and sum(map(len, batch)) <= PROMPT_SEQUENCES["cpu"]


def test_a_long_documents_questions_share_one_pass():
    prompts = [[7] * 7000 + [index] * 20 for index in range(50)]
    assert list(batch_prompts(prompts, [None] * 50, torch.device("cpu"))) == [[list(range(50))]]
