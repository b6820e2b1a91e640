"""Every supported model type: packed logits, generation and learning."""

import random
import re

import numpy as np
import pytest
import torch

from ctx_to_lora import ContextModel, CtxToLoraError
from ctx_to_lora.data import QA, ChatFormat, DataConfig, Document, PackingConfig, prepare
from ctx_to_lora.eval import EvalConfig, evaluate
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.config import MemoryConfig
from ctx_to_lora.model.base import MODEL_TYPES
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.loop import fit
from ctx_to_lora.train.objective import HypernetObjective
from tests.tiny_models import build_context_model, load_base, load_stock_model, save_model, write_documents
from tests.tiny_tokenizers import TEXT

SUBJECTS = ("name", "city", "code")


@pytest.fixture(scope="module", params=MODEL_TYPES)
def model_directory(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp(request.param), request.param)


def test_packed_logits_equal_those_of_each_sequence_alone(model_directory):
    groups = [[np.arange(10, 40), np.r_[10:25, 90:99], np.arange(10, 16)], [np.array([7])], [np.arange(200, 230)]]
    layout = Layout.from_groups(groups)
    base = load_base(model_directory)
    packed_logits = base.compute_logits(base.run(*base.prepare_inputs(layout)))[0]
    stock = load_stock_model(model_directory)
    for ids, indices in zip([ids for group in groups for ids in group], layout.sequence_indices, strict=True):
        expected = stock(torch.tensor(ids)[None]).logits[0]
        torch.testing.assert_close(packed_logits[indices], expected, atol=2e-4, rtol=1e-4)


def test_generation_with_an_adapter_equals_that_of_the_merged_stock_model(model_directory):
    model = build_context_model(model_directory)
    adapter = model.internalize(TEXT)
    merged = load_stock_model(model_directory)
    for name, (a, b) in adapter.weights.items():
        merged.get_submodule(name).weight.data += b @ a
    question = "Where is the office, and when was it opened?"
    [prompt_ids] = model.chat.encode_prompts([question])
    output_ids = merged.generate(torch.tensor([prompt_ids]), max_new_tokens=10, eos_token_id=list(model.chat.stop_ids))
    expected = model.chat.decode([i for i in output_ids[0, len(prompt_ids) :].tolist() if i not in model.chat.stop_ids])
    assert model.generate(question, adapter, max_new_tokens=10) == expected


def test_a_bidirectional_gemma_3_is_refused(tmp_path):
    with pytest.raises(CtxToLoraError, match="use_bidirectional_attention"):
        load_base(save_model(tmp_path, "gemma3_text", use_bidirectional_attention=True))


def create_fact_sheets(values, count):
    rng = random.Random(count)
    for _ in range(count):
        facts = dict(zip(rng.sample(SUBJECTS, 3), rng.sample(values, 3), strict=True))
        text = " ".join(f"The {subject} is {value}." for subject, value in facts.items())
        yield Document(text, tuple(QA(f"What is the {subject}", (value,)) for subject, value in facts.items()))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_small_model_learns_to_recall_unseen_documents(model_type, tmp_path):
    """With the default layers and gain. The base is random, and no test value is ever trained on."""
    shape = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.15}
    if model_type == "gemma2":
        shape["final_logit_softcapping"] = 30.0
    directory = save_model(tmp_path / "base", model_type, **shape)
    chat = ChatFormat.from_pretrained(directory)
    words = sorted(set(re.findall(r"\b[a-z]{4,}\b", TEXT)) - {*SUBJECTS, "user", "model"})
    words = [
        word
        for word, ids in zip(words, chat.encode_documents(words), strict=True)
        if len(ids[0]) == chat.header_length + 1
    ]
    training_documents = create_fact_sheets(words[::3] + words[1::3], 600)
    corpus = prepare(DataConfig(train=write_documents(tmp_path / "train.jsonl", training_documents)), chat)
    torch.manual_seed(0)
    hypernet = checkpoint.build(MemoryConfig(rank=32, mixer_width=64), load_base(directory))
    objective = HypernetObjective(hypernet, TrainConfig(cache_gb=0, lr=5e-3))
    fit(objective, lambda epoch, width: corpus.packs(PackingConfig(300, 300), epoch=epoch))

    unseen = list(create_fact_sheets(words[2::3], 30))
    scores = evaluate(ContextModel(hypernet, chat), unseen, EvalConfig(max_new_tokens=4)).scores()
    assert scores["adapter"]["exact_match"] >= 70
    assert max(scores["other_adapter"]["exact_match"], scores["no_adapter"]["exact_match"]) <= 15
