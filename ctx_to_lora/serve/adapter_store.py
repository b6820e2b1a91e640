"""The server's persistent storage: its documents, and the PEFT adapters passed to it.

    store.json       the format version, the base, and the checkpoint that the store was made with
    doc-<24 hex>/    document.json, and either document.txt or the files of a PEFT adapter

A document's directory appears and disappears by one rename, so a crash leaves it complete or absent.
"""

import hashlib
import io
import logging
import math
import os
import secrets
import shutil
import time
import zipfile
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

from cachetools import LRUCache
from filelock import FileLock, Timeout

from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.files import read_json, write_atomically, write_json
from ctx_to_lora.model.adapter import PEFT_CONFIG, Adapter
from ctx_to_lora.model.base import Base, BaseIdentity
from ctx_to_lora.model.lora import Lora
from ctx_to_lora.model.shared_factors import FactorKey, SharedFactors
from ctx_to_lora.serve.config import Limits
from ctx_to_lora.serve.protocol import ApiError
from ctx_to_lora.serve.threads import run_in_thread

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
DESCRIPTION = "store.json"
RECORD = "document.json"
TEXT = "document.txt"
LOCK = ".lock"
BASE = "base"  # the model with no adapter
FORMAT_1_CHECKPOINT = "smollm2-135m-squad"  # format 1 names no checkpoint, and this was the default
_TEMPORARY_PREFIX = ".partial-"


@dataclass(frozen=True)
class Record:
    id: str
    name: str | None
    characters: int
    created: int  # Unix time
    sha256: str | None = None  # of the stored text; None if the document is stored as one adapter

    @property
    def has_text(self) -> bool:
        return self.sha256 is not None


class AdapterStore:
    """A thread-safe store. A client's id is only looked up among the known ids, never used to build a path."""

    def __init__(
        self,
        directory: Path,
        base: Base,
        limits: Limits,
        adapters: Iterable[Path] = (),
        checkpoint: str | None = None,
        shared_keys: Collection[FactorKey] = (),
    ) -> None:
        """
        Args:
            directory: The store. It is created if it does not exist.
            base: The model that every adapter must fit.
            limits: The server's limits.
            adapters: PEFT directories, or directories of them, to serve under their own names.
            checkpoint: The checkpoint name or path to record in a new store.
            shared_keys: The factors that are usually equal in all adapters. The loaded ones share a copy of those.
        """
        self.directory = directory
        self.cache: LRUCache[str, Adapter] = LRUCache(limits.max_cache_bytes, lambda adapter: adapter.nbytes)
        self._base = base
        self._limits = limits
        self._shared_keys = shared_keys
        self._shared_factors: SharedFactors | None = None  # from the first adapter that has all of `shared_keys`
        self._lock = Lock()
        self._write_lock = Lock()  # makes a write and the checks before it atomic
        self._records: dict[str, Record] = {}
        self._directories: dict[str, Path] = {}
        self._file_lock = _open_store(directory, base.identity, checkpoint)
        try:
            self._load_records()
            for path in adapters:
                self._add_peft_directories(path)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file_lock.release()

    @property
    def models(self) -> list[str]:
        return [BASE, *self._directories]

    @property
    def documents(self) -> list[Record]:
        return sorted(self._records.values(), key=lambda record: record.created)

    def find_record(self, document_id: str) -> Record | None:
        return self._records.get(document_id)

    def get_record(self, document_id: str) -> Record:
        if record := self.find_record(document_id):
            return record
        raise ApiError(404, "document_not_found", f"There is no document {document_id[:100]!r}. See /v1/documents.")

    def require_model(self, model: str) -> None:
        if model not in self._directories and model not in (BASE, self._base.identity.name):
            raise ApiError(404, "model_not_found", f"There is no model {model!r}. See /v1/models.", "model")

    def require_capacity(self) -> None:
        if len(self._records) >= self._limits.max_documents:
            message = f"The server has its limit of {self._limits.max_documents} documents. Delete some."
            raise ApiError(429, "too_many_documents", message)

    def load_adapter(self, model: str) -> Adapter | None:
        """Return the adapter of a model that is stored as one, or None for the base."""
        with self._lock:
            self.require_model(model)
            if model not in self._directories:
                return None
            if model in self.cache:
                return self.cache[model]
            try:
                return self._cache_adapter(model, self._read_adapter(self._directories[model]))
            except CtxToLoraError as error:
                log.error("%s", error)
                raise ApiError(500, "adapter_unreadable", f"Cannot read {model!r}. The log says why.") from error

    def read_text(self, record: Record) -> str:
        with self._lock, suppress(OSError):
            self.require_model(record.id)
            content = (self._directories[record.id] / TEXT).read_bytes()
            if hashlib.sha256(content).hexdigest() == record.sha256:
                return content.decode()
        raise ApiError(500, "document_unreadable", f"The {TEXT} of {record.id} is missing or damaged. Add it again.")

    def add_text(self, text: str, name: str | None, deduplicate: bool = False) -> tuple[Record, bool]:
        """Store `text`, and return its record and whether that is new.

        With `deduplicate`, a stored document with the same text is returned instead, if there is one.
        """
        content = text.encode()
        sha256 = hashlib.sha256(content).hexdigest()
        with self._write_lock:
            if deduplicate and (copies := [record for record in self.documents if record.sha256 == sha256]):
                return copies[0], False
            return self._write_document(name, len(text), sha256, lambda path: (path / TEXT).write_bytes(content)), True

    def add_adapter(self, adapter: Adapter, name: str | None, character_count: int) -> Record:
        """Store a document as `adapter`, without its text."""
        with self._write_lock:
            return self._write_document(name, character_count, None, adapter.save_pretrained)

    def delete_document(self, document_id: str) -> None:
        with self._lock:
            record = self.get_record(document_id)
            temporary_path = self._directories[record.id].rename(self.directory / f"{_TEMPORARY_PREFIX}{record.id}")
            del self._records[record.id], self._directories[record.id]
            self.cache.pop(record.id, None)
        _sync_directory(self.directory)
        shutil.rmtree(temporary_path)

    def archive_adapter(self, document_id: str, adapter: Adapter | None = None) -> bytes:
        """Return a zip file of a PEFT directory: that of `adapter` if it is given, else the document's stored one."""
        if adapter is None:
            with self._lock:
                return _zip_adapter(self._directories[self.get_record(document_id).id])
        with TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=self.directory) as directory:
            adapter.save_pretrained(directory)
            return _zip_adapter(Path(directory))

    def _write_document(
        self, name: str | None, character_count: int, sha256: str | None, write_content: Callable[[Path], object]
    ) -> Record:
        """The document has been flushed to disk when this returns."""
        self.require_capacity()
        record = Record(f"doc-{secrets.token_hex(12)}", name, character_count, int(time.time()), sha256)
        with write_atomically(self.directory / record.id) as temporary_path:
            temporary_path.mkdir()
            write_content(temporary_path)
            write_json(temporary_path / RECORD, {"format_version": FORMAT_VERSION, **asdict(record)})
            _sync_directory(temporary_path)
        _sync_directory(self.directory)
        with self._lock:
            self._directories[record.id] = self.directory / record.id
            self._records[record.id] = record
        return record

    def _cache_adapter(self, model: str, adapter: Adapter) -> Adapter:
        if adapter.nbytes <= self.cache.maxsize:
            self.cache[model] = adapter
        return adapter

    def _read_adapter(self, directory: Path) -> Adapter:
        def read_and_validate() -> Adapter:
            adapter = Adapter.from_pretrained(directory)
            adapter.require_fits(self._base)
            require(is_finite(adapter), f"{directory} holds NaN or infinity. Make it again.")
            return self._share_factors(adapter)

        return run_in_thread(read_and_validate)

    def _share_factors(self, adapter: Adapter) -> Adapter:
        if not self._shared_keys or any(name not in adapter.weights for name, _ in self._shared_keys):
            return adapter
        if self._shared_factors is None:
            loras = {name: Lora(a.T[None], b.T[None]) for name, (a, b) in adapter.weights.items()}
            self._shared_factors = SharedFactors(loras, self._shared_keys)
        return replace(
            adapter, weights=self._shared_factors.share_matrices(adapter.weights), shared=self._shared_factors
        )

    def _load_records(self) -> None:
        for temporary_path in self.directory.glob(f"{_TEMPORARY_PREFIX}*"):
            shutil.rmtree(temporary_path)
        for directory in sorted(self.directory.glob("doc-*")):
            try:
                stored = read_json(directory / RECORD, newest_format=FORMAT_VERSION)
                record = Record(
                    directory.name,
                    stored["name"],
                    int(stored["characters"]),
                    int(stored["created"]),
                    stored.get("sha256"),
                )
            except (ValueError, KeyError, TypeError) as error:
                log.warning("%s is not served, and is left as it is: its %s is damaged (%s)", directory, RECORD, error)
            else:
                self._directories[record.id] = directory
                self._records[record.id] = record

    def _add_peft_directories(self, path: Path) -> None:
        configs = [*path.glob(PEFT_CONFIG)] or sorted(path.glob(f"*/{PEFT_CONFIG}"))
        require(configs, f"{path} is not a PEFT adapter, and holds none: there is no {PEFT_CONFIG}.")
        for directory in (config.parent.absolute() for config in configs):
            name = directory.name
            require(name not in self.models, f"Two models would be named {name!r}. Rename {directory}.")
            self._cache_adapter(name, self._read_adapter(directory))
            self._directories[name] = directory


def get_default_directory(base: BaseIdentity) -> Path:
    """Return the default store of `base`. It is outside the cache, since it may hold a document's only copy."""
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    return data / "ctx_to_lora" / "stores" / f"{Path(base.name).name}-{base.fingerprint}"


def read_store_checkpoint(directory: Path) -> str | None:
    """Return the checkpoint that the store in `directory` was made with, or None if it has none or does not exist."""
    if not (directory / DESCRIPTION).exists():
        return None
    checkpoint = _read_description(directory).get("checkpoint", FORMAT_1_CHECKPOINT)
    require(isinstance(checkpoint, str | None), f"{directory / DESCRIPTION} is damaged: `checkpoint` must be a string.")
    return checkpoint


def is_finite(adapter: Adapter) -> bool:
    """Check for NaN and infinity: attention masks do not stop one sequence's NaN from spreading through its batch."""
    return all(math.isfinite(matrix.sum()) for pair in adapter.weights.values() for matrix in pair)


def _read_description(directory: Path) -> dict[str, Any]:
    return read_json(directory / DESCRIPTION, newest_format=FORMAT_VERSION)


def _open_store(directory: Path, base: BaseIdentity, checkpoint: str | None) -> FileLock:
    """Create or validate the store, and lock other servers out of it."""
    require(not directory.is_file(), f"{directory} is a file. Name a directory for the store.")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    is_new = not (directory / DESCRIPTION).exists()
    is_foreign = is_new and any(not entry.name.startswith(".") for entry in directory.iterdir())
    require(not is_foreign, f"{directory} is not a store, and is not empty. Name another directory with --store.")
    if not is_new:
        try:
            BaseIdentity(**_read_description(directory)["base"]).require_same(base, f"The store {directory}")
        except (KeyError, TypeError) as error:
            raise CtxToLoraError(f"{directory / DESCRIPTION} is damaged ({error}). Restore it from a copy.") from error
    lock = FileLock(directory / LOCK, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise CtxToLoraError(f"Another server is using {directory}. Stop it, or name another with --store.") from error
    if is_new:
        description = {"format_version": FORMAT_VERSION, "base": asdict(base), "checkpoint": checkpoint}
        write_json(directory / DESCRIPTION, description)
    return lock


def _zip_adapter(directory: Path) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for file in sorted(directory.iterdir()):
            if file.name != RECORD:
                archive.write(file, file.name)
    return content.getvalue()


def _sync_directory(directory: Path) -> None:
    """Make the renames in `directory` survive a power failure."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
