"""The command line: parse, call the API, print. Help imports no heavy library."""

import gc
import glob
import io
import logging
import os
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

import click

from vadcli.cli.evaluate import evaluate
from vadcli.cli.events import events
from vadcli.cli.report import report
from vadcli.cli.score import score
from vadcli.cli.train import train
from vadcli.cli.watch import watch
from vadcli.errors import IncompleteError, UsageError, VadError
from vadcli.text import escape_control_characters, redact_secrets

log = logging.getLogger("vadcli")
_ARGUMENTS_KEY = "vadcli.arguments"


class _ConsoleHandler(logging.Handler):
    """Prints records with secrets redacted, and each distinct INFO message only once."""

    def __init__(self, ctx: click.Context) -> None:
        super().__init__()
        self._ctx, self._printed_lines = ctx, set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        line = escape_control_characters(
            redact_secrets(record.getMessage(), self._ctx.meta[_ARGUMENTS_KEY])
        )
        with tqdm.external_write_mode():
            if record.levelno > logging.INFO:
                click.echo(f"{record.levelname.lower()}: {line}", err=True)
            elif line not in self._printed_lines:
                self._printed_lines.add(line)
                click.echo(line, err=self._ctx.invoked_subcommand == "watch")  # its stdout is JSON


class _CommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS_KEY] = list(args)
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _reject_repeated_options(click.Context(command, ctx, name), arguments)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command, and turn each expected exception into one line and an exit status."""
        log.handlers = [_ConsoleHandler(ctx)]
        log.setLevel(logging.INFO)
        ctx.call_on_close(lambda: log.setLevel(logging.NOTSET))
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            message = redact_secrets(error.format_message(), ctx.meta[_ARGUMENTS_KEY])
            raise click.UsageError(message, error.ctx) from None
        except IncompleteError:
            ctx.exit(1)  # each failure was logged when it occurred
        except BrokenPipeError:
            raise
        except (VadError, OSError) as error:
            log.error("%s", error)
            ctx.exit(2 if isinstance(error, UsageError) else 1)
        except MemoryError:
            log.error("out of memory")
            ctx.exit(1)
        except KeyboardInterrupt:
            log.error("interrupted; finished results are kept")
            ctx.exit(130)


def _reject_repeated_options(ctx: click.Context, arguments: list[str]) -> None:
    """Raise UsageError for a repeated single-valued option, of which click would keep the last."""
    occurrences: list[click.Parameter] = []
    with suppress(click.UsageError):  # reported when the command parses its arguments
        _, _, occurrences = ctx.command.make_parser(ctx).parse_args(list(arguments))
    for option, count in Counter(occurrences).items():
        if count > 1 and isinstance(option, click.Option) and not option.multiple:
            if option.is_flag and not option.secondary_opts:
                continue  # repeating a plain flag drops nothing
            name = "/".join(option.opts + option.secondary_opts)
            raise click.UsageError(f"{name} takes one value, but was given {count} times.", ctx)


@click.group(
    "vad",
    cls=_CommandGroup,
    epilog='For completion in bash: eval "$(_VAD_COMPLETE=bash_source vad)". In zsh, zsh_source.',
    commands=[train, score, report, events, watch, evaluate],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="vadcli", prog_name="vad")
def cli() -> None:
    """Learn what a fixed camera normally sees, and find everything else.

    \b
    Example:
      vad train --normal quiet_days/
      vad score last_night.mp4
      vad report
    """


def _expand_wildcards(arguments: list[str]) -> list[str]:
    """Expand wildcards and ~, which Windows shells do not. click would also expand $ and %."""
    return [
        match
        for argument in map(os.path.expanduser, arguments)
        for match in glob.glob(argument, recursive=True) or [argument]  # noqa: PTH207
    ]


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Windows encodes redirected output in a code page
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    gc.set_threshold(100_000)  # frequent collections slow the import of torch
    cli(_expand_wildcards(sys.argv[1:]) if sys.platform == "win32" else sys.argv[1:], "vad")
