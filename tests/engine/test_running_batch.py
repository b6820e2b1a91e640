import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ctx_to_lora import CtxToLoraError
from ctx_to_lora.engine import kv_cache, static_decoder
from ctx_to_lora.engine.running_batch import RunningBatch
from ctx_to_lora.engine.sampling import SamplingParams
from ctx_to_lora.engine.scheduler import generate_groups
from ctx_to_lora.engine.sequence import SequenceGroup, SequenceState
from ctx_to_lora.model.adapter import stack_adapters
from ctx_to_lora.model.base import Base, module_name
from ctx_to_lora.model.config import ModelConfig
from tests.engine.runtimes import create_eager_runtime, create_static_runtime


def sample_tokens(length, seed):
    return np.random.default_rng(seed).integers(10, 1000, length)


def create_rngs(*seeds):
    return [np.random.default_rng(seed) for seed in seeds]


def compute_stock_logits(model, prompt, answer):
    return model(torch.tensor([[*prompt, *answer[:-1]]])).logits[0, len(prompt) - 1 :]


def run_generation(base, groups, adapters, sampling, seeds, stop_ids=()):
    """Each prompt's answer, and the logits that `record_logits` saw for it."""
    stream = iter(create_rngs(*seeds))
    groups = [[SequenceState(prompt, stop_ids, sampling, next(stream)) for prompt in group] for group in groups]
    seen = {row: [] for group in groups for row in group}

    def record_logits(rows, logits):
        for row, line in zip(rows, logits.cpu(), strict=True):
            seen[row].append(line)

    pairs = zip(groups, adapters, strict=True)
    generate_groups(
        base, [SequenceGroup(group, lambda adapter=adapter: adapter) for group, adapter in pairs], record_logits
    )
    return [row.output_ids for row in seen], [torch.stack(lines) for lines in seen.values()]


def test_greedy_answers_are_those_of_stock_transformers(base, adapters, stock):
    shared = sample_tokens(20, 0)
    groups = [
        [sample_tokens(9, 1)],
        [np.r_[shared, sample_tokens(n, n)] for n in (2, 5, 11)],
        [sample_tokens(30, 3), shared],
    ]
    steps = kv_cache.RESERVED_STEPS + kv_cache.ALIGN_SLOTS + 2
    answers, _ = run_generation(base, groups, adapters[:3], SamplingParams(steps), range(6))
    asked = [(adapter, prompt) for adapter, group in zip(adapters, groups, strict=False) for prompt in group]
    for (adapter, prompt), answer in zip(asked, answers, strict=True):
        made = stock[adapter].generate(torch.tensor(prompt)[None], max_new_tokens=steps, eos_token_id=None)
        assert answer == made[0, len(prompt) :].tolist()


def test_a_long_and_a_one_token_prompt_are_finite_and_equal_their_runs_alone(base):
    prompts = [sample_tokens(300, 0), sample_tokens(1, 1)]
    answers, logits = run_generation(base, [prompts], [None], SamplingParams(6), [0, 1])
    for prompt, answer, together in zip(prompts, answers, logits, strict=True):
        [alone_answer], [alone] = run_generation(base, [[prompt]], [None], SamplingParams(6), [0])
        assert together.isfinite().all() and answer == alone_answer
        torch.testing.assert_close(together, alone, atol=2e-3, rtol=0)


def test_three_samples_of_two_prompts_and_two_adapters_equal_their_runs_alone(base, adapters):
    prompts = [sample_tokens(12, 0), sample_tokens(7, 1)]
    sampling = SamplingParams(8, temperature=1.0, top_p=0.9)
    answers, _ = run_generation(base, [[prompt] * 3 for prompt in prompts], adapters[1:3], sampling, range(6))
    assert len(set(map(tuple, answers))) == 6
    for seed, answer in enumerate(answers):
        assert [answer] == run_generation(base, [[prompts[seed // 3]]], [adapters[1 + seed // 3]], sampling, [seed])[0]


def test_rows_end_at_their_own_stop_token_and_keep_it(base, adapters):
    groups = [[sample_tokens(5, 2 * g), sample_tokens(8, 2 * g + 1)] for g in range(4)]
    free, _ = run_generation(base, groups, adapters, SamplingParams(12), range(8))
    stop_ids = {answer[row] for row, answer in enumerate(free)}
    answers, logits = run_generation(base, groups, adapters, SamplingParams(12), range(8), stop_ids)
    for whole, answer, lines in zip(free, answers, logits, strict=True):
        assert answer == whole[: 1 + next(i for i, token in enumerate(whole) if token in stop_ids)]
        assert answer == lines.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("width", "is_static"), [(None, False), (1, False), (3, False), (16, False), (None, True), (2, True)]
)
def test_randomly_added_and_removed_sequences_get_stock_logits(base, adapters, stock, width, is_static, monkeypatch):
    monkeypatch.setattr(static_decoder, "MIN_CAPACITY", 4)
    monkeypatch.setattr(static_decoder, "MAX_ROWS", 8)
    monkeypatch.setattr(kv_cache, "RESERVED_STEPS", 4)
    monkeypatch.setattr(kv_cache, "ALIGN_SLOTS", 4)
    if width:
        monkeypatch.setattr(kv_cache, "_choose_width", lambda slots: width)
    rng = np.random.default_rng(width or 0)
    batch = RunningBatch(base, create_static_runtime(base) if is_static else create_eager_runtime(base))
    adapter_of = {}
    seen = {}

    def build_group(adapter):
        shared = rng.integers(10, 1000, rng.integers(20))
        prompts = [np.r_[shared, rng.integers(10, 1000, rng.integers(1, 9))] for _ in range(rng.integers(1, 4))]
        rows = [
            SequenceState(p, (), SamplingParams(int(rng.integers(1, 20)), float(rng.integers(2))), rng) for p in prompts
        ]
        adapter_of.update(dict.fromkeys(rows, adapter))
        return rows

    for step in range(50):
        while step < 30 and rng.random() < 0.25:
            chosen = [adapters[i] for i in rng.integers(4, size=rng.integers(1, 3))]
            batch.add_sequences([build_group(adapter) for adapter in chosen], stack_adapters(chosen, base))
        batch.remove_sequences([row for row in batch.sequences if rng.random() < 0.04])
        if rows := batch.sequences:
            logits = batch.compute_logits()
            batch.sample_tokens(logits)
            for row, line in zip(rows, logits.cpu(), strict=True):
                seen.setdefault(row, []).append(line)

    assert not is_static or batch.runtime.decoder_pool.is_enabled
    assert len(seen) > 10 and not batch.sequences and batch.cache.nbytes == 0
    for row, lines in seen.items():
        expected = compute_stock_logits(stock[adapter_of[row]], row.prompt_ids, row.output_ids)
        torch.testing.assert_close(torch.stack(lines), expected, atol=5e-3, rtol=0)


def test_a_factor_is_held_once_while_all_documents_share_it(base, adapters):
    one = adapters[1]
    name = module_name(1, "down_proj")
    joins = [[one, one.scaled(1)], [one], [one.scaled(-1)], [adapters[2]]]
    batch = RunningBatch(base)
    lengths = []
    asked = []
    for joining in joins:
        rows = [
            SequenceState(sample_tokens(6, 0), (), SamplingParams(5 + n), *create_rngs(0)) for n in range(len(joining))
        ]
        batch.add_sequences([[row] for row in rows], stack_adapters(joining, base))
        lengths.append([len(factor) for factor in batch._stack_loras()[name]])
        batch.sample_tokens(batch.compute_logits())
        asked += zip(rows, joining, strict=True)
    assert lengths == [[1, 1], [1, 1], [1, 4], [5, 5]]
    while batch.sequences:
        batch.sample_tokens(batch.compute_logits())
    for row, adapter in asked:
        assert [row.output_ids] == run_generation(base, [[row.prompt_ids]], [adapter], row.sampling, [0])[0]


def test_bfloat16_follows_float32(base_directory, device, adapters, stock):
    half = Base.load(ModelConfig(str(base_directory), device, "bfloat16"))
    groups = [[np.r_[sample_tokens(12, g), sample_tokens(n, n)] for n in (1, 4)] for g in range(4)]
    answers, logits = run_generation(half, groups, adapters, SamplingParams(6), range(8))
    for row, (answer, lines) in enumerate(zip(answers, logits, strict=True)):
        expected = compute_stock_logits(stock[adapters[row // 2]], groups[row // 2][row % 2], answer)
        assert torch.cosine_similarity(lines, expected).median() > 0.95


def test_a_shared_prefix_is_not_stored_for_every_row(base):
    def measure_cache_bytes(rows):
        batch = RunningBatch(base, create_eager_runtime(base))
        prompts = [np.r_[sample_tokens(600, 0), sample_tokens(3, row + 1)] for row in range(rows)]
        batch.add_sequences([[SequenceState(prompt, (), SamplingParams(), *create_rngs(0)) for prompt in prompts]], {})
        for _ in range(2):
            batch.sample_tokens(batch.compute_logits())
        return batch.cache.nbytes

    assert measure_cache_bytes(16) < 4 * measure_cache_bytes(1)


@pytest.mark.parametrize(
    ("options", "filters"),
    [
        ({}, []),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        ({"top_p": 1e-300}, [TopKLogitsWarper(1)]),
        ({"top_k": 4}, [TopKLogitsWarper(4)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        ({"top_k": 6, "top_p": 0.8}, [TopKLogitsWarper(6), TopPLogitsWarper(0.8)]),
    ],
)
def test_tokens_are_drawn_as_transformers_would_draw_them(options, filters, device):
    logits = torch.randn(1, 20, generator=torch.Generator().manual_seed(0))
    draws = 20_000
    chosen = SamplingParams(temperature=0.8, **options).sample_tokens(
        logits.to(device).expand(draws, -1), create_rngs(0) * draws
    )
    scores = logits / 0.8
    for keep in filters:
        scores = keep(None, scores)
    shares = chosen.cpu().bincount(minlength=20) / draws
    expected = scores.softmax(-1)[0]
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.012, rtol=0)


def test_penalties_count_the_answer_so_far(device):
    logits = torch.zeros(2, 4, device=device)
    sampling = SamplingParams(presence_penalty=0.5, frequency_penalty=1)
    assert sampling.apply_penalties(logits, [[1, 3, 1], []]).tolist() == [[0, -2.5, 0, -1.5], [0, 0, 0, 0]]
    assert not logits.any()


@pytest.mark.parametrize("name", ["max_new_tokens", "temperature", "top_p", "top_k", "min_p", "presence_penalty"])
@pytest.mark.parametrize("value", [-3, float("nan")])
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(CtxToLoraError, match=name):
        SamplingParams(**{name: value})
