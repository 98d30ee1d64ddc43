"""The errors that reach the user as a sentence, without a traceback, and helpers for wording them."""

import difflib
import errno
import os
from collections.abc import Iterable

MAX_QUOTED_NAMES = 20
STEP_SUFFIX = " [while running"  # Beam adds its step names to an error
DISK_FULL_REASONS = [*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "No usable temporary directory"]


class Failure(Exception):
    """A command failed for a known reason. By itself it means work that failed through no mistake of the user's.

    Attributes:
        exit_code: What the command line exits with.
    """

    exit_code = 1


class UsageError(Failure, ValueError):
    """A mistake in the options or the data. The message names the cause and the fix."""

    exit_code = 2


class CheckFailed(UsageError):
    """A check found that a trial cannot be analysed as it was declared."""


class NoInput(UsageError):
    """No file matches the path of an input."""


class StorageFault(UsageError):
    """A store is out of reach, or refuses access. That says nothing of the data, and may pass."""


class AccessDenied(StorageFault):
    """A store refuses to list a folder, for lack of permission."""


class InputChanged(UsageError):
    """An input was rewritten while a command read it. A second try may succeed."""


class Locked(UsageError):
    """Another command is writing to the folder."""


class DiskFull(Failure):
    """A disk, a quota or the limit on a file's size is exhausted."""


def error_chain(error: BaseException) -> list[BaseException]:
    """Return an error and those that led to it, outermost first."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or cause.__context__
    return chain


def original_usage_error(error: BaseException) -> UsageError | None:
    """Return the innermost `UsageError` behind one of Beam's errors, without the name of the step."""
    causes = [cause for cause in error_chain(error) if isinstance(cause, UsageError)]
    return type(causes[-1])(str(causes[-1]).split(STEP_SUFFIX)[0]) if causes else None


def disk_full_reason(error: BaseException) -> str | None:
    """Return the system's words for a full disk, if that is what caused `error`.

    Beam, Arrow and TensorFlow each wrap the system's error, and keep only its text. A `Failure` may quote the user's
    data, so its text does not count.
    """
    texts = [str(cause) for cause in error_chain(error) if not isinstance(cause, Failure)]
    return next((reason for reason in DISK_FULL_REASONS if any(reason in text for text in texts)), None)


def quote_names(names: Iterable[str]) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    more = len(quoted) - MAX_QUOTED_NAMES
    return ", ".join(quoted[:MAX_QUOTED_NAMES]) + (f" and {more} more" if more > 0 else "")


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """Return a "did you mean" sentence with a leading space, or nothing if no choice is close."""
    close = difflib.get_close_matches(wrong, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
