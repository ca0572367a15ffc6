"""A job's log, which is all that Ray hands back of a job.

Ray mixes a job's two streams, and says 1 both for a failed run and for a Python that could not
start. So the job marks its standard output and its exit code, and the submitter picks them out.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Answer:
    """What the command gave, if it came to an end of its own."""

    exit_code: int
    stdout: str


def marked(job_id: str, answer: Answer) -> str:
    """The lines that the job prints last. They start on a line of their own."""
    lines = [f"{job_id} | {line}" for line in answer.stdout.splitlines()]
    return "\n".join(["", *lines, f"{job_id} exit {answer.exit_code}", ""])


class JobLog:
    """Shows each line once, however often the log is read again from its start."""

    def __init__(self, job_id: str, show: Callable[[str], None]) -> None:
        self._job_id = job_id
        self._show = show
        self._lock = threading.Lock()
        self._characters = 0
        self._unfinished = ""
        self._stdout: list[str] = []
        self.answer: Answer | None = None

    def take(self, text: str, offset: int) -> None:
        """`text` is the part of the log that starts `offset` characters into it."""
        with self._lock:
            new = text[self._characters - offset :]
            self._characters += len(new)
            *lines, self._unfinished = (self._unfinished + new).split("\n")
            for line in lines:
                self._read(line)

    def close(self) -> None:
        """Show what a job that was killed left of its last line."""
        with self._lock:
            if self._unfinished:
                self._show(self._unfinished)

    def _read(self, line: str) -> None:
        output, ending = f"{self._job_id} | ", f"{self._job_id} exit "
        if line.startswith(output):
            self._stdout.append(f"{line.removeprefix(output)}\n")
        elif line.startswith(ending) and (code := line.removeprefix(ending)).isdecimal():
            self.answer = Answer(int(code), "".join(self._stdout))
        else:
            self._show(line)
