"""An output folder. Results are built in a draft and moved in when all are complete, so a failure costs
nothing that was there before, and no earlier shard outlives its run."""

import contextlib
import uuid
from collections.abc import Collection, Iterator

from liftline import storage
from liftline.errors import StorageFault, UsageError, listed
from liftline.schemas.record import RECORD, Record, read_record
from liftline.stored import to_json

MODEL = "model"


def run_of(model: str) -> str:
    """The run that holds a model's folder. A model that was moved out stands for itself, and holds no run's files."""
    return model.removesuffix(f"/{MODEL}")


class Folder:
    def __init__(self, path: str, draft: str | None = None) -> None:
        self.path = storage.absolute(path)
        if storage.is_pattern(self.path):
            raise UsageError(f"The path {self.path} has one of * ? [ in it, which Beam reads as a glob. Use another.")
        self.draft = draft or storage.join(self.path, f"_unfinished-{uuid.uuid4().hex[:8]}")
        self.earlier: Record | None = None
        with contextlib.suppress(UsageError):
            self.earlier = read_record(self.path)
        self.waits = False
        self._writes: Collection[str] = ()
        self._kept: Collection[str] = ()
        self._replaced: list[str] = []

    def has(self, name: str) -> bool:
        return storage.exists(storage.join(self.path, name))

    def claim(self, writes: Collection[str], overwrite: bool, continues: bool, kept: Collection[str] = ()) -> None:
        """Settle what will be replaced: the earlier results that are not `kept`, and anything named like `writes`.

        A job that `continues` the earlier one may replace its results unasked, but never another's files.
        """
        earlier = [*self.earlier.outputs, RECORD] if self.earlier else []
        if MODEL in earlier and MODEL not in writes:
            raise UsageError(
                f"{self.path} holds a trained run, which these results would replace. Choose another --out."
            )
        self._writes, self._kept = writes, kept
        self._replaced = [name for name in dict.fromkeys([RECORD, *earlier, *writes]) if name not in kept]
        in_the_way = [name for name in self._replaced if self.has(name) and not (continues and name in earlier)]
        if in_the_way and not overwrite:
            raise UsageError(
                f"{self.path} already has {listed(in_the_way)}. Choose another --out, or pass --overwrite."
            )

    def would_replace(self, path: str) -> bool:
        inside = [storage.join(storage.resolved(self.path), name) + "/" for name in self._replaced]
        return any(f"{each}/".startswith(tuple(inside)) for each in (path, storage.resolved(path)))

    @contextlib.contextmanager
    def drafting(self) -> Iterator[None]:
        """Leave no draft behind, unless it `waits` to be finished, and no new folder if nothing was published."""
        new = not storage.exists(self.path)
        try:
            storage.write(storage.join(self.draft, RECORD), "")
        except (OSError, ValueError) as error:
            raise StorageFault(f"Cannot write to the folder {self.path}: {error}") from error
        try:
            yield
        finally:
            if not self.waits:
                storage.remove(self.draft)
            if new:
                storage.remove_if_empty(self.path)

    def publish(self, record: Record) -> None:
        """run.json goes first and comes last, so the folder never looks finished while it is mixed."""
        written = [name for name in self._writes if storage.exists(storage.join(self.draft, name))]
        record.outputs = sorted([*self._kept, *written])
        storage.write(storage.join(self.draft, RECORD), to_json(record))
        stale, fresh = list(self._replaced), [*written, RECORD]
        self.waits = True  # from here on the draft may hold the only results that there are
        try:
            self._exchange(stale, fresh)
        except BaseException:
            self._exchange(stale, fresh)  # so that Ctrl-C, or one failed request, leaves no folder half replaced
            raise
        finally:
            self.waits = bool(fresh)

    def _exchange(self, stale: list[str], fresh: list[str]) -> None:
        """Names leave the lists as they are dealt with."""
        while stale:
            storage.remove(storage.join(self.path, stale[0]))
            del stale[0]
        while fresh:
            if storage.exists(source := storage.join(self.draft, fresh[0])):
                storage.move(source, storage.join(self.path, fresh[0]))
            del fresh[0]
