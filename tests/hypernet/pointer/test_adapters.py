"""Every function that takes a checkpoint or an adapter either supports the pointer's or rejects it."""

from dataclasses import replace

import pytest
import torch

from ctx_to_lora import Adapter, CtxToLoraError, Memory
from ctx_to_lora.data import read_documents
from ctx_to_lora.eval import layer_ablation, needle_recall, norms, similarity, token_strengths
from ctx_to_lora.eval.distillation import distill_adapter
from ctx_to_lora.hypernet.pointer.network import CONSTANT_SLOTS
from ctx_to_lora.model.adapter import stack_adapters
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.config import ModelConfig
from tests.hypernet.pointer.models import POINTER, create_pointer_model
from tests.hypernet.pointer.test_network import capture_slots, summarize_chunks
from tests.tiny_tokenizers import TEXT

NOTE = "The code is 4417."


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.weights, expected.weights)


def test_memories_add_subtract_and_reload(model, tmp_path):
    text, note = model.read(TEXT), model.read(NOTE)
    assert_same_weights(model.solve(text + note - note), model.internalize(TEXT))
    assert_same_weights(model.solve(text + note + note - text - note), model.internalize(NOTE))
    assert (text + note - note).summaries.keys() == text.summaries.keys()
    (text + note).save(tmp_path / "memory.safetensors")
    both = model.build_adapter(torch.cat([*model.summarize_documents([TEXT]), *model.summarize_documents([NOTE])]))
    assert_same_weights(model.solve(Memory.load(tmp_path / "memory.safetensors")), both)
    with pytest.raises(CtxToLoraError, match="never added"):
        text - note
    (note - note).save(tmp_path / "empty.safetensors")
    with pytest.raises(CtxToLoraError, match="holds no text"):
        model.solve(Memory.load(tmp_path / "empty.safetensors"))


def test_adapters_share_their_common_factors_and_stack_them_once(model):
    one, other = model.internalize([TEXT, NOTE])
    base = Base.load(ModelConfig(model.base.identity.name, "cpu", "bfloat16"))
    together, alone = stack_adapters([one, other], base), stack_adapters([other], base)
    own_bytes = 0
    for name, matrices in one.weights.items():
        for side, matrix in enumerate(matrices):
            is_shared = (name, side) in model.hypernet.list_shared_factors()
            assert (matrix is other.weights[name][side]) == is_shared
            assert (together[name][side] is alone[name][side]) == is_shared
            assert torch.equal(together[name][side][0], matrix.T.bfloat16())
            own_bytes += 0 if is_shared else matrix.nbytes
    assert one.nbytes == own_bytes
    assert not any(lora.b[1].any() for lora in stack_adapters([one, None], base).values())


def test_a_change_of_weights_reaches_new_adapters_only(llama):
    model = create_pointer_model(llama)

    before = model.internalize(NOTE)
    model.hypernet.steering.b[0].data *= 2
    model.hypernet.slot_layer.query_basis *= 2
    after = model.internalize(NOTE)
    for name, side in ((model.hypernet.steering.targets[0], 1), (model.hypernet.slot_layer.targets[0], 0)):
        torch.testing.assert_close(after.weights[name][side], 2 * before.weights[name][side])


def test_a_strength_scales_only_the_slots_also_after_reloading(model, tmp_path):
    model.internalize(NOTE).save_pretrained(tmp_path)
    slot_layer = model.hypernet.slot_layer
    for adapter in (model.internalize(NOTE), Adapter.from_pretrained(tmp_path)):
        assert_same_weights(adapter.scaled(1), adapter)
        assert not any(b.any() for _, b in adapter.scaled(0).weights.values())
        for name, (a, b) in adapter.scaled(3).weights.items():
            torch.testing.assert_close((a, b / (3 if name == slot_layer.targets[1] else 1)), adapter.weights[name])
        assert not adapter.weights[slot_layer.targets[1]][1][slot_layer.neuron_order[POINTER.slots :]].any()
        with pytest.raises(CtxToLoraError, match="0 or more"):
            adapter.scaled(-1)
        with pytest.raises(CtxToLoraError, match="strengths 0 and 1"):
            replace(adapter, strength_module=None).scaled(2)


def test_pruning_a_long_text_loses_no_slot_of_a_sum(model):
    texts = [TEXT, TEXT.upper(), NOTE]
    chunk_summaries = [summarize_chunks(model, chunks) for chunks in model.split_chunks(texts)]
    text, upper, note = model.read(texts)
    assert len(*text.summaries.values()) < len(chunk_summaries[0])
    for memory, indices in [(text + upper + note, [0, 1, 2]), (text + upper + note - upper, [0, 2])]:
        expected = model.build_adapter(torch.cat([chunk_summaries[index] for index in indices]))
        torch.testing.assert_close(model.solve(memory).weights, expected.weights, atol=1e-3, rtol=1e-3)


def test_the_strongest_tokens_are_those_that_get_slots(model):
    strengths = token_strengths(model, TEXT)
    _, ids = capture_slots(model, next(model.summarize_documents([TEXT])))
    copied = [model.chat.detokenize([token_id]) for token_id in ids[CONSTANT_SLOTS:].tolist() if token_id != ids[0]]
    assert copied
    assert sorted(strengths.nlargest(len(copied), "strength")["token"]) == sorted(copied)


def test_the_analyses_run_or_refuse(model):
    one, other = model.internalize([TEXT, NOTE])
    assert len(norms(one)) == len(model.hypernet.targets) and (norms(one) > 0).all()
    assert abs(similarity({"one": one, "other": other}).loc["one", "other"]) < 1
    assert len(needle_recall(model, TEXT, [60], per_depth=1)) == 5
    with pytest.raises(CtxToLoraError, match="layer_ablation does not apply to the pointer"):
        layer_ablation(model, read_documents("generated/fact_sheets", "train[:1]"))


def test_the_distillation_baseline_has_the_steering_rank(model, monkeypatch):
    monkeypatch.setattr("ctx_to_lora.eval.distillation.generate_examples", lambda model, text: [])
    assert distill_adapter(model, NOTE, steps=1, lr=1e-3).rank == POINTER.steering_rank
