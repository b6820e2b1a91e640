"""Finding and reopening our own checkpoints, with and without a separate encoder."""

import json
import shutil

import pytest
import torch

from ctx_to_lora import ContextModel
from ctx_to_lora.cli.main import main
from ctx_to_lora.data import ChatFormat
from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.checkpoint import Checkpoint
from ctx_to_lora.hypernet.config import PerceiverConfig
from ctx_to_lora.model.adapter import Adapter
from tests.mock_hub import run_mock_hub
from tests.tiny_models import load_base, load_stock_model, save_gemma

SMALL = {"width": 16, "blocks": 1, "heads": 2, "key_value_heads": 1, "head_width": 8}
TEXT = "The budget was approved in March."


def run_training(base, output_directory, *overrides):
    small = [f"hypernet.{key}={value}" for key, value in SMALL.items()]
    data = [
        "data.train_split='train[:10]'",
        "data.eval=null",
        "eval.held_out=1",
        "eval.max_new_tokens=2",
        "train.max_steps=2",
    ]
    job = ["experiment=demo", "hypernet=perceiver", f"model.name={base}", "model.device=cpu", "model.dtype=float32"]
    main(["train", *job, *small, *data, f"out={output_directory}", *overrides])


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """Narrower and deeper than the base, with another tokenizer."""
    return save_gemma(tmp_path_factory.mktemp("encoder"), hidden_size=32, num_hidden_layers=6)


@pytest.fixture(scope="module")
def run(llama, encoder, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(encoder.parent)
        run_training(llama, output_directory, f"hypernet.encoder={encoder.name}")
    return output_directory


def test_a_separate_encoder_reads_with_its_own_tokenizer_and_weights(run, llama, encoder):
    model = ContextModel.from_pretrained(run, device="cpu")
    [[ids]] = model.context_chat.encode_documents([TEXT])
    assert ids.tolist() == ChatFormat.from_pretrained(encoder).encode_documents([TEXT])[0][0].tolist()
    states = load_stock_model(encoder)(torch.tensor(ids)[None], output_hidden_states=True).hidden_states
    torch.testing.assert_close(model.hypernet.encode([ids])[:, 2], states[2][0], atol=1e-4, rtol=1e-4)
    adapter = model.internalize(TEXT)
    assert adapter.base == load_base(llama).identity == Adapter.from_pretrained(run / "adapter").base
    assert all(b.any() for _, b in adapter.weights.values())


def test_an_encoder_may_move_but_not_change(run, encoder, tmp_path):
    expected = ContextModel.from_pretrained(run, device="cpu").internalize(TEXT)
    moved = ContextModel.from_pretrained(run, encoder=shutil.copytree(encoder, tmp_path / "moved"), device="cpu")
    torch.testing.assert_close(moved.internalize(TEXT).weights, expected.weights)
    other = save_gemma(tmp_path / "other", seed=1, hidden_size=32, num_hidden_layers=6)
    with pytest.raises(CtxToLoraError, match="has other weights"):
        ContextModel.from_pretrained(run, encoder=other, device="cpu")
    config = PerceiverConfig(**SMALL, encoder=str(other))
    assert checkpoint.build(config, moved.base).encoding != moved.hypernet.encoding


def test_documents_are_never_tokenized_for_another_model(llama, gemma, encoder, tmp_path, capsys):
    base = load_base(llama)
    chat = ChatFormat.from_pretrained(llama)
    for reader, context_chat in [(str(encoder), chat), (None, ChatFormat.from_pretrained(gemma))]:
        with pytest.raises(CtxToLoraError, match="reads them"):
            ContextModel(checkpoint.build(PerceiverConfig(**SMALL, encoder=reader), base), chat, context_chat)
    with pytest.raises(SystemExit):
        run_training(llama, tmp_path, f"data.ctx_tokenizer={gemma}")
    assert "hypernet.encoder" in capsys.readouterr().err


def test_the_base_named_as_the_encoder_is_loaded_once(llama):
    hypernet = checkpoint.build(PerceiverConfig(**SMALL, encoder=f"{llama}/"), load_base(llama))
    assert hypernet.encoder is hypernet.base


def test_a_shallow_encoder_cannot_give_per_layer_features(llama, encoder):
    with pytest.raises(CtxToLoraError, match="as deep as the base"):
        checkpoint.build(PerceiverConfig(**SMALL, encoder=str(llama)), load_base(encoder))


def test_chunks_stay_within_the_readers_positions(tmp_path):
    directory = save_gemma(tmp_path, max_position_embeddings=32)
    model = ContextModel(
        checkpoint.build(PerceiverConfig(**SMALL), load_base(directory)), ChatFormat.from_pretrained(directory)
    )
    [chunks] = model.chat.encode_documents([TEXT * 40], 32)
    assert len(chunks) > 8 and model.internalize(TEXT * 40).rank == 8 * (len(chunks) + 1)


def test_a_run_its_directory_its_files_and_its_hub_copy_open_alike(run):
    directory = run / "checkpoint"
    for source in (run, str(directory), directory / "checkpoint.json", directory / "hypernet.safetensors"):
        assert Checkpoint.open(source).directory == directory
    model = ContextModel.from_pretrained(run, device="cpu")
    with run_mock_hub():
        model.push_to_hub("me/hypernet")
        fetched = ContextModel.from_pretrained("me/hypernet", device="cpu")
    torch.testing.assert_close(fetched.internalize(TEXT).weights, model.internalize(TEXT).weights)


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    with run_mock_hub() as hub:
        for source in ("runs/sqaud", "runs/sqaud/checkpoint", "./lost/run", str(tmp_path / "lost/run"), "lost"):
            with pytest.raises(CtxToLoraError, match="There is no checkpoint"):
                Checkpoint.open(source)
        assert hub.received == []


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda stored: stored.update(format_version=99), "Upgrade"),
        (lambda stored: stored.pop("base"), "damaged"),
        (lambda stored: stored.update(chat={}), "damaged"),
        (lambda stored: stored["hypernet"].update(colour=1), "damaged"),
        (lambda stored: stored["hypernet"].update(width=8), "do not fit"),
    ],
)
def test_a_damaged_description_is_explained(run, tmp_path, edit, message):
    path = shutil.copytree(run / "checkpoint", tmp_path / "copy") / "checkpoint.json"
    stored = json.loads(path.read_text())
    edit(stored)
    path.write_text(json.dumps(stored))
    with pytest.raises(CtxToLoraError, match=message):
        ContextModel.from_pretrained(path, device="cpu")
