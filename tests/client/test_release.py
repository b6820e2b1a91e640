import json

import psutil
import pytest

from ctx_to_lora.cli.main import main
from ctx_to_lora.client import release
from ctx_to_lora.client.profile import Level, Timing
from tests.export.cases import needs_llama_cpp
from tests.mock_hub import run_mock_hub
from tests.serve.servers import DOCUMENTS, QUESTION
from tests.tiny_models import build_context_model, load_stock_model
from tests.tiny_tokenizers import save_chatml_tokenizer

pytestmark = needs_llama_cpp


@pytest.fixture(scope="module")
def tiny(llama, tmp_path_factory):
    """It writes only ASCII, since llama-server fails on an answer that is not UTF-8."""
    directory = tmp_path_factory.mktemp("ascii")
    model = load_stock_model(llama)
    tokenizer = save_chatml_tokenizer(directory)
    model.lm_head.weight.data[[i for i in range(len(tokenizer)) if not tokenizer.decode([i]).isascii()]] = 0
    model.save_pretrained(directory)
    return build_context_model(directory)


@pytest.fixture
def run(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
    tiny.internalize(DOCUMENTS[0]).save_pretrained(tmp_path / "adapter")
    small_sweep = ["--concurrency", "1", "2", "--requests", "1", "--max-tokens", "1"]
    yield lambda *flags: main(
        ["release", str(tmp_path / "adapter"), "--out", str(tmp_path / "out"), *small_sweep, *flags]
    )
    assert not [child for child in psutil.Process().children() if "llama" in child.name()]


def read_statuses(directory):
    result = json.loads((directory / "out" / "result.json").read_text())
    return result, [stage["status"] for stage in result["stages"].values()]


def test_every_stage_is_named_timed_and_reported(run, tiny, tmp_path):
    gold = tiny.generate(QUESTION, tiny.internalize(DOCUMENTS[0]), max_new_tokens=32)
    (tmp_path / "qa.jsonl").write_text(
        json.dumps({"context": DOCUMENTS[0], "prompts": [QUESTION], "responses": [gold]})
    )
    with run_mock_hub() as hub:
        run("--quant", "f32", "--data", str(tmp_path / "qa.jsonl"), "--push", "me/notes")
    result, passed = read_statuses(tmp_path)
    assert passed == ["passed"] * 7 and result["passed"]
    assert all(stage["seconds"] > 0 for stage in result["stages"].values())
    assert hub.repos["me/notes"].private and {"base.gguf", "adapter.gguf"} <= hub.repos["me/notes"].files.keys()
    assert [level["clients"] for level in result["profile"]["levels"]] == [1, 2]
    models = result["score"]["models"]
    assert models["adapter"]["f1"]["mean"] > models["no adapter"]["f1"]["mean"] + 20
    report = (tmp_path / "out" / "report.md").read_text()
    assert all(text in report for text in (*release.STAGES, "Tokens/s", "Elo", "(profile.png)"))


@pytest.mark.parametrize("interrupted", [False, True])
def test_after_a_failure_the_server_is_stopped_and_the_report_says_so(run, tmp_path, monkeypatch, interrupted):
    def measure_failing_level(*_):
        if interrupted:
            raise KeyboardInterrupt
        return Level.from_timings(1, [Timing(1, error="It broke")], 1)

    monkeypatch.setattr(release, "measure_level", measure_failing_level)
    with pytest.raises(SystemExit):
        run()
    result, passed = read_statuses(tmp_path)
    assert passed == ["passed", "skipped", "passed", "failed", "skipped", "skipped", "passed"] and not result["passed"]
    assert ("KeyboardInterrupt" if interrupted else "It broke") in (tmp_path / "out" / "report.md").read_text()


def test_an_earlier_release_is_replaced_only_with_overwrite(run, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "report.md").write_text("Mine")
    with pytest.raises(SystemExit):
        run()
    assert "--overwrite" in capsys.readouterr().err and (tmp_path / "out" / "report.md").read_text() == "Mine"
