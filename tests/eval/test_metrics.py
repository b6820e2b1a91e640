import random

import pytest
from rouge_score.rouge_scorer import RougeScorer

from ctx_to_lora.eval.drop import score_drop, score_spans
from ctx_to_lora.eval.metrics import METRICS, compute_exact_match, compute_f1, compute_rouge_l, is_refusal


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("A.", "A"),
        ("青石镇。", "青石镇"),
        ("“青石镇”", "青石镇"),
        ("１９２４。", "1924"),
        ("「東京タワー」", "東京タワー"),
        ("«Москва» — столица.", "москва столица"),
        ("القاهرة؟", "القاهرة"),
        ("नई दिल्ली।", "नई दिल्ली"),
        ("Αθήνα·", "αθήνα"),
        ("서울.", "서울"),
        ("กรุงเทพ", "กรุงเทพ"),
        ("¡Córdoba!", "córdoba"),
        ("„München“", "München"),
    ],
)
def test_a_correct_answer_scores_one_in_any_script(answer, gold):
    assert {name: metric(answer, [gold]) for name, metric in METRICS.items()} == dict.fromkeys(METRICS, 1.0)
    assert {metric(answer, ["Вена"]) for metric in METRICS.values()} == {0}


def test_unspaced_scripts_get_partial_credit_by_character():
    scores = {name: metric("他住在青石镇", ["青石镇"]) for name, metric in METRICS.items()}
    assert scores == pytest.approx({"exact_match": 0, "f1": 2 / 3, "rouge_l": 2 / 3, "contains": 1})
    assert compute_f1("1924年", ["1924"]) == pytest.approx(2 / 3)
    assert compute_exact_match("قاهرة", ["القاهرة"]) == 1


def test_english_keeps_the_official_treatment_of_unicode_punctuation():
    assert compute_exact_match("24-10", ["24–10"]) == compute_exact_match("“golden”", ["golden"]) == 0
    assert compute_f1("Da Yuan Tong Zhi 大元通制", ["Da Yuan Tong Zhi"]) == pytest.approx(8 / 9)


def test_rouge_l_equals_rouge_score_on_ascii_text():
    rng = random.Random(0)
    pieces = ["The", "running", "runs", "dogs,", "1,000", "it's", "an-other", "x_y", ".", "U.S."]
    scorer = RougeScorer(["rougeL"], use_stemmer=True)
    for _ in range(200):
        answer, gold = (" ".join(rng.choices(pieces, k=rng.randint(0, 6))) for _ in range(2))
        assert compute_rouge_l(answer, [gold]) == scorer.score(gold, answer)["rougeL"].fmeasure


def test_only_the_whole_refusal_counts_as_declined():
    assert is_refusal("The document does not say.") and is_refusal("document does not say")
    assert not is_refusal("The document does not say who, but it is Ana.") and not is_refusal("")


@pytest.mark.parametrize(
    ("predicted", "expected", "scores"),
    [
        (["12.0"], ["12"], (1, 1)),
        (["1,000"], ["1000"], (1, 1)),
        (["1.5"], ["15"], (0, 0)),
        (["80 yard"], ["the 80-yard"], (1, 1)),
        (["79 yard run"], ["80 yard run"], (0, 0)),
        (["80 yards"], ["80"], (0, 0.67)),
        (["Bo", "Ana"], ["Ana", "Bo"], (1, 1)),
        (["Ana"], ["Ana", "Bo"], (0, 0.5)),
        (["Ana Lee", "Ana"], ["Ana", "Lee"], (0, 0.83)),
        ([""], ["Ana"], (0, 0)),
        (["the"], ["A"], (1, 1)),
        (["12\nyards"], ["12"], (0, 0)),
        (["24", "31.2% from 25 to 44,"], ["25 to 44"], (0, 0.37)),
    ],
)
def test_drop_compares_numbers_by_value_and_aligns_spans(predicted, expected, scores):
    """The scores are those of the official script."""
    assert score_spans(predicted, expected) == scores


def test_drop_splits_an_answer_only_for_a_gold_with_several_spans():
    assert score_drop("Bo; Ana", ["Cy", "Ana; Bo"]) == score_drop("1683, 1529", ["1529; 1683"]) == (1, 1)
    assert score_drop("Merida; Motul, Yucatan", ["Motul, Yucatan; Merida"]) == (1, 1)
    assert score_drop("May 4, 1990, April 3, 1988", ["3 April 1988; May 4, 1990"]) == (0, 1)
    assert score_drop("Motul", ["Motul, Yucatan"]) == (0, 0.67)
    assert score_drop("Lee, Ana", ["Ana Lee"]) == (0, 1)
    assert score_drop("April 3 1988", ["April 3, 1988"]) == (1, 1)
