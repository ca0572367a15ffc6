"""Follows docs/tutorial.md: saves its files and runs its commands, in order."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/tutorial.md").read_text()
VERDICT = re.compile(r"^(?:PASS|FAIL|INCONCLUSIVE)\b", re.MULTILINE)


@dataclass
class Command:
    line: str
    shown: str
    exit_code: int = 0


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


def commands():
    """A command exits with 0, unless the page follows it with `echo $?` and another code."""
    found = []
    for block in blocks("console"):
        for part in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            line, _, shown = part.partition("\n")
            if line == "echo $?":
                found[-1].exit_code = int(shown)
            else:
                found.append(Command(line, shown))
    return found


def test_the_page_has_no_block_that_this_test_would_skip():
    assert PAGE.count("```") == 2 * len(blocks("yaml") + blocks("console"))
    names = {command.line.split()[1] for command in commands()}
    assert names >= {"run", "check", "report", "triage", "soak"}


def test_each_command_ends_as_the_page_says(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for text in blocks("yaml"):
        (tmp_path / re.match(r"# (\S+\.yaml)\n", text)[1]).write_text(text)

    for command in commands():
        program, *arguments = shlex.split(command.line)
        assert program == "epstress"
        ended = subprocess.run(
            [sys.executable, "-m", "stress", *arguments],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
            timeout=300,
        )
        print(f"$ {command.line}\n{ended.stdout}")
        assert ended.returncode == command.exit_code, ended.stderr
        assert set(VERDICT.findall(command.shown)) <= set(VERDICT.findall(ended.stdout))

    assert (tmp_path / "first.html").stat().st_size
    assert "collective_timeout" in (tmp_path / "results/v2/junit.xml").read_text()
