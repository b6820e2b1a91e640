"""The library's exceptions and argument checks."""

from collections.abc import Collection


class CtxToLoraError(ValueError):
    """An error that the user can fix. The message states the cause and the remedy.

    The command line prints it without a traceback.
    """


class ResumeError(CtxToLoraError):
    """A saved run had different inputs, so it cannot be resumed."""


def require(condition: object, message: str) -> None:
    """Raise `CtxToLoraError(message)` unless `condition` is true."""
    if not condition:
        raise CtxToLoraError(message)


def require_choice(key: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, f"{key} is {value!r}; choose one of {', '.join(choices)}.")


def require_positive(section: str, config: object, *keys: str) -> None:
    """Check that each of these fields of `config` is above zero, or None."""
    for key in keys:
        value = getattr(config, key)
        require(value is None or value > 0, f"{section}.{key} is {value}; it must be above zero.")
