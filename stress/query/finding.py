"""Finds every run and campaign under a folder, at any depth."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

from stress.errors import BadInput
from stress.history.parts import check_rows, is_part, missing_parts
from stress.history.reader import SCHEMAS, Folder
from stress.history.writer import VERDICT_NAME
from stress.scenario.document import printable

# An object store is slow for each file, so many are read at once.
_PARALLEL_READS = 16
_ALWAYS_WRITTEN = ("runs", "ranks", "phases", "traffic", "faults", "failures")


@dataclass
class Found:
    root: Folder
    # Keyed by the path from the root, because two folders may share a run id.
    folders: dict[str, Folder] = field(default_factory=dict)
    # For each table, the folder and the whole path of each part.
    parts: dict[str, list[tuple[str, str]]] = field(default_factory=lambda: defaultdict(list))
    # What was left out, of each folder that could not be read whole.
    skipped: list[str] = field(default_factory=list)


def find_runs(location: str) -> Found:
    found = Found(root := Folder.at(location))
    on_disk = root.system.type_name == "local"
    names = list(_walk(root.root, found.skipped)) if on_disk else root.files(recursive=True)
    folders = {
        place or ".": root.child(place)
        for place, name in map(posixpath.split, names)
        if name == VERDICT_NAME
    }
    with ThreadPoolExecutor(1 if on_disk else _PARALLEL_READS) as pool:
        for place, problem in zip(folders, pool.map(_problem, folders.values()), strict=True):
            if problem is None:
                found.folders[place] = folders[place]
            else:
                found.skipped.append(problem)
    _add_parts(found, names, unreadable=folders.keys() - found.folders.keys())
    if not found.folders and not found.parts:
        raise BadInput(found.skipped[0] if found.skipped else f"{root.location}: holds no run")
    return found


def leave_out_damaged(found: Found, tables: Iterable[str]) -> bool:
    """Read every part of these tables, and drop the damaged ones. Says if there were any."""
    root = found.root

    def is_whole(table: str, path: str) -> bool:
        with root.reading_part(path.removeprefix(f"{root.root}/")):
            check_rows(root.system, path, SCHEMAS[table])
            return True
        return False

    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        for table in tables:
            parts = found.parts[table]
            whole = pool.map(partial(is_whole, table), [path for _, path in parts])
            found.parts[table] = list(compress(parts, whole))
    found.skipped += root.damage
    return bool(root.damage)


def _add_parts(found: Found, names: list[str], unreadable: set[str]) -> None:
    """List each run's parts, and note any that are missing, as in an incomplete copy."""
    tables: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        above, leaf = posixpath.split(name)
        place, table = posixpath.split(above)
        if table in SCHEMAS and is_part(leaf):
            tables[place or "."][table].append(f"{found.root.root}/{name}")
    for place, folder in found.folders.items():
        lacking = [name for name in _ALWAYS_WRITTEN if name not in tables[place]]
        if lacking and "type" not in folder.verdict:
            found.skipped.append(f"{folder.location}: it lacks the tables {', '.join(lacking)}")
    for place, parts in tables.items():
        # `triage --out` writes that one table, and no verdict.
        if place in found.folders or (place not in unreadable and list(parts) == ["failures"]):
            written = found.folders[place].parts_written if place in found.folders else {}
            for table, paths in parts.items():
                found.parts[table] += [(place, path) for path in paths]
                for name in missing_parts(map(posixpath.basename, paths), written.get(table, 0)):
                    where = found.root.child("" if place == "." else place, table, name).location
                    found.skipped.append(f"{where}: this part is missing")
        elif place not in unreadable:
            where = printable(found.root.child(place).location)
            found.skipped.append(f"{where}: it has tables but no {VERDICT_NAME}")


def _problem(folder: Folder) -> str | None:
    try:
        # Both are read here, beside those of other folders, and kept.
        folder.verdict, folder.parts_written  # noqa: B018
    except BadInput as error:
        return str(error)
    return None


def _walk(root: str, skipped: list[str]) -> Iterator[str]:
    """Links are followed last and once, so that one such as `latest` counts no run twice."""
    seen: set[str] = set()
    tops = [root]

    def unreadable(error: OSError) -> None:
        skipped.append(printable(f"{error.filename}: cannot be read: {error.strerror}"))

    for top in tops:
        for here, folders, files in os.walk(top, onerror=unreadable):
            if (real := os.path.realpath(here)) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders.sort()
            inside = (f"{here}/{name}" for name in folders)
            tops.extend(filter(os.path.islink, inside))
            yield from (f"{here}/{name}"[len(root) :].lstrip("/") for name in sorted(files))
