"""The writing rule, which every command and every save method follows.

1. A file is replaced or deleted only if it belongs to an earlier output of the same kind, and is not an input.
2. That is validated before any work is done, and again before any file is moved.
3. New files are written to a staging directory, so the earlier output stays until the new one is complete.
"""

import glob
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.files import compute_checksum, create_staging_directory, flush_files, read_json, write_json

FORMAT_VERSION = 1
MANIFEST = ".ctx_to_lora-outputs.json"  # the command that wrote a directory, and the checksum of each file

Inputs = Iterable[str | Path | None]  # paths or glob patterns; a Hub id matches nothing


@dataclass(frozen=True)
class Output:
    """A destination, and the files there that an earlier output of the same kind wrote."""

    path: Path  # as the user named it: `directory`, or the main file in it
    directory: Path
    description: str  # such as "an adapter"
    patterns: Sequence[str]  # relative glob patterns; no foreign file may match one
    owned: Collection[str] = ()  # relative paths
    command: str | None = None  # if set, `publish` writes a MANIFEST

    @classmethod
    def from_directory(
        cls, directory: str | Path, description: str, patterns: Sequence[str], owned: Iterable[str] = ()
    ) -> "Output":
        """`owned` contains glob patterns for the files of the earlier output, if the caller has recognized one."""
        directory = Path(directory).expanduser()
        return cls(directory, directory, description, patterns, _find_regular_files(directory, owned))

    @classmethod
    def from_files(cls, paths: Sequence[Path], description: str, owned: Iterable[Path] = ()) -> "Output":
        """`paths` are a main file and its companions, in one directory."""
        directory = paths[0].parent
        names = _find_regular_files(directory, [glob.escape(path.name) for path in owned])
        return cls(paths[0], directory, description, [glob.escape(path.name) for path in paths], names)

    @classmethod
    def from_command(
        cls, directory: Path, command: str, patterns: Sequence[str], owned: Iterable[str] = ()
    ) -> "Output":
        """A command owns the unchanged files in its manifest. `owned` applies only to a directory without one."""
        if manifest := read_marker(directory / MANIFEST):
            require(
                manifest.get("command") == command,
                f"{directory} holds the output of `{manifest.get('command')}`, not of `{command}`. "
                "Choose another output directory.",
            )
            owned = find_unchanged_files(directory, manifest.get("files", {}))
        return replace(cls.from_directory(directory, f"the output of `{command}`", patterns, owned), command=command)

    def validate(self, *, overwrite: bool, inputs: Inputs = ()) -> None:
        """Raise unless the output can be written. `overwrite` allows replacing only the earlier output's files."""
        self._require_no_inputs(inputs)
        self._require_no_foreign_files(self.patterns)
        require(
            overwrite or not self.owned,
            f"{self.path} already holds {self.description}. Choose another path, or ask to overwrite it.",
        )

    @contextmanager
    def stage(self, *, publish_on_error: bool = False) -> Iterator[Path]:
        """Yield an empty directory, whose files are published when the block ends.

        `publish_on_error` keeps the report of a failure, unless it would replace an earlier output.
        """
        is_new = not self.directory.exists()
        try:
            with create_staging_directory(self.directory) as staging_directory:
                try:
                    yield staging_directory
                except BaseException:
                    if publish_on_error and not self.owned and any(staging_directory.iterdir()):
                        self.publish(staging_directory)
                    raise
                self.publish(staging_directory)
        finally:
            if is_new and self.directory.is_dir() and not any(self.directory.iterdir()):
                self.directory.rmdir()

    def publish(self, staging_directory: Path) -> None:
        """Move the staged files into `directory`, and delete the earlier output's files that they do not replace."""
        names = list_files(staging_directory)
        self._require_no_foreign_files([glob.escape(name) for name in names])
        flush_files(staging_directory)
        if self.command:
            write_manifest(staging_directory, self.command, names)
        for name in set(self.owned) - set(names):
            (self.directory / name).unlink(missing_ok=True)
        move_files(staging_directory, self.directory)

    def _require_no_inputs(self, inputs: Inputs) -> None:
        output_path = self.path.resolve()
        targets = [(self.directory / name).resolve() for name in _match_patterns(self.directory, self.patterns)]
        targets += [(self.directory / name).resolve() for name in self.owned]
        replaced = {output_path, *targets}
        replaced |= {parent for target in targets for parent in target.parents if output_path in parent.parents}
        for source in filter(None, inputs):
            pattern = os.path.expanduser(source)  # noqa: PTH111 (`source` may be a glob pattern)
            for name in (pattern, *glob.glob(pattern, recursive=True)):  # noqa: PTH207
                require(
                    not Path(name).exists() or Path(name).resolve() not in replaced,
                    f"The input {name} would be replaced by, or mixed with, {self.description} at {self.path}. "
                    "Choose another output path.",
                )

    def _require_no_foreign_files(self, patterns: Sequence[str]) -> None:
        subdirectories = {self.directory / parent for pattern in patterns for parent in Path(pattern).parents}
        for directory in sorted(subdirectories):
            is_link = directory != self.directory and directory.is_symlink()
            require(
                not is_link and (directory.is_dir() or not os.path.lexists(directory)),
                f"{directory} is a {'symbolic link' if is_link else 'file'}, and {self.description} needs a "
                "directory there. Choose another output path.",
            )
        for name in _match_patterns(self.directory, patterns):
            require(
                name in self.owned,
                f"{self.directory / name} is not part of {self.description} from ctx-to-lora, or has changed since it "
                "was written, so nothing was replaced. Choose another output path, or move that file.",
            )


def read_marker(path: Path) -> dict[str, Any]:
    """The JSON object that identifies an earlier output. It is empty if `path` does not hold one."""
    try:
        return read_json(path)
    except CtxToLoraError:
        return {}


def list_files(directory: Path) -> list[str]:
    """The relative paths of all files in `directory` that are not hidden."""
    return _find_regular_files(directory, ["**"])


def compute_checksums(directory: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: compute_checksum(directory / name) for name in sorted(names)}


def find_unchanged_files(directory: Path, checksums: Mapping[str, str]) -> list[str]:
    """Literal glob patterns for the files that still have their recorded checksum."""
    current = compute_checksums(directory, _find_regular_files(directory, map(glob.escape, checksums)))
    return [glob.escape(name) for name, checksum in current.items() if checksums.get(name) == checksum]


def write_manifest(directory: Path, command: str, names: Iterable[str]) -> None:
    checksums = compute_checksums(directory, names)
    write_json(directory / MANIFEST, {"format_version": FORMAT_VERSION, "command": command, "files": checksums})


def move_files(source: Path, destination: Path) -> None:
    """Metadata moves before weights, and the manifest last. Calling this again completes an interrupted move."""
    names = sorted(list_files(source), key=lambda name: not name.endswith(".json"))
    for name in names + _match_patterns(source, [MANIFEST]):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(destination / name)


def _match_patterns(directory: Path, patterns: Iterable[str]) -> list[str]:
    """Unlike `Path.glob`, `glob.glob` finds dangling symbolic links, and skips hidden files."""
    matches = (glob.glob(pattern, root_dir=directory, recursive=True) for pattern in patterns)  # noqa: PTH207
    return sorted({Path(name).as_posix() for names in matches for name in names})


def _find_regular_files(directory: Path, patterns: Iterable[str]) -> list[str]:
    """Return the matching files, except those reached through a symbolic link or `..`, which are never outputs."""
    root = directory.resolve()
    paths = {name: root / name for name in _match_patterns(directory, patterns) if not Path(name).is_absolute()}
    return [name for name, path in paths.items() if path.is_file() and path.resolve() == path]
