"""The command line, generated from the commands' settings and docstrings."""

import atexit
import gc
import json
import os
import signal
import sys
import textwrap
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import click
from click.shell_completion import CompletionItem

import liftline
from liftline import devices
from liftline.config import options
from liftline.errors import Failure
from liftline.runtime.command import SHARED_OPTIONS, TABLE_OPTIONS, spec_of

FILE_METAVARS = ("DATA", "CLICKS", "SHOWN", "OUTCOMES", "FILE", "JOB.toml")
PATH_METAVARS = (*FILE_METAVARS, *options.FOLDER_METAVARS)
SHARED_SECTIONS = {"Reading and writing tables": TABLE_OPTIONS, "Running": SHARED_OPTIONS}  # the first that fits


class _Interrupted(BaseException):
    """A signal arrived. Raising this unwinds the command, which removes its draft and cancels its jobs."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line, by default the process's own, and exit with its code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    end = words.index("--") if "--" in words else len(words)
    own, beam_args = words[:end], words[end + 1 :]
    if arguments is None and threading.current_thread() is threading.main_thread():
        _take_over_process()
    try:
        sys.exit(program().main(own, "liftline", standalone_mode=False, obj=beam_args) or 0)
    except (Failure, click.ClickException) as error:
        shown = error if isinstance(error, click.ClickException) else click.ClickException(str(error))
        shown.show()
        _print_json_error(own, shown.format_message(), error.exit_code)
        sys.exit(error.exit_code)
    except click.Abort:  # Ctrl-C, where another program has the signals
        sys.exit(128 + signal.SIGINT)
    except _Interrupted as interrupted:
        click.echo("Stopped.", err=True)
        sys.exit(128 + interrupted.args[0])
    except Exception as error:
        _print_json_error(own, f"Crashed: {type(error).__name__}: {error}", 1)
        raise


def program() -> click.Group:
    """Return the whole command line, as a tree of Click's commands."""
    group = click.Group(
        "liftline",
        [_group(liftline.uplift), _group(liftline.recs), _command(liftline.nightly), _command(liftline.demo)],
        help=liftline.__doc__,
        epilog=_example(liftline.demo),
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    return click.version_option(package_name="liftline")(group)


def _take_over_process() -> None:
    """Set up what only the program that owns the process may: signals, and a quick start and end."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # or TensorFlow spends a second on loading Keras 3
    devices.own_process()
    atexit.register(gc.freeze)  # or Python spends another on searching the libraries for garbage


def _interrupt(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
    raise _Interrupted(number)


def _print_json_error(words: Sequence[str], message: str, exit_code: int) -> None:
    if "--json" in words:
        click.echo(json.dumps({"error": message, "exit_code": exit_code}))


def _group(product: ModuleType) -> click.Group:
    exports = (getattr(product, name) for name in product.__all__)
    commands = [_command(export) for export in exports if hasattr(export, "spec")]
    return click.Group(
        product.__name__.rpartition(".")[2], commands, help=product.__doc__, epilog=_example(product.run)
    )


class _SectionedCommand(click.Command):
    """A command whose help lists its own options before those that it shares with others."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Options", *SHARED_SECTIONS)}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                titles = (title for title, names in SHARED_SECTIONS.items() if parameter.name in names)
                sections[next(titles, "Options")].append(row)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _command(function: Callable[..., Any]) -> click.Command:
    def call(as_json: bool, **given: Any) -> None:
        result = function(**given, beam_args=click.get_current_context().obj or None)
        click.echo(json.dumps(result.to_dict(), allow_nan=False) if as_json else result)

    spec = spec_of(function)
    parameters = [
        *(_parameter(field) for field in spec.fields if field.name != "beam_args"),
        click.Option(
            ["--config"],
            multiple=True,
            callback=_only_file,
            metavar="FILE",
            help=options.CONFIG_HELP,
            shell_complete=_complete_path,
        ),
        click.Option(["--json", "as_json"], is_flag=True, help="Print the result, or the error, as one line of JSON."),
    ]
    positional = filter(options.is_positional, spec.fields)
    paragraphs = [spec.description, *(f"{options.cli_name(field)}: {field.metadata['help']}" for field in positional)]
    return _SectionedCommand(
        spec.name,
        params=parameters,
        callback=call,
        short_help=spec.description.partition("\n\n")[0],
        help="\n\n".join(paragraphs),
        epilog=f"Whatever follows `--` goes to Beam.\n\n{_example(function)}",
    )


def _example(function: Callable[..., Any]) -> str:
    return "\b\nExample:\n" + textwrap.indent(spec_of(function).example, "  ")  # \b keeps Click from rewrapping it


def _parameter(field: options.Option) -> click.Parameter:
    """Return an option as Click's parameter. It is never required or defaulted, since the config file may hold it."""
    metavar, choices = field.metadata["metavar"], options.choices(field)

    def complete(context: click.Context, parameter: click.Parameter, prefix: str) -> list[CompletionItem]:
        if metavar in PATH_METAVARS:
            return _complete_path(context, parameter, prefix)
        return [CompletionItem(choice) for choice in choices if choice.startswith(prefix)]

    if options.is_positional(field):
        return click.Argument([field.name], required=False, metavar=metavar, shell_complete=complete)
    note = " [required]" if options.is_required(field) else f" [default: {field.default}]" if field.default else ""
    on_repeats = _join_repeats if field.type == options.Names else _only_file if metavar in FILE_METAVARS else None
    return click.Option(
        [options.cli_name(field)],
        is_flag=field.type is bool or None,
        default=None,
        multiple=on_repeats is not None,
        callback=on_repeats,
        metavar=metavar or "|".join(choices) or None,
        help=field.metadata["help"] + note,
        shell_complete=complete,
    )


def _complete_path(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[CompletionItem]:
    return [CompletionItem(prefix, type="file")]


def _join_repeats(_context: click.Context, _parameter: click.Parameter, lists: Sequence[str] | None) -> str | None:
    """Return one list for an option that was given several times."""
    return ",".join(lists) if lists else None


def _only_file(_context: click.Context, parameter: click.Parameter, paths: Sequence[str] | None) -> str | None:
    """Return the path of an option that names a file. Click would keep the last of several, and drop the others."""
    if paths and len(set(paths)) > 1:
        advice = " To read several files, give their folder or a quoted glob." if parameter.metavar != "FILE" else ""
        raise click.UsageError(f"{parameter.opts[0]} is given more than once, but it takes one path.{advice}")
    return paths[0] if paths else None
