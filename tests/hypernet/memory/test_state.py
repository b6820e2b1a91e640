from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ctx_to_lora import CtxToLoraError, Memory
from ctx_to_lora.hypernet.contract import Chunks
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.filler import Filler, join_documents
from tests.tiny_models import build_context_model

TEXTS = ["The river runs north. " * 300, "The museum has maps.", "The mill is old."]


@torch.no_grad()
def recompute_adapter(model, texts):
    """The adapter of one document that has all these texts' chunks."""
    hypernet = model.hypernet
    chunks = Chunks([ids for document in model.split_chunks(texts) for ids in document], model.chat.header_length)
    return {
        name: b[0].T for name, (_, b) in hypernet([hypernet.summarize(hypernet.encode(chunks.ids), chunks)]).items()
    }


def assert_holds(adapter, expected):
    for name, (_, b) in adapter.weights.items():
        assert (b - expected[name]).norm() < 1e-3 * b.norm()


def test_adding_and_subtracting_equal_rebuilding(model):
    long, maps, mill = model.read(TEXTS)
    assert len(model.split_chunks(TEXTS)[0]) > 1
    assert_holds(model.solve(long + maps + mill), recompute_adapter(model, TEXTS))
    assert_holds(model.solve(long + maps + mill - long), recompute_adapter(model, TEXTS[1:]))
    assert_holds(model.internalize(TEXTS[0]), recompute_adapter(model, TEXTS[:1]))
    assert model.solve(long + maps).rank == model.solve(maps).rank


def test_mismatched_memories_are_rejected(model, base_directory):
    maps, mill = model.read(TEXTS[1:])
    with pytest.raises(CtxToLoraError, match="never added"):
        maps + mill - mill - mill
    other = build_context_model(base_directory, replace(model.hypernet.config, gain=0.5))
    for mixing in (lambda: other.solve(maps), lambda: maps + other.read(TEXTS[2])):
        with pytest.raises(CtxToLoraError, match="another checkpoint"):
            mixing()


def test_a_stored_memory_serves_the_reloaded_checkpoint(model, base_directory, tmp_path):
    memory = build_context_model(base_directory).read(TEXTS[1])
    memory.save(tmp_path / "notes.safetensors")
    with pytest.raises(CtxToLoraError, match="already holds"):
        memory.save(tmp_path / "notes.safetensors")
    assert_holds(model.solve(Memory.load(tmp_path / "notes.safetensors")), recompute_adapter(model, TEXTS[1:2]))
    with pytest.raises(CtxToLoraError, match="damaged, or not from"):
        Memory.load(base_directory / "model.safetensors")


def test_format_1_opens():
    memory = Memory.load(Path(__file__).with_name("memory_format_1.safetensors"))
    assert (memory.sums.tolist(), memory.texts, memory.hypernet) == ([[[1.0, 2.0]]], Counter(digest=2), "reader")


def test_filler_grows_from_near_zero_to_its_limit(model):
    filler = Filler(TEXTS, model.hypernet, model.chat, TrainConfig(filler_chunks=2, filler_repeats=100))
    torch.manual_seed(0)
    first, last = (
        torch.stack(
            [each.sum() - 1 for each in filler.add_filler([torch.ones(1, 1)] * 300, torch.ones(2, 1), progress)]
        )
        / 2
        for progress in (0, 1)
    )
    assert len(filler.draw().ids) == 2
    assert first.max() < 0.011 and 0.99 < last.min() < 1.2 and 90 < last.max() < 100.1


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_joined_document_keeps_its_own_summaries_and_gets_no_other_twice(count):
    torch.manual_seed(0)
    documents = list(torch.eye(count)[:, None])
    totals = torch.stack([torch.stack([each.sum(0) for each in join_documents(documents, 0.3)]) for _ in range(300)])
    assert totals.diagonal(0, 1, 2).eq(1).all() and totals.max() == 1
    assert totals.sum(2).gt(1).float().mean().item() == pytest.approx(0.3 * (count > 1), abs=0.05)
