"""Hugging Face Hub downloads and uploads, and the list of files in each kind of artifact.

Only the listed files are uploaded: never a run's data, logs or samples, nor a document stored next to its adapter.
"""

import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.files import read_json

CARD = "README.md"
PROVENANCE = "ctx_to_lora.json"
CHAT_TEMPLATE = "chat_template.jinja"
MODEL_WEIGHTS = "model.safetensors"
MODEL_INDEX = "model.safetensors.index.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
MODEL_COMPANIONS = (
    "config.json generation_config.json tokenizer.json tokenizer_config.json tokenizer.model special_tokens_map.json "
    "added_tokens.json vocab.json merges.txt"
).split()
_NAME = r"(?a:\w[\w.-]*)"
_CAUTION = "Its weights hold what it was made from: whoever can download it can ask it about that."


@dataclass(frozen=True)
class ArtifactKind:
    name: str  # also the name of its subdirectory in a run directory
    marker: str  # the file whose presence identifies this kind of artifact
    weights: tuple[str, ...]  # glob patterns, as are `others`
    others: tuple[str, ...]
    library: str
    about: str
    usage: str

    @property
    def patterns(self) -> list[str]:
        return [self.marker, *self.weights, *self.others]


CHECKPOINT = ArtifactKind(
    "checkpoint",
    "checkpoint.json",
    ("hypernet.safetensors",),
    (),
    "ctx-to-lora",
    "A hypernetwork that turns a document into a LoRA adapter for {base}, in one forward pass.",
    'from ctx_to_lora import ContextModel\n\nmodel = ContextModel.from_pretrained("{repo_id}")\n'
    "adapter = model.internalize(document)\nprint(model.generate(question, adapter=adapter))",
)
ADAPTER = ArtifactKind(
    "adapter",
    "adapter_config.json",
    ("adapter_model.safetensors",),
    (PROVENANCE, CHAT_TEMPLATE),
    "peft",
    f"A LoRA adapter for {{base}}. {_CAUTION}",
    'from peft import AutoPeftModelForCausalLM\n\nmodel = AutoPeftModelForCausalLM.from_pretrained("{repo_id}")',
)
MODEL = ArtifactKind(
    "model",
    "config.json",
    (MODEL_WEIGHTS, "model-*-of-*.safetensors"),
    (MODEL_INDEX, PROVENANCE, CHAT_TEMPLATE, *MODEL_COMPANIONS),
    "transformers",
    f"A LoRA adapter merged into {{base}}. {_CAUTION}",
    'from transformers import pipeline\n\nchat = pipeline("text-generation", "{repo_id}")',
)

TRAINING_RECORD = "trained_on.parquet"
# The files written for each kind, and the files of other tools that must not be in the same directory.
CHECKPOINT_FILES = (CHECKPOINT.marker, *CHECKPOINT.weights, TRAINING_RECORD)
CHECKPOINT_CONFLICTS = (f"{CHECKPOINT.name}/{CHECKPOINT.marker}", "pytorch_model.bin")
ADAPTER_FILES = (ADAPTER.marker, *ADAPTER.weights, PROVENANCE)
ADAPTER_CONFLICTS = ("adapter_model.bin", *MODEL.weights, MODEL_INDEX, "pytorch_model*.bin*")


def is_hub_id(name: str) -> bool:
    """Whether `name` is a Hub id. A mistyped local path, such as runs/sqaud, must not be sent to the Hub."""
    return bool(re.fullmatch(f"{_NAME}/{_NAME}", name)) and not Path(name).parent.exists()


def get_modelfile_path(gguf_file: Path) -> Path:
    return gguf_file.with_suffix(".Modelfile")


def locate_artifact(source: str | Path, kind: ArtifactKind, extra_patterns: Sequence[str] = ()) -> Path | None:
    """Return the directory of a `kind` artifact: `source`, its subdirectory in a run, or a Hub id's download.

    `extra_patterns` match files that are downloaded with the artifact, but never uploaded.
    """
    remote = isinstance(source, str) and is_hub_id(source)
    path = Path(source).expanduser()
    if remote:
        path = download_snapshot(str(source), kind.name, [*kind.patterns, *extra_patterns])
    return next((directory for directory in (path, path / kind.name) if (directory / kind.marker).is_file()), None)


def locate_model(name: str, patterns: Sequence[str] = MODEL.patterns, revision: str | None = None) -> Path:
    """Return `name` if it is a directory. Otherwise download the files that match `patterns` from the Hub."""
    directory = Path(name).expanduser()
    return directory if directory.is_dir() else download_snapshot(name, MODEL.name, patterns, revision)


def download_snapshot(repo_id: str, what: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """Offline, this returns a cached download immediately, whereas transformers would first retry each file."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedProgressBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 3, "leave": False})

    try:
        return Path(
            snapshot_download(repo_id, revision=revision, allow_patterns=list(patterns), tqdm_class=DelayedProgressBar)
        )
    except GatedRepoError as error:
        raise CtxToLoraError(
            f"{repo_id} is gated. Accept its licence on its Hub page and run `hf auth login`, or choose another {what}."
        ) from error
    except Exception as error:  # the HTTP client's exceptions share no base class with the Hub's
        raise CtxToLoraError(_explain_download_error(error, repo_id, what)) from error


def _explain_download_error(error: Exception, repo_id: str, what: str) -> str:
    """The client reports most failures as a missing cache entry, with the real error as its cause."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
    status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
    if status == 403:
        return (
            f"The Hub denied access to {repo_id} (HTTP 403). Run `hf auth login` with a token that may read it. A "
            "fine-grained token needs permission for gated repositories, and a proxy or mirror may also deny access."
        )
    if status and (status == 429 or status >= 500):
        return f"The Hub could not serve {repo_id} (HTTP {status}). Try again later."
    if isinstance(error, LocalEntryNotFoundError) and status is None:
        return (
            f"{repo_id} is not a directory or an earlier download, and the Hub cannot be reached. Check the name, "
            "the connection, and that HF_HUB_OFFLINE is not set."
        )
    if isinstance(error, OSError) and error.errno:  # such as a full disk
        return f"Cannot download {repo_id}: {error}"
    return (
        f"{repo_id} is not a directory, and the Hub gave no {what} of that name ({type(error).__name__}). "
        "Check the name; for a private one, run `hf auth login`."
    )


def push_artifact(path: str | Path, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
    """Upload a checkpoint, an adapter, a run that holds one, a model or a GGUF file. Returns the repository's URL."""
    retry_hint = f"{path} is untouched. Push it again: what was already sent is not sent twice."
    return _upload_files(Path(path).expanduser(), repo_id, private, token, retry_hint)


def push_saved(save: Callable[[Path], None], repo_id: str, *, private: bool, token: str | None) -> str:
    """Run `push_artifact` on an in-memory object. `save` is its `save_pretrained` method."""
    with tempfile.TemporaryDirectory() as directory:
        save(Path(directory))
        retry_hint = (
            "Call push_to_hub again, or keep a copy with save_pretrained and run `ctx-to-lora push` on it later."
        )
        return _upload_files(Path(directory), repo_id, private, token, retry_hint)


def _upload_files(path: Path, repo_id: str, private: bool, token: str | None, again: str) -> str:
    """Upload in one commit, so that the repository never has a partial artifact. An existing model card is kept."""
    from huggingface_hub import CommitOperationAdd, HfApi
    from huggingface_hub.errors import HfHubHTTPError

    require(re.fullmatch(f"({_NAME}/)?{_NAME}", repo_id), f"{repo_id} is not a name for a repository. Try owner/name.")
    files, card = _collect_gguf_files(path) if path.is_file() else _collect_directory_files(path)
    api = HfApi(token=token)
    try:
        url = api.create_repo(repo_id, private=private, exist_ok=True)
        info = api.model_info(url.repo_id)
        present = {sibling.rfilename for sibling in info.siblings or []}
        _require_suitable(url.repo_id, bool(info.private), private, present, files)
        operations = [CommitOperationAdd(file.name, file) for file in files]
        if CARD not in present:
            operations.append(CommitOperationAdd(CARD, card(url.repo_id).encode()))
        api.create_commit(url.repo_id, operations, commit_message="Upload with ctx-to-lora")
    except CtxToLoraError:
        raise
    except Exception as error:  # as in `download_snapshot`
        denied = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
        login = " Run `hf auth login` with a token that may write there." if denied else ""
        cause = " ".join(str(error).split()) or type(error).__name__
        raise CtxToLoraError(f"The upload to {repo_id} failed ({cause}).{login} {again}") from error
    return str(url)


def _require_suitable(repo_id: str, is_private: bool, private: bool, present: set[str], files: Iterable[Path]) -> None:
    """Reject a repository that has the wrong visibility (never changed here) or would mix an adapter and a model."""
    state, other = ("private", "public") if is_private else ("public", "private")
    require(
        is_private == private,
        f"{repo_id} exists and is {state}, so nothing was sent. Push it as {state}, choose another name, or make "
        f"the repository {other} in its settings.",
    )
    require(
        not {ADAPTER.marker, MODEL.marker} <= present | {file.name for file in files},
        f"{repo_id} would hold both an adapter and a model, and loaders would mix them. Choose another name.",
    )


def _collect_directory_files(path: Path) -> tuple[list[Path], Callable[[str], str]]:
    """Return the files to upload, and a function that renders the model card for a repository id."""
    found = [(kind, directory) for kind in (CHECKPOINT, ADAPTER, MODEL) if (directory := locate_artifact(path, kind))]
    require(found, f"{path} is not a checkpoint, an adapter, a model, a run that holds one, or a GGUF file.")
    require(len(found) == 1, f"{path} holds more than one thing to push. Name the directory of one.")
    kind, directory = found[0]
    weights = [file for pattern in kind.weights for file in directory.glob(pattern)]
    require(weights, f"{directory} has no {kind.weights[0]}. Save it again, in the safetensors format.")
    metadata = read_json(directory / (PROVENANCE if (directory / PROVENANCE).exists() else kind.marker))
    base = metadata.get("base", metadata.get("base_model_name_or_path"))
    base = base.get("name") if isinstance(base, dict) else base
    files = sorted({file for pattern in kind.patterns for file in directory.glob(pattern)})
    return files, lambda repo_id: _render_card(repo_id, base, kind.library, kind.about, f"python\n{kind.usage}")


def _collect_gguf_files(path: Path) -> tuple[list[Path], Callable[[str], str]]:
    from gguf import GGUFReader, Keys

    try:
        fields = GGUFReader(path).fields
    except (ValueError, IndexError) as error:
        raise CtxToLoraError(f"{path} is not a whole GGUF file. For anything else, name its directory.") from error
    base = field.contents() if (field := fields.get(Keys.General.BASE_MODEL_NAME.format(id=0))) else None
    if Keys.Adapter.TYPE in fields:
        about = "A LoRA adapter for {base}"
        flags = "--model BASE.gguf --lora"
    else:
        about = "A model made from {base}"
        flags = "--model"
    about = f"{about}, in llama.cpp's GGUF format. {_CAUTION}"
    usage = f"sh\nllama-server {flags} FILE.gguf"
    files = [file for file in (path, get_modelfile_path(path)) if file.is_file()]
    return files, lambda repo_id: _render_card(repo_id, base, "gguf", about, usage)


def _render_card(repo_id: str, base: object, library: str, about: str, usage: str) -> str:
    """The card contains only fixed text and two Hub ids, so it cannot leak a document or a local path."""
    metadata = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["ctx-to-lora", "lora"]}
    link = "its base model"
    if isinstance(base, str) and is_hub_id(base):
        metadata["base_model"] = base
        link = f"[{base}](https://huggingface.co/{base})"
    body = f"{about} Made with ctx-to-lora; the base model's licence applies.\n\n```{usage}\n```"
    return f"---\n{yaml.safe_dump(metadata)}---\n\n# {repo_id}\n\n{body.format(base=link, repo_id=repo_id)}\n"
