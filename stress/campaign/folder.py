"""The one writer of a campaign's folder."""

import contextlib
import json
from collections.abc import Iterator
from functools import cached_property

from stress.errors import BadInput
from stress.history.durability import why_it_vanishes
from stress.history.reader import Folder
from stress.history.results.base import FolderResult
from stress.history.store import Store, place_of
from stress.history.writer import VERDICT_NAME
from stress.runner.folder import checked_run_id, new_run_id
from stress.runner.run import Options
from stress.scenario.remote import Uri

# The subfolder that holds a campaign's runs.
TRIALS = "trials"


class CampaignFolder:
    """A campaign's folder under `--out`, on a disk or at a URI.

    Every file appears whole or not at all. A write that fails raises `BadInput`.
    """

    def __init__(
        self, options: Options, name: str, result_name: str = VERDICT_NAME, resume: bool = False
    ) -> None:
        """Without `--run-id`, the folder is named after the time and `name`."""
        given_id = options.run_id
        self.run_id = new_run_id(name) if given_id is None else checked_run_id(given_id)
        self._store = Store(options.out, self.run_id, existing=resume)
        self._result_name = result_name
        self.location = self._store.location
        # The location with any credentials in it, for the `--out` of the runs inside.
        self.as_out = self._store.as_out
        # Set if the folder will be deleted with the job or the pod.
        self.warning = why_it_vanishes(self.location)

    @cached_property
    def reader(self) -> Folder:
        place = place_of(self.as_out)
        # An object store has no folder until something is in it.
        return Folder(place, *place.open()) if isinstance(place, Uri) else Folder.at(str(place))

    def put(self, name: str, data: bytes) -> None:
        with self._writing():
            self._store.put(name, data)

    def save(self, result: FolderResult) -> None:
        self.put(self._result_name, (json.dumps(result.as_json(), indent=2) + "\n").encode())

    def try_to_save(self, result: FolderResult) -> str | None:
        """Returns why the result could not be written. That is added to its warnings."""
        try:
            self.save(result)
        except BadInput as error:
            result.warnings.append(str(error))
            return str(error)
        return None

    def reserve_room(self) -> None:
        """Set disk space aside, so that a result can still be saved when the disk fills."""
        with self._writing():
            self._store.reserve()

    def release_room(self) -> None:
        self._store.release()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            why = error.strerror or error
            raise BadInput(f"{self.location} cannot be written: {why}") from None
