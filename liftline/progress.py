"""The stages of a command, each timed and shown with a progress bar.

A stage function wraps its work in `stage`, and the work reports rows through `advance`. Neither needs to know where
the bar goes or who keeps the times: the command sets that with `shown_on` and `timed_in`. Outside a command, as on a
remote worker, they do nothing.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

_console: Console | None = None
_timings: dict[str, float] | None = None
_bars: list[Callable[[int], None]] = []


@contextlib.contextmanager
def shown_on(console: Console | None) -> Iterator[None]:
    """Show the block's stages and messages on a console, or nowhere."""
    global _console
    previous, _console = _console, console
    try:
        yield
    finally:
        _console = previous


@contextlib.contextmanager
def timed_in(timings: dict[str, float]) -> Iterator[None]:
    """Note the seconds of each of the block's stages in `timings`."""
    global _timings
    previous, _timings = _timings, timings
    try:
        yield
    finally:
        _timings = previous


@contextlib.contextmanager
def reported_to(bar: Callable[[int], None]) -> Iterator[None]:
    """Pass the rows that the block reports to `bar`."""
    _bars.append(bar)
    try:
        yield
    finally:
        _bars.remove(bar)


@contextlib.contextmanager
def stage(name: str, rows: int | None = None) -> Iterator[None]:
    """Time the block, and show a bar while it runs. `rows` is how many it will go through, if that is known."""
    console, started = _console or Console(quiet=True), time.perf_counter()
    shown = _notebook_bar(name, rows) if _console and console.is_jupyter else _terminal_bar(console, name, rows)
    with shown as bar, reported_to(bar):
        yield
    seconds = round(time.perf_counter() - started, 3)
    if _timings is not None:
        _timings[name] = seconds
    say(f"{name:<12} done in {seconds:.1f} s")


def advance(rows: int) -> None:
    """Move the current stage's bar on by so many rows."""
    for bar in _bars[-1:]:
        bar(rows)


def say(line: str) -> None:
    """Show a line among the stages, unless the command is quiet."""
    if _console:
        _console.print(line, markup=False, highlight=False, soft_wrap=True)


@contextlib.contextmanager
def _terminal_bar(console: Console, name: str, rows: int | None) -> Iterator[Callable[[int], None]]:
    columns = "{task.description:<12}", BarColumn(), "{task.completed:,} rows", TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(name, total=rows)
    with bar if console.is_terminal and not console.quiet else contextlib.nullcontext():
        yield functools.partial(bar.advance, task)


@contextlib.contextmanager
def _notebook_bar(name: str, rows: int | None) -> Iterator[Callable[[int], None]]:
    """Show a plain HTML bar, since Rich's needs ipywidgets."""
    from IPython.display import HTML, display

    done = 0

    def render() -> HTML:
        filled = f'value="{done}" max="{rows}"' if rows else ""
        return HTML(f"<code>{name}</code> <progress {filled}></progress> {done:,} rows")

    def move(more: int) -> None:
        nonlocal done
        done += more
        handle.update(render())

    handle = display(render(), display_id=True)
    try:
        yield move
    finally:
        handle.update(HTML(""))
