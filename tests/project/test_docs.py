"""The manual's examples run, its links resolve, and its reference is current."""

import re
import shlex
import shutil
from pathlib import Path

import click
import pytest

from docs.make_cli_reference import REFERENCE_PATH, render_reference
from tests.helpers import ROOT, SAMPLE_MODEL_PATH, SAMPLES_DIRECTORY, write_sample_stills
from vadcli.cli import cli
from vadcli.methods import validate_method_settings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("[ms]*/README.md")]
EXAMPLES = re.compile(r"```(sh|python)\n(.*?)```", re.DOTALL)


def create_example_inputs(page):
    shutil.copytree(SAMPLES_DIRECTORY, "sample_videos")
    shutil.copytree(SAMPLE_MODEL_PATH.parent, "models", ignore=shutil.ignore_patterns("model.*"))
    if page.name not in ("README.md", "your-camera.md"):
        shutil.copy(SAMPLE_MODEL_PATH, "models/model.safetensors")
    Path("review.csv").write_text("clip,start_frame,end_frame,verdict\nrunner,44,94,false\n")
    for shape in ("t", "l"):
        for directory in (f"photos/usual/{shape}", f"others/{shape}", "photos/new"):
            write_sample_stills(directory, shape, 8)
    Path("photos/labels.csv").write_text("file,label\nt0.png,0\nl0.png,1\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_examples_and_links(page, vad, monkeypatch):
    def validate_with_few_steps(method, stills, data, settings):
        return validate_method_settings(method, stills, data, {"steps": 5, **settings})

    monkeypatch.setattr("vadcli.api.train.validate_method_settings", validate_with_few_steps)
    create_example_inputs(page)
    text = page.read_text("utf-8")
    for language, code in EXAMPLES.findall(text):
        if language == "python":
            exec(code, {})
        for line in re.findall(r"^vad (.*)", code, re.MULTILINE):
            name, *arguments = shlex.split(line, comments=True)
            if "://" in line:  # it needs a server, so it is only parsed
                cli.commands[name].make_context(
                    name, arguments, click.Context(cli, **cli.context_settings)
                )
            else:
                vad(name, *arguments)

    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_command_reference_is_current():
    assert REFERENCE_PATH.read_text("utf-8") == render_reference()
