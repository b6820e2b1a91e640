import json

import numpy as np
import pytest
import yaml
from scipy import stats

from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.eval import compare_runs, plot_runs, plot_training_curves
from ctx_to_lora.eval.results import AnswerRecord, Evaluation


def write_run(directory, rank, seed, is_correct):
    directory.mkdir()
    rows = [
        AnswerRecord(index, 9, f"Question {index}?", ("yes",), {"adapter": "yes" if correct else "no"}, {})
        for index, correct in enumerate(is_correct)
    ]
    evaluation = Evaluation(rows, {})
    result = {"validation": evaluation.scores(), "objective": evaluation.scores()["adapter"]["f1"]}
    metrics = [{"step": 0, "validation_loss": 9}, {"step": 1, "mean_loss": rank + seed, "validation_loss": seed}]
    (directory / "config.yaml").write_text(
        yaml.safe_dump({"out": str(directory), "seed": seed, "hypernet": {"rank": rank}})
    )
    (directory / "result.json").write_text(json.dumps(result))
    for name, records in (("validation", evaluation.list_records()), ("metrics", metrics)):
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Of 400 questions, rank 8 gets the first 200 right. Rank 16 gets 220, or 4 fewer or more by seed."""
    directory = tmp_path_factory.mktemp("sweep")
    for seed in range(3):
        write_run(directory / str(seed), 8, seed, np.arange(400) < 200)
        write_run(directory / str(3 + seed), 16, seed, np.arange(400) < 216 + 4 * seed)
    return directory


def test_intervals_cover_documents_and_seeds_and_pairing_narrows_them(sweep):
    table = compare_runs(sweep, group_seeds=True)
    assert table[["seeds", "mean"]].to_dict("index") == {
        "hypernet.rank=8": {"seeds": 3, "mean": 50},
        "hypernet.rank=16": {"seeds": 3, "mean": pytest.approx(55)},
    }
    baseline, variant = table.to_dict("records")
    assert (baseline["low"], baseline["high"]) == pytest.approx((50 - 1.96 * 2.5, 50 + 1.96 * 2.5), abs=0.4)
    differences = 100 * np.mean([np.arange(400) < 216 + 4 * seed for seed in range(3)], axis=0) - 100 * (
        np.arange(400) < 200
    )
    margin = np.hypot(1.96 * stats.sem(differences), 4.303 * stats.sem([54, 55, 56]))
    assert [variant[f"difference{end}"] for end in ("_low", "", "_high")] == pytest.approx(
        [5 - margin, 5, 5 + margin], abs=0.2
    )
    assert variant["difference_low"] > 0 and variant["low"] < baseline["high"]
    assert compare_runs(sweep, group_seeds=True, baseline="hypernet.rank=16")["difference"].iloc[0] == pytest.approx(-5)


def test_runs_on_different_questions_are_not_paired(tmp_path, caplog):
    write_run(tmp_path / "0", 8, 0, [True, False])
    write_run(tmp_path / "1", 16, 0, [True, False, True])
    assert compare_runs(tmp_path, group_seeds=True)["difference"].isna().all()
    assert "different questions" in caplog.text
    write_run(tmp_path / "2", 16, 1, [True, False])
    with pytest.raises(CtxToLoraError, match="differ only in seed"):
        compare_runs(tmp_path, group_seeds=True)


@pytest.mark.parametrize("group_seeds", [False, True])
def test_the_plot_names_the_metric_and_draws_the_intervals(sweep, group_seeds):
    table = compare_runs(sweep, group_seeds=group_seeds)
    axes = plot_runs(table).axes[0]
    assert axes.get_xlabel().startswith("F1 on the validation questions (own adapter)")
    expected = table[["low", "high"]].to_numpy() if group_seeds else table["result.validation.adapter.f1_interval"]
    drawn = [segment[:, 0].tolist() for segment in axes.collections[0].get_segments()]
    np.testing.assert_allclose(sorted(drawn), sorted(map(list, expected)))


def test_curves_are_overlaid_with_a_mean_per_setting(sweep):
    training, validation = plot_training_curves(sweep).axes
    assert [list(line.get_ydata()) for line in training.lines] == [[8], [9], [10], [9], [16], [17], [18], [17]]
    assert (validation.get_ylabel(), list(validation.lines[3].get_ydata())) == ("validation loss", [9, 1])
