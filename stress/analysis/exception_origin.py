"""Where a Python exception was raised, as the end of a failure's message.

The message `IndexError: out of range [in dispatch of buffer.py: row = rows[at]]` names the
function, the file and the statement. Folders and line numbers are left out, since they differ
between builds.
"""

import re
from dataclasses import dataclass

FRAME = re.compile(r'File "([^"]{1,400})", line \d{1,7},? in (\S{1,100})')
_MAX_STATEMENT_CHARACTERS = 200
# An error in one of these says more about the code that called it.
_GENERAL_CODE = re.compile(r"/(?:torch|numpy|triton)/|/python3[.\d]*/(?!\w+-packages/)|^<frozen")
_IN_A_MESSAGE = re.compile(r" \[in (\S{1,100}) of ([^:\]]{1,255})(?:: (.*))?\]$")


@dataclass(frozen=True)
class Origin:
    path: str
    function: str
    # Empty if Python could not find the source.
    statement: str = ""

    @property
    def place(self) -> str:
        return f"{self.path.rpartition('/')[2]}:{self.function}"

    def __str__(self) -> str:
        statement = f": {self.statement[:_MAX_STATEMENT_CHARACTERS]}" if self.statement else ""
        return f"[in {self.function} of {self.path.rpartition('/')[2]}{statement}]"


def origin_in(traceback: str) -> Origin | None:
    """Where the first exception of a chain was raised. Python prints that one first."""
    frames: list[Origin] = []
    for line in traceback.splitlines():
        if frame := FRAME.search(line):
            frames.append(Origin(frame[1], frame[2]))
        elif frames and not line.startswith(" "):
            break
        elif frames and not frames[-1].statement:
            frames[-1] = Origin(frames[-1].path, frames[-1].function, line.strip())
    own = [frame for frame in frames if not _GENERAL_CODE.search(frame.path)]
    return (own or frames)[-1] if frames else None


def split_message(message: str) -> tuple[str, Origin | None]:
    """A failure's message without its origin, and the origin if it has one."""
    found = _IN_A_MESSAGE.search(message)
    if found is None:
        return message, None
    return message[: found.start()], Origin(found[2], found[1], found[3] or "")
