"""Write docs/cli.md from the code: python docs/make_cli_reference.py"""

from pathlib import Path

import click

from vadcli.cli import cli
from vadcli.cli.train import format_methods_help

REFERENCE_PATH = Path(__file__).with_name("cli.md")


def render_reference() -> str:
    root_context = click.Context(cli, info_name="vad", terminal_width=100, **cli.context_settings)
    help_texts = {"vad": cli.get_help(root_context)}
    for name, command in cli.commands.items():
        help_texts[f"vad {name}"] = command.get_help(click.Context(command, root_context, name))
    help_texts["Settings of each method"] = format_methods_help().rstrip()
    sections = "".join(
        f"\n## {title}\n\n```text\n{text}\n```\n" for title, text in help_texts.items()
    )
    return f"""# Command reference

Generated from the code by `python docs/make_cli_reference.py`.

Results go to standard output; progress bars (on a terminal only) and warnings go to standard error.

| Exit status | Meaning |
|---|---|
| 0 | Success, with or without events or warnings. |
| 1 | An input failed or is missing. The other inputs were finished. |
| 2 | Usage error, such as a single-valued option that is repeated. |
| 130 | Interrupted. Finished results are kept. |

For completion in bash, put `eval "$(_VAD_COMPLETE=bash_source vad)"` in `~/.bashrc`. For zsh, write
`zsh_source`; for fish, `_VAD_COMPLETE=fish_source vad | source`.
{sections}"""


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), "utf-8")
