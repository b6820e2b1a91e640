"""Running torch work outside the scheduler's thread."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

Result = TypeVar("Result")


def run_in_thread(work: Callable[[], Result]) -> Result:
    """Call `work` on a short-lived thread, and return its result.

    OpenMP keeps a worker pool for each live thread that has used torch. With more workers than cores, they sleep after
    every operation, and decoding must wake them hundreds of times per token.
    """
    outcome: Future[Result] = Future()

    def run_work() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run_work, daemon=True).start()
    return outcome.result()
