import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from PIL import Image

import vadcli
from tests.helpers import (
    SAMPLE_MODEL_PATH,
    SAMPLES_DIRECTORY,
    VAD_COMMAND,
    get_sample_path,
    read_csv_rows,
    read_sample_frames,
    wait_until,
)
from vadcli.results.names import ResultNameAllocator
from vadcli.video.clips import Clip

SCORE_OPTIONS = ("--model", SAMPLE_MODEL_PATH, "--no-overlay")


def copy_sample(name, destination):
    Path(destination).parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(get_sample_path(name), destination)


def read_directory_state(directory):
    return {
        path.name: path.is_dir() or (path.read_bytes(), path.stat().st_mtime_ns)
        for path in Path(directory).iterdir()
    }


def test_sources_with_the_same_name_get_separate_directories(vad):
    paths = [
        copy_sample("quiet", path) for path in ("cam1/clip.mp4", "cam2/clip.mp4", "cam1/clip.avi")
    ]
    vad("score", *paths[:2], *SCORE_OPTIONS)
    vad("score", *paths[::-1], *SCORE_OPTIONS)
    names = {
        Path(r.manifest.source).relative_to(Path.cwd()).as_posix(): r.clip
        for r in vadcli.load_results("results")
    }
    assert names == {
        "cam1/clip.mp4": "cam1/clip",
        "cam2/clip.mp4": "cam2/clip",
        "cam1/clip.avi": "clip",
    }


def test_rescoring_replaces_only_files_that_vad_wrote(vad):
    copy_sample("runner", "clip.mp4")
    vad("score", "clip.mp4", *SCORE_OPTIONS)
    Path("results/clip/notes.txt").write_text("user data")
    before = read_directory_state("results/clip")
    assert "already scored" in vad("score", "clip.mp4", *SCORE_OPTIONS).stdout
    assert read_directory_state("results/clip") == before
    vad("score", "clip.mp4", "--model", SAMPLE_MODEL_PATH, "--clips")
    assert read_file_state("scores.csv") == before["scores.csv"]
    assert Path("results/clip/overlay.mp4").exists()

    with Path("results/clip/events.csv").open("a") as events:
        events.write("my remark\n")
    copy_sample("quiet", "clip.mp4")
    vad("score", "clip.mp4", *SCORE_OPTIONS)
    assert set(read_directory_state("results/clip")) == {*before, "events.edited.csv", "earlier-1"}
    assert read_csv_rows("results/clip/events.csv") == []
    assert Path("results/clip/notes.txt").read_text() == "user data"


def read_file_state(name):
    path = Path("results/clip", name)
    return path.read_bytes(), path.stat().st_mtime_ns


def test_user_files_are_never_replaced(vad):
    Path("results/quiet").mkdir(parents=True)
    user_files = [
        Path("results", name) for name in ("quiet/scores.csv", "report.html", "evaluation.png")
    ]
    for path in user_files:
        path.write_text("user data")
    assert (
        "not written by vad"
        in vad(
            "score", get_sample_path("quiet"), get_sample_path("bag"), *SCORE_OPTIONS, status=1
        ).stderr
    )
    assert "not written by vad" in vad("report", status=1).stderr
    assert "not written by vad" in vad("eval", "--gt", SAMPLES_DIRECTORY / "labels").stderr
    assert [path.read_text() for path in user_files] == ["user data"] * 3


def test_one_bad_clip_does_not_stop_a_batch(vad):
    Path("bad.mp4").write_text("no video")
    result = vad(
        "score", "bad.mp4", "absent.mp4", get_sample_path("quiet"), *SCORE_OPTIONS, status=1
    )
    assert [line.split(":")[1].strip() for line in result.stderr.splitlines()] == [
        "absent.mp4",
        "bad.mp4",
    ]
    assert "quiet: no events" in result.stdout
    with pytest.raises(vadcli.IncompleteError) as raised:
        vadcli.score(["bad.mp4", get_sample_path("quiet")], SAMPLE_MODEL_PATH, overlay=False)
    assert [result.clip for result in raised.value.done] == ["quiet"]


def test_special_characters_in_names_are_escaped(vad):
    copy_sample("runner", "=cmd()\x1b[31m.mp4")
    assert "\x1b" not in vad("score", ".", *SCORE_OPTIONS).output
    (events,) = Path("results").glob("*/events.csv")
    assert read_csv_rows(events)[0]["clip"] == "'=cmd()\\x1b[31m"
    assert vadcli.evaluate(events).hit_rate == 1


def test_unwritable_directory_fails_before_any_work(vad):
    Path("file").touch()
    for command in (
        ("score", get_sample_path("quiet"), *SCORE_OPTIONS, "--out", "file/out"),
        ("train", "--normal", SAMPLES_DIRECTORY / "normal", "--model", "file/m"),
    ):
        (line,) = vad(*command, status=1).stderr.splitlines()
        assert line.startswith("error: cannot write to file")


def test_full_disk_gives_one_error_line_and_keeps_the_result(vad):
    resource = pytest.importorskip("resource")
    vad("score", get_sample_path("runner"), *SCORE_OPTIONS)
    before = read_directory_state("results/runner")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    result = subprocess.run(
        [*VAD_COMMAND, "score", get_sample_path("runner"), "--model", SAMPLE_MODEL_PATH],
        preexec_fn=limit_file_size,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
    assert "File too large" in result.stderr
    assert read_directory_state("results/runner") == before


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_run_leaves_complete_results_and_resumes(vad, spawn_process, signal_number):
    paths = get_sample_path("quiet"), get_sample_path("day1")

    def restore_sigint():  # a suite that runs in the background inherits SIG_IGN
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    options = {"stderr": subprocess.PIPE, "text": True, "preexec_fn": restore_sigint}
    process = spawn_process(*VAD_COMMAND, "score", *paths, "--model", SAMPLE_MODEL_PATH, **options)
    wait_until(
        lambda: (
            Path("results/quiet/manifest.vad.json").exists()
            and list(Path("results/.vad").glob("*/scores.csv"))
        )
    )
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    assert [result.clip for result in vadcli.load_results("results")] == ["quiet"]
    assert [
        result.is_reused for result in vadcli.score(paths, SAMPLE_MODEL_PATH, overlay=False)
    ] == [True, False]


@pytest.mark.parametrize("move_count", range(4))
def test_crash_during_commit_loses_nothing(monkeypatch, move_count):
    copy_sample("quiet", "clip.mp4")
    vadcli.score("clip.mp4", SAMPLE_MODEL_PATH, overlay=False)
    copy_sample("runner", "clip.mp4")
    move, remaining_moves = Path.replace, iter(range(move_count))

    def move_or_crash(path, target):
        if ".vad" not in Path(target).parts and next(remaining_moves, None) is None:
            raise SystemExit
        return move(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", move_or_crash)
        with pytest.raises(SystemExit):
            vadcli.score("clip.mp4", SAMPLE_MODEL_PATH, overlay=False)
    (result,) = vadcli.load_results("results")
    assert (len(result.scores.frame), len(result.events)) == (140, 1)


def test_concurrent_runs_share_a_results_directory(spawn_process):
    shared = copy_sample("bag", "bag.mp4")
    separate_paths = [copy_sample(name, f"{name}/clip.mp4") for name in ("runner", "quiet")]
    runs = [
        spawn_process(*VAD_COMMAND, "score", path, shared, *SCORE_OPTIONS)
        for path in separate_paths
    ]
    assert [run.wait() for run in runs] == [0, 0]
    results = vadcli.load_results("results")
    assert [(len(r.scores.frame), len(r.events)) for r in results] == [(180, 1), (160, 0), (140, 1)]


def test_edited_events_file_is_ignored_and_kept(vad):
    (result,) = vadcli.score(get_sample_path("runner"), SAMPLE_MODEL_PATH, overlay=False)
    events, path = result.events, Path("results/runner/events.csv")
    path.write_text(path.read_text().replace(",", ";"))
    assert vadcli.load_results("results")[0].events == events
    vad("score", get_sample_path("runner"), *SCORE_OPTIONS)
    assert (len(read_csv_rows(path)), ";" in path.with_stem("events.edited").read_text()) == (
        1,
        True,
    )


def test_results_follow_a_renamed_directory_and_outlive_their_source(vad):
    vad("score", copy_sample("runner", "before/clip.mp4"), "--model", SAMPLE_MODEL_PATH)
    Path("before").rename("after")
    assert "clip: 1 event (already scored)" in vad("score", "after/clip.mp4", *SCORE_OPTIONS).stdout
    shutil.rmtree("after")
    assert "still show the previous events" in vad("events", "--threshold", 4).stderr
    assert read_csv_rows("results/clip/events.csv") == []
    assert Path("results/clip/overlay.mp4").exists()


def test_results_serve_as_labels_despite_name_collisions():
    vadcli.score(
        [copy_sample("runner", "a/clip.mp4"), copy_sample("quiet", "b/clip.mp4")],
        SAMPLE_MODEL_PATH,
        overlay=False,
    )
    assert vadcli.evaluate("results").frame_auc == pytest.approx(1)


def test_changed_settings_and_an_outdated_report_are_reported(vad):
    vad("score", get_sample_path("quiet"), *SCORE_OPTIONS)
    assert "--threshold from 1 to 1.5" in vad("events", "--threshold", 1.5).stdout
    vad("report")
    output = vad("score", get_sample_path("quiet"), *SCORE_OPTIONS, "--threshold", 1).stdout
    assert "--threshold from 1.5 to 1" in output
    assert "To update report.html" in output


def test_runs_that_name_a_source_differently_share_its_result(monkeypatch):
    copy_sample("quiet", "arch/cam1/clip.mp4")
    outdated_allocator = ResultNameAllocator(Path("results"))
    vadcli.score("arch", SAMPLE_MODEL_PATH, overlay=False)
    monkeypatch.setattr("vadcli.api.schedule.ResultNameAllocator", lambda *_: outdated_allocator)
    (second,) = vadcli.score("arch/cam1", SAMPLE_MODEL_PATH, overlay=False)
    assert second.clip == "cam1/clip"
    assert [result.clip for result in vadcli.load_results("results")] == ["cam1/clip"]


def test_unchanged_clip_is_not_read_and_a_touched_clip_is_reused(monkeypatch):
    vadcli.score(copy_sample("quiet", "clip.mp4"), SAMPLE_MODEL_PATH, overlay=False)
    os.utime("clip.mp4", (0, 0))
    assert vadcli.score("clip.mp4", SAMPLE_MODEL_PATH, overlay=False)[0].is_reused
    monkeypatch.delattr(Clip, "hash_content")
    monkeypatch.delattr(Clip, "open")
    assert vadcli.score("clip.mp4", SAMPLE_MODEL_PATH, overlay=False)[0].is_reused


def test_unexpected_error_stops_only_its_clip(vad, monkeypatch):
    open_clip = Clip.open
    monkeypatch.setattr(
        Clip,
        "open",
        lambda clip, *rest: 1 / 0 if "bag" in clip.path.name else open_clip(clip, *rest),
    )
    result = vad(
        "score", get_sample_path("bag"), get_sample_path("quiet"), *SCORE_OPTIONS, status=1
    )
    (line,) = result.stderr.splitlines()
    assert "bag.mp4: failed unexpectedly: ZeroDivisionError" in line
    assert "quiet: no events" in result.stdout


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs pipes and links")
def test_symlink_loops_and_pipes_are_reported_and_skipped(vad):
    copy_sample("quiet", "arch/good.mp4")
    Path("arch/loop.mp4").symlink_to("loop.mp4")
    os.mkfifo("arch/pipe.mp4")
    Path("arch/frames").mkdir()
    for index, frame in enumerate(read_sample_frames("quiet")[:12]):
        Image.fromarray(frame).save(f"arch/frames/{index + 1}.png")
    os.mkfifo("arch/frames/0.png")
    Path("arch/frames/13.png").symlink_to("13.png")
    os.mkfifo("pipe.png")
    result = vad("score", "arch", "pipe.png", *SCORE_OPTIONS, status=1)
    errors = [
        line.split(": ")[1] for line in result.stderr.splitlines() if line.startswith("error")
    ]
    assert errors == ["arch/loop.mp4", "arch/pipe.mp4", "pipe.png"]
    assert [result.clip for result in vadcli.load_results("results")] == ["frames", "good"]
    for name in ("pipe.csv", "pipe.npy", "pipe.mat", "pipe.m"):
        os.mkfifo(name)
        assert f"{name}: is not a regular file" in vad("eval", "--gt", name, status=1).stderr
    os.mkfifo("results/report.html")
    assert "is not a regular file" in vad("report", status=1).stderr
