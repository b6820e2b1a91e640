"""Small random bases, saved as real model directories, and a cache private to the test run."""

import os
import sys

import absl.logging
import pytest

from ctx_to_lora.cli.main import keep_freed_memory, reduce_garbage_collection

# As in every command. Without them, the tests that run before the first command are slower.
keep_freed_memory()
reduce_garbage_collection()

# rouge-score installs absl's log handler. Hydra closes every handler, and this one would close pytest's capture.
absl.logging.get_absl_handler().python_handler.setStream(sys.__stderr__)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTX_TO_LORA_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session", autouse=True)
def compose_config_once():
    """Hydra composes each command's config an extra time only to read `hydra.mode`, which no config sets."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hydra._internal.hydra.Hydra.get_mode", lambda *_, **__: None)
        yield


@pytest.fixture
def blank_figures(monkeypatch):
    """Figures are built and saved, but not rendered. Those of fixtures with a wider scope are still rendered."""
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda figure, renderer: None)


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    from tests.tiny_models import save_gemma

    return save_gemma(tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.tiny_models import save_llama

    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session", params=["gemma", "llama"])
def base_directory(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def checkpoint_directory(base_directory, tmp_path_factory):
    """An untrained memory hypernetwork. Its adapters change the base's answers, each in its own way."""
    from tests.tiny_models import build_context_model

    directory = tmp_path_factory.mktemp("checkpoint")
    build_context_model(base_directory).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def model(checkpoint_directory):
    from ctx_to_lora import ContextModel

    return ContextModel.from_pretrained(checkpoint_directory, device="cpu")
