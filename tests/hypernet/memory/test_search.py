import math

import torch
import torch.nn.functional as F

from ctx_to_lora.hypernet.memory.neighbourhood import REACH, SPEED, Neighbourhood
from tests.tiny_models import SEARCHING, build_context_model


@torch.no_grad()
def test_the_neighbourhood_equals_its_definition():
    torch.manual_seed(0)
    neighbourhood = Neighbourhood(8, heads=2)
    mixed = torch.randn(40, 8)
    ids = torch.randint(12, (40,))
    boundary, gate, share = neighbourhood.to_heads(mixed).T.chunk(3)
    weights = neighbourhood(mixed, ids)
    for head, word, token in [(0, 3, 5), (1, 9, 2), (1, 0, 39), (0, 39, 1), (1, 7, 7)]:
        distance = SPEED * neighbourhood.by_distance[head, max(-REACH, min(token - word, REACH)) + REACH]
        between = F.softplus(3 * boundary[head, min(word, token) + 1 : max(word, token) + 1] - 4).sum()
        shares = (share[head] / 2).exp()
        own = 2 * gate[head, token].sigmoid() * shares[token] / shares[ids == ids[token]].sum()
        torch.testing.assert_close(weights[head, word, token], distance * math.exp(-between) * own, atol=0, rtol=1e-3)


@torch.no_grad()
def test_attending_to_one_word_queries_with_that_words_key(base_directory):
    """Each query head must be matched with its own value head, as transformers lays them out."""
    from transformers.models.llama.modeling_llama import repeat_kv

    search = build_context_model(base_directory, SEARCHING).hypernet.search
    search.head_weights.fill_(0.5 / SPEED)
    value = torch.randn(1, 2, 1, 16)  # [batch, value heads, tokens, depth]
    attended = repeat_kv(value, 2).transpose(1, 2).flatten()
    torch.testing.assert_close(attended @ search.to_queries(), value.flatten() @ search.to_keys(), atol=1e-4, rtol=1e-4)
