"""A command: one function that the command line, a config file and Python all reach with the same options.

A command is written as a function of its settings. `command` turns that into the public function, whose parameters,
types and docstring come from the settings' fields, and `liftline.cli` makes the command line from the same fields.
This module is imported for `--help`, so it loads the libraries only when a command is called.
"""

import contextlib
import dataclasses
import functools
import inspect
import io
import logging
import os
import re
import sys
import tempfile
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO, TypeVar

from liftline import lazy
from liftline.config import options
from liftline.config.read_options import ReadOptions
from liftline.config.settings import ExportOptions, TrainerSettings
from liftline.errors import DiskFull, Failure, UsageError, disk_full_reason

R = TypeVar("R")

STDERR = 2
DOCSTRING_WIDTH = 112
# The options that many commands share, which are listed after a command's own.
TABLE_OPTIONS = options.option_names(ReadOptions) | options.option_names(ExportOptions)
SHARED_OPTIONS = TABLE_OPTIONS | options.option_names(TrainerSettings)

# Commands in threads take turns: standard error, Beam's file systems and TensorFlow's seeds belong to the process.
RUNNING = threading.RLock()


@dataclasses.dataclass(frozen=True)
class CommandSpec:
    """What is known of a command, for those who present it.

    Attributes:
        name: The last word of its command line.
        fields: Its options, the positional ones first and the shared ones last.
        description: Its docstring up to the first section.
        returns: The docstring's section on what it returns.
        example: The docstring's example, which is a command line.
    """

    name: str
    fields: list[options.Option]
    description: str
    returns: str
    example: str

    def signature(self, returns: Any) -> inspect.Signature:
        """Return the signature of the public function."""
        parameter = inspect.Parameter
        parameters = [
            parameter(
                field.name,
                parameter.POSITIONAL_OR_KEYWORD if options.is_positional(field) else parameter.KEYWORD_ONLY,
                default=parameter.empty if options.is_required(field) else field.default,
                annotation=options.accepted_type(field),
            )
            for field in self.fields
        ]
        config = parameter("config", parameter.KEYWORD_ONLY, default=None, annotation=str | os.PathLike[str] | None)
        return inspect.Signature([*parameters, config], return_annotation=returns)

    def docstring(self) -> str:
        """Return the docstring of the public function, with a line for each argument."""
        arguments = {field.name: self._python_help(field) for field in self.fields} | {"config": options.CONFIG_HELP}
        fill = functools.partial(textwrap.fill, width=DOCSTRING_WIDTH, subsequent_indent="    ", break_on_hyphens=False)
        sections = {
            "Args": "\n".join(fill(f"{name}: {text}") for name, text in arguments.items()),
            "Returns": self.returns and f"{self.returns}\nWith `dry_run`, it is the plan instead.",
            "Raises": "UsageError: The options or the data have a mistake. The message names the cause and the fix.",
            "Example": self.example,
        }
        titled = [f"{title}:\n{textwrap.indent(text, '    ')}" for title, text in sections.items() if text]
        return "\n\n".join([self.description, *titled])

    def _python_help(self, field: options.Option) -> str:
        """Return an option's help, with the command's other options named as Python names them."""
        text = field.metadata["help"]
        for other in self.fields:
            text = re.sub(rf"(?<![\w.]){re.escape(options.cli_name(other))}(?![\w-])", f"`{other.name}`", text)
        return text + (" In Python it may be a pandas, Polars or Arrow table." if field.type is options.Data else "")


def command(function: Callable[[Any], R]) -> Callable[..., R]:
    """Turn a function whose one parameter is its settings into a public command that takes the options themselves.

    The function's docstring has a description, and then the sections Returns and Example.
    """
    own = inspect.signature(function)
    (settings_type,) = (parameter.annotation for parameter in own.parameters.values())
    description, *parts = re.split(r"\n\n(Returns|Example):\n", inspect.getdoc(function) or "")
    sections = dict(zip(parts[::2], map(textwrap.dedent, parts[1::2]), strict=True))
    fields = sorted(options.fields(settings_type), key=lambda field: field.name in SHARED_OPTIONS)
    spec = CommandSpec(function.__name__, fields, description, sections.get("Returns", ""), sections["Example"])
    positional = [field.name for field in spec.fields if options.is_positional(field)]

    @functools.wraps(function)
    def public(*arguments: Any, config: str | os.PathLike[str] | None = None, **given: Any) -> R:
        if len(arguments) > len(positional):
            raise TypeError(f"{spec.name}() takes only {positional} by position.")
        given = dict(zip(positional, arguments, strict=False)) | given
        with RUNNING, lazy.seldom_collected(), reporting_full_disk():
            return _run(function, options.build_settings(settings_type, given, config))

    signature = spec.signature(own.return_annotation)
    public.__doc__ = spec.docstring()
    public.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    vars(public).update(__signature__=signature, spec=spec)
    return public


def spec_of(function: Callable[..., Any]) -> CommandSpec:
    """Return what is known of a function that `command` made."""
    return vars(function)["spec"]


def _run(function: Callable[[Any], Any], settings: Any) -> Any:
    """Call a command with the process set up for it: the screen, workers, file systems, and the end of a dry run."""
    from rich.console import Console

    from liftline import progress, storage

    if settings.beam_args:
        _validate_beam_args(settings)
    with (
        contextlib.nullcontext(sys.stderr) if settings.verbose else quiet_libraries() as screen,
        progress.shown_on(None if settings.quiet else Console(file=screen)),
        _local_workers(settings),
        storage.opened_with(settings.beam_args, offline=settings.dry_run),
    ):
        if not settings.dry_run:
            return function(settings)
        from liftline.runtime import dry_run

        return dry_run.plan_of(functools.partial(function, settings))


@contextlib.contextmanager
def _local_workers(settings: Any) -> Iterator[None]:
    """Give the command its pool of workers. For large local DATA they start now, and import while the launcher does."""
    from liftline import storage
    from liftline.runtime import workers

    is_direct = settings.runner.lower().removesuffix("runner") == "direct" and not settings.dry_run
    with workers.using_pool(workers.requested_in(settings.beam_args) if is_direct else 1) as pool:
        if isinstance(data := getattr(settings, "data", None), str) and os.path.exists(data):
            pool.start_for(os.path.getsize(data) if os.path.isfile(data) else sum(storage.sizes(data).values()))
        yield


def _validate_beam_args(settings: Any) -> None:
    """Raise for options after `--` that Beam cannot parse, or that are the command's own.

    Beam ignores what it does not know, so a `--dry-run` among its options would run for real.
    """
    from liftline.storage.beam_filesystems import beam_options

    own = {*map(options.cli_name, options.fields(settings)), "--config", "--json"}
    for word in settings.beam_args:
        if (flag := word.partition("=")[0].replace("_", "-")).startswith("--") and flag in own:
            raise UsageError(f"{flag} is Liftline's own option, and whatever follows `--` goes to Beam. Put it before.")
    try:
        with contextlib.redirect_stderr(io.StringIO()) as output:  # Beam's parser exits, and its words would be hidden
            beam_options(settings.beam_args).get_all_options()
    except SystemExit as error:
        raise UsageError(
            f"Beam cannot use the options after `--`: {output.getvalue().rpartition('error: ')[2].strip()}."
        ) from error


@contextlib.contextmanager
def reporting_full_disk() -> Iterator[None]:
    """Turn the error of a full disk into a message that names the cause."""
    try:
        yield
    except Exception as error:
        if reason := disk_full_reason(error):
            raise DiskFull(
                f"Cannot write: {reason}. Free some space where the results go, or in the temporary folder (TMPDIR), "
                "and run again."
            ) from error
        raise


@contextlib.contextmanager
def quiet_libraries() -> Iterator[TextIO]:
    """Keep TensorFlow's and Beam's logs off the screen unless something crashes, and yield a stream that reaches it.

    Native code writes straight to the descriptor, before any log level applies, so that is what gets redirected.
    """
    sys.stderr.flush()
    on_descriptor, disabled = _is_stderr_descriptor(sys.stderr), logging.root.manager.disable
    with (
        open(os.dup(STDERR), "w", encoding=sys.stderr.encoding, errors="replace") as screen,
        tempfile.TemporaryFile("w+", errors="replace") as log,
        warnings.catch_warnings(action="ignore"),
    ):
        os.dup2(log.fileno(), STDERR)
        logging.disable(logging.WARNING)
        try:
            yield screen if on_descriptor else sys.stderr
        except Exception as error:
            if not (isinstance(error, Failure) or disk_full_reason(error)):
                log.seek(0)
                screen.write(log.read())
            raise
        finally:
            with contextlib.suppress(OSError):  # the log may be on a full disk
                sys.stderr.flush()
            os.dup2(screen.fileno(), STDERR)
            logging.disable(disabled)


def _is_stderr_descriptor(stream: TextIO) -> bool:
    try:
        return stream.fileno() == STDERR
    except io.UnsupportedOperation:  # a notebook's stream
        return False
