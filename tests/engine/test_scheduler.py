import weakref
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ctx_to_lora.engine import scheduler as scheduler_module
from ctx_to_lora.engine.sampling import SamplingParams
from ctx_to_lora.engine.scheduler import Scheduler, SchedulerLimits
from ctx_to_lora.engine.sequence import SequenceGroup, SequenceState


@pytest.fixture
def clock(monkeypatch):
    """A mock clock on which each step takes one second, plus whatever the step adds to `now`."""
    clock = SimpleNamespace(now=0.0)

    def read_clock():
        clock.now += 1
        return clock.now

    monkeypatch.setattr(scheduler_module, "time", SimpleNamespace(perf_counter=read_clock))
    return clock


def create_group(prompts, max_new_tokens, adapter=None):
    sampling = SamplingParams(max_new_tokens, temperature=1.0)
    sequences = [SequenceState(prompt, (), sampling, np.random.default_rng(i)) for i, prompt in enumerate(prompts)]
    return SequenceGroup(sequences, lambda: adapter)


def create_prompt(length):
    return np.random.default_rng(length).integers(10, 1000, length)


def run_to_completion(scheduler):
    while scheduler.has_work:
        scheduler.run_step()


@pytest.mark.parametrize("seed", range(3))
def test_random_arrivals_with_chunked_prefill_get_stock_logits_within_the_limits(base, adapters, stock, clock, seed):
    rng = np.random.default_rng(seed)
    logits_by_sequence = defaultdict(list)
    adapter_by_sequence = {}

    def record_logits(sequences, logits):
        assert len(sequences) <= 5
        for sequence, sequence_logits in zip(sequences, logits.cpu(), strict=True):
            logits_by_sequence[sequence].append(sequence_logits)

    scheduler = Scheduler(base, SchedulerLimits(5, 150, 12, chunked_prefill=True), record_logits)
    for adapter in adapters * 3:
        prefix = rng.integers(10, 1000, rng.choice([1, 5, 13, 45]))
        prompts = [np.r_[prefix, rng.integers(10, 1000, rng.choice([0, 0, 7]))] for _ in range(rng.integers(1, 4))]
        group = create_group(prompts, int(rng.integers(1, 9)), adapter)
        adapter_by_sequence |= dict.fromkeys(group.sequences, adapter)
        scheduler.add_group(group)
        for _ in range(rng.integers(12)):
            scheduler.run_step()
    run_to_completion(scheduler)

    assert scheduler.batch.cache.nbytes == 0
    for sequence, adapter in adapter_by_sequence.items():
        assert len(sequence.output_ids) == sequence.sampling.max_new_tokens
        ids = torch.tensor([[*sequence.prompt_ids, *sequence.output_ids[:-1]]])
        expected = stock[adapter](ids).logits[0, len(sequence.prompt_ids) - 1 :]
        torch.testing.assert_close(torch.stack(logits_by_sequence[sequence]), expected, atol=5e-3, rtol=0)


def test_a_short_prompt_is_answered_during_a_long_prefill_which_an_abort_stops(base, clock):
    scheduler = Scheduler(base, SchedulerLimits(8, 4096, 16, chunked_prefill=True), lambda *_: None)
    long_group = create_group([create_prompt(800)], 1)
    short_group = create_group([create_prompt(9)], 6)
    scheduler.add_group(long_group)
    for _ in range(20):
        scheduler.run_step()
    scheduler.add_group(short_group)
    for _ in range(2 * 6):
        scheduler.run_step()
    assert len(short_group.sequences[0].output_ids) == 6
    assert scheduler.has_work

    scheduler.abort_group(long_group)
    scheduler.run_step()
    assert not scheduler.has_work
    assert not long_group.sequences[0].output_ids


def test_tasks_share_time_equally_whatever_their_step_length(base, clock):
    seconds = Counter()

    def run_task(step_seconds):
        while True:
            clock.now += step_seconds - 1
            seconds[step_seconds] += step_seconds
            yield

    scheduler = Scheduler(base, SchedulerLimits(1, 1, 1), lambda *_: None)
    scheduler.add_task(run_task(30))
    for _ in range(5):
        scheduler.run_step()
    seconds.clear()
    scheduler.add_task(run_task(1))
    for _ in range(310):
        scheduler.run_step()
    assert abs(seconds[30] - seconds[1]) <= 30
    assert seconds[30] >= 270


def test_admission_resumes_once_the_free_fraction_is_reached(base):
    batch_sizes = []
    limits = SchedulerLimits(4, 4096, 4096, min_free_fraction=0.5)
    scheduler = Scheduler(base, limits, lambda sequences, _: batch_sizes.append(len(sequences)))
    for max_new_tokens in (1, 2, 4, 4, 1, 1):
        scheduler.add_group(create_group([create_prompt(5)], max_new_tokens))
    run_to_completion(scheduler)
    assert batch_sizes == [4, 3, 4, 2]


def test_adapters_are_loaded_on_admission_and_bound_the_batch(base, adapters):
    loaded = []
    counts = []

    def load_adapter():
        adapter = adapters[1].scaled(1)
        loaded.append(weakref.ref(adapter))
        return adapter

    limits = SchedulerLimits(64, 4096, 4096, max_adapter_bytes=int(2.5 * adapters[1].nbytes))
    scheduler = Scheduler(base, limits, lambda sequences, _: counts.append((len(sequences), len(loaded))))
    for _ in range(7):
        scheduler.add_group(SequenceGroup(create_group([create_prompt(5)], 1).sequences, load_adapter))
    run_to_completion(scheduler)
    assert counts == [(3, 3), (3, 6), (1, 7)]
    assert not any(reference() for reference in loaded)
