import numpy as np
import pytest
import torch

from ctx_to_lora.hypernet.contract import Chunks
from ctx_to_lora.hypernet.memory.chunk_batches import MIN_LENGTH_RATIO, ChunkBatches
from tests.tiny_models import SEARCHING, build_context_model


@pytest.mark.parametrize("seed", range(5))
def test_padding_is_bounded_and_reversible(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(3, 1.5, 40).astype(int).tolist()
    x = torch.randn(sum(lengths), 3)
    batches = ChunkBatches(lengths, x.device)
    padded = batches.pad(x)
    assert sum(batch.numel() for batch in padded) <= x.numel() / MIN_LENGTH_RATIO["cpu"]
    assert torch.equal(batches.join_tokens(padded), x)
    expected = torch.stack([chunk.sum(0) for chunk in x.split(lengths)])
    torch.testing.assert_close(batches.join_chunks([batch.sum(1) for batch in padded]), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_chunks_summary_is_the_same_in_a_padded_batch(llama):
    hypernet = build_context_model(llama, SEARCHING).hypernet
    rng = np.random.default_rng(0)
    ids = [rng.integers(30, size=length) for length in (45, 4, 50, 20, 48, 22)]

    def summarize_chunks(ids):
        return hypernet.summarize(hypernet.encode(ids), Chunks(ids, header_length=3))

    expected = torch.cat([summarize_chunks([chunk]) for chunk in ids])
    torch.testing.assert_close(summarize_chunks(ids), expected, atol=1e-3, rtol=1e-3)
