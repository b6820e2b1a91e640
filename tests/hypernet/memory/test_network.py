import pytest
import torch

from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.config import MemoryConfig
from ctx_to_lora.hypernet.memory.mixer import REACH, Mixer
from tests.tiny_models import load_base, save_gemma


def test_gemma_2b_gets_five_layers_of_its_upper_half(tmp_path):
    hypernet = checkpoint.build(MemoryConfig(), load_base(save_gemma(tmp_path, num_hidden_layers=26)))
    assert (hypernet.config.layers, hypernet.config.feature_layers) == ([13, 16, 19, 22, 25], [12, 19])


@pytest.mark.parametrize("lengths", [[1], [3, 1, 120], [REACH, REACH + 1]])
def test_the_mixer_equals_its_definition_on_each_chunk(lengths):
    torch.manual_seed(0)
    mixer = Mixer(12, 8, 0.0)
    x = torch.randn(sum(lengths), 12)
    for chunk, mixed in zip(x.split(lengths), mixer(x, lengths).split(lengths), strict=True):
        own = mixer.project(chunk)
        distance = (torch.arange(len(own))[:, None] - torch.arange(len(own))).abs()
        weights = torch.exp(-distance / 8) / 6 * (distance > 0) * (distance <= REACH)
        views = [own, torch.cat([0 * own[:1], own[:-1]]), mixer.nearby(own.T).T, weights @ own]
        torch.testing.assert_close(mixed, mixer.combine(torch.cat(views, -1)), atol=1e-5, rtol=1e-4)
