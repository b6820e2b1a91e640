import pytest
import torch

from ctx_to_lora.engine.preemption import allow_preemption, call_in_steps

TEXTS = ["The river runs through green fields. " * 200, "The museum has maps."]


@pytest.fixture
def preemptible(model):
    with allow_preemption(model.hypernet.encoder):
        yield model


def test_interleaved_reads_and_decoding_equal_their_separate_runs(preemptible):
    model = preemptible
    expected_adapters = [model.internalize_by_chunk(text) for text in TEXTS]
    expected_answer = model.generate("Who?", expected_adapters[0], max_new_tokens=2)
    calls = {
        index: call_in_steps(lambda text=text: model.internalize_by_chunk(text)) for index, text in enumerate(TEXTS)
    }
    round_count = 0
    while calls:
        for index, steps in list(calls.items()):
            try:
                next(steps)
            except StopIteration as stop:
                torch.testing.assert_close(stop.value.weights, expected_adapters[index].weights, atol=0, rtol=0)
                del calls[index]
        assert model.generate("Who?", expected_adapters[0], max_new_tokens=2) == expected_answer
        round_count += 1
    assert round_count > 2 * len(model.split_chunks(TEXTS)[0])


def test_closing_unwinds_the_call_and_an_error_propagates(preemptible):
    events = []

    def read_text():
        try:
            preemptible.internalize(TEXTS[1])
            events.append("finished")
        finally:
            events.append("unwound")

    steps = call_in_steps(read_text)
    next(steps)
    steps.close()
    assert events == ["unwound"]
    with pytest.raises(ZeroDivisionError):
        next(call_in_steps(lambda: 1 / 0))
