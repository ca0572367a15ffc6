"""The few text filters with which scripts read their files of variables and of hosts."""

import contextlib
import re
import shlex

import re2

FILTERS = ("cat", "grep", "egrep", "head", "wc", "xargs")


def file_argument(name: str, texts: list[str]) -> str | None:
    """The file that the filter reads in place of its standard input."""
    operands = [text for text in texts if not re.fullmatch(r"-.*|\d+", text, re.DOTALL)]
    operands = operands[name.endswith("grep") :]
    return operands[0] if len(operands) == 1 and name != "xargs" else None


def filtered(name: str, options: list[str], text: str) -> str | None:
    """What the filter prints for `text`, or None for any use that is not one of the plainest."""
    if name == "cat":
        return None if options else text
    lines = text.splitlines(keepends=True)
    if name == "wc" and options == ["-l"]:
        return str(text.count("\n"))
    if name == "head" and (count := re.fullmatch(r"-(?:n ?)?(\d{1,6})", " ".join(options))):
        return "".join(lines[: int(count[1])])
    if name == "xargs" and not options:
        with contextlib.suppress(ValueError):
            return " ".join(shlex.split(text)) + "\n"
    if name.endswith("grep") and options and re.fullmatch(r"(-[vE]+)*", "".join(options[:-1])):
        *switches, pattern = options
        is_extended = name == "egrep" or "E" in "".join(switches)
        # Without -E, these characters mean the opposite of what they do to RE2.
        if is_extended or not set(pattern) & set("+?|(){}"):
            return _matching(lines, pattern, inverted="v" in "".join(switches))
    return None


def _matching(lines: list[str], pattern: str, inverted: bool) -> str | None:
    options = re2.Options()
    options.log_errors = False
    try:
        compiled = re2.compile(pattern, options)
    except re2.error:
        return None
    return "".join(one for one in lines if (compiled.search(one.rstrip("\n")) is None) == inverted)
