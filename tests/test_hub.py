"""Pushing to a local mock of the Hub."""

import shutil
import socket

import pytest
import torch
from huggingface_hub import ModelCard

from ctx_to_lora import Adapter, ContextModel, CtxToLoraError
from ctx_to_lora.cli.main import main
from ctx_to_lora.export import export
from ctx_to_lora.hub import push_artifact
from tests.export.cases import build_random_adapter
from tests.mock_hub import Repo, run_mock_hub
from tests.tiny_models import build_context_model, load_base

DOCUMENT = "The vault opens with the word periwinkle."
PEFT_FILES = {"adapter_config.json", "adapter_model.safetensors", "ctx_to_lora.json"}


@pytest.fixture
def hub():
    with run_mock_hub() as hub:
        yield hub


@pytest.fixture
def directory(llama, tmp_path):
    build_random_adapter(llama).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def read_card(repo):
    return ModelCard(repo.files["README.md"].decode())


def test_an_adapter_is_uploaded_privately_and_downloads_unchanged(hub, model):
    adapter = model.internalize(DOCUMENT)
    assert adapter.push_to_hub("notes") == f"{hub.url}/me/notes"
    repo = hub.repos["me/notes"]
    assert repo.private and repo.commits == 1
    assert set(repo.files) == PEFT_FILES | {"README.md"}
    assert not any(b"periwinkle" in body for _, body in hub.received)
    assert adapter.base.name not in str(read_card(repo)) and read_card(repo).data.library_name == "peft"
    downloaded = Adapter.from_pretrained("me/notes")
    torch.testing.assert_close(dict(downloaded.weights), dict(adapter.weights), atol=0, rtol=0)
    assert (downloaded.base, downloaded.chat_template) == (adapter.base, adapter.chat_template)


def test_an_uploaded_checkpoint_downloads_unchanged(hub, model):
    model.push_to_hub("me/hypernet")
    assert hub.repos["me/hypernet"].private
    downloaded = ContextModel.from_pretrained("me/hypernet", device="cpu")
    torch.testing.assert_close(
        dict(downloaded.internalize(DOCUMENT).weights), dict(model.internalize(DOCUMENT).weights)
    )


@pytest.mark.parametrize("kind", ["adapter", "checkpoint"])
def test_nothing_else_in_a_run_is_sent(hub, kind, directory, checkpoint_directory, tmp_path):
    kept = shutil.copytree(directory if kind == "adapter" else checkpoint_directory, tmp_path / "run" / kind)
    names = set(read_files(kept))
    for stray in ("config.yaml", "state.safetensors", f"{kind}/notes.md", f"{kind}/README.md", f"{kind}/qa.json"):
        (tmp_path / "run" / stray).write_text(DOCUMENT)
    main(["push", str(tmp_path / "run"), "me/run"])
    assert set(hub.repos["me/run"].files) == names | {"README.md"}
    assert not any(b"periwinkle" in data for data in hub.repos["me/run"].files.values())


def test_exports_of_a_hub_base_are_uploaded_with_cards_that_name_it(hub, llama, tmp_path):
    hub.repos["makers/base"] = Repo(False, read_files(llama))
    forms = {"merged": "merged", "gguf": "model.gguf", "gguf-adapter": "lora.gguf"}
    for form, name in forms.items():
        export(build_random_adapter(llama), tmp_path / name, to=form, base="makers/base")
        main(["push", str(tmp_path / name), f"me/{form}", "--public"])
    merged, model, lora = repos = [hub.repos[f"me/{form}"] for form in forms]
    assert [(repo.private, read_card(repo).data.base_model) for repo in repos] == [(False, "makers/base")] * 3
    assert merged.files == read_files(tmp_path / "merged") | {"README.md": merged.files["README.md"]}
    assert set(model.files) == {"model.gguf", "model.Modelfile", "README.md"}
    assert model.files["model.gguf"] == (tmp_path / "model.gguf").read_bytes()
    assert "--lora" in read_card(lora).text and "--lora" not in read_card(model).text


@pytest.mark.parametrize("private", [True, False])
def test_a_repository_of_the_other_visibility_gets_nothing(hub, directory, private):
    hub.repos["me/notes"] = Repo(not private)
    with pytest.raises(CtxToLoraError, match=f"exists and is {'public' if private else 'private'}"):
        push_artifact(directory, "me/notes", private=private)
    assert hub.repos["me/notes"] == Repo(not private) and not hub.large_files


def test_an_edited_card_is_kept_and_an_adapter_never_joins_a_model(hub, directory):
    repo = hub.repos["me/notes"] = Repo(True, {"README.md": b"Mine"})
    push_artifact(directory, "me/notes")
    assert repo.files == read_files(directory) | {"README.md": b"Mine"}
    hub.repos["me/model"] = Repo(True, {"config.json": b"{}"})
    with pytest.raises(CtxToLoraError, match="both an adapter and a model"):
        push_artifact(directory, "me/model")


@pytest.mark.parametrize("step", ["create", "info", "preupload", "store", "commit"])
def test_a_failed_upload_loses_nothing_and_can_be_run_again(hub, directory, step):
    before = read_files(directory)
    hub.broken = step
    with pytest.raises(CtxToLoraError, match=r"is untouched\. Push it again"):
        push_artifact(directory, "me/notes")
    assert read_files(directory) == before and not any(repo.files for repo in hub.repos.values())
    hub.broken = None
    push_artifact(directory, "me/notes")
    assert hub.repos["me/notes"].files.items() >= before.items()
    assert sum(path.startswith("/large/") for path, _ in hub.received) == (2 if step == "store" else 1)


def test_a_wrong_token_says_how_to_log_in(hub, llama):
    with pytest.raises(CtxToLoraError, match=r"hf auth login.*save_pretrained"):
        build_random_adapter(llama).push_to_hub("me/notes", token="hf_wrong")


def test_what_cannot_be_pushed_is_refused_before_any_request(hub, directory, tmp_path):
    (tmp_path / "notes.gguf").write_text(DOCUMENT)
    (tmp_path / "empty.gguf").touch()
    export(directory, tmp_path / "cut.gguf", to="gguf-adapter")
    (tmp_path / "cut.gguf").write_bytes((tmp_path / "cut.gguf").read_bytes()[:-100])
    with pytest.raises(CtxToLoraError, match="not a name for a repository"):
        push_artifact(directory, "a/b/c")
    (directory / "adapter_model.safetensors").unlink()
    for name, cause in {"missing": "is not a checkpoint", "adapter": "has no adapter_model"}.items():
        with pytest.raises(CtxToLoraError, match=cause):
            push_artifact(tmp_path / name, "me/notes")
    for file in tmp_path.glob("*.gguf"):
        with pytest.raises(CtxToLoraError, match="not a whole GGUF file"):
            push_artifact(file, "me/notes")
    assert not hub.received


def test_a_mistyped_path_is_not_sent_as_a_name(hub, directory, monkeypatch):
    monkeypatch.chdir(directory.parent)
    with pytest.raises(CtxToLoraError, match="no adapter in"):
        Adapter.from_pretrained("adapter/typo")
    assert not hub.received
    with pytest.raises(CtxToLoraError, match="the Hub gave no adapter"):
        Adapter.from_pretrained("me/absent")


def test_with_the_hub_down_a_downloaded_model_opens_without_retries(hub, llama, tmp_path, monkeypatch, capsys):
    hub.repos["me/base"] = Repo(True, {file.name: file.read_bytes() for file in llama.iterdir()})
    online = build_context_model("me/base")
    online.save_pretrained(tmp_path)
    assert "Fetching" not in capsys.readouterr().err
    with socket.socket() as unresponsive_socket:
        unresponsive_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unresponsive_socket.getsockname()[1]}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/{filename}")
        monkeypatch.setattr("time.sleep", lambda _: pytest.fail("It waited to retry."))
        assert ContextModel.from_pretrained(tmp_path).base.identity == online.base.identity
        with pytest.raises(CtxToLoraError, match=r"me/other .* the Hub cannot be reached"):
            load_base("me/other")
