"""Reading /sys and /proc, where any file may be absent, forbidden or fail when read.

Every reader of this package takes a `root`, so that it can be tested on a tree of plain files.
"""

import re
from pathlib import Path

ROOT = Path("/")


def read_text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None


def read_int(path: Path) -> int | None:
    """None also for the words that drivers write in place of a number, like `N/A (no PMA)`."""
    try:
        return int(read_text(path) or "")
    except ValueError:
        return None


def natural(name: str) -> list[str]:
    """A sort key that puts mlx5_2 before mlx5_10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir(), key=lambda path: natural(path.name))
    except OSError:
        return []


def exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False
