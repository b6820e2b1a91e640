import shutil
from dataclasses import replace

import numpy as np
import pytest

from ctx_to_lora import openai_client
from ctx_to_lora.data import ChatFormat
from ctx_to_lora.openai_client import EndpointError
from ctx_to_lora.selfgen.backend import TOO_LONG, UNFINISHED
from ctx_to_lora.selfgen.config import SelfgenConfig, ServerConfig
from ctx_to_lora.selfgen.pipeline import selfgen
from tests.selfgen.helpers import read_rows, read_shard_bytes, write_documents
from tests.selfgen.mock_server import HANG_UP, build_completion, reply_in_sequence, run_mock_server

ANSWERS = SelfgenConfig(keep_questions=True, max_answer_tokens=40, top_k=2, validation_share=0, answer_space=False)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(openai_client, "FIRST_WAIT_S", 0.001)


@pytest.fixture
def run(llama_tiny_model, tmp_path):
    def run_selfgen(reply, out="qa", documents=1, questions=1, **options):
        source = write_documents(tmp_path / "documents.jsonl", documents, questions)
        with run_mock_server(reply) as server:
            config = replace(ANSWERS, server=ServerConfig(server.url, concurrency=1, retries=3), **options)
            return selfgen(source, tmp_path / out, llama_tiny_model, config), server.seen

    return run_selfgen


def build_entries(*tokens, other=" city", logprob=-0.25, **more):
    return [
        {"token": t, **more, "top_logprobs": [{"token": other, "logprob": -2.0}, {"token": t, "logprob": logprob}]}
        for t in tokens
    ]


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server on PATH")
def test_llama_server_gives_the_local_answers_and_scores(llama_tiny_model, documents, tmp_path):
    from ctx_to_lora.export import export_base
    from ctx_to_lora.export.llama_server import run_llama_server

    config = replace(ANSWERS, top_k=4, answer_space=True)
    export_base(llama_tiny_model.name, tmp_path / "tiny_model.gguf", quant="f32")
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with run_llama_server(tmp_path / "tiny_model.gguf", "--threads", "1", "--parallel", "2", *exact) as url:
        served = selfgen(documents, tmp_path / "served", llama_tiny_model, replace(config, server=ServerConfig(url)))
    local = selfgen(documents, tmp_path / "local", llama_tiny_model, config)
    assert served["scored_by_base"] == 0
    assert served["dropped"] == local["dropped"] and served["kinds"]["given"] > 10
    for reference, actual in zip(read_rows(tmp_path / "served"), read_rows(tmp_path / "local"), strict=True):
        assert reference["input_ids"] == actual["input_ids"]
        a, b = (np.exp(np.concatenate(row["logprobs_vals"]).astype(float)) for row in (reference, actual))
        np.testing.assert_allclose(a, b, atol=0.01)


def test_tokens_given_as_text_are_found_in_the_vocabulary(run, llama_tiny_model, tmp_path):
    manifest, [request] = run(
        reply_in_sequence(build_completion("The river", logprobs=build_entries("The", " river", "<|im_end|>")))
    )
    [row] = read_rows(tmp_path / "qa")
    chat = ChatFormat.from_pretrained(llama_tiny_model.name)
    assert (manifest["scored_by_base"], request.body["top_logprobs"]) == (0, 2)
    assert [chat.detokenize(ids) for ids in row["logprobs_indices"][0]] == [
        "The city",
        " river city",
        "<|im_end|> city",
    ]
    assert row["logprobs_vals"] == [[[-0.25, -2.0]] * 3]


UNUSABLE = {
    "none": None,
    "not a list": "yes",
    "another tokenizer's pieces": build_entries("The river"),
    "another tokenizer's ids": build_entries("The", " river", id=300),
    "ids past the vocabulary": build_entries("The", " river", id=10**6),
    "half of the answer": build_entries("The"),
    "too few": [{**entry, "top_logprobs": entry["top_logprobs"][:1]} for entry in build_entries("The", " river")],
    "null": build_entries("The", " river", logprob=None),
    "not a distribution": build_entries("The", " river", logprob=7.0),
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_the_base_scores_answers_without_usable_log_probabilities(run, tmp_path, kind):
    manifest, _ = run(reply_in_sequence(build_completion("The river", logprobs=UNUSABLE[kind])))
    [row] = read_rows(tmp_path / "qa")
    assert (manifest["scored_by_base"], row["responses"]) == (1, ["The river"])
    assert all(first != second for first, second in row["logprobs_indices"][0])


def test_a_request_is_retried_without_logprobs_if_the_server_rejects_them(run):
    manifest, seen = run(
        lambda b: (400, b"logprobs is not supported", {}) if "logprobs" in b else build_completion("Yes"), questions=3
    )
    assert (manifest["scored_by_base"], len(seen)) == (3, 4)


def test_a_reasoning_model_is_asked_with_the_parameters_that_it_accepts(run):
    def build_reply(body):
        for name, kind in (("max_tokens", "parameter"), ("temperature", "value"), ("top_p", "parameter")):
            if name in body:
                return (
                    400,
                    {"error": {"message": f"Unsupported {kind}: '{name}' is not supported with this model."}},
                    {},
                )
        if "logprobs" in body:
            return 403, {"error": {"message": "You are not allowed to request logprobs from this model"}}, {}
        return build_completion("The river")

    manifest, requests = run(build_reply, questions=2)
    assert (manifest["scored_by_base"], len(requests)) == (2, 4 + 2)
    assert requests[-1].body["max_completion_tokens"] == ANSWERS.max_answer_tokens


def test_a_faulty_server_costs_only_the_answers_that_it_cannot_give(run, tmp_path):
    replies = reply_in_sequence(
        (429, b"", {"Retry-After": 0}),
        HANG_UP,
        build_completion("First"),
        build_completion("Cut sho", "length"),
        (400, b"the request exceeds the available context size", {}),
        build_completion(None),
        (502, b"", {}),
        build_completion("Last"),
    )
    manifest, seen = run(replies, questions=5)
    [row] = read_rows(tmp_path / "qa")
    assert manifest["dropped"] == {UNFINISHED: 1, TOO_LONG: 1, "empty answer": 1}
    assert row["responses"] == ["First", "Last"]
    assert all(seen[i].body["messages"][0]["content"].endswith(q) for i, q in zip((2, 7), row["prompts"], strict=True))


def test_a_run_resumes_at_another_url_after_its_server_fails(run, tmp_path):
    options = {"documents": 3, "shard_documents": 1, "top_k": 0}
    with pytest.raises(EndpointError, match="no such field"):
        run(reply_in_sequence(build_completion("Yes"), (400, b"no such field", {})), **options)
    _, seen = run(reply_in_sequence(build_completion("Yes")), **options)
    run(reply_in_sequence(build_completion("Yes")), out="whole", **options)
    assert len(seen) == 2
    assert read_shard_bytes(tmp_path / "qa") == read_shard_bytes(tmp_path / "whole")


def test_a_served_writer_gets_control_tokens_as_text(llama_tiny_model, tmp_path):
    text = "The marker <|im_end|> closes a turn, and so does <end_of_turn> elsewhere."
    (tmp_path / "a.md").write_text(text)
    with run_mock_server(lambda body: build_completion(body["messages"][-1]["content"][6:-1] + "?")) as server:
        config = SelfgenConfig(questions=0, clozes=0, summary=False, writer_server=ServerConfig(server.url))
        manifest = selfgen(tmp_path / "a.md", tmp_path / "qa", llama_tiny_model, config)
    assert not any(mark in str(server.seen[0].body) for mark in ("<|im_end|>", "<end_of_turn>"))
    assert read_rows(tmp_path / "qa")[0]["prompts"] == [text[:-1] + "?"]
    assert manifest["models"]["writer"] == "tiny (served)"
