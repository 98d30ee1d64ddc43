"""The names that `--accept` takes: those of the gates, as night.json stores them, and of a trial's checks."""

from collections.abc import Iterable

from liftline.errors import UsageError, listed, suggestion
from liftline.schemas.checks import Check

GATES = ("schema", "rows", "blank", "constant", "drift", "stale", "clicks")  # those that a user may overrule
CHECKS = tuple(check.option for check in Check)


def check_names(accept: Iterable[str], own: tuple[str, ...] = GATES) -> None:
    """Raise for a name in `--accept` that no command knows. Another command's may come from a shared config file."""
    for name in sorted({each.partition(":")[0].casefold() for each in accept} - {*GATES, *CHECKS}):
        kind = "gate" if own is GATES else "check"
        raise UsageError(f"There is no {kind} {name!r} to accept.{suggestion(name, own)} They are {listed(own)}.")
