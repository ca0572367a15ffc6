"""The file or the run that a user may have meant by a path that is not there."""

import difflib
import os
from pathlib import Path

from stress.scenario.document import printable


def suggest_path(missing: str) -> str:
    """A sentence, after a space, that offers a path on this machine. Empty if none is near."""
    path = Path(missing)
    # A run's id in place of its folder, or a file without its ending.
    meant = [Path("results", path), Path(f"{path}.yaml")]
    # `os.path`, unlike `Path`, answers for a name that is too long or not searchable.
    near = [one for one in meant if os.path.exists(one)]  # noqa: PTH110
    if not near and os.path.isdir(path.parent):  # noqa: PTH112
        near = _alike(path)
    return f" Did you mean '{printable(str(near[0]))}'?" if near and path.name else ""


def _alike(path: Path) -> list[Path]:
    """Endings are left out of the comparison, since `.yaml` would make all short names alike."""
    try:
        beside = {one.stem: one for one in path.parent.iterdir() if one.suffix == path.suffix}
    except OSError:
        return []
    beside.pop(path.stem, None)
    return [beside[stem] for stem in difflib.get_close_matches(path.stem, beside, cutoff=0.75)]
