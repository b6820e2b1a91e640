from dataclasses import replace

import numpy as np
import pytest
import torch

from ctx_to_lora.data import ChatFormat
from ctx_to_lora.engine.scheduler import OFFLINE_LIMITS
from ctx_to_lora.selfgen.backend import TOO_LONG, UNFINISHED, Request
from ctx_to_lora.selfgen.local import LocalBackend
from ctx_to_lora.selfgen.prompts import build_answer_request
from tests.selfgen.helpers import WORDS
from tests.tiny_models import load_stock_model


@pytest.fixture(scope="module")
def backend(tiny_model):
    return LocalBackend(tiny_model, ChatFormat.from_pretrained(tiny_model.name))


def build_requests(*sizes):
    return [
        [Request(build_answer_request(" ".join(WORDS[g : 5 * g + 9]), WORDS[-q], ""), 100 * g + q) for q in range(size)]
        for g, size in enumerate(sizes)
    ]


@pytest.mark.parametrize("max_rows", [1, 4, 128])
def test_answers_and_scores_are_those_of_the_stock_model(backend, monkeypatch, max_rows):
    monkeypatch.setitem(OFFLINE_LIMITS, "cpu", replace(OFFLINE_LIMITS["cpu"], max_sequences=max_rows))
    groups = build_requests(3, 0, 1, 7)
    stock = load_stock_model(backend.model.name)
    chat = backend.chat
    problems = set()
    for group, completions in zip(groups, backend.complete(groups, 6, 0.0, top_k=5), strict=True):
        for request, completion in zip(group, completions, strict=True):
            prompt = torch.tensor(chat.encode_prompts([request.messages]))
            options = {"eos_token_id": chat.stop_ids, "output_logits": True, "return_dict_in_generate": True}
            output = stock.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6, **options)
            tokens = output.sequences[0, prompt.shape[1] :].tolist()
            problems.add(completion.problem)
            assert completion.text == chat.decode(tokens)
            assert completion.problem == (None if tokens[-1] in chat.stop_ids else UNFINISHED)
            if not completion.problem:
                top = torch.cat(output.logits).log_softmax(-1).topk(5)
                assert completion.scores.tokens == tokens
                assert completion.scores.ids.tolist() == top.indices.tolist()
                np.testing.assert_allclose(completion.scores.logprobs, top.values, atol=2e-3)
    assert problems == {None, UNFINISHED}


def test_a_document_is_read_once_for_all_its_questions(backend):
    group = [Request(build_answer_request(" ".join(WORDS * 3), word, ""), 0) for word in WORDS[:8]]
    read = []
    hook = backend.base.decoder.embed_tokens.register_forward_hook(
        lambda _, ids, output_directory: read.append(ids[0].numel())
    )
    backend.complete([group], 1, 0.0)
    hook.remove()
    assert sum(read) < 0.2 * sum(map(len, backend.chat.encode_prompts([request.messages for request in group])))


def test_scoring_an_answer_gives_what_writing_it_gave(backend):
    [group] = build_requests(20)
    [written] = backend.complete([group], 40, 0.0, top_k=4)
    pairs = [(request, done) for request, done in zip(group, written, strict=True) if done.scores]
    texts = [backend.chat.detokenize(done.scores.tokens[:-1]) for _, done in pairs]
    assert len(pairs) > 5
    for (_, done), scored in zip(pairs, backend.score([request for request, _ in pairs], texts, 4), strict=True):
        assert scored.scores.tokens == done.scores.tokens
        np.testing.assert_allclose(scored.scores.logprobs, done.scores.logprobs, atol=2e-3)


def test_a_sample_depends_on_its_own_seed_alone(backend):
    groups = build_requests(2, 4)
    together = backend.complete(groups, 8, 1.0)[1]
    assert [c.text for c in backend.complete([groups[1][2:]], 8, 1.0)[0]] == [c.text for c in together[2:]]
    assert len({c.text for c in backend.complete([[groups[1][0]._replace(seed=s) for s in range(6)]], 8, 2.0)[0]}) > 1


def test_a_prompt_over_the_position_limit_does_not_affect_others(backend):
    group = [Request(build_answer_request("river " * 3000, "What?", ""), 0), *build_requests(1)[0]]
    assert [c.problem == TOO_LONG for c in backend.complete([group], 4, 0.0)[0]] == [True, False]
    assert [c.problem for c in backend.score(group, ["Yes", "No"], 2)] == [TOO_LONG, None]
