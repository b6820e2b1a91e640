"""Which split each file of a directory belongs to, judged by its path."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_TOPIC_WORDS = ("training", "testing")  # as in safety_training.jsonl
_SHARD_WORDS = ("of", "v", "part", "shard", "split", "set", "data", "debug")


def assign_splits(paths: Sequence[Path]) -> dict[Path, set[str]]:
    """The splits that each relative path is named for. An empty set means that it names none.

    A split's name counts if it is the whole name of the file or of a directory (`train-00000-of-00002.parquet`), or
    if the name ends in a word for validation (`squad_dev.json`). Among other words (`blood_test.jsonl`) it counts
    only if the rest of the directory confirms it: a file differs by that word alone, or every file names a split.
    """
    components = {path: [list_name_words(part) for part in _strip_suffixes(path).parts] for path in paths}
    words = {path: [word for part in parts for word in part] for path, parts in components.items()}
    remainders = {path: tuple(word for word in words[path] if word not in SPLIT_NAMES) for path in paths}
    sibling_splits: dict[tuple[str, ...], set[str | None]] = defaultdict(set)
    for path in paths:
        sibling_splits[remainders[path]].add(next(filter(None, map(SPLIT_NAMES.get, reversed(words[path]))), None))
    all_are_named = all(any(word in SPLIT_NAMES and word not in _TOPIC_WORDS for word in words[path]) for path in paths)
    all_are_splits = all(any(len(part) == 1 and part[0] in SPLIT_NAMES for part in components[path]) for path in paths)

    def is_split_name(word: str, part: list[str], path: Path) -> bool:
        other_splits = sibling_splits[remainders[path]] - {SPLIT_NAMES[word]}
        if word in _TOPIC_WORDS:
            return bool(other_splits - {None}) or (all_are_splits and len(part) == 1)
        is_plain = len(part) == 1 or (SPLIT_NAMES[word] == "validation" and word == part[-1])
        return is_plain or all_are_named or bool(other_splits)

    return {
        path: {SPLIT_NAMES[w] for part in parts for w in part if w in SPLIT_NAMES and is_split_name(w, part, path)}
        for path, parts in components.items()
    }


def list_name_words(name: str) -> list[str]:
    """The words of a file's or directory's name, without shard and version numbers."""
    return [word for word in re.findall(r"[^\W\d_]+", name.lower()) if word not in _SHARD_WORDS]


def _strip_suffixes(path: Path) -> Path:
    return path.with_name(Path(path.name.lower().removesuffix(".gz")).stem)
