"""vad report"""

from typing import Any

import click

from vadcli.cli import options
from vadcli.cli.printing import print_lines, run_and_print


@click.command()
@options.add_results_argument
@options.add_selection_options
@click.option(
    "--verdicts",
    type=options.PATH,
    metavar="FILE",
    help="Add the verdicts in this CSV, saved from the page, to review.csv in RESULTS.",
)
@click.option("--gt", type=options.PATH, help="Also show these labels, the misses and the ROC.")
def report(results: str, **parameters: Any) -> None:
    """Write a page for reviewing all events, highest score first.

    report.csv has the same list. Mark false alarms on the page and save the verdicts;
    `vad train --from` learns from them.

    \b
    Example:
      vad report results/ --since 12h
    """
    import vadcli

    run_and_print(
        lambda: vadcli.write_report(results, **parameters),
        lambda page: print_lines(f"Open {page} in a browser."),
    )
