import json
import shutil

import numpy as np
import peft
import pytest
import torch

from ctx_to_lora import Adapter, ContextModel, CtxToLoraError
from ctx_to_lora.model.adapter import stack_adapters
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Routing
from tests.tiny_models import build_context_model, load_stock_model, save_llama

TEXTS = ["The river runs through green fields.", "The museum has the largest collection of maps. " * 200]


def compute_logits(model, ids, adapter):
    base = model.base
    layout = Layout.from_groups([[np.array(ids)]])
    return base.compute_logits(
        base.run(*base.prepare_inputs(layout), Routing(stack_adapters([adapter], base), layout.group_lengths))
    )


@pytest.mark.parametrize("text", TEXTS, ids=["one chunk", "several chunks"])
def test_a_saved_adapter_gives_the_same_logits_in_stock_peft(model, base_directory, tmp_path, text):
    adapter = model.internalize(text)
    [ids] = model.chat.encode_prompts(["Where is the office?"])
    adapter.save_pretrained(tmp_path)
    reference = peft.PeftModel.from_pretrained(load_stock_model(base_directory), tmp_path)(torch.tensor([ids])).logits
    assert (reference - compute_logits(model, ids, None)).abs().max() > 0.1
    for actual in (adapter, Adapter.from_pretrained(tmp_path)):
        torch.testing.assert_close(compute_logits(model, ids, actual), reference, atol=5e-4, rtol=1e-3)


def test_a_batch_equals_its_rows_alone(model):
    adapters = model.internalize(TEXTS)
    for text, adapter in zip(TEXTS, adapters, strict=True):
        torch.testing.assert_close(adapter.weights, model.internalize(text).weights, atol=1e-3, rtol=1e-3)
    rows = [(question, adapter) for question in ("Who?", "Where is the main office?") for adapter in [*adapters, None]]
    answers = model.generate(*map(list, zip(*rows, strict=True)), max_new_tokens=6)
    assert answers == [model.generate(*row, max_new_tokens=6) for row in rows]
    assert len(set(answers[3:])) == 3  # so a misrouted adapter would show


def test_a_reloaded_checkpoint_makes_the_same_adapter(model, base_directory):
    original = build_context_model(base_directory).internalize(TEXTS[0])
    torch.testing.assert_close(model.internalize(TEXTS[0]).weights, original.weights, atol=1e-4, rtol=1e-3)


def test_another_base_is_refused_by_name(model, base_directory, checkpoint_directory, tmp_path):
    other = save_llama(tmp_path / "other", seed=1)
    message = f"made for the base {base_directory}, but the loaded base is {other}"
    with pytest.raises(CtxToLoraError, match=message):
        ContextModel.from_pretrained(checkpoint_directory, base=other)
    with pytest.raises(CtxToLoraError, match=message):
        build_context_model(other).generate("Who?", model.internalize(TEXTS[0]))


def test_a_later_format_is_refused(checkpoint_directory, tmp_path):
    path = shutil.copytree(checkpoint_directory, tmp_path / "later") / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(CtxToLoraError, match="format version 99"):
        ContextModel.from_pretrained(path.parent)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.internalize(" \n"), "The document is empty"),
        (lambda model: model.internalize(["text", b"bytes"]), "Document 2 must be text"),
        (lambda model: model.generate("Who?", "adapter/"), "is not an Adapter"),
        (lambda model: model.generate(["Who?", "Where?"], [None]), "2 prompts and 1 adapters"),
        (lambda model: model.generate("Who? " * 3000), "limit of 2048"),
    ],
)
def test_bad_input_is_refused(model, call, message):
    with pytest.raises(CtxToLoraError, match=message):
        call(model)
