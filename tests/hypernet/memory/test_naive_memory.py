"""The memory hypernetwork's adapters against those of its naive implementation."""

import pytest
import torch

from ctx_to_lora.hypernet.config import MemoryConfig
from tests.hypernet.memory.naive_memory import compute_weight_updates
from tests.tiny_models import build_context_model, load_stock_model
from tests.tiny_tokenizers import TEXT


@pytest.mark.parametrize("search_layers", [[], [1, 2]], ids=["recall", "search"])
@pytest.mark.parametrize("separate", [False, True], ids=["embeddings", "separate"])
def test_internalize_equals_the_naive_implementation(base_directory, search_layers, separate):
    config = MemoryConfig(
        rank=8,
        layers=[1, 3],
        max_chunk_tokens=100,
        search_layers=search_layers,
        feature_layers=[0, 2],
        separate=separate,
        basis_size=24,
        mixer_width=16,
        dropout=0.1,
        gain=0.5,
    )
    model = build_context_model(base_directory, config)
    documents = ["The mill is old.", TEXT, "Maps"]
    chunks_by_document = model.split_chunks(documents)
    assert len(chunks_by_document[1]) > 1
    assert len(chunks_by_document[1][0]) - model.chat.header_length > 50  # longer than the mixer's receptive field

    stock = load_stock_model(base_directory)
    for chunks, adapter in zip(chunks_by_document, model.internalize(documents), strict=True):
        expected = compute_weight_updates(stock, config, model.hypernet.state_dict(), chunks, model.chat.header_length)
        assert adapter.weights.keys() == expected.keys()
        for name, (a, b) in adapter.weights.items():
            expected_update = torch.from_numpy(expected[name])
            assert (b @ a - expected_update).norm() < 2e-4 * expected_update.norm(), name
