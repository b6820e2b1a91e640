import random

import numpy as np
import peft
import pytest
import torch
from torchmetrics.functional.text import squad

from ctx_to_lora.data import QA, Document, read_documents
from ctx_to_lora.data.tokenization.template import build_messages
from ctx_to_lora.eval import EvalConfig, evaluate
from ctx_to_lora.eval.bootstrap import compute_interval
from ctx_to_lora.eval.distillation import distill_adapter
from ctx_to_lora.eval.likelihood import compute_answer_losses, replace_answer_space
from ctx_to_lora.eval.metrics import METRICS, compute_rouge_l
from ctx_to_lora.eval.results import AnswerRecord, Evaluation
from ctx_to_lora.eval.retrieval import retrieve_chunks
from ctx_to_lora.selfgen.qa_generation import GeneratedQA
from tests.tiny_models import load_stock_model, write_documents


@pytest.mark.parametrize(
    ("answer", "golds", "exact_match", "f1", "contains"),
    [
        ("The Denver Broncos.", ["denver  broncos"], 1, 1, 1),
        ("It was in Denver", ["Boston", "Denver"], 0, 0.4, 1),
        ("1,000-ton", ["1000ton"], 1, 1, 1),
        ("new new york", ["york new"], 0, 0.8, 0),
        ("Denverite", ["Denver"], 0, 0, 0),
        ("", ["Denver"], 0, 0, 0),
    ],
)
def test_metrics(answer, golds, exact_match, f1, contains):
    scores = {name: metric(answer, golds) for name, metric in METRICS.items() if name != "rouge_l"}
    assert scores == pytest.approx({"exact_match": exact_match, "f1": f1, "contains": contains})


def test_intervals_resample_whole_documents():
    scores = np.repeat(np.arange(100) % 2, 25)
    assert compute_interval(scores, np.arange(2500)) == pytest.approx((0.48, 0.52), abs=0.005)
    assert compute_interval(scores, np.arange(2500) // 25) == pytest.approx((0.4, 0.6), abs=0.02)
    assert compute_interval(scores, [7] * 2500) == pytest.approx((0.48, 0.52), abs=0.005)


def test_f1_and_exact_match_equal_a_published_scorer():
    rng = random.Random(0)
    pieces = ["The", "a", "Denver", "denver,", "1,000", "Zürich", "it's", "an-other", "x", "."]
    for _ in range(200):
        answer, *golds = (" ".join([*rng.choices(pieces, k=rng.randint(0, 4)), rng.choice("xy")]) for _ in range(3))
        target = {"id": "0", "answers": {"text": golds, "answer_start": [0, 0]}}
        for name, expected in squad({"id": "0", "prediction_text": answer}, target).items():
            assert 100 * METRICS[name](answer, golds) == pytest.approx(expected.item(), abs=1e-4)


def test_rouge_l_stems_words_and_depends_on_their_order():
    assert compute_rouge_l("running dogs", ["cats", "run dog"]) == 1
    assert compute_rouge_l("dog run", ["run dog"]) == 0.5


def test_bm25_keeps_the_best_chunks_in_their_order():
    chunks = ["The river is long.", "Maps are kept upstairs.", "...", "The river floods; maps show where."]
    assert retrieve_chunks(chunks, ["Where are maps kept?", "?"], 2) == [
        f"{chunks[1]}\n\n{chunks[3]}",
        "\n\n".join(chunks[:2]),
    ]


def test_each_condition_gets_its_own_adapter_and_prompt(model):
    texts = ["The river runs north.\n\nThe mill is old.", "The museum has maps."]
    documents = [Document(text, (QA("mill?", ("x",)),)) for text in [*texts, texts[0]]]
    tokens = len(model.chat.encoder.encode([texts[0]]).values) - 1
    options = {"retrieved_chunks": 1, "retrieved_chunk_tokens": tokens, "distillation_steps": 2, "distillation_lr": 0.1}
    conditions = ["adapter", "other_adapter", "no_adapter", "in_context", "retrieval", "distillation"]
    evaluation = evaluate(model, documents, EvalConfig(conditions, max_new_tokens=5, **options))
    first, second = model.internalize(texts)
    asked = {
        "adapter": ("mill?", first),
        "other_adapter": ("mill?", second),
        "no_adapter": ("mill?", None),
        "in_context": (f"{texts[0]}\n\nmill?", None),
        "retrieval": ("The mill is old.\n\nmill?", None),
        "distillation": ("mill?", distill_adapter(model, texts[0], 2, 0.1)),
    }
    expected = {condition: model.generate(*arguments, max_new_tokens=5) for condition, arguments in asked.items()}
    rows = evaluation.questions
    assert [row.document for row in rows] == [0, 0, 1]  # a copy is the same document, never "another"
    assert rows[0].answers == rows[1].answers == expected
    assert len({round(loss, 3) for loss in rows[0].losses.values()}) == 6


def test_tuned_adapters_apply_only_to_the_baselines(model, tmp_path):
    text = "The mill is old."
    own = model.internalize("The mill is old.")
    tuned = dict(zip(["reader", "closed_book"], model.internalize(["Maps are kept here.", "It is 4417."]), strict=True))
    for name, adapter in tuned.items():
        adapter.save_pretrained(tmp_path / name)
    conditions = ["adapter", "no_adapter", "in_context", "retrieval"]
    config = EvalConfig(conditions, max_new_tokens=1, **{name: str(tmp_path / name) for name in tuned})
    [row] = evaluate(model, [Document(text, (QA("mill?", ("old",)),))], config).questions
    prompts = ["mill?", "mill?", f"{text}\n\nmill?", f"{text}\n\nmill?"]
    adapters = [own, tuned["closed_book"], tuned["reader"], tuned["reader"]]
    spaced = compute_answer_losses(model, prompts, ["old"] * 4, adapters)
    unspaced = compute_answer_losses(model, prompts, ["old"] * 4, adapters, replace_answer_space(model.chat, False))
    assert list(row.losses.values()) == pytest.approx([spaced[0], *np.minimum(spaced, unspaced)[1:]], rel=1e-4)


def test_the_answer_loss_is_that_of_stock_peft(model, base_directory, tmp_path):
    adapter = model.internalize("The river runs north.")
    adapter.save_pretrained(tmp_path)
    prompts = ["Where?", "Which way does it run?", "Where?"]
    answers = ["north", "to the north", "south"]
    actual = compute_answer_losses(model, prompts, answers, [adapter, None, adapter])
    stock = load_stock_model(base_directory), peft.PeftModel.from_pretrained(load_stock_model(base_directory), tmp_path)
    for loss, prompt, answer, adapted in zip(actual, prompts, answers, [1, 0, 1], strict=True):
        qa = model.chat.encode_qas([prompt], [answer])
        ids = torch.tensor([qa.ids.values.tolist()])
        expected = stock[adapted](ids, labels=ids.masked_fill(~torch.tensor(qa.loss), -100)).loss
        assert loss == pytest.approx(expected.item(), rel=1e-3)


def test_distillation_learns_its_examples(model, monkeypatch):
    monkeypatch.setattr(
        "ctx_to_lora.eval.distillation.generate_examples",
        lambda model, text: [(text, [GeneratedQA("cloze", "Where?", "north")])],
    )
    assert (
        model.generate("Where?", distill_adapter(model, "The river runs north.", 40, 0.02), max_new_tokens=6) == "north"
    )


def test_a_document_too_long_for_the_prompt_is_cut_and_counted(model):
    documents = [Document("The river runs north. " * 900, (QA("Where?", ("north",)),))]
    assert evaluate(model, documents, EvalConfig(["in_context"], max_new_tokens=2)).cut_documents == 1


def test_the_gap_closed_is_given_only_where_the_prompt_helps():
    def build_record(index):
        right = {"adapter": index % 4 < 2, "no_adapter": index % 4 == 0, "in_context": index % 4 < 3}
        answers = {condition: "yes" if is_right else "no" for condition, is_right in right.items()}
        losses = {"adapter": 1.0, "no_adapter": 4.0, "in_context": 3.0}
        return AnswerRecord(index, 100 + index, "?", ("yes",), answers, losses)

    scores = Evaluation(list(map(build_record, range(200))), {}).scores()
    low, high = scores["gap_closed"]["f1_interval"]
    assert scores["gap_closed"]["f1"] == 50 and 35 < low < 45 < 55 < high < 65
    assert "loss" not in scores["gap_closed"]
    assert [(each["up_to_tokens"], each["documents"]) for each in scores["by_length"]] == [
        (128, 29),
        (256, 128),
        (512, 43),
    ]


def compute_stock_loss(model, base_directory, messages):
    """Plain transformers' loss on the answer "north"."""
    tokenizer = model.chat.tokenizer
    prompt_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    answer_ids = [*tokenizer.encode("north", add_special_tokens=False), model.chat.stop_ids[0]]
    labels = torch.tensor([[-100] * len(prompt_ids) + answer_ids])
    return load_stock_model(base_directory)(torch.tensor([prompt_ids + answer_ids]), labels=labels).loss.item()


def test_the_base_loss_is_that_of_plain_transformers_with_no_leading_space(model, base_directory):
    text = "The river runs north."
    config = EvalConfig(["no_adapter", "in_context"], max_new_tokens=1)
    [row] = evaluate(model, [Document(text, (QA("Where?", ("north",)),))], config).questions
    for condition, prompt in (("no_adapter", "Where?"), ("in_context", f"{text}\n\nWhere?")):
        expected = compute_stock_loss(model, base_directory, [{"role": "user", "content": prompt}])
        assert row.losses[condition] == pytest.approx(expected, rel=1e-3)


def test_an_omitted_control_is_reported(model, caplog):
    evaluation = evaluate(model, [Document("The mill is old.", (QA("mill?", ("old",)),))], EvalConfig(max_new_tokens=1))
    assert evaluation.scores()["omitted_conditions"] == ["other_adapter"]
    assert "other_adapter needs a second document" in caplog.text
    assert "other_adapter was omitted" in repr(evaluation)


def test_a_follow_up_question_is_asked_after_its_history(model, base_directory):
    text = "The river runs north."
    messages = [*build_messages("What runs?", "the river"), *build_messages("Where?", "north")]
    config = EvalConfig(["no_adapter", "in_context"], max_new_tokens=3)
    [row] = evaluate(model, [Document(text, (QA("Where?", ("north",), messages=tuple(messages)),))], config).questions
    with_text = [{"role": "user", "content": f"{text}\n\nWhat runs?"}, *messages[1:3]]
    assert list(row.answers.values()) == model.generate([messages[:3], with_text], max_new_tokens=3)
    assert row.losses["no_adapter"] == pytest.approx(compute_stock_loss(model, base_directory, messages[:3]), rel=1e-3)


def test_eval_reads_the_chunks_that_internalize_reads(model, monkeypatch, tmp_path):
    monkeypatch.setattr(model.hypernet.config, "max_chunk_tokens", 60)
    text = "\n" * 30 + " " * 200 + " ".join(f"The river {index} runs north." for index in range(30)) + "\n" * 50
    path = write_documents(tmp_path / "qa.jsonl", [Document(text, (QA("Where?", ("north",)),))])
    [row] = evaluate(model, read_documents(path), EvalConfig(["adapter"], max_new_tokens=1)).questions
    expected = compute_answer_losses(model, ["Where?"], ["north"], [model.internalize(text)])
    assert row.losses["adapter"] == pytest.approx(expected[0], rel=1e-5)
