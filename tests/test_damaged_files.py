"""Damaged stored files are refused with a message, and damaged cache entries are computed again."""

import json
import resource
import shutil
import stat

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ctx_to_lora import Adapter, ContextModel, CtxToLoraError, Memory
from ctx_to_lora.assets import SHIPPED
from ctx_to_lora.data import ChatFormat, read_documents
from ctx_to_lora.hub import download_snapshot
from ctx_to_lora.hypernet.checkpoint import Checkpoint
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.selfgen.config import SelfgenConfig
from ctx_to_lora.selfgen.pipeline import selfgen
from ctx_to_lora.train.activation_cache import ActivationCache
from ctx_to_lora.train.state import load_state, save_state
from tests.mock_hub import run_mock_hub
from tests.tiny_models import build_context_model, build_fact_packs

TEXT = "The mill is old."
LOADERS = {
    "checkpoint/hypernet.safetensors": lambda path: Checkpoint.open(path).read_state(),
    "adapter/adapter_model.safetensors": lambda path: Adapter.from_pretrained(path.parent),
    "memory.safetensors": Memory.load,
    "state.safetensors": lambda path: load_state(path, torch.nn.Linear(8, 8), [], ""),
}


@pytest.fixture(scope="module")
def tiny_model(llama):
    return build_context_model(llama)


@pytest.fixture
def stored(tiny_model, tmp_path):
    tiny_model.save_pretrained(tmp_path / "checkpoint")
    tiny_model.internalize(TEXT).save_pretrained(tmp_path / "adapter")
    tiny_model.read(TEXT).save(tmp_path / "memory.safetensors")
    save_state(tmp_path / "state.safetensors", torch.nn.Linear(8, 8), [], 1, "")
    return tmp_path


@pytest.fixture
def generated(llama, tmp_path):
    config = SelfgenConfig(questions=0, lookups=0, summary=False, top_k=0, shard_documents=2, split="train[:4]")
    selfgen("generated/fact_sheets", tmp_path / "qa", ModelConfig(str(llama)), config)
    assert len(read_documents(tmp_path / "qa", "train")) == 4
    return tmp_path / "qa"


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", LOADERS)
def test_any_changed_bit_of_a_tensor_is_detected(name, stored):
    path = stored / name
    data_start = 8 + int.from_bytes(path.read_bytes()[:8], "little")
    for offset in np.random.default_rng(0).integers(data_start, path.stat().st_size, 5):
        LOADERS[name](path)
        flip_bit(path, offset)
        with pytest.raises(CtxToLoraError, match="checksum"):
            LOADERS[name](path)
        flip_bit(path, offset)


def test_the_shipped_checkpoint_has_a_checksum(tmp_path):
    directory = shutil.copytree(Checkpoint.open(SHIPPED).directory, tmp_path / "copy")
    flip_bit(directory / "hypernet.safetensors", -4)
    with pytest.raises(CtxToLoraError, match="checksum"):
        Checkpoint.open(directory).read_state()


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_refused_without_a_checksum(name, value, stored):
    tensors = {key: tensor.clone() for key, tensor in load_file(stored / name).items()}
    max(tensors.values(), key=torch.numel).view(-1)[-1] = value
    save_file(tensors, stored / name)
    with pytest.raises(CtxToLoraError, match="NaN or infinity"):
        LOADERS[name](stored / name)


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("checkpoint/checkpoint.json", ContextModel.from_pretrained),
        ("adapter/ctx_to_lora.json", Adapter.from_pretrained),
    ],
)
def test_every_json_value_of_a_wrong_type_is_refused(name, load, stored):
    path = stored / name
    content = json.loads(path.read_text())
    for section in [content, *(value for value in content.values() if isinstance(value, dict))]:
        for key, value in section.items():
            for wrong_value in ([["x"]], 1.5 if isinstance(value, str | None) else "8"):
                section[key] = wrong_value
                path.write_text(json.dumps(content))
                with pytest.raises(CtxToLoraError, match=r"damaged|format version"):
                    load(path.parent)
            section[key] = value


def test_a_write_past_the_disk_quota_raises_oserror_and_leaves_nothing(tiny_model, tmp_path):
    saves = [tiny_model.save_pretrained, tiny_model.internalize(TEXT).save_pretrained, tiny_model.read(TEXT).save]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for save in saves:
        with pytest.raises(OSError, match="File too large"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            try:
                save(tmp_path / "out")
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not list(tmp_path.iterdir())


def test_an_incomplete_selfgen_directory_is_refused(generated):
    (generated / "train/000001.parquet").unlink()
    with pytest.raises(CtxToLoraError, match=r"000001\.parquet is missing"):
        read_documents(generated, "train")
    manifest = json.loads((generated / "manifest.json").read_text())
    (generated / "manifest.json").write_text(json.dumps(manifest | {"complete": False}))
    for directory in (generated, generated / "train"):
        with pytest.raises(CtxToLoraError, match="unfinished"):
            read_documents(directory, "train")
    assert len(read_documents(generated / "train/*.parquet", "train")) == 2


def test_a_damaged_selfgen_shard_is_refused(generated):
    flip_bit(generated / "train/000000.parquet", 100)
    with pytest.raises(CtxToLoraError, match="checksum"):
        read_documents(generated, "train")


def test_the_token_cache_is_private_and_repairs_itself(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("CTX_TO_LORA_CACHE", str(tmp_path))
    (tmp_path / "tokens").mkdir(mode=0o755)
    chat = ChatFormat.from_pretrained(llama)
    build_fact_packs(chat)
    assert stat.S_IMODE((tmp_path / "tokens").stat().st_mode) == 0o700
    [shard] = tmp_path.glob("tokens/*/*.arrow")
    expected = shard.read_bytes()
    flip_bit(shard, len(expected) // 2)
    build_fact_packs(chat)
    assert shard.read_bytes() == expected


def test_a_damaged_activation_is_computed_again(tmp_path):
    cache = ActivationCache(tmp_path, "setting", 1e9)
    for _ in range(2):
        assert cache.get_activations("kind", [[np.array([1])]], lambda _: [torch.ones(1, 4)]).tolist() == [[1] * 4]
        flip_bit(next(tmp_path.rglob("kind-*")), -1)


@pytest.mark.parametrize(("status", "message"), [(403, "denied access"), (500, "HTTP 500")])
def test_a_hub_error_is_reported_by_its_status(status, message):
    with run_mock_hub() as hub:
        hub.handle_request = lambda *_: (status, {"error": "No"})
        with pytest.raises(CtxToLoraError, match=message):
            download_snapshot("me/model", "model", ["*"])
