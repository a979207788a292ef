"""vad score"""

from dataclasses import fields
from typing import Any

import click

from vadcli.cli import options
from vadcli.cli.printing import print_results, run_and_print
from vadcli.settings import EventRules


@click.command()
@click.argument("paths", nargs=-1, required=True, type=options.PATH, metavar="PATH...")
@options.add_model_option("The model to score with.")
@options.add_results_option("--out", "The results directory, with a subdirectory for each clip.")
@click.option(
    "--overlay/--no-overlay",
    default=None,
    help="Render an annotated video of each clip, which can take longer than scoring.  [default: "
    "for up to two hours of video; for more, --clips]",
)
@options.add_clips_option
@options.add_event_rule_options(
    {rule.name: f"saved, else {rule.default}" for rule in fields(EventRules)}
    | {"threshold": "saved, else the model's"}
)
@options.add_roi_options
@options.add_selection_options
@options.add_clock_options
@click.option("--camera", metavar="NAME", help="The camera's name.  [default: from the paths]")
@options.add_fps_option
@options.add_device_option
@click.option(
    "--workers", type=click.IntRange(1), metavar="N", help="Use at most this many processes."
)
@click.option("--scheduler", metavar="ADDRESS", help="Distribute the clips over this Dask cluster.")
def score(paths: tuple[str, ...], out: str, **parameters: Any) -> None:
    """Detect anomalies in new video.

    PATH is a video, a directory of frames, or a directory of either. Consecutive files are one
    recording. Clips with up-to-date results are not scored again. The options from --threshold to
    --skip are saved in --out for the camera, and apply until they are changed.

    \b
    Examples:
      vad score clip.avi
      vad score recordings/yard --since 12h
    """
    import vadcli

    provided = options.select_provided(parameters)
    run_and_print(
        lambda: vadcli.score(paths, out=out, **provided), lambda scored: print_results(scored, out)
    )
