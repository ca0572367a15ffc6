"""Reads the folder of a run or a campaign, on a disk or at a URI, whole or cut short."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow.fs import FileSelector, FileType, LocalFileSystem
from pydantic import TypeAdapter, ValidationError

from stress.errors import BadInput, suggest
from stress.history.parquet import schema_of
from stress.history.parts import PARQUET, READ_ERRORS, check_end, is_part, missing_parts
from stress.history.records import FORMAT, TABLES
from stress.history.results.base import AnyModel
from stress.history.store import place_of
from stress.history.writer import PARTS_NAME, VERDICT_NAME
from stress.scenario.document import printable
from stress.scenario.loading import RESOLVED_NAME
from stress.scenario.near_paths import suggest_path
from stress.scenario.remote import Uri

SCHEMAS: dict[str, pa.Schema] = {record.table: schema_of(record) for record in TABLES}
# `isolate` writes this where other commands write verdict.json.
ISOLATE_NAME = "isolate.json"
_PART_COUNTS = TypeAdapter(dict[str, int])


class Folder:
    """A stored folder, open for reading.

    A part of a table that cannot be read is left out, and named in `damage`. Anything else that
    cannot be read raises `BadInput`.
    """

    def __init__(
        self, place: Path | Uri, system: Any, root: str, damage: dict[str, str] | None = None
    ) -> None:
        # What is wrong with each part, by its path. The folders inside this one share it.
        self._damage = {} if damage is None else damage
        self._place = place
        # A pyarrow filesystem, and the folder's path on it.
        self.system, self.root = system, root
        # Where it is now. The verdict's `path` is where it was written.
        self.location = str(place)
        # The location with any credentials in it. Use it to open the folder, and never show it.
        self.as_out = place.whole if isinstance(place, Uri) else str(place)
        self.name = root.rpartition("/")[2]

    @classmethod
    def open(cls, location: str) -> "Folder":
        """A run or a campaign, by its folder or its verdict.json."""
        if location.rpartition("/")[2] == VERDICT_NAME:
            location = location.removesuffix(VERDICT_NAME) or "."
        folder = cls.at(location)
        folder.verdict  # noqa: B018
        return folder

    @classmethod
    def of_result(cls, location: str) -> "Folder":
        """The folder that any command left, by its own name or by that of its result's file."""
        above, _, name = location.rpartition("/")
        return cls.at(above or "." if name in (VERDICT_NAME, ISOLATE_NAME) else location)

    @classmethod
    def at(cls, location: str, check: bool = True) -> "Folder":
        """Any folder, such as one that holds many runs. With `check`, it must be there."""
        if not location:
            raise BadInput("the folder's name is empty")
        place = place_of(location)
        try:
            if isinstance(place, Uri):
                system, root = place.open()
                folder = cls(place, system, root.rstrip("/"))
            else:
                place = place.resolve()
                folder = cls(place, LocalFileSystem(), str(place))
        except (OSError, ValueError, RuntimeError) as error:
            raise BadInput(f"{printable(str(place))}: cannot be read: {error}") from None
        if not check:
            return folder
        with folder.reading():
            found = folder.system.get_file_info(folder.root).type
        if found != FileType.Directory:
            why = "no such folder" if found == FileType.NotFound else "this is a file, not a folder"
            is_lost = found == FileType.NotFound and isinstance(place, Path)
            if is_lost and (hint := suggest_path(location)):
                why += f".{hint}"
            raise BadInput(f"{printable(folder.location)}: {why}")
        return folder

    @cached_property
    def verdict(self) -> dict[str, Any]:
        data = self.read(VERDICT_NAME)
        if data is None:
            inside = self.children()
            hint = f". It holds runs, such as {inside[-1].location}" if inside else ""
            raise BadInput(
                f"{self.location}: this folder has no {VERDICT_NAME}, so it is not a run{hint}"
            )
        return self._document(VERDICT_NAME, data)

    def result(self, model: type[AnyModel]) -> AnyModel:
        """Its `verdict.json`, validated as `model`."""
        return model.read(self.verdict, self.child(VERDICT_NAME).location)

    @cached_property
    def isolation(self) -> dict[str, Any] | None:
        """What `isolate` concluded, if this is its folder."""
        data = self.read(ISOLATE_NAME)
        return None if data is None else self._document(ISOLATE_NAME, data)

    @property
    def damage(self) -> list[str]:
        """A sentence for each part in this folder that has been found unreadable so far."""
        inside = sorted(path for path in list(self._damage) if path.startswith(f"{self.root}/"))
        return [self._damage[path] for path in inside]

    def _document(self, name: str, data: bytes) -> dict[str, Any]:
        where = self.child(name).location
        try:
            document = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{where}: damaged, not JSON: {error}") from None
        if not isinstance(document, dict) or not isinstance(document.get("format"), int):
            raise BadInput(f"{where}: epstress did not write this: it has no format")
        refuse_newer(document["format"], self.location)
        return document

    def read(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""
        with self.reading(name):
            try:
                with self.system.open_input_stream(f"{self.root}/{name}", compression=None) as file:
                    return bytes(file.read())
            except FileNotFoundError:
                return None

    def files(self, subfolder: str = "", recursive: bool = False) -> list[str]:
        """The names of the files there, sorted, as `read` takes them."""
        entries = self._entries(subfolder, recursive)
        return [info.path.removeprefix(f"{self.root}/") for info in entries if info.is_file]

    def child(self, *names: str) -> "Folder":
        """A folder inside, which need not exist. Its verdict is read when it is asked for."""
        place, root = self._place, self.root
        for name in filter(None, names):
            place, root = place / name, f"{root}/{name}"
        return Folder(place, self.system, root, self._damage)

    def children(self, subfolder: str = "") -> list["Folder"]:
        """The runs directly in `subfolder`, by name. One killed before any verdict is left out."""
        folders = [info for info in self._entries(subfolder) if info.type == FileType.Directory]
        with self.reading(subfolder):
            found = self.system.get_file_info([f"{one.path}/{VERDICT_NAME}" for one in folders])
        return [
            self.child(subfolder, folder.base_name)
            for folder, verdict in zip(folders, found, strict=True)
            if verdict.is_file
        ]

    def holding_runs(self, besides: Sequence["Folder"]) -> list["Folder"]:
        """The other folders here that hold a run or a part of one, at any depth."""
        runs = {run.name for run in besides}
        return [
            self.child(info.base_name)
            for info in self._entries("")
            if info.type == FileType.Directory and info.base_name not in runs
            if any(
                one.base_name in (VERDICT_NAME, RESOLVED_NAME)
                for one in self._entries(info.base_name, recursive=True)
            )
        ]

    def parts(self, table: str) -> list[str]:
        """The parts of a table in the order written, as `read` takes them."""
        if table not in SCHEMAS:
            raise BadInput(f"no table is called '{table}'. {suggest(table, SCHEMAS)}")
        return self._parts_among(self.files(table), table)

    def check_parts(self) -> list[str]:
        """Look for parts that are missing or cut short, without reading rows. Returns `damage`."""
        files = self.files(recursive=True)
        for part in (part for table in SCHEMAS for part in self._parts_among(files, table)):
            with self.reading_part(part):
                check_end(self.system, f"{self.root}/{part}")
        return self.damage

    def table(
        self,
        name: str,
        columns: Sequence[str] | None = None,
        filter: ds.Expression | None = None,
        parts: Sequence[str] | None = None,
    ) -> pa.Table:
        """The rows in the order written. A table that was never written is empty.

        They are in today's schema, so a column that an older run lacks is null. `parts` limits
        them to some of the table's parts.
        """

        def read(parts: Sequence[str]) -> pa.Table:
            paths = [f"{self.root}/{part}" for part in parts]
            dataset = ds.FileSystemDataset.from_paths(paths, SCHEMAS[name], PARQUET, self.system)
            table = dataset.to_table(None if columns is None else list(columns), filter)
            table.validate(full=True)
            return table

        parts = self.parts(name) if parts is None else parts
        # A wrong column or filter is our bug, not the folder's, so it raises here.
        pieces = [read([])]
        with contextlib.suppress(*READ_ERRORS):
            return read(parts)
        for part in parts:
            with self.reading_part(part):
                pieces.append(read([part]))
        return pa.concat_tables(pieces)

    @contextlib.contextmanager
    def reading(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except READ_ERRORS as error:
            place = self._place
            why = place.scrubbed(error) if isinstance(place, Uri) else printable(str(error))[:400]
            where = printable(self.child(name).location)
            raise BadInput(f"{where}: cannot be read: {why}") from None

    @contextlib.contextmanager
    def reading_part(self, name: str) -> Iterator[None]:
        """If the part cannot be read, the block ends there and the part is named in `damage`."""
        try:
            with self.reading(name):
                yield
        except BadInput as error:
            self.note_damage(name, str(error))

    def note_damage(self, name: str, sentence: str) -> None:
        self._damage.setdefault(f"{self.root}/{name}", sentence)

    @cached_property
    def parts_written(self) -> dict[str, int]:
        """By table. It is empty for a run that never ended, and for one of version 0.1.0."""
        try:
            return _PART_COUNTS.validate_json(self.read(PARTS_NAME) or b"{}")
        except (ValidationError, BadInput):
            where = printable(self.child(PARTS_NAME).location)
            self.note_damage(PARTS_NAME, f"{where}: damaged, so a missing part may go unseen")
            return {}

    def _parts_among(self, files: Sequence[str], table: str) -> list[str]:
        paths = (file.rpartition("/") for file in files)
        names = [name for above, _, name in paths if above == table and is_part(name)]
        for name in missing_parts(names, self.parts_written.get(table, 0)):
            where = printable(self.child(table, name).location)
            self.note_damage(f"{table}/{name}", f"{where}: this part is missing")
        return [f"{table}/{name}" for name in names]

    def _entries(self, subfolder: str, recursive: bool = False) -> list[Any]:
        selector = FileSelector(self.child(subfolder).root, True, recursive)
        with self.reading(subfolder):
            return sorted(self.system.get_file_info(selector), key=lambda info: info.path)


def refuse_newer(version: int, location: str) -> None:
    if version > FORMAT:
        raise BadInput(
            f"{location}: written in format {version}, and this epstress reads up to format "
            f"{FORMAT}. Upgrade epstress to read it"
        )
