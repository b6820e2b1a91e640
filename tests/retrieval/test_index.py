import pytest
import torch

from ctx_to_lora import CtxToLoraError, PassageIndex
from ctx_to_lora.retrieval.cache import PassageCache
from ctx_to_lora.retrieval.index import Selection

SECTIONS = [
    "# Overview\nThese are the notes of the weekly meeting. Everyone came on time.",
    "# Database\nPriya owns the migration to Postgres. The deadline is in March.",
    "# Hiring\nTomas interviewed two engineers. The deadline is in June.",
    "# Café\nThe espresso machine broke on Tuesday. A new one costs 900 dollars.",
    "# 地点\n青石镇在河的东边。",
    "# Погода\nВчера в Москве шёл сильный снег.",
]
DOCUMENT = "\n\n".join(SECTIONS)


def build_index(passage_tokens=20):
    return PassageIndex(DOCUMENT, passage_tokens, lambda text: len(text.split()))


def build_chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Who is migrating it?", 1),
        ("Who did the interveiws of enginers?", 2),
        ("What happened at the cafe?", 3),
        ("青石镇在哪里？", 4),
        ("Какая погода была в Москву?", 5),
        ("Summarize this document.", 0),
        ("???", 0),
        (build_chat("Who owns the migration?", "Priya", "What is the deadline?"), 1),
        (build_chat("Who interviewed engineers?", "Tomas", "What is the deadline?"), 2),
        (build_chat("Who interviewed engineers?", "Tomas", "Why?"), 2),
        (build_chat("Who interviewed engineers?", "Tomas", "When did the espresso machine break?"), 3),
    ],
)
def test_the_matching_passage_is_selected(prompt, expected):
    assert build_index().select_passages(prompt) == (expected,)


def test_the_budget_is_filled_only_with_probable_passages():
    index = build_index(passage_tokens=45)
    assert index.select_passages("When is the deadline?") == (1, 2)
    assert index.select_passages("Who owns the migration to Postgres?") == (1,)
    assert index.select_passages("Summarize this.") == (0, 1, 2)


def test_a_document_within_the_budget_gives_the_adapter_of_internalize(model):
    text = "\n\n".join(SECTIONS[:2])
    adapter = model.retrieve_adapter(model.build_index(text), "Who?")
    torch.testing.assert_close(adapter.weights, model.internalize(text).weights, atol=0, rtol=0)


def test_merged_passages_give_the_adapter_of_their_summed_memories(model):
    index = model.build_index(DOCUMENT, passage_tokens=80)
    first, second = model.read([passage.text for passage in index.passages[1:3]])
    adapter = model.passage_cache.load_adapter(Selection(index, (1, 2)))
    torch.testing.assert_close(adapter.weights, model.solve(first + second).weights, atol=1e-3, rtol=1e-3)


def test_generate_answers_through_the_selected_passage(model):
    index = model.build_index(DOCUMENT, passage_tokens=80)
    questions = ["Who owns the migration?", "What broke on Tuesday?", "Who owns the migration?"]
    adapters = [*model.internalize([SECTIONS[1], SECTIONS[3]]), None]
    expected = model.generate(questions, adapters, max_new_tokens=6)
    assert model.generate(questions, [index, index, None], max_new_tokens=6) == expected
    assert model.generate(questions[0], index, max_new_tokens=6) == expected[0] != expected[2]


def test_the_cache_reads_a_passage_once_and_is_bounded():
    read_texts = []

    def summarize_texts(texts):
        read_texts.extend(texts)
        return [torch.zeros(1, 100) for _ in texts]

    index = build_index()
    cache = PassageCache(summarize_texts, lambda summaries: summaries.sum(), 3 * torch.zeros(101).nbytes)
    for passage_indices in [(0,), (0, 1), (1,)]:
        cache.load_adapter(Selection(index, passage_indices))
    assert read_texts == SECTIONS[:2]
    for passage_indices in [(2, 3, 4), (0,)]:
        cache.load_adapter(Selection(index, passage_indices))
    assert read_texts == SECTIONS[:5] + SECTIONS[:1]
    cache.evict_document(index.cache_key)
    assert cache.nbytes == 0


@pytest.mark.parametrize(
    ("text", "passage_tokens", "message"),
    [
        (" ", None, "is empty"),
        (b"x", None, "must be text"),
        ("x", 0, "passage_tokens is 0"),
        ("\ud800", None, "surrogate"),
    ],
)
def test_bad_input_is_rejected(model, text, passage_tokens, message):
    with pytest.raises(CtxToLoraError, match=message):
        model.build_index(text, passage_tokens=passage_tokens)
