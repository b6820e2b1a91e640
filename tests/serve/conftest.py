import threading

import pytest

from ctx_to_lora.engine.running_batch import RunningBatch
from ctx_to_lora.openai_client import KEY_VARIABLE
from tests.serve.servers import DOCUMENTS, run_server
from tests.tiny_models import build_context_model


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


@pytest.fixture(scope="session")
def tiny(llama):
    """One base is enough for most of what the server does."""
    return build_context_model(llama)


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    with run_server(tiny, tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.fixture(scope="module")
def ids(served):
    return [served.add(text) for text in DOCUMENTS]


class StepGate:
    """Lets a test pause the scheduler before a step, and records each step's batch size."""

    def __init__(self):
        self.go = threading.Event()
        self.rows = []
        self.go.set()


@pytest.fixture
def steps(monkeypatch):
    steps = StepGate()
    forward = RunningBatch.compute_logits

    def compute_logits_when_released(batch):
        steps.rows.append(len(batch.sequences))
        assert steps.go.wait(20)
        return forward(batch)

    monkeypatch.setattr(RunningBatch, "compute_logits", compute_logits_when_released)
    yield steps
    steps.go.set()
