import gc
import json
import random
import weakref

import pytest

from ctx_to_lora import ContextModel
from ctx_to_lora.data import QA, Document
from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.eval import EvalConfig, evaluate, plot_evaluation
from ctx_to_lora.eval.metrics import REFUSAL
from ctx_to_lora.eval.results import AnswerRecord, Evaluation
from ctx_to_lora.eval.sampling import choose_control_documents, join_paragraphs, sample_documents
from tests.tiny_models import build_context_model


@pytest.fixture(scope="module")
def model(llama):
    return build_context_model(llama)


def create_articles(*paragraph_counts):
    return [
        Document(
            f"The mill {article} has room {index} to the north.",
            tuple(QA(f"{word} is room {index} of {article}?", ("north",)) for word in ("Where", "What")),
            metadata={"title": f"Mill {article}"},
        )
        for article, count in enumerate(paragraph_counts)
        for index in range(count)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_each_size_asks_the_same_questions_about_consecutive_paragraphs(seed):
    rng = random.Random(seed)
    documents = create_articles(*(rng.randint(1, 12) for _ in range(rng.randint(2, 5))))
    sample = sample_documents(documents, EvalConfig(documents=rng.randint(1, 20), questions=1))
    own_contexts = {qa.question: each.context for each in sample for qa in each.qas}
    for size in (1, 2, 5, "all"):
        joined = join_paragraphs(sample, documents, size)
        assert sorted(qa.question for each in joined for qa in each.qas) == sorted(own_contexts)
        assert len({each.index for each in joined}) == len({each.context for each in joined}) == len(joined)
        for each in joined:
            article = [document.context for document in documents if document.metadata["title"] == each.article]
            assert each.context in "\n\n".join(article)
            assert each.context.count("\n\n") + 1 == (len(article) if size == "all" else min(size, len(article)))
            assert all(own_contexts[qa.question] in each.context for qa in each.qas)
        controls = choose_control_documents(joined, need_other_article=True)
        if len({each.article for each in joined}) == 1:
            assert controls is None
        else:
            assert all(joined[control].article != each.article for control, each in zip(controls, joined, strict=True))


def test_the_sample_can_be_limited_to_some_articles():
    sample = sample_documents(create_articles(3, 3, 3, 3), EvalConfig(articles=2))
    assert (len({each.article for each in sample}), len(sample)) == (2, 6)


def test_the_curve_equals_answering_each_joined_document_directly(model, monkeypatch):
    monkeypatch.setattr(model, "passage_tokens", 40)
    documents = create_articles(3, 3)
    conditions = ["adapter", "other_adapter", "retrieved_adapter", "other_retrieved_adapter", "no_adapter"]
    config = EvalConfig(
        conditions, questions=1, max_new_tokens=3, paragraphs=[1, "all"], question_template="{x} {question}"
    )
    evaluation = evaluate(model, documents, config)
    texts = {start: "\n\n".join(each.context for each in documents[start : start + 3]) for start in (0, 3)}
    assert len(model.build_index(texts[0]).passages) > 1
    for row in evaluation.other_sizes[0].questions:
        pair = [texts[row.document], texts[3 - row.document]]
        sources = [*model.internalize(pair), *map(model.build_index, pair), None]
        expected = model.generate([f"{{x}} {row.question}"] * 5, sources, max_new_tokens=3)
        assert row.answers == dict(zip(conditions, expected, strict=True))
        assert row.losses.keys() == row.answers.keys()

    curve = json.loads(json.dumps(evaluation.scores()))["curve"]
    assert [(point["paragraphs"], point["documents"], point["questions"]) for point in curve] == [
        (1, 6, 6),
        ("all", 2, 6),
    ]
    assert curve[1]["tokens"] == round(sum(map(model.count_tokens, texts.values())) / 2)
    assert all(point["f1"] == point["adapter"]["f1"] for point in curve)
    assert [record["paragraphs"] for record in evaluation.list_records()] == [1] * 6 + ["all"] * 6
    assert list(plot_evaluation(evaluation).axes[1].get_xticks()) == [point["tokens"] for point in curve]
    assert "F1, by paragraphs" in evaluation.summarize_details()


def test_each_document_is_read_once_and_few_adapters_are_held(model, monkeypatch):
    monkeypatch.setattr("ctx_to_lora.eval.evaluation.BATCH_DOCUMENTS", {"cpu": 2})
    monkeypatch.setattr("ctx_to_lora.eval.evaluation.compute_answer_losses", None)
    texts = []
    live_adapters = weakref.WeakSet()
    live_counts = []

    def internalize_batch(batch):
        adapters = ContextModel.internalize(model, batch)
        texts.extend(batch)
        live_adapters.update(adapters)
        gc.collect(1)
        live_counts.append(len(live_adapters))
        return adapters

    monkeypatch.setattr(model, "internalize", internalize_batch)
    documents = create_articles(9, 2, 1)
    evaluation = evaluate(model, documents, EvalConfig(questions=1, max_new_tokens=1, loss=False))
    assert sorted(texts) == sorted(document.context for document in documents)
    assert max(live_counts) <= 4
    assert "loss" not in evaluation.scores()["adapter"]


def test_the_limit_on_adapter_bytes_changes_no_answer(model, monkeypatch):
    config = EvalConfig(["adapter"], max_new_tokens=2, loss=False)
    expected = evaluate(model, create_articles(3), config).questions
    monkeypatch.setattr("ctx_to_lora.eval.evaluation.BATCH_ADAPTER_BYTES", {"cpu": 1})
    assert evaluate(model, create_articles(3), config).questions == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"paragraphs": [4]}, "`title` column"),
        ({"paragraphs": [0]}, "positive integer or all"),
        ({"paragraphs": ["whole"]}, "positive integer or all"),
        ({"group_by": ["source"]}, "names 'source'"),
        ({"question_template": "Answer:"}, "must contain"),
    ],
)
def test_invalid_settings_are_rejected(model, options, message):
    with pytest.raises(CtxToLoraError, match=message):
        evaluate(model, [Document("Text.", (QA("Who?", ("Ana",)),))], EvalConfig(**options))


def test_scores_are_broken_down_by_columns_and_by_answerability():
    cases = [("Ana", "Ana", "a"), (REFUSAL, "Bo", "a"), (REFUSAL, REFUSAL, "b"), ("Cy", "Cy", "b")]
    rows = [
        AnswerRecord(index, 9, "Who?", (gold,), {"adapter": answer}, {}, {"source": source, "gold": index})
        for index, (answer, gold, source) in enumerate(cases)
    ]
    evaluation = Evaluation(rows, {}, config=EvalConfig(group_by=["source"]))
    scores = evaluation.scores()
    assert scores["adapter"]["declined"] == 50
    assert {each["value"]: each["adapter"]["f1"] for each in scores["by_column"]["source"]} == {"a": 50, "b": 100}
    declined = {each["value"]: each["adapter"]["declined"] for each in scores["by_column"]["answerable"]}
    assert declined == pytest.approx({True: 100 / 3, False: 100})
    record = evaluation.list_records()[1]
    assert (record["source"], record["data_gold"], record["gold"]) == ("a", 1, ("Bo",))
    assert "Declined" in repr(evaluation) and "F1, by source" in evaluation.summarize_details()
