"""Errors that are told in a sentence, without a traceback."""

import difflib
from collections.abc import Iterable

LISTED_NAMES = 20


class Failure(Exception):
    """Work that ran elsewhere failed, through no known mistake of the user's."""

    exit_code = 1


class UsageError(Failure, ValueError):
    """A mistake in the options or the data. The message names the cause and the fix."""

    exit_code = 2


class NoInput(UsageError):
    """No file matches."""


class StorageFault(UsageError):
    """A store is out of reach, or refuses access. That says nothing of the data, and may pass."""


def listed(names: Iterable[str]) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    more = len(quoted) - LISTED_NAMES
    return ", ".join(quoted[:LISTED_NAMES]) + (f" and {more} more" if more > 0 else "")


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """A "did you mean" sentence with a leading space, or nothing if no choice is close."""
    close = difflib.get_close_matches(wrong, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
