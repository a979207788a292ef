"""vad train"""

import shlex
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vadcli.cli import options
from vadcli.cli.printing import format_percent, print_lines, run_and_print
from vadcli.errors import UsageError
from vadcli.methods import AUXILIARY_DATA_HELP, DEFAULT_BACKBONE, DEFAULT_METHOD, METHODS
from vadcli.settings import (
    DEFAULT_EVENTS_PER_DAY,
    DEFAULT_MODEL,
    DEFAULT_SEED,
    EventRules,
    format_option_name,
)
from vadcli.text import format_count, format_duration, format_time_range

if TYPE_CHECKING:
    from vadcli.api.train import Training

_METHOD_SETTINGS = {
    setting.name: setting for entry in METHODS.values() for setting in fields(entry.settings_class)
}
_UPDATE_OPTIONS = ("verdicts", "scores")
_COMMON_OPTIONS = (
    "model",
    "threshold",
    "fps",
    "seed",
    "device",
    "overwrite",
    "events_per_day",
    "watch",
    "ignore",
    "skip",
    "backbone",
    "since",
    "until",
    "exclude",
    "utc",
    "start_time",
)
_DAY_S = 86_400
_ADVICE = (
    (6.5 * _DAY_S, "Add a day now and then with --from, so that the model follows the seasons."),
    (1.5 * _DAY_S, "A whole week would help, with its weekend and other weather."),
    (0.9 * _DAY_S, "A second day would help: each day is then calibrated against the other."),
    (
        0,
        "A whole day and night would help: unseen lighting and activity will raise events.",
    ),
)


def format_methods_help() -> str:
    lines = []
    for name, entry in METHODS.items():
        lines.append(f"--method {name}: {entry.summary}")
        for data_name in (*entry.required_datasets, *entry.optional_datasets):
            lines.append(
                f"  {format_option_name(data_name)} PATH\n      {AUXILIARY_DATA_HELP[data_name]}"
            )
        for setting in fields(entry.settings_class):
            value = "|".join(setting.metadata["choices"]) or type(setting.default).__name__.upper()
            default = f"  [default: {setting.default}]" if setting.default != "" else ""
            lines.append(f"  {format_option_name(setting.name)} {value}")
            lines.append(f"      {setting.metadata['help']}{default}")
        lines.append("")
    return "\n".join(lines)


def _print_methods_help(ctx: click.Context, _: click.Parameter, is_requested: bool) -> None:
    if is_requested:
        click.echo(format_methods_help(), nl=False)
        ctx.exit()


@click.command(
    params=[
        *(
            click.Option([format_option_name(name)], type=type(setting.default), hidden=True)
            for name, setting in _METHOD_SETTINGS.items()
            if name != "backbone"
        ),
        *(
            click.Option([format_option_name(name)], type=options.PATH, multiple=True, hidden=True)
            for name in AUXILIARY_DATA_HELP
        ),
    ]
)
@click.argument("extra_paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@click.option(
    "--normal",
    multiple=True,
    type=options.PATH,
    help="Video without anomalies: a file, a directory of frames, or a directory of either.",
)
@options.add_model_option(
    f"The file to write.  [default: the --from file, else {DEFAULT_MODEL}]", show_default=False
)
@click.option("--overwrite", is_flag=True, help="Replace the model if it exists.")
@options.add_setting_options(fields(EventRules)[:1])
@click.option(
    "--events-per-day",
    type=float,
    metavar="N",
    help=f"Maximum expected events on a normal day.  [default: {DEFAULT_EVENTS_PER_DAY:g}]",
)
@options.add_roi_options
@options.add_selection_options
@options.add_clock_options
@click.option(
    "--backbone",
    metavar="NAME",
    help="The pretrained network of the appearance memory: a name on Hugging Face, a "
    f"directory, or none.  [default: {DEFAULT_BACKBONE}]",
)
@click.option(
    "--from",
    "base",
    type=options.PATH,
    metavar="FILE",
    help="Update this model with --normal, --verdicts or new settings.",
)
@click.option(
    "--verdicts",
    type=options.PATH,
    metavar="FILE",
    help="With --from: learn the events marked false in this CSV, saved from the report.",
)
@options.add_results_option("--scores", "With --verdicts: the results that were reviewed.")
@click.option(
    "--stills", is_flag=True, help="Treat each image as an independent sample, not as a frame."
)
@click.option(
    "--method",
    type=click.Choice(list(METHODS)),
    metavar="NAME",
    default=DEFAULT_METHOD,
    show_default=True,
    help="For researchers; see --help-methods.",
)
@options.add_fps_option
@click.option(
    "--seed", default=DEFAULT_SEED, show_default=True, help="The same seed gives the same model."
)
@options.add_device_option
@click.option(
    "--help-methods",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_methods_help,
    help="Show each method's own settings and exit.",
)
def train(
    normal: tuple[str, ...], extra_paths: tuple[str, ...], base: str | None, **parameters: Any
) -> None:
    """Train a model on normal video of one camera.

    Further PATHs count as --normal too.

    \b
    Examples:
      vad train --normal quiet_days/
      vad train --normal monday.mp4 tuesday.mp4 --ignore 0,0,1920,200
      vad train --from models/yard.safetensors --verdicts review.csv --overwrite
    """
    import vadcli

    paths, provided = [*normal, *extra_paths], options.select_provided(parameters)
    for name in provided:
        if base and name not in _COMMON_OPTIONS + _UPDATE_OPTIONS:
            raise UsageError(
                f"{format_option_name(name)} cannot be changed with --from; train from scratch"
            )
        if not base and name in _UPDATE_OPTIONS:
            raise UsageError(f"{format_option_name(name)} needs --from MODEL")
    if base:
        run_and_print(lambda: vadcli.update(base, paths, **provided), _print_training)
    elif paths:
        run_and_print(lambda: vadcli.train(paths, **provided), _print_training)
    else:
        raise click.UsageError("Missing option '--normal'.")


def _print_training(training: "Training") -> None:
    if count := training.learned_false_alarm_count:
        print_lines(
            f"Learned {format_count(count, 'false alarm')} as normal, each at its location."
        )
    has_new_video = training.training_amount and not training.stills
    if has_new_video:
        line = (
            f"Learned {format_duration(training.training_amount)} of video, with motion in "
            f"{format_duration(training.motion_duration_s)} of it."
        )
        if training.total_duration_s > training.training_amount:
            line += f" That makes {format_duration(training.total_duration_s)} in all."
        print_lines(line)
    elif training.training_amount:
        print_lines(
            f"Learned {format_count(round(training.training_amount), 'image')}. Of these, "
            f"{training.held_out_amount:,.0f} set the threshold, which flags "
            f"{format_percent(training.false_alarm_rate)} of them."
        )
    if training.doubts:
        print_lines("These intervals looked plainly abnormal, and were left out:")
    for outlier in training.doubts:
        print_lines(f"  {outlier.path}  {format_time_range(outlier.start_s, outlier.end_s)}")
    if training.events_per_day is not None:
        expected_events = format_count(round(training.events_per_day), "event")
        print_lines(f"Expect about {expected_events} on a normal day.")
    elif has_new_video:
        print_lines(
            "That is too short to estimate events per day, so the threshold is conservative."
        )
    if has_new_video:
        print_lines(next(text for min_s, text in _ADVICE if training.total_duration_s >= min_s))
    written_paths = filter(None, (training.path, training.reconstructions_path))
    is_default_path = training.path == Path(DEFAULT_MODEL)
    model_option = "" if is_default_path else f" --model {shlex.quote(str(training.path))}"
    print_lines(
        f"Wrote {' and '.join(map(str, written_paths))}", f"Next: vad score PATH{model_option}"
    )
