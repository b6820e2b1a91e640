"""The options that change what is predicted."""

import numpy as np
import pytest

from ctx_to_lora.data import IGNORE, DataConfig, Document, PackingConfig
from ctx_to_lora.data.readers.conversations import summarize_chat
from ctx_to_lora.data.tokenization.targets import REPEAT_PROMPT, Targets
from ctx_to_lora.data.tokenization.template import build_messages
from tests.data.samples import add_teacher_columns, generate_qa_rows, prepare_corpus, read_back, write_rows

ROWS = [row | {"variation": f"again {row['context']}"} for row in generate_qa_rows(8, qas=(2, 2))]


@pytest.fixture
def source(tmp_path):
    return write_rows(tmp_path / "qa.jsonl", ROWS)


def test_add_ctx_to_chat_without_context_ids(chat, source):
    corpus = prepare_corpus(source, chat, need_ctx_ids=False, add_ctx_to_chat=True)
    assert not len(corpus.packs(PackingConfig())[0].context_ids)
    prompts = {answer: prompt for _, prompt, answer in read_back(corpus, chat)}
    for row in ROWS:
        assert f"user\n{row['context']}\n\n{row['prompts'][1]}" in prompts[row["responses"][1]]


@pytest.mark.parametrize(("rng", "least", "most"), [(0, 0, 0), (0.3, 40, 80), (1, 200, 200)])
def test_add_repeat_prompt(chat, tmp_path, rng, least, most):
    corpus = prepare_corpus(
        write_rows(tmp_path / "qa.jsonl", generate_qa_rows(200)), chat, add_repeat_prompt=True, repeat_prob=rng
    )
    repeats = [(context, answer) for context, prompt, answer in read_back(corpus, chat) if REPEAT_PROMPT in prompt]
    assert least <= len(repeats) <= most and all(context == answer for context, answer in repeats)


def test_a_document_in_several_shards_gets_its_added_qas_once(chat, tmp_path, small_batches):
    rows = [{"context": f"doc{row % 2}", "question": f"q{row}", "answer": "a"} for row in range(12)]
    corpus = prepare_corpus(
        write_rows(tmp_path / "qa.jsonl", rows), chat, add_repeat_prompt=True, add_negative_prompt=True
    )
    assert len(read_back(corpus, chat)) == 12 + 2 * 2


def test_add_negative_prompt_asks_about_another_document_in_the_prompt(chat, source):
    owner = {answer: row["context"] for row in ROWS for answer in row["responses"]}
    found = read_back(prepare_corpus(source, chat, add_negative_prompt=True), chat)
    negatives = [(context, prompt, answer) for context, prompt, answer in found if owner[answer] != context]
    assert [context for context, _, _ in negatives] == [row["context"] for row in ROWS]
    assert all(owner[answer] in prompt for _, prompt, answer in negatives)


def test_is_pretrain_has_no_template_and_loss_on_all_the_text(chat, source):
    corpus = prepare_corpus(source, chat, is_pretrain=True)
    assert read_back(corpus, chat) == [
        (
            r["context"],
            "",
            "{}\n\n{}\n{}\n\n{}\n{}".format(r["context"], *np.ravel([r["prompts"], r["responses"]], "F")),
        )
        for r in ROWS
    ]
    (pack,) = corpus.packs(PackingConfig())
    assert np.array_equal(pack.labels == IGNORE, pack.position_ids == 0)


@pytest.mark.parametrize("is_pretrain", [False, True])
def test_is_paraphrased_trains_both_directions(chat, tmp_path, is_pretrain):
    source = write_rows(tmp_path / "pairs.jsonl", [{"context": "one wording", "variation": "another"}])
    found = read_back(prepare_corpus(source, chat, is_paraphrased=True, is_pretrain=is_pretrain), chat)
    assert [(context, answer) for context, _, answer in found] == [
        ("another", "one wording"),
        ("one wording", "another"),
    ]


@pytest.mark.parametrize(
    "option",
    ["add_ctx_to_chat", "add_repeat_prompt", "add_negative_prompt", "is_pretrain", "is_paraphrased", "use_kl_loss"],
)
def test_a_short_run_lowers_the_loss(chat, llama, tmp_path, option):
    import torch

    from ctx_to_lora.hypernet import checkpoint
    from ctx_to_lora.hypernet.config import MemoryConfig
    from ctx_to_lora.train.config import TrainConfig
    from ctx_to_lora.train.loop import fit
    from ctx_to_lora.train.objective import HypernetObjective
    from tests.tiny_models import load_base

    source = write_rows(tmp_path / "qa.parquet", add_teacher_columns(chat, ROWS[:3]))
    packs = list(prepare_corpus(source, chat, **{option: True}).packs(PackingConfig()))
    torch.manual_seed(0)
    hypernet = checkpoint.build(MemoryConfig(rank=16, layers=[1, 3], mixer_width=32, gain=1.0), load_base(llama))
    losses = []
    objective = HypernetObjective(hypernet, TrainConfig(epochs=10, lr=5e-3, warmup_steps=1, cache_gb=0))
    fit(objective, lambda epoch, width: packs, on_step=lambda metrics: losses.append(metrics["loss"]))
    assert len(losses) == 10 and losses[-1] < 0.95 * losses[0]


def test_is_pretrain_keeps_every_turn_of_a_chat():
    chat = summarize_chat([*build_messages("Who?", "Ana"), *build_messages("When?", "1924")])
    [document] = Targets.from_data_config(DataConfig(is_pretrain=True)).build_documents([Document("Story.", (chat,))])
    assert document.qas[0].answers == ("Story.\n\nWho?\nAna\nWhen?\n1924",)
