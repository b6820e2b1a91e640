import numpy as np
import torch

from ctx_to_lora.hypernet.checkpoint import build
from ctx_to_lora.hypernet.config import PointerConfig
from tests.tiny_models import load_base


def test_the_cache_key_changes_with_the_query_layers(llama):
    base = load_base(llama)
    first, second = (build(PointerConfig(layers=[layer]), base) for layer in (-1, -2))
    chunks = [np.arange(3, 12)]
    assert not torch.equal(first.encode(chunks), second.encode(chunks))
    assert first.encoding != second.encoding
    assert first.encoding == build(PointerConfig(layers=[-1], width=64), base).encoding
