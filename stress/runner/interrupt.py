"""SIGINT and SIGTERM as a request to end in order."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(BaseException):
    """Not an `Exception`, so that no library takes it for an error of its own."""


class Interrupt:
    """While it is entered, a signal only sets `reason`. Every wait looks at that."""

    def __init__(self) -> None:
        self.reason: str | None = None
        # The first signal that came.
        self.signal: signal.Signals | None = None
        self._raises = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "Interrupt":
        if threading.current_thread() is threading.main_thread():
            # Under `nohup`, a hang-up stays ignored.
            handlers = {number: signal.getsignal(number) for number in _SIGNALS}
            self._before = {
                number: handler
                for number, handler in handlers.items()
                if not (number == signal.SIGHUP and handler is signal.SIG_IGN)
            }
            self._install()
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def check(self) -> None:
        if self.reason is not None:
            raise Interrupted

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For Ray's start, which looks at no flag and puts in a SIGTERM handler of its own."""
        self.check()
        self._raises = True
        try:
            yield
        except SystemExit:
            self._note(signal.SIGTERM)
            raise Interrupted from None
        finally:
            self._raises = False
            self._install()

    def _install(self) -> None:
        for number in self._before:
            signal.signal(number, self._handle)

    def _note(self, number: int) -> None:
        self.signal = self.signal or signal.Signals(number)
        self.reason = self.reason or f"interrupted by {self.signal.name}"

    def _handle(self, number: int, frame: object) -> None:
        self._note(number)
        if self._raises:
            self._raises = False
            raise Interrupted
