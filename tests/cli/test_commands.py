import json
import subprocess
import sys

import click
import numpy as np
import pytest

import vadcli
from tests.helpers import (
    SAMPLE_MODEL_PATH,
    SAMPLES_DIRECTORY,
    VAD_COMMAND,
    get_sample_path,
    read_csv_rows,
)
from vadcli.cli import cli


def test_train_score_and_eval_detect_and_locate_each_event(vad, trained_model):
    training_output = trained_model.with_name("stdout.txt").read_text("utf-8")
    assert "Learned 2 minutes of video, with motion in" in training_output
    assert "A whole day and night would help" in training_output
    summary = vad("score", SAMPLES_DIRECTORY / "test", "--model", trained_model).stdout
    metrics = json.loads(vad("eval", "--gt", SAMPLES_DIRECTORY / "labels", "--json").stdout)

    labels = {
        row["clip"]: row for row in read_csv_rows(SAMPLES_DIRECTORY / "labels" / "labels.csv")
    }
    expected = {  # the reasons, and an image row that the object covers
        "runner": ({"too fast"}, 215),
        "cyclist": ({"too fast", "unfamiliar object"}, 250),
        "lawn": ({"where nobody goes"}, 105),
        "bag": ({"object left or person down"}, 244),
    }
    for clip, (reasons, row) in expected.items():
        (event,) = read_csv_rows(f"results/{clip}/events.csv")
        assert event["reason"] in reasons
        assert event["reason"] in summary
        assert int(event["start_frame"]) >= int(labels[clip]["start_frame"]) - 5
        assert abs(int(event["end_frame"]) - int(labels[clip]["end_frame"])) <= 10
        assert int(event["y"]) <= row <= int(event["y"]) + int(event["height"])
        assert max(int(event["width"]), int(event["height"])) < 110
    assert read_csv_rows("results/quiet/events.csv") == []
    assert metrics["event_recall"] == 1
    assert metrics["false_events"] == 0
    assert metrics["frame_auc"] > 0.8  # a bag is labeled from the moment it is put down


def test_tables_have_the_documented_columns(scored_results_directory):
    rows = read_csv_rows(scored_results_directory / "runner" / "scores.csv")
    assert list(rows[0]) == ["frame", "time_s", "score", "anomalous"]
    assert [int(row["frame"]) for row in rows] == list(range(140))
    assert [float(row["time_s"]) for row in rows] == pytest.approx([n / 10 for n in range(140)])
    assert all(int(row["anomalous"]) == (float(row["score"]) >= 1) for row in rows)
    header = (scored_results_directory / "quiet" / "events.csv").read_text()
    assert header.startswith(
        "clip,start_frame,end_frame,start_s,end_s,peak_score,x,y,width,height,reason"
    )


def test_help_imports_no_heavy_library():
    code = "import sys, vadcli.cli; sys.exit(bool({'torch', 'numpy', 'av'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_stored_results_are_used_without_torch():
    code = "from vadcli import evaluate, recut, write_report; import sys; "
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("command", cli.commands)
def test_each_help_has_an_example(vad, command):
    assert f"vad {command}" in vad(command, "--help").stdout.partition("Example")[2]


def test_version_and_completion(vad, monkeypatch):
    assert vad("--version").stdout.startswith("vad, version ")
    monkeypatch.setenv("_VAD_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", "vad score --no-")
    monkeypatch.setenv("COMP_CWORD", "2")
    assert "--no-overlay" in vad().stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train", "--normal"),
        ("train --normal x --nu 0.1", "rd does not use --nu"),
        ("train --normal x --unlabeled y", "rd does not use --unlabeled"),
        ("train --normal x --method ulsif", "needs --unlabeled"),
        ("train --normal x --method membership", "add --stills"),
        ("train --normal x --score latent", "--score must be one of"),
        ("train --normal x --steps 0", "--steps must be at least 1"),
        ("train --normal x --watch 1,2,3", "X,Y,WIDTH,HEIGHT"),
        ("train --normal x --verdicts y", "needs --from"),
        ("train --from m --normal x --stills", "cannot be changed"),
        ("train --normal x --events-per-day 0", "--events-per-day must be"),
        ("train --normal x --method svdd --backbone y", "svdd does not use --backbone"),
        ("score x --threshold nan", "--threshold must be"),
        ("score x --fps 0", "--fps must be"),
        ("score x --device tpu", "--device must be"),
    ],
)
def test_usage_error_exits_with_2(vad, arguments, cause):
    assert cause in vad(*arguments.split(), status=2).stderr


def test_missing_gpu_gives_one_error_line(vad):
    result = vad(
        "score",
        get_sample_path("quiet"),
        "--model",
        SAMPLE_MODEL_PATH,
        "--device",
        "cuda:99",
        status=1,
    )
    assert (
        result.stderr
        == "error: --device cuda:99: this PyTorch finds no such GPU; use --device auto\n"
    )


def test_successful_training_prints_only_its_own_messages(spawn_process):
    arguments = ("train", "--normal", get_sample_path("quiet"), "--steps", 20)
    process = spawn_process(
        *VAD_COMMAND, *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert stdout.endswith("Next: vad score PATH\n")
    (line,) = stderr.splitlines()
    assert line.startswith("warning: only 16 s")


@pytest.mark.parametrize("command", cli.commands)
def test_repeated_single_valued_option_is_a_usage_error(vad, command):
    options = [
        parameter.opts[0]
        for parameter in cli.commands[command].params
        if isinstance(parameter, click.Option) and not (parameter.multiple or parameter.is_flag)
    ]
    assert options
    for option in options:
        stderr = vad(command, option, 1, f"{option}=2", status=2).stderr
        assert f"{option} takes one value, but was given 2 times" in stderr


def test_contradictory_flags_are_a_usage_error(vad):
    assert "given 2 times" in vad("score", "x", "--overlay", "--no-overlay", status=2).stderr


def test_watch_help_has_no_secret_in_a_command_line(vad):
    lines = vad("watch", "--help").stdout.splitlines()
    assert not [line for line in lines if "vad watch" in line and "://" in line]


def test_dir_lists_the_public_api():
    assert [name for name in dir(vadcli) if not name.startswith("_")] == sorted(vadcli.__all__)


@pytest.mark.parametrize("paths", [np.zeros((3, 8, 8), np.uint8), [np.zeros((8, 8))], None, b"a"])
def test_arrays_instead_of_paths_raise_usage_error(paths):
    calls = {
        "normal": lambda: vadcli.train(paths),
        "unlabeled": lambda: vadcli.train("normal", method="ulsif", unlabeled=paths),
        "paths": lambda: vadcli.score(paths, SAMPLE_MODEL_PATH),
    }
    for name, call in [
        *calls.items(),
        ("normal", lambda: vadcli.update(SAMPLE_MODEL_PATH, paths, "new")),
    ]:
        with pytest.raises(vadcli.UsageError, match=f"{name} must be a path or a list of paths"):
            call()
