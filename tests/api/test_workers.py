import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import vadcli
from tests.helpers import (
    SAMPLE_MODEL_PATH,
    SAMPLES_DIRECTORY,
    VAD_COMMAND,
    find_free_port,
    is_listening,
    wait_until,
)

CLIP_NAMES = ("bag", "cyclist", "lawn", "quiet", "runner")


def assert_same_tables(directory, scored):
    for name in CLIP_NAMES:
        for file in ("scores.csv", "events.csv"):
            assert Path(directory, name, file).read_text() == (scored / name / file).read_text()


def test_local_workers_give_the_same_results(scored_results_directory, monkeypatch):
    monkeypatch.setattr("vadcli.processes._MIN_COST_PER_WORKER", 1)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    monkeypatch.delattr("vadcli.api.score_files._store_result")  # only workers can score
    vadcli.score(SAMPLES_DIRECTORY / "test", SAMPLE_MODEL_PATH, overlay=False)
    assert_same_tables("results", scored_results_directory)


def test_cluster_survives_a_killed_worker_and_resumes(vad, spawn_process, scored_results_directory):
    distributed = pytest.importorskip("distributed")
    port, dask = find_free_port(), (sys.executable, "-m", "dask")
    address, loopback_options = (
        f"tcp://127.0.0.1:{port}",
        ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
    )
    spawn_process(*dask, "scheduler", "--port", port, *loopback_options)
    wait_until(lambda: is_listening(port))
    Path("elsewhere").mkdir()
    workers = [
        spawn_process(
            *dask,
            "worker",
            address,
            "--nthreads",
            1,
            "--no-nanny",
            *loopback_options,
            cwd="elsewhere",
        )
        for _ in range(2)
    ]
    with distributed.Client(address) as client:
        client.wait_for_workers(2, timeout=60)

    shutil.copytree(SAMPLES_DIRECTORY / "test", "archive")
    command = (
        "score",
        "archive",
        "--model",
        SAMPLE_MODEL_PATH,
        "--scheduler",
        address,
        "--camera",
        "test",
    )
    run = spawn_process(*VAD_COMMAND, *command)
    # Both workers have clips by the time that one of them begins to write.
    wait_until(lambda: list(Path("results").rglob("scores.csv")))
    workers[0].kill()
    assert run.wait(120) == 0
    assert_same_tables("results", scored_results_directory)

    shutil.rmtree("results/bag")
    assert vad(*command).stdout.count("already scored") == 4
    assert_same_tables("results", scored_results_directory)


def test_workers_exit_when_their_parent_is_killed(spawn_process):
    psutil = pytest.importorskip("psutil")
    script = (
        "import sys, joblib, vadcli, vadcli.processes as workers\n"
        "workers._MIN_COST_PER_WORKER, joblib.cpu_count = 1, lambda: 2\n"
        "vadcli.score(*sys.argv[1:])"
    )
    parent = spawn_process(
        sys.executable, "-c", script, SAMPLES_DIRECTORY / "normal", SAMPLE_MODEL_PATH
    )
    wait_until(lambda: list(Path("results/.vad").glob("*/scores.csv")))
    children = psutil.Process(parent.pid).children(recursive=True)
    assert len(children) >= 2

    def find_running_children():
        processes = []
        for child in children:
            with suppress(psutil.NoSuchProcess):
                processes += [child] * (child.status() != psutil.STATUS_ZOMBIE)
        return processes

    parent.kill()
    try:
        wait_until(lambda: not find_running_children())
    finally:
        for child in find_running_children():
            child.kill()
