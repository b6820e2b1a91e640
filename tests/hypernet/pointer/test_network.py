"""The pointer's keys and slots, against plain references."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ctx_to_lora import ContextModel, CtxToLoraError
from ctx_to_lora.data import QA, DataConfig, Document, PackingConfig, prepare
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.contract import Chunks
from ctx_to_lora.hypernet.pointer.network import CONSTANT_SLOTS
from ctx_to_lora.hypernet.pointer.slots import LOGIT_OFFSET
from ctx_to_lora.model.adapter import stack_adapters
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Routing
from tests.hypernet.pointer.models import POINTER, create_objective, create_pointer_model
from tests.hypernet.pointer.naive_pointer import list_candidates
from tests.tiny_models import load_base, save_llama, write_documents
from tests.tiny_tokenizers import TEXT


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def summarize_chunks(model, ids):
    return model.hypernet.summarize(model.hypernet.encode(ids), Chunks(ids, model.chat.header_length))


def capture_slots(model, summaries):
    """The keys [slots, rank] and token ids [slots] that one document's slots get."""
    calls = []
    with model.hypernet.slot_layer.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
        model.hypernet([summaries])
    [(keys, ids)] = calls
    return keys[0], ids[0]


def compute_logits(base, loras, ids):
    return base.compute_logits(base.run(*base.prepare_inputs(Layout.from_groups([[ids]])), Routing(loras, [len(ids)])))


def test_the_slots_hold_the_naive_candidates_of_highest_priority(base_directory):
    model = create_pointer_model(base_directory, width=128, blocks=2, max_chunk_tokens=72)
    chunks = [*model.split_chunks([TEXT])[0][:1], *model.split_chunks(["The code is 4417."])[0]]
    candidates = list_candidates(model.hypernet, chunks, model.chat.header_length)
    capacity = POINTER.slots - CONSTANT_SLOTS
    assert len(candidates) > capacity
    _, expected_ids, expected_keys = zip(*sorted(candidates, key=lambda each: -each[0])[:capacity], strict=True)
    keys, ids = capture_slots(model, summarize_chunks(model, chunks))
    assert ids[CONSTANT_SLOTS:].tolist() == list(expected_ids)
    torch.testing.assert_close(keys[CONSTANT_SLOTS:], torch.stack(expected_keys), atol=1e-4, rtol=1e-4)


def test_a_chunks_summary_does_not_depend_on_its_pack(model):
    chunks = [ids for document in model.split_chunks(["a", TEXT, "The code is 4417."]) for ids in document]
    for summary, ids in zip(summarize_chunks(model, chunks), chunks, strict=True):
        torch.testing.assert_close(summary, summarize_chunks(model, [ids])[0], atol=2e-3, rtol=1e-3)


def test_merging_bounds_the_summaries_and_keeps_the_slots(model):
    summaries = summarize_chunks(model, model.split_chunks([TEXT])[0])
    merged = model.hypernet.merge(summaries)
    assert len(merged) == 2 < len(summaries)
    torch.testing.assert_close(capture_slots(model, merged), capture_slots(model, summaries))


def test_slots_that_do_not_fire_leave_the_output_of_the_empty_slots(model, monkeypatch):
    hypernet = model.hypernet
    slot_layer = hypernet.slot_layer
    ids = np.array(model.chat.encode_prompts(["Who leads the team?"])[0])
    steering = hypernet.steering()
    mlp_inputs = []
    hidden, attention = model.base.prepare_inputs(Layout.from_groups([[ids]]))
    model.base.run(
        hidden, attention, Routing(steering, [len(ids)]), captured_inputs={slot_layer.targets[0]: mlp_inputs}
    )
    query = slot_layer.compute_queries(mlp_inputs[0][0, -1])
    # Empty slots rely on this product being one. On a random base it varies from query to query.
    monkeypatch.setitem(slot_layer._buffers, "unit_key", query / query.square().sum())

    def compute_change(slot_logit):
        keys = ((slot_logit - LOGIT_OFFSET) * slot_layer.unit_key).expand(1, POINTER.slots, -1)
        slots = slot_layer(keys, torch.arange(300, 300 + POINTER.slots)[None])
        empty = compute_logits(model.base, steering | hypernet.compute_empty_slots(), ids)
        return (compute_logits(model.base, steering | slots, ids) - empty)[0, -1].abs().max()

    assert compute_change(-15) < 1e-3 < 1 < compute_change(0)


def test_a_document_of_one_token(model):
    [[chunk]] = model.split_chunks(["office"])
    assert len(chunk) == model.chat.header_length + 1
    _, ids = capture_slots(model, summarize_chunks(model, [chunk]))
    assert sorted(ids[CONSTANT_SLOTS:][ids[CONSTANT_SLOTS:] >= 0].tolist()) == sorted([chunk[-1], ids[0]])
    assert compute_logits(model.base, stack_adapters([model.internalize("office")], model.base), chunk).isfinite().all()


def test_calibration_needs_only_one_short_document(model, tmp_path):
    def create_packs(context):
        path = write_documents(tmp_path / f"{context}.jsonl", [Document(context, (QA("What?", ("office",)),))])
        return prepare(DataConfig(train=path), model.chat).packs(PackingConfig(256, 256))

    fresh = ContextModel(checkpoint.build(POINTER, model.base), model.chat)
    objective = create_objective(fresh)
    with pytest.raises(CtxToLoraError, match="too few to calibrate"):
        objective.start(create_packs("office"))
    packs = create_packs("The office")
    objective.start(packs)
    with torch.enable_grad():
        objective(packs[0]).total.backward()
    assert all(weight.grad is None or weight.grad.isfinite().all() for weight in objective.parameters())
    assert (
        compute_logits(model.base, stack_adapters([fresh.internalize(TEXT)], model.base), np.arange(10, 30))
        .isfinite()
        .all()
    )


def test_unsupported_settings_are_refused(llama, tmp_path):
    with pytest.raises(CtxToLoraError, match="activation is 'relu'"):
        checkpoint.build(POINTER, load_base(save_llama(tmp_path, hidden_act="relu")))
    with pytest.raises(CtxToLoraError, match=r"hypernet\.slots is 16"):
        checkpoint.build(replace(POINTER, slots=16), load_base(llama))
