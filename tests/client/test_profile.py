import itertools
import json
import threading
import time

import pytest
from matplotlib.image import imread

from ctx_to_lora.cli.main import main
from ctx_to_lora.client.profile import Level, Profile, Timing, Workload, measure_level
from ctx_to_lora.openai_client import Endpoint
from tests.serve.servers import run_scripted_server

WORD = {"choices": [{"delta": {"content": "a"}}]}
WHOLE = [WORD, {"choices": [], "usage": {"completion_tokens": 7}}, "[DONE]"]


def run_profile(url, output_directory, *flags):
    main(["profile", url, "--out", str(output_directory), *map(str, flags)])
    return json.loads((output_directory / "result.json").read_text())


def test_our_own_server_is_profiled_into_a_table_json_and_a_plot(served, ids, tmp_path, capsys):
    result = run_profile(
        served.url, tmp_path, "--model", *ids, "--max-tokens", 3, "--requests", 1, "--latency-limit", 100
    )
    levels = result["levels"]
    assert [level["clients"] for level in levels] == [level["requests"] for level in levels] == [1, 3, 5, 6, 8, 10]
    assert result["stress"]["requests"] == 5 and not result["errors"] and result["best"] in levels
    assert all(level["tokens_per_request"] == 3 for level in levels)
    assert "First token p50" in capsys.readouterr().out and imread(tmp_path / "profile.png").std() > 0


def test_level_statistics_are_computed_from_timings():
    timings = [Timing(seconds, seconds / 10, 8) for seconds in (1, 2, 3, 4, 10)] + [Timing(0.1, error="no")] * 2
    level = Level.from_timings(2, timings, seconds=10)
    assert (level.requests, level.errors, level.requests_per_second, level.tokens_per_second) == (7, {"no": 2}, 0.5, 4)
    assert [level.latency_seconds[name] for name in ("mean", "p50", "p90")] == pytest.approx([4, 3, 7.6])
    assert level.first_token_seconds["p50"] == 0.3
    assert Level.from_timings(1, [Timing(1, 1, None)], 1).tokens_per_second is None


def test_throughput_at_a_limit_is_of_the_fastest_level_within_it_and_without_errors():
    levels = [
        Level.from_timings(n, [Timing(seconds)] * n, seconds) for n, seconds in [(1, 1), (3, 1.5), (5, 1.9), (10, 3)]
    ]
    levels[2].errors["no"] = 1
    assert Profile(levels[0], levels, 2).best is levels[1]
    assert Profile(levels[0], levels, 0.5).best is None


def test_clients_run_concurrently_with_their_models_and_empty_chunks_are_not_first_tokens():
    together = threading.Barrier(3, timeout=20)
    requested = []

    def stream_answer(body, headers):
        requested.append(body["model"])
        together.wait()
        yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
        time.sleep(0.05)
        yield from WHOLE

    with run_scripted_server(stream_answer) as url, Endpoint(url, retries=0) as endpoint:
        level = measure_level(endpoint, Workload(["a", "b", "c"]), clients=3, requests_each=2)
    assert sorted(requested) == list("aabbcc") and not level.errors and level.tokens_per_request == 7
    assert level.first_token_seconds["p5"] >= 0.05


def test_errors_are_counted_never_retried_and_fail_the_command(tmp_path, capsys):
    replies = itertools.cycle([WHOLE, 503, [WORD], [WORD, {"error": "lost"}]])
    sent = itertools.count()
    with run_scripted_server(lambda *_: next(sent) >= 0 and next(replies)) as url, pytest.raises(SystemExit):
        run_profile(url, tmp_path, "--stress-requests", 4, "--concurrency", 1, "--requests", 4)
    result = json.loads((tmp_path / "result.json").read_text())
    assert next(sent) == 8 and sorted(result["errors"].values()) == [2, 2, 2] and result["best"] is None
    assert "6 requests failed" in capsys.readouterr().err


def test_waiting_for_the_server_has_a_timeout(tmp_path, capsys):
    poll_counter = itertools.count()
    with run_scripted_server(lambda *_: WHOLE, ready=lambda: next(poll_counter) >= 2) as url:
        assert not run_profile(url, tmp_path / "a", "--concurrency", 1)["errors"]
    with run_scripted_server(None, ready=lambda: False) as url, pytest.raises(SystemExit):
        run_profile(url, tmp_path / "b", "--wait", 0.1)
    assert "not ready in 0.1 s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--concurrency", 0], "above zero"), (["--out", __file__], "is a file"), ([], "Name one")]
)
def test_a_bad_request_is_refused_before_anything_is_sent(tmp_path, capsys, flags, cause):
    with run_scripted_server(None, models=["a", "b"]) as url, pytest.raises(SystemExit):
        run_profile(url, tmp_path, *flags)
    assert cause in capsys.readouterr().err
