"""Resolving a source name and a split to batches of rows."""

import glob
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ctx_to_lora.assets import bundled
from ctx_to_lora.data.hashing import hash_json
from ctx_to_lora.data.readers.batches import BATCH_ROWS, RowBatch, batch_rows, iterate_arrow_batches
from ctx_to_lora.data.readers.file_formats import SUFFIXES, get_file_format, is_self_generated, read_batches
from ctx_to_lora.data.readers.selfgen_manifest import require_complete_runs
from ctx_to_lora.data.readers.splits import SPLIT_NAMES, assign_splits, list_name_words
from ctx_to_lora.data.synthetic.registry import generate_dataset
from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.files import compute_checksum

log = logging.getLogger(__name__)

_SPLIT = re.compile(r"(?P<name>[\w.-]*)(?:\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?")
_MAX_LISTED_FILES = 20
_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]+))?")
METADATA_FILES = (
    "manifest.json",
    "result.json",
    "state.json",
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
)
_HELD_OUT_FILE = re.compile(r".+_val(_\d+)?(_debug)?\.parquet")  # Doc-to-LoRA keeps these among its training files


@dataclass(frozen=True)
class Rows:
    """A slice of a split. `read` starts from the split's first row each time it is called."""

    name: str
    read: Callable[[], Iterator[RowBatch]]
    identify: Callable[[], object]
    start: str | None = None
    stop: str | None = None

    @cached_property
    def fingerprint(self) -> str:
        return hash_json(self.identify(), self.start, self.stop)

    def iterate_batches(self) -> Iterator[RowBatch]:
        start = self._resolve_bound(self.start) or 0
        stop = self._resolve_bound(self.stop)
        seen = 0
        for batch in self.read():
            part = batch.slice(max(0, start - seen), None if stop is None else stop - seen)
            if len(part):
                yield part
            seen += len(batch)
            if stop is not None and seen >= stop:
                return

    def _resolve_bound(self, text: str | None) -> int | None:
        if text is None:
            return None
        row = round(int(text[:-1]) * self._count / 100) if text.endswith("%") else int(text)
        return max(0, self._count + row) if int(text.rstrip("%")) < 0 else row

    @cached_property
    def _count(self) -> int:
        return sum(map(len, self.read()))


def find_rows(
    source: str, split: str | None, *, root: str, columns: Mapping[str, str], streaming: bool = False
) -> Rows:
    """Locate the rows of `source`. If `split` has no name, use validation, or all rows of a source with no splits."""
    parsed = _SPLIT.fullmatch((split or "").replace(" ", ""))
    if parsed is None:
        raise CtxToLoraError(f"Cannot read the split {split!r}. Write it as train, train[:10000] or train[10%:20%].")
    name = parsed["name"] or "validation"
    bounds = (parsed["start"], parsed["stop"])
    label = source if bounds == (None, None) else f"{source} ({split})"

    if source.startswith("generated/") and not Path(source).exists():
        rows = [
            {"context": sheet.context, "qas": [{"question": qa.question, "answers": qa.answers} for qa in sheet.qas]}
            for sheet in generate_dataset(source, name)
        ]
        return Rows(label, lambda: batch_rows(source, "row", enumerate(rows, 1), len), lambda: rows, *bounds)

    if paths := _find_local_files(source, name, Path(root).expanduser()):
        return Rows(
            label,
            lambda: (batch for path in paths for batch in read_batches(path, columns)),
            lambda: [(get_file_format(path), is_self_generated(path), compute_checksum(path)) for path in paths],
            *bounds,
        )

    missing = f"Found no data at {source}, from {Path.cwd()} or under {root}"
    hub_id = _HUB_ID.fullmatch(source)
    # A mistyped local path must not be sent to the Hub.
    if (
        not hub_id
        or get_file_format(Path(source)) in SUFFIXES
        or any((Path(p) / source).parent.is_dir() for p in (".", root))
    ):
        raise CtxToLoraError(f"{missing}. Check the name, or set data.root. A set on the Hub is named owner/name.")
    builder = _load_hub_builder(hub_id["repository"], hub_id["config"], missing)
    return Rows(
        label,
        lambda: iterate_arrow_batches(source, _iterate_hub_tables(builder, name, streaming, source), {}),
        lambda: (source, name, streaming, Path(builder.cache_dir).parts[-3:]),  # the config, version and commit
        *bounds,
    )


def has_separate_split(source: str, split: str, other_split: str | None, root: str) -> bool:
    """Whether `source` is a directory or a Hub set that has a split named `split`, apart from `other_split`."""
    name = SPLIT_NAMES.get(split, split)
    other_name = (other_split or "validation").partition("[")[0].strip()
    if SPLIT_NAMES.get(other_name, other_name) == name or source.startswith(("generated/", "bundled/")):
        return False
    for path in (Path(source).expanduser(), Path(root).expanduser() / source):
        if path.exists():
            files = [file.relative_to(path) for file in _list_visible_files(path) if is_data(file)]
            return any(name in splits or file.parts[0] == name for file, splits in assign_splits(files).items())
    if not (hub_id := _HUB_ID.fullmatch(source)):
        return False
    builder = _load_hub_builder(hub_id["repository"], hub_id["config"], f"Found no data at {source}")
    return split in (builder.config.data_files or builder.info.splits or ())


def _find_local_files(source: str, split: str, root: Path) -> list[Path]:
    locations = [Path(source).expanduser(), root / source]
    if source.startswith("bundled/"):
        locations.append(bundled("data") / source.removeprefix("bundled/"))
    for location in locations:
        if location.is_file():
            return [location]
        if location.is_dir():
            candidates = _list_visible_files(location)
            if split != "train":  # the omission of training files needs no warning
                candidates = [
                    path for path in candidates if "train" not in list_name_words(str(path.relative_to(location)))
                ]
            chosen = list_split_files(location, split)
            require_complete_runs(chosen)
        else:
            matches = sorted(map(Path, glob.glob(str(location), recursive=True)))  # noqa: PTH207 (may be absolute)
            candidates = [match for match in matches if not match.is_dir()]
            chosen = _exclude_held_out(list(filter(is_data, candidates)), split)
        if chosen:
            _log_omitted_files(source, split, candidates, chosen)
            return chosen
    return []


def is_data(path: Path) -> bool:
    return path.is_file() and get_file_format(path) in SUFFIXES and not is_metadata(path)


def is_metadata(path: Path) -> bool:
    """Return whether `path` is metadata of a dataset or a run, or Excel's lock file for an open workbook."""
    return (
        path.name in METADATA_FILES
        or path.suffix in (".yaml", ".log", ".lock")
        or path.name.startswith(("README", "~$"))
    )


def list_split_files(directory: Path, split: str) -> list[Path]:
    """Return the files in the subdirectory named `split`; else those named for it; else those that name no split."""
    paths = [path.relative_to(directory) for path in _list_visible_files(directory) if is_data(path)]
    require(paths, f"{directory} holds no data. These kinds of file are read: {', '.join(SUFFIXES)}.")
    splits = assign_splits(paths)
    name = SPLIT_NAMES.get(split, split)
    if split in SPLIT_NAMES:
        named = [path for path in paths if name in splits[path]]
    else:
        named = [path for path in paths if split in (path.parts[0], path.stem, *list_name_words(str(path)))]
    chosen = [path for path in named if SPLIT_NAMES.get(path.parts[0], path.parts[0]) == name] or named
    unmarked = [path for path in paths if not splits[path]]
    if not chosen and (len(unmarked) == len(paths) or name == "train"):
        chosen = unmarked
    require(
        chosen,
        f"{directory} has no {split} split, only {', '.join(sorted(set().union(*splits.values())))}. Choose one with "
        "data.eval_split, data.train_split or --split, or name the files themselves.",
    )
    return _exclude_held_out([directory / path for path in chosen], split)


def _list_visible_files(directory: Path) -> list[Path]:
    paths = (path for path in sorted(directory.rglob("*")) if not path.is_dir())
    return [path for path in paths if not any(part.startswith(".") for part in path.relative_to(directory).parts)]


def _log_omitted_files(source: str, split: str, candidates: list[Path], chosen: list[Path]) -> None:
    omitted = sorted(path for path in set(candidates) - set(chosen) if not is_metadata(path))
    for reason, paths in (
        (f"not in the {split} split", [path for path in omitted if is_data(path)]),
        ("not a kind of table that is read", [path for path in omitted if not is_data(path)]),
    ):
        if paths:
            more = f" and {len(paths) - _MAX_LISTED_FILES:,} more" if len(paths) > _MAX_LISTED_FILES else ""
            listed = ", ".join(map(str, paths[:_MAX_LISTED_FILES]))
            log.warning("%s: left out %s%s: %s", source, listed, more, reason)


def _exclude_held_out(files: list[Path], split: str) -> list[Path]:
    kept = [path for path in files if not _HELD_OUT_FILE.fullmatch(path.name)]
    return kept if split == "train" and kept else files


def _load_hub_builder(repository: str, config: str | None, missing: str) -> Any:
    from datasets import load_dataset_builder

    try:
        return load_dataset_builder(repository, config)
    except Exception as error:  # the HTTP client's exceptions share no base class with the Hub's
        raise CtxToLoraError(
            f"{missing}, and loading it from the Hub failed: {_summarize_error(error)} "
            "Check the name and the connection. One config of a set is owner/name:config, "
            "and a gated set needs `hf auth login`."
        ) from error


def _iterate_hub_tables(builder: Any, split: str, streaming: bool, source: str) -> Iterator[Any]:
    try:
        if streaming:
            dataset = builder.as_streaming_dataset(split)
        else:
            builder.download_and_prepare()
            dataset = builder.as_dataset(split)
        yield from dataset.with_format("arrow").iter(BATCH_ROWS)
    except Exception as error:
        raise CtxToLoraError(f"Cannot read the {split} split of {source}: {_summarize_error(error)}") from error


def _summarize_error(error: Exception) -> str:
    return " ".join(str(error.__cause__ or error).strip().splitlines()[:2]).rstrip(".") + "."
