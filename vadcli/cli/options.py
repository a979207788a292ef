"""Decorators for the options that commands share, and for options derived from settings."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, fields
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from vadcli.errors import UsageError
from vadcli.settings import (
    DEFAULT_DEVICE,
    DEFAULT_FPS,
    DEFAULT_MODEL,
    DEFAULT_RESULTS,
    EventRules,
    format_option_name,
    parse_zone,
)

type CommandFunction = Callable[..., Any]
type Decorator = Callable[[CommandFunction], CommandFunction]
PATH = click.Path(readable=False)


def add_model_option(help: str, show_default: bool = True) -> Decorator:
    return click.option(
        "--model",
        type=PATH,
        metavar="FILE",
        default=DEFAULT_MODEL,
        show_default=show_default,
        help=help,
    )


def add_results_option(name: str, help: str) -> Decorator:
    return click.option(
        name, type=PATH, metavar="DIR", default=DEFAULT_RESULTS, show_default=True, help=help
    )


add_device_option = click.option(
    "--device",
    metavar="NAME",
    default=DEFAULT_DEVICE,
    show_default=True,
    help="auto, cpu, mps, cuda or cuda:N.",
)
add_fps_option = click.option(
    "--fps",
    type=float,
    help="Frame rate of image directories and raw streams.  "
    f"[default: the model's, else {DEFAULT_FPS:g}]",
)
add_clips_option = click.option("--clips", is_flag=True, help="Export each event as a short video.")
add_exclude_option = click.option(
    "--exclude",
    multiple=True,
    metavar="GLOB",
    help='Exclude matching files and directories, such as "*_sub.mp4". It can be repeated.',
)
add_utc_option = click.option(
    "--utc", is_flag=True, help="Timestamps in paths are UTC, not local. Frigate's always are."
)
add_results_argument = click.argument("results", type=PATH, default=DEFAULT_RESULTS)


def _parse_zones(_: click.Context, __: click.Parameter, zones: tuple[str, ...]) -> list[Any]:
    try:
        return [parse_zone(zone) for zone in zones if zone != "none"]
    except UsageError as error:
        raise click.BadParameter(str(error)) from None


def add_roi_options(command: CommandFunction) -> CommandFunction:
    """Add --watch, --ignore and --skip."""
    command = click.option(
        "--skip",
        multiple=True,
        metavar="REASON",
        callback=lambda _, __, reasons: [reason for reason in reasons if reason != "none"],
        help='Suppress events with this reason, such as "too fast". These three options can be '
        'repeated. Each replaces its stored values, and "none" clears them.',
    )(command)
    zone_option = partial(click.option, multiple=True, metavar="ZONE", callback=_parse_zones)
    command = zone_option("--ignore", help="Exclude this zone.")(command)
    return zone_option(
        "--watch",
        help="Detect only in this zone: X,Y,WIDTH,HEIGHT in pixels of the training video, or a "
        "mask image that is white in the zone.",
    )(command)


def add_selection_options(command: CommandFunction) -> CommandFunction:
    """Add --since, --until and --exclude."""
    command = add_exclude_option(command)
    command = click.option("--until", metavar="TIME", help="End of the time range.")(command)
    return click.option(
        "--since",
        metavar="TIME",
        help='Start of the time range: a clock time ("2026-03-14 21:30"), a duration before now '
        "(12h), or an offset into each file (0:21:30).",
    )(command)


def add_clock_options(command: CommandFunction) -> CommandFunction:
    """Add --utc and --start-time."""
    command = click.option(
        "--start-time", metavar="TIME", help="Clock time of the start of one file or recording."
    )(command)
    return add_utc_option(command)


def add_setting_options(
    settings: Iterable[Field[Any]], default_descriptions: Mapping[str, str] = {}
) -> Decorator:
    """Add an option for each field. In help, `default_descriptions` replace the default values."""

    def add_options(command: CommandFunction) -> CommandFunction:
        for setting in reversed(list(settings)):
            choices = setting.metadata["choices"]
            default = default_descriptions.get(setting.name, setting.default)
            command = click.option(
                format_option_name(setting.name),
                type=click.Choice(choices) if choices else type(setting.default),
                help=f"{setting.metadata['help']}  [default: {default}]",
            )(command)
        return command

    return add_options


def add_event_rule_options(default_descriptions: Mapping[str, str]) -> Decorator:
    return add_setting_options(fields(EventRules), default_descriptions)


def select_provided(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters that the user set, so that the API's defaults apply to the others."""
    get_source = click.get_current_context().get_parameter_source
    return {
        name: value
        for name, value in parameters.items()
        if get_source(name) != ParameterSource.DEFAULT
    }
