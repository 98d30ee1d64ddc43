"""A finished folder as it was when it was opened, so that a `Result` never shows the rows of a later run."""

import shutil
import tempfile
import weakref
from typing import Any

from liftline import storage
from liftline.errors import UsageError
from liftline.schemas.record import RECORD, output_of, read_record

TRAINING_OUTPUTS = ("model", "prepared", "held_out", "tensorboard")  # large, and read by no `Result`

_open: "weakref.WeakSet[Snapshot]" = weakref.WeakSet()


def preserve(folder: str) -> None:
    """Give this process's snapshots of a folder their own copies, before its results are replaced."""
    for each in list(_open):
        if storage.resolved(each.folder) == storage.resolved(folder) and each.is_current():
            each.detach()


class Snapshot:
    def __init__(self, folder: str) -> None:
        self.record = read_record(folder)
        self.folder = self.source = storage.absolute(folder)  # `source` is where the files are now
        _open.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy that was pickled has no claim on the original's temporary files."""
        vars(self).update(state, source=state["folder"])
        _open.add(self)

    def is_current(self) -> bool:
        """Whether the folder still holds this run."""
        return storage.exists(storage.join(self.folder, RECORD)) and read_record(self.folder) == self.record

    def require_current(self) -> None:
        if not self.is_current():
            raise UsageError(
                f"The results of this `liftline {self.record.command}` in {self.folder} have been replaced or "
                "deleted. Open the folder again with `liftline.Result`, or give each command an `out` of its own."
            )

    def read(self, output: str) -> list[bytes]:
        """The content of an output, file by file. Files that the run did not write are left out."""
        try:
            return [storage.read(storage.join(self.source, name)) for name in self._files([output])]
        except FileNotFoundError as error:
            raise UsageError(f"Part of {output} in {self.folder} is gone: {error}. Run the command again.") from error
        finally:
            if self.source == self.folder:
                self.require_current()

    def detach(self) -> None:
        """Read from a temporary copy from now on, which lasts as long as this object."""
        copy = tempfile.mkdtemp(prefix="liftline-result-")
        weakref.finalize(self, shutil.rmtree, copy, ignore_errors=True)
        outputs = [name for name in self.record.outputs if name not in TRAINING_OUTPUTS]
        for name in set(self._files(outputs)) & set(storage.files_in(self.folder, outputs)):
            storage.copy_file(storage.join(self.folder, name), storage.join(copy, name))
        self.source = copy
        _open.discard(self)

    def _files(self, outputs: list[str]) -> list[str]:
        return [name for name in self.record.written_files(self.source) if output_of(name) in outputs]
