"""vad events"""

from dataclasses import fields
from typing import Any

import click

from vadcli.cli import options
from vadcli.cli.printing import print_results, run_and_print
from vadcli.settings import EventRules


@click.command()
@options.add_results_argument
@options.add_event_rule_options({rule.name: "unchanged" for rule in fields(EventRules)})
@options.add_roi_options
@options.add_clips_option
def events(results: str, **parameters: Any) -> None:
    """Change the threshold or the zones of results, without scoring again.

    The settings are saved in RESULTS for each camera. `vad score` uses them until they are changed.

    \b
    Example:
      vad events results/ --threshold 1.3 --min-length 1
    """
    import vadcli

    provided = options.select_provided(parameters)
    run_and_print(
        lambda: vadcli.recut(results, **provided), lambda scored: print_results(scored, results)
    )
