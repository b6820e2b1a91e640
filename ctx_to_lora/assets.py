"""Paths of the files bundled with the library, and of its caches."""

import os
from pathlib import Path

SHIPPED = "smollm2-135m-docs"  # the default among the checkpoints in `data`


def bundled(name: str) -> Path:
    """Return the path of a bundled directory, in a wheel or in a checkout.

    Args:
        name: "configs", "chat_templates" or "data".
    """
    package = Path(__file__).resolve().parent
    in_wheel = package / "bundled" / name
    return in_wheel if in_wheel.is_dir() else package.parent / name


def create_private_cache(name: str) -> Path:
    """Create the cache subdirectory `name`, readable only by its owner, for data derived from documents."""
    directory = get_cache_root() / name
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if directory.stat().st_mode & 0o077:  # release 0.1.0 made it readable by all
        directory.chmod(0o700)
    return directory


def get_cache_root() -> Path:
    """Return the directory that contains all caches. It is safe to delete: the caches are rebuilt."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ctx_to_lora"
    return Path(os.environ.get("CTX_TO_LORA_CACHE") or default).expanduser()
