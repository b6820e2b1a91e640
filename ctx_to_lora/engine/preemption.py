"""Running an ordinary function as a scheduler task that is suspended before each decoder layer.

Encoding one chunk of a document takes as long as dozens of decoding steps. So the function runs on its own thread,
which alternates with the scheduler's: only one of them runs at a time, and a hypernetwork needs no code for this.
"""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from threading import Semaphore, Thread, current_thread
from typing import Generic, TypeVar

from ctx_to_lora.model.base import Base

Result = TypeVar("Result")


@contextmanager
def allow_preemption(model: Base) -> Iterator[None]:
    """Within this block, `call_in_steps` yields before each decoder layer of `model`."""
    with ExitStack() as hooks:
        for layer in model.decoder.layers:
            hooks.enter_context(layer.register_forward_pre_hook(_suspend_current_call))
        yield


def call_in_steps(function: Callable[[], Result]) -> Generator[None, None, Result]:
    """Run `function` in steps, and return its result. Closing the generator unwinds the call."""
    call = _PreemptibleCall(function)
    call.start()
    try:
        while call.run_step():
            yield
    finally:
        call.close()
    return call.outcome.result()


class _PreemptibleCall(Thread, Generic[Result]):
    def __init__(self, function: Callable[[], Result]) -> None:
        super().__init__(daemon=True)
        self.outcome: Future[Result] = Future()
        self._function = function
        self._resumed = Semaphore(0)
        self._suspended = Semaphore(0)
        self._is_closed = False

    def run(self) -> None:
        try:
            self._wait_for_turn()
            self.outcome.set_result(self._function())
        except BaseException as error:
            self.outcome.set_exception(error.with_traceback(None) if self._is_closed else error)  # frees its tensors
        finally:
            self._suspended.release()

    def run_step(self) -> bool:
        """Let the call run until it is suspended or ends. Return whether it has more to do."""
        self._resumed.release()
        self._suspended.acquire()
        return not self.outcome.done()

    def suspend(self) -> None:
        self._suspended.release()
        self._wait_for_turn()

    def close(self) -> None:
        self._is_closed = True
        self._resumed.release()
        self.join()

    def _wait_for_turn(self) -> None:
        self._resumed.acquire()
        if self._is_closed:
            raise GeneratorExit


def _suspend_current_call(*_: object) -> None:
    if isinstance(thread := current_thread(), _PreemptibleCall):
        thread.suspend()
