import numpy as np
import pytest
import torch

from ctx_to_lora import eval as analysis
from ctx_to_lora.data import QA, Document, read_documents
from ctx_to_lora.data.synthetic import needles
from ctx_to_lora.eval.likelihood import compute_answer_losses

TEXTS = ["The river runs north.", "The <b>museum</b> has maps.", "The mill is old."]


def compute_deltas(adapter):
    return [b @ a for a, b in adapter.weights.values()]


def test_spectrum_and_norms_are_those_of_the_whole_matrices(model):
    adapter = model.internalize(TEXTS[0])
    expected = torch.stack([torch.linalg.svdvals(delta)[: adapter.rank] for delta in compute_deltas(adapter)])
    np.testing.assert_allclose(analysis.spectrum(adapter).T, expected, atol=1e-4 * expected.max().item())
    np.testing.assert_allclose(analysis.norms(adapter), [delta.norm() for delta in compute_deltas(adapter)], rtol=1e-4)


@pytest.mark.parametrize("reference_count", [0, 2])
def test_similarity_is_the_cosine_of_the_whole_matrices(model, reference_count):
    adapters = model.internalize([*TEXTS, "Tea is at four.", "The code is 4417."])
    flat = torch.stack([torch.cat(compute_deltas(adapter)).flatten() for adapter in adapters])
    unit = torch.nn.functional.normalize(flat[:3] - (flat[3:].mean(0) if reference_count else 0))
    cosines = analysis.similarity(dict(zip("abc", adapters, strict=False)), reference=adapters[3:][:reference_count])
    np.testing.assert_allclose(cosines, unit @ unit.T, atol=1e-4)


def test_documents_that_differ_by_one_word_have_similar_adapters(model):
    text = "The river runs north past the old mill, and the museum has maps of the river from "
    adapters = dict(zip("abc", model.internalize([text + "May", text + "June", "Tea is at four."]), strict=True))
    cosines = analysis.similarity(adapters)
    assert cosines.loc["a", "b"] > 0.7 > cosines.loc["a", "c"]
    del adapters["c"]
    assert analysis.similarity(adapters).loc["a", "b"] == pytest.approx(cosines.loc["a", "b"])


def test_ablation_leaves_out_one_layer_at_a_time(model):
    losses = analysis.layer_ablation(model, [Document(TEXTS[0], (QA("Where?", ("north",)),))])
    adapter = model.internalize(TEXTS[0])
    adapter.weights["model.layers.1.mlp.down_proj"][1].zero_()
    assert list(losses.index) == ["whole", "without 1", "without 3"] and losses.nunique() == 3
    assert losses["without 1"] == pytest.approx(
        compute_answer_losses(model, ["Where?"], ["north"], [adapter])[0], rel=1e-4
    )


def test_highlighted_tokens_stay_text(model):
    strengths = analysis.token_strengths(model, TEXTS[1])
    assert "".join(strengths["token"]).strip() == TEXTS[1] and strengths["strength"].nunique() > 1
    assert "&lt;" in analysis.highlighted(strengths) and "<b>" not in analysis.highlighted(strengths)


def test_reused_sums_equal_encoding_each_haystack_again(model, monkeypatch):
    monkeypatch.setattr(model.hypernet.config, "max_chunk_tokens", 120)
    solved = []
    read = set()
    plain_read = model.read
    plain_solve = model.solve
    monkeypatch.setattr(
        model, "read", lambda text: read.update([text] if isinstance(text, str) else text) or plain_read(text)
    )
    monkeypatch.setattr(model, "solve", lambda memory: solved.append(memory) or plain_solve(memory))
    filler = " ".join(f"The river {index} runs north." for index in range(80))
    rows = analysis.needle_recall(model, filler, [150, 400], per_depth=1)
    assert rows.groupby(["tokens", "depth"]).size().tolist() == [1] * 10

    alone = {text: plain_read(text) for text in read}
    for memory in solved[-4::2]:
        texts = [text for text, each in alone.items() if each.texts <= memory.texts]
        assert len(texts) == memory.texts.total() > 3 and sum("passcode" in text for text in texts) == 1
        torch.testing.assert_close(sum(alone[text].sums for text in texts), memory.sums, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("source", "count"), [("generated/needles", 1), ("generated/needles:3", 3), ("generated/facts:32", 32)]
)
def test_needles_are_in_their_documents_and_in_one_split(source, count):
    train, test = (read_documents(source, f"{split}[:100]") for split in ("train", "test"))
    for document in test:
        assert len({qa.question for qa in document.qas}) == len(document.qas) == count
        assert all(f"{qa.question[12:-1]} is {qa.answers[0]}." in document.context for qa in document.qas)
    assert not {qa.answers for each in train for qa in each.qas} & {qa.answers for each in test for qa in each.qas}


def test_a_needle_goes_between_sentences():
    assert [needles.insert_sentence("A b. C d.", "N.", depth) for depth in (0, 0.5, 1)] == [
        "N. A b. C d.",
        "A b. N. C d.",
        "A b. C d. N.",
    ]


def test_counterfacts_contradict_the_unrelated_questions_answers():
    truth = {qa.question: qa.answers for each in read_documents("generated/unrelated") for qa in each.qas}
    for document in read_documents("generated/counterfacts"):
        [qa] = document.qas
        assert qa.answers[0] in document.context and qa.answers != truth[qa.question]
