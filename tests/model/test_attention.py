"""Every backend against naive attention."""

import numpy as np
import pytest
import torch

from ctx_to_lora import CtxToLoraError
from ctx_to_lora.model.attention import PortableAttention, Settings
from ctx_to_lora.model.attention_backends import list_backends
from ctx_to_lora.model.flash_attention import FlashAttention2, FlashAttention3, FlashAttention4
from ctx_to_lora.model.flex_attention import FlexAttention
from ctx_to_lora.model.layout import Layout
from tests.model.mock_flash_attn import compute_naive_attention, install_flash_attn

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(params=[PortableAttention, FlexAttention, FlashAttention2, FlashAttention3, FlashAttention4])
def backend(request, monkeypatch, tmp_path):
    install_flash_attn(monkeypatch, tmp_path, versions=[2, 3, 4])
    monkeypatch.setattr(PortableAttention, "TILE_TOKENS", 16)
    return request.param


def sample_groups(rng):
    def sample_group():
        prefix = rng.integers(9, size=rng.choice([0, 3, 40]))
        return [np.r_[prefix, rng.integers(9, size=rng.integers(1, 50))] for _ in range(rng.integers(1, 5))]

    return [sample_group() for _ in range(rng.integers(1, 5))]


@pytest.mark.parametrize("seed", range(6))
def test_each_sequence_attends_as_it_does_alone(backend, seed):
    rng = np.random.default_rng(seed)
    layout = Layout.from_groups(sample_groups(rng))
    softcap = [None, 2.0][seed % 2]
    window = [None, 1, 17][seed % 3]
    q, k, v = (torch.tensor(rng.normal(size=(1, h, len(layout.ids), 16)), dtype=torch.float32) for h in (4, 2, 2))
    packed = backend(layout, CPU)(q, k, v, Settings(0, 0.7, softcap, window))[0]
    for rows in layout.sequence_indices:
        alone = compute_naive_attention(*(x[0, :, rows].transpose(0, 1) for x in (q, k, v)), 0.7, softcap, window)
        torch.testing.assert_close(packed[rows], alone, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_a_layout_holds_each_sequence(seed):
    groups = sample_groups(np.random.default_rng(seed))
    layout = Layout.from_groups(groups)
    for sequence, rows in zip([ids for group in groups for ids in group], layout.sequence_indices, strict=True):
        assert layout.ids[rows].tolist() == sequence.tolist()
        assert layout.positions[rows].tolist() == list(range(len(sequence)))


def test_a_shared_prefix_is_laid_out_once():
    layout = Layout.from_groups([[np.array([1, 2, 3]), np.array([1, 2, 4, 5])], [np.array([1, 2, 3])]])
    assert (layout.ids.tolist(), layout.group_lengths) == ([1, 2, 3, 4, 5, 1, 2, 3], [5, 3])


def compute_attention_weights(backend, keys, settings):
    """With one-hot values, the last token's output is its attention weights."""
    values = torch.eye(len(keys), 16)[None, None]
    k = torch.tensor(keys)[:, None] * torch.eye(1, 16)
    q = torch.eye(1, 16).expand(len(keys), -1)
    attention = backend(Layout.from_groups([[np.arange(len(keys))]]), CPU)
    return attention(q[None, None], k[None, None], values, settings)[0, -1, 0, : len(keys)]


def test_the_soft_cap_is_applied(backend):
    weights = compute_attention_weights(backend, [100.0, 60.0], Settings(0, 1.0, 50.0, None))
    torch.testing.assert_close(weights, torch.tensor([48.20, 41.68]).softmax(0), atol=0, rtol=0.01)


@pytest.mark.parametrize(("window", "seen"), [(4, range(6, 10)), (None, range(10))])
def test_the_window_is_applied(backend, window, seen):
    assert compute_attention_weights(
        backend, [0.0] * 10, Settings(0, 1.0, 50.0, window)
    ).nonzero().flatten().tolist() == list(seen)


def test_bfloat16_on_the_cpu_agrees_with_float32():
    layout = Layout.from_groups(sample_groups(np.random.default_rng(0)))
    settings = Settings(0, 0.25, None, None)
    q, k, v = (torch.randn(1, h, len(layout.ids), 16, generator=torch.manual_seed(h)).bfloat16() for h in (4, 2, 2))
    expected = PortableAttention(layout, CPU)(q.float(), k.float(), v.float(), settings)
    torch.testing.assert_close(
        PortableAttention(layout, CPU)(q, k, v, settings).float(), expected, atol=0.03, rtol=0.03
    )


@pytest.mark.parametrize("name", ["flash", "flex"])
def test_a_gpu_back_end_is_refused_on_the_cpu(name):
    with pytest.raises(CtxToLoraError, match="needs CUDA"):
        list_backends(name, CPU, torch.float32)


@pytest.mark.parametrize(("softcap", "window"), [(None, None), (2.0, None), (None, 5)])
def test_a_pack_of_one_sequence_equals_that_sequence_beside_another(softcap, window):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, head_count, 303, 8) for head_count in (4, 2, 2))
    settings = Settings(0, 0.3, softcap, window)
    alone = PortableAttention(Layout.from_groups([[np.arange(300)]]), q.device)
    together = PortableAttention(Layout.from_groups([[np.arange(300)], [np.arange(3)]]), q.device)
    actual = alone(*(x[:, :, :300] for x in (q, k, v)), settings)
    torch.testing.assert_close(actual, together(q, k, v, settings)[:, :300])
