import re
import shlex
import shutil
from pathlib import Path

import click
import pytest
from PIL import Image

from tests.helpers import ROOT, SAMPLE_MODEL_PATH
from vadcli.cli import cli
from vadcli.live.site import read_site

GATE = f"[cameras.gate]\nsource = 'rtsp://127.0.0.1:9/gate'\nmodel = '{SAMPLE_MODEL_PATH}'\n"


def test_paths_are_relative_to_the_file_and_variables_are_expanded(monkeypatch):
    monkeypatch.setenv("PASSWORD", "p@ss/#%1")
    monkeypatch.setenv("TOKEN", "12:s3cret")
    Path("site/yard").mkdir(parents=True)
    shutil.copy(SAMPLE_MODEL_PATH, "site/model.safetensors")
    Image.new("L", (480, 320), 255).save("site/zone.png")
    Path("site/site.toml").write_text(
        """notify = "tgram://${TOKEN}/34"
        out = "output"
        keep_days = 30
        [cameras."front gate"]
        source = "rtsp://viewer:${PASSWORD}@gate.local/${TOKEN}"
        model = "model.safetensors"
        min-length = 1
        [cameras.yard]
        source = "yard"
        model = "model.safetensors"
        threshold = 1.5
        watch = ["zone.png"]
        ignore = ["0,0,480,20"]
        skip = "too-fast"
        """,
        "utf-8-sig",
        newline="\r\n",
    )
    site = read_site(Path("site/site.toml"))
    gate, yard = site.cameras
    assert (site.notify, site.out, site.keep_days) == (
        ["tgram://12:s3cret/34"],
        Path("site/output"),
        30,
    )
    assert gate.source == "rtsp://viewer:p%40ss%2F%23%251@gate.local/12:s3cret"
    assert (gate.redacted_source, gate.output_subdirectory) == (
        "rtsp://gate.local/${TOKEN}",
        Path("live/front_gate"),
    )
    assert (gate.rules.min_length, gate.is_directory, yard.is_directory) == (1, False, True)
    assert (yard.rules.threshold, yard.roi.skip) == (1.5, ("too fast",))
    assert (yard.roi.watch, yard.roi.ignore) == (((0, 0, 480, 320),), ((0, 0, 480, 20),))


INVALID_SITE_FILES = {
    "cameras: is missing": "",
    "line 1": "notify = [ntfy://s3cret]",
    "keep_day: is not a valid key here; did you mean keep_days?": "keep_day = 3\n" + GATE,
    "keep_days: must be over 0": "keep_days = 0\n" + GATE,
    "keep_days: must be a number": "keep_days = true\n" + GATE,
    "cameras.gate.keep_days: is not a valid key here; put it at the top": GATE + "keep_days = 3",
    "notify, address 2: is not a valid Apprise URL": "notify = ['json://127.0.0.1', 'no://s3cret']\n"
    + GATE,
    "notify: UNSET_TOKEN is not set": "notify = ['ntfy://${UNSET_TOKEN}']\n" + GATE,
    "webhook: must be an http://": "webhook = 's3cret'\n" + GATE,
    "cameras.source: must be a table": "[cameras]\nsource = 'rtsp://me:s3cret@cam'",
    "cameras.gate.model: is missing": "[cameras.gate]\nsource = '0'",
    "cameras.gate.model: ": GATE.replace(".safetensors", ""),
    "cameras.gate.source: is not a valid URL": GATE.replace("rtsp://", "rstp://me:s3cret@"),
    "cameras.gate.source: 127.0.0.1:9/gate: no such file": GATE.replace("rtsp://", "me:s3cret@"),
    "cameras.gate.threshold: must be at least 0.05": GATE + "threshold = 0",
    "cameras.gate.ignore: 1,2,3 is not X,Y": GATE + "ignore = ['1,2,3']",
    "cameras.gate.ignore: must be a list of strings": GATE + "ignore = [0, 0, 9, 9]",
    "cameras.gate.watch: the zone 900,0,9,9 is not in": GATE + "watch = ['900,0,9,9']",
    "cameras.gate.skip: takes one of these": GATE + "skip = ['too slow']",
    "cameras.gate.utc: applies only if source is": GATE + "utc = true",
    "cameras.Gate: would share": GATE + GATE.replace("s.gate", "s.Gate"),
}


@pytest.mark.parametrize("expected_message", INVALID_SITE_FILES)
def test_invalid_value_is_reported_with_its_key_before_startup(vad, expected_message):
    Path("site.toml").write_text(INVALID_SITE_FILES[expected_message])
    (line,) = vad("watch", "--site", "site.toml", status=2).output.splitlines()
    assert line.startswith("error: site.toml: ")
    assert expected_message in line
    assert "s3cret" not in line
    assert not Path("results").exists()


def test_camera_option_with_site_is_rejected(vad):
    assert "--min-length is set in the file" in (
        vad("watch", "--site", "site.toml", "--min-length", 1, status=2).output
    )
    assert "either a SOURCE or --site" in vad("watch", status=2).output


def test_documented_site_file_and_commands_are_valid(monkeypatch):
    page = (ROOT / "docs/site.md").read_text("utf-8")
    Path("site.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    for directory in ("recordings/yard", "models"):
        Path(directory).mkdir(parents=True)
    for camera in ("gate", "yard"):
        shutil.copy(SAMPLE_MODEL_PATH, f"models/{camera}.safetensors")
    for name in ("NTFY_TOPIC", "GATE_PASSWORD"):
        monkeypatch.setenv(name, "s3cret")
    assert [camera.name for camera in read_site(Path("site.toml")).cameras] == ["gate", "yard"]

    commands = re.findall(r"^(?:ExecStart=\S+/)?vad (.*)", page, re.MULTILINE)
    for name, *arguments in map(shlex.split, commands):
        cli.commands[name].make_context(name, arguments, click.Context(cli, **cli.context_settings))
    assert len(commands) > 5


@pytest.mark.parametrize("name", ["live.md", "site.md"])
def test_documented_commands_expose_no_secret(name):
    page = (ROOT / "docs" / name).read_text("utf-8")
    commands = "".join(re.findall(r"```(?:sh|shell)\n(.*?)```", page, re.DOTALL))
    assert not re.search(r"://\S*@|PASSWORD=|--notify", commands)
    assert set(re.findall(r"ntfy\.sh/([^\s\"`]+)", page)) <= {"${NTFY_TOPIC}"}
