"""A wait with a deadline, for a call that has none."""

import threading
from collections.abc import Callable


def error_within(timeout_s: float, call: Callable[[], object]) -> RuntimeError | None:
    """What `call` raises in that time. If it is still blocked then, its thread is left behind."""
    raised: list[RuntimeError] = []

    def attempt() -> None:
        try:
            call()
        except RuntimeError as error:
            raised.append(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(timeout_s)
    return raised[0] if raised else None
