"""What surrounds a call of the estimator: the libraries' silence, and messages in terms of Python's parameters."""

import contextlib
import re
from collections.abc import Iterator

from liftline import lazy
from liftline.errors import UsageError
from liftline.runtime.command import RUNNING, quiet_libraries, reporting_full_disk

# The stages word their advice for the command line. Each pattern has what a caller of the estimator would do instead.
ADVICE = {
    r"--accept '?([^']+?)'?\.(?= |$)": r'`accept=["\1"]`.',
    r"--estimand (all|treated|overlap)\b": r'`estimand="\1"`',
    r"`uplift run --observational`|--observational": "`observational=True`",
    r"Leave a stray arm out by naming the others with --arms": "Remove the rows of a stray arm",
    r"(leave an? \w+ arm out) with --arms": r"\1",
    r"name the treated arms with --arms to leave the rest out": "remove those rows",
    r"Name the other arms with --arms": "Remove the rows of that arm",
    r" or, if they are different arms, name them all with --arms": "",
    r"(--\w+) COL\b": r"\1",
    r", and give it as --id or --keep": "",
    r"Choose another --out": "Choose another folder",
    r"--(crossover|overwrite)": r"`\1=True`",
    r"--(features|score)\b": "X",
    r"--id\b": "`cluster`",
    r"--weight\b": "`sample_weight`",
    r"--(accept|allocation|categorical|cluster|control|epochs|estimand|model|propensity|strata|treatment)\b": r"`\1`",
    r"--out\b": "folder",
}


def in_python_terms(message: str) -> str:
    """Return a stage's message with the estimator's parameters in the place of the command line's options."""
    for pattern, replacement in ADVICE.items():
        message = re.sub(pattern, replacement, message)
    return message


@contextlib.contextmanager
def reworded() -> Iterator[None]:
    """Give any `UsageError` of the block its message `in_python_terms`."""
    try:
        yield
    except UsageError as error:
        error.args = (in_python_terms(str(error)),)
        raise


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Run the block as a command runs: in turn with those of other threads, and without the libraries' logs."""
    with reworded(), RUNNING, lazy.seldom_collected(), reporting_full_disk(), quiet_libraries():
        yield
