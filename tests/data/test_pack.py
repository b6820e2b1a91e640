"""Packs in third-party training loops."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, Trainer, TrainingArguments

from ctx_to_lora.data import IGNORE, ChatFormat, Pack, PackingConfig, collate_packs
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.objective import HypernetObjective
from tests.data.samples import add_teacher_columns, generate_qa_rows, prepare_corpus, read_back, write_rows
from tests.tiny_models import build_context_model

PACKING = PackingConfig(256, 256)


@pytest.fixture(scope="module")
def corpus(llama, tmp_path_factory):
    chat = ChatFormat.from_pretrained(llama)
    rows = add_teacher_columns(chat, generate_qa_rows(8, qas=(1, 3)))
    return prepare_corpus(write_rows(tmp_path_factory.mktemp("data") / "qa.parquet", rows), chat, use_kl_loss=True)


def assert_packs_equal(actual, expected):
    assert isinstance(actual, Pack)
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def split_sequences(pack):
    ids, labels = (np.split(array, pack.cu_seqlens[1:-1]) for array in (pack.input_ids, pack.labels))
    return [{"input_ids": each.tolist(), "labels": own.tolist()} for each, own in zip(ids, labels, strict=True)]


@torch.no_grad()
def compute_unpacked_loss(model, packs):
    """The mean loss per labelled token, with one forward pass for each sequence."""
    rows = [{key: torch.tensor([value]) for key, value in row.items()} for p in packs for row in split_sequences(p)]
    counts = [int((row["labels"] != IGNORE).sum()) for row in rows]
    return sum(model(**row).loss.item() * count for row, count in zip(rows, counts, strict=True)) / sum(counts)


def test_items_equal_those_of_transformers_padding_free_collator(corpus):
    pack = corpus.packs(PACKING)[0]
    expected = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(split_sequences(pack))
    assert "max_length_q" in expected
    torch.testing.assert_close({key: pack[key] for key in expected}, expected)
    assert pack["context_ids"].tolist() == [pack.context_ids.tolist()]
    assert {tensor.device.type for tensor in vars(pack.to("meta")).values()} == {"meta"}


@pytest.mark.parametrize("options", [{}, {"batch_size": None}, {"num_workers": 2}])
def test_a_data_loader_gives_the_plans_packs(corpus, options):
    plan = corpus.packs(PACKING)
    for loaded, expected in zip(DataLoader(plan, **options), plan, strict=True):
        assert_packs_equal(loaded.to("cpu"), expected)


def test_a_batch_of_packs_is_one_larger_pack(corpus):
    plan = corpus.packs(PACKING)
    (joined,) = DataLoader(plan, batch_size=len(plan))
    assert len(plan) > 1 and read_back([joined.numpy()], corpus.chat) == read_back(plan, corpus.chat)
    assert joined.teacher_ids[:, 0].tolist() == joined.labels[joined.labels != IGNORE].tolist()


def test_a_plan_can_be_sent_to_a_spawned_worker(corpus):
    assert corpus.chat.encoder.fast is not None
    plan = corpus.packs(PACKING)
    assert_packs_equal(pickle.loads(pickle.dumps(plan))[0], plan[0])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_stock_model_gives_the_loss_of_the_unpacked_sequences(corpus, llama, attention):
    model = AutoModelForCausalLM.from_pretrained(llama, attn_implementation=attention)
    pack = corpus.packs(PACKING)[0]
    assert model(**pack).loss.item() == pytest.approx(compute_unpacked_loss(model, [pack]), rel=1e-5)


def test_the_manuals_example_runs(gemma, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text().partition("## Packs in your own loop")[2]
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    example = example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(gemma))
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec(example.replace("bundled/chats.jsonl", write_rows(tmp_path / "qa.jsonl", generate_qa_rows(3))), variables)
    model = variables["model"].eval()
    pack = variables["plan"][0]
    assert model(**pack).loss.item() == pytest.approx(compute_unpacked_loss(model, [pack]), rel=1e-5)


def test_trainer_trains_on_a_plan(corpus, llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(llama)
    plan = corpus.packs(PACKING)
    initial_loss = compute_unpacked_loss(model, plan)
    arguments = TrainingArguments(
        tmp_path, max_steps=1, per_device_train_batch_size=len(plan), use_cpu=True, report_to="none", save_strategy="no"
    )
    trainer = Trainer(model, arguments, data_collator=collate_packs, train_dataset=plan)
    assert trainer.train().training_loss == pytest.approx(initial_loss, rel=1e-5)
    assert compute_unpacked_loss(model, plan) < initial_loss


@pytest.mark.parametrize("set_format", ["torch", "list"])
def test_the_objective_takes_packs_in_any_format(corpus, llama, set_format):
    objective = HypernetObjective(build_context_model(llama).hypernet, TrainConfig(cache_gb=0)).eval()
    plan = prepare_corpus(chat=corpus.chat, source=corpus.data.train, use_kl_loss=True, set_format=set_format).packs(
        PACKING
    )
    objective.start(plan)
    assert objective(plan[0]).total.item() == objective(plan.build_arrays(0)).total.item()
