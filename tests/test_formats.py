"""Files that an earlier version wrote. Never write them again: add a directory for each new format version."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ctx_to_lora import Adapter, ContextModel, Memory

STORED = Path(__file__).with_name("format_1")


@pytest.fixture(scope="module")
def stored_model():
    return ContextModel.from_pretrained(STORED / "checkpoint", base=STORED / "base", device="cpu")


def assert_equals_stored_adapter(adapter):
    expected = Adapter.from_pretrained(STORED / "adapter")
    torch.testing.assert_close(adapter.weights, expected.weights, atol=1e-5, rtol=1e-4)
    assert adapter.chat_template == expected.chat_template


def test_a_checkpoint_opens_whole_and_gives_the_stored_adapter(stored_model):
    expected_state = load_file(STORED / "checkpoint/hypernet.safetensors")
    torch.testing.assert_close(dict(stored_model.hypernet.state_dict()), expected_state)
    assert_equals_stored_adapter(stored_model.internalize("The mill is old."))


def test_a_memory_gives_the_stored_adapter_and_accepts_subtraction_of_its_text(stored_model):
    memory = Memory.load(STORED / "memory.safetensors")
    assert_equals_stored_adapter(stored_model.solve(memory))
    assert (memory - stored_model.read("The mill is old.")).sums.norm() < 1e-5 * memory.sums.norm()


def test_smollm2_135m_squad_gives_the_stored_adapter_and_memory_fingerprint():
    """Each module's update is stored as four random projections. Users' saved memories hold the fingerprint."""
    expected = json.loads((STORED / "smollm2-135m-squad.json").read_text())
    model = ContextModel.from_pretrained("smollm2-135m-squad", device="cpu")
    assert model.read(expected["document"]).hypernet == expected["memory_fingerprint"]
    weights = model.internalize(expected["document"]).weights
    assert weights.keys() == expected["projected_updates"].keys()
    for name, (a, b) in weights.items():
        rng = np.random.RandomState(0)
        projections = rng.normal(size=(4, len(b))) @ (b @ a).numpy() @ rng.normal(size=a.shape[1])
        expected_projections = expected["projected_updates"][name]
        assert np.linalg.norm(projections - expected_projections) < 5e-3 * np.linalg.norm(expected_projections), name


def test_an_adapter_opens_whole_and_without_its_padding():
    adapter = Adapter.from_pretrained(STORED / "adapter")
    tensors = load_file(STORED / "adapter/adapter_model.safetensors")
    assert (adapter.base.name, len(adapter.weights), len(tensors)) == ("micro", 5, 10)
    assert "<|im_start|>" in adapter.chat_template
    assert {len(a) for a, _ in adapter.weights.values()} == {2, 16}
    for name, (a, b) in adapter.weights.items():
        stored_a, stored_b = (tensors[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
        torch.testing.assert_close(b @ a, stored_b @ stored_a)
