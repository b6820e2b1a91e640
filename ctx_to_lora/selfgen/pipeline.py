"""A self-generation run: planning the shards, assigning them to processes, and writing the manifest."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ctx_to_lora.data import ChatFormat
from ctx_to_lora.data.hashing import hash_json
from ctx_to_lora.data.readers.file_formats import SELFGEN_FORMAT_VERSION
from ctx_to_lora.data.readers.selfgen_manifest import MANIFEST
from ctx_to_lora.errors import ResumeError, require
from ctx_to_lora.files import read_json, write_json
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.openai_client import Endpoint
from ctx_to_lora.selfgen.backend import Backend
from ctx_to_lora.selfgen.config import SelfgenConfig, ServerConfig
from ctx_to_lora.selfgen.local import LocalBackend
from ctx_to_lora.selfgen.qa_generation import QAGenerator
from ctx_to_lora.selfgen.remote import RemoteBackend
from ctx_to_lora.selfgen.shards import read_metadata, write_shard
from ctx_to_lora.selfgen.sources import Text, Texts, read_texts

log = logging.getLogger(__name__)

_REMEDY = "Choose another `out`, or pass overwrite=true."


@dataclass(frozen=True)
class _ShardTask:
    path: Path
    texts: list[Text]


def selfgen(
    documents: str | Path,
    out: str | Path,
    model: ModelConfig,
    config: SelfgenConfig | None = None,
    *,
    writer: ModelConfig | None = None,
    seed: int = 0,
    rank: int = 0,
    world_size: int = 1,
) -> dict[str, Any]:
    """Generate QAs about documents, or resume the run in `out`. Return the run's manifest.

    Each process generates its share of the shards. Rank 0 then generates any that are still missing, so the run is
    complete when rank 0 returns.

    Args:
        documents: A directory, a file, a glob pattern or a Hub dataset id.
        out: The output directory.
        model: The base model, which answers the questions unless `config.server` is set.
        config: The self-generation settings.
        writer: The model that writes the questions. The default is the one that answers them.
        seed: The seed for sampling and for the validation split.
        rank: This process's index, from 0 to `world_size - 1`.
        world_size: The number of processes that share the run.
    """
    config = config or SelfgenConfig()
    out = Path(out)
    require(0 <= rank < world_size, f"The rank is {rank} of {world_size}. Set RANK from 0 to WORLD_SIZE - 1.")
    writer = None if writer == model else writer
    require(not (writer and config.writer_server.url), "Name writer or selfgen.writer_server.url, not both.")
    require(
        not out.resolve().is_relative_to(Path(documents).expanduser().resolve()),
        f"{out} is inside {documents}, so its shards would be read as documents. Choose an `out` elsewhere.",
    )
    texts = read_texts(str(documents), config, seed)
    for reason in texts.skipped_files.values():
        log.warning("Skipped: %s", reason)
    chat = ChatFormat.from_pretrained(model.name, answer_space=config.answer_space)
    require(config.top_k < chat.vocab_size, f"selfgen.top_k is {config.top_k}; it must be below {chat.vocab_size}.")
    shards = list(_plan_shards(texts, out, config.shard_documents))

    with ExitStack() as stack:
        base = LocalBackend(model, chat)
        teacher = _connect_backend(config.server, base, stack) or base
        question_backend = _connect_backend(config.writer_server, base, stack) or teacher
        if writer:
            question_backend = LocalBackend(writer, ChatFormat.from_pretrained(writer.name))
        manifest = _build_manifest(
            texts, chat, config, seed, teacher=_get_backend_name(teacher), writer=_get_backend_name(question_backend)
        )
        _claim_directory(out, manifest)

        # Rank 0 takes the other ranks' shards in reverse order, to minimize duplicated work.
        assigned = shards[rank::world_size] + [s for n, s in enumerate(shards) if n % world_size][::-1] * (rank == 0)
        pending = [shard for shard in assigned if not shard.path.exists()]
        with tqdm(
            total=sum(len(s.texts) for s in pending), desc="Writing QAs", unit="document", disable=not pending
        ) as bar:
            for shard in pending:
                if not shard.path.exists():
                    _generate_shard(shard, QAGenerator(config, question_backend, teacher, seed), chat, manifest["run"])
                bar.update(len(shard.texts))

    manifest |= _compute_totals(shards)
    if rank == 0:
        write_json(out / MANIFEST, manifest)
        require(
            manifest["splits"]["train"]["qas"],
            f"Every QA was dropped: {manifest['dropped']}. Try a larger writer, or raise selfgen.max_answer_tokens.",
        )
    return manifest


def _plan_shards(texts: Texts, output_directory: Path, size: int) -> Iterator[_ShardTask]:
    for split, split_texts in texts.splits.items():
        for index, first in enumerate(range(0, len(split_texts), size)):
            yield _ShardTask(output_directory / split / f"{index:06}.parquet", split_texts[first : first + size])


def _connect_backend(server: ServerConfig, base: LocalBackend, stack: ExitStack) -> Backend | None:
    if not server.url:
        return None
    options = {key: getattr(server, key) for key in ("model", "key_variable", "timeout_s", "retries")}
    return RemoteBackend(stack.enter_context(Endpoint(server.url, **options)), server.concurrency, base)


def _get_backend_name(backend: Any) -> str:
    return f"{backend.endpoint.model} (served)" if isinstance(backend, RemoteBackend) else backend.model.name


def _build_manifest(texts: Texts, chat: ChatFormat, config: SelfgenConfig, seed: int, **models: str) -> dict[str, Any]:
    """`run` hashes everything that determines the shards' content. It excludes the servers' connection settings."""
    content = hashlib.sha256()
    for split_texts in texts.splits.values():
        for text in split_texts:
            content.update(hash_json(text.context, text.questions).encode())
    identity = {
        "models": {"base": chat.name, **models},
        "tokenizer": chat.vocabulary_fingerprint,
        "settings": {"seed": seed}
        | {k: v for k, v in asdict(config).items() if not k.endswith(("server", "scanned_pages"))},
        "documents": content.hexdigest(),
    }
    skipped = {"skipped_files": texts.skipped_files, "skipped": dict(texts.skipped)}
    return {
        "format_version": SELFGEN_FORMAT_VERSION,
        "run": hash_json(identity),
        **identity,
        **skipped,
        "complete": False,
    }


def _claim_directory(output_directory: Path, manifest: dict[str, Any]) -> None:
    """Reject a directory with another run's data. A manifest without shards is replaced."""
    found = [path for split in ("train", "validation") for path in sorted((output_directory / split).glob("[!.]*"))]
    if not (output_directory / MANIFEST).exists():
        require(not found, f"{output_directory} already holds data, and no {MANIFEST}. Choose another `out`.")
    else:
        earlier = read_json(output_directory / MANIFEST)
        is_ours = {"format_version", "run", "models"} <= earlier.keys() and not (
            output_directory / MANIFEST
        ).is_symlink()
        require(is_ours, f"{output_directory} holds a {MANIFEST} that is not from selfgen. Choose another `out`.")
        changed = [key for key in ("documents", "models", "settings") if earlier.get(key) != manifest[key]]
        same = earlier["run"] == manifest["run"]
        if found and not same:
            raise ResumeError(
                f"{output_directory} holds a run with other {' and '.join(changed) or 'tokens'}. {_REMEDY}"
            )
        for path in found:
            require(read_metadata(path).get("run") == manifest["run"], f"{path} is from another run. Move it away.")
        if same:
            return
    write_json(output_directory / MANIFEST, manifest)


def _generate_shard(shard: _ShardTask, generator: QAGenerator, chat: ChatFormat, run: str) -> None:
    examples = generator.generate_qas(shard.texts)
    counts = {
        "documents": sum(map(bool, examples)),
        "kinds": Counter(example.kind for document_examples in examples for example in document_examples),
        "dropped": generator.dropped,
        "scored_by_base": generator.scored_by_base,
    }
    write_shard(shard.path, shard.texts, examples, chat, generator.config.top_k, {"run": run, "counts": counts})


def _compute_totals(shards: list[_ShardTask]) -> dict[str, Any]:
    splits = {split: Counter(shards=0, documents=0, qas=0) for split in ("train", "validation")}
    kinds: Counter[str] = Counter()
    dropped: Counter[str] = Counter()
    done = [shard.path for shard in shards if shard.path.exists()]
    scored = 0
    for path in done:
        counts = read_metadata(path)["counts"]
        splits[path.parent.name].update(shards=1, documents=counts["documents"], qas=sum(counts["kinds"].values()))
        kinds.update(counts["kinds"])
        dropped.update(counts["dropped"])
        scored += counts["scored_by_base"]
    return {
        "complete": len(done) == len(shards),
        "splits": {split: dict(counts) for split, counts in splits.items()},
        "kinds": dict(kinds.most_common()),
        "dropped": dict(dropped.most_common()),
        "scored_by_base": scored,
    }
