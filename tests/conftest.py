import os
import shutil
import subprocess
import time
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from filelock import FileLock
from hypothesis import settings
from joblib.externals.loky import get_reusable_executor

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, SAMPLES_DIRECTORY, get_sample_path
from vadcli.cli import cli

# `make test-quick` omits tests that use one of SLOW_FIXTURES or whose id matches SLOW_TEST_IDS.
SLOW_FIXTURES = {
    "briefly_trained_model",
    "browser",
    "data_directory",
    "spawn_process",
    "trained_model",
}
SLOW_TEST_IDS = [
    "tests/api/*",
    "tests/detectors/test_appearance*",
    "tests/evaluation/test_review*",
    "tests/events/test_roi*",
    "tests/live/*",
    "tests/models/*",
    "tests/networks/*",
    "tests/project/*",
    "tests/report/*",
    "tests/results/*",
    "tests/training/*",
    "tests/video/test_stream*",
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)  # extra threads would busy-wait while the other xdist worker runs


def pytest_itemcollected(item):
    if SLOW_FIXTURES & set(item.fixturenames) or any(
        fnmatch(item.nodeid, pattern) for pattern in SLOW_TEST_IDS
    ):
        item.add_marker(pytest.mark.slow)


def invoke_cli(*arguments, status=0):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def berlin_time_zone():
    """Set the local time zone to Central European Time."""

    def apply_time_zone():
        time.tzset()
        get_reusable_executor().shutdown(kill_workers=True)  # workers keep their initial TZ

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        apply_time_zone()
        yield
    apply_time_zone()


@pytest.fixture
def vad():
    """Run a command in this process and assert its exit `status`. Exceptions propagate."""
    return invoke_cli


@pytest.fixture
def spawn_process():
    """Start subprocesses, which are killed at teardown."""
    processes = []

    def start_process(*command, **options):
        processes.append(
            subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options)
        )
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def build_shared_directory(tmp_path_factory):
    """Return a function that calls `build(directory)` once per `name`, across all xdist workers.

    The function returns the directory. Tests that modify its contents must copy them first.
    """
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def build_once(name, build):
        directory, completion_marker = root / f"shared-{name}", root / f"shared-{name}.complete"
        with FileLock(root / f"shared-{name}.lock"):
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                build(directory)
                completion_marker.touch()
        return directory

    return build_once


@pytest.fixture(scope="session")
def scored_results_directory(build_shared_directory):
    """The results directory of the sample test clips, scored with models/sample.safetensors."""
    return build_shared_directory(
        "scored", lambda out: vadcli.score(SAMPLES_DIRECTORY / "test", SAMPLE_MODEL_PATH, out)
    )


@pytest.fixture(scope="session")
def trained_model(build_shared_directory):
    """The path of a model trained on the normal samples with defaults, next to its stdout.txt."""

    def train_model(directory):
        result = invoke_cli(
            "train", "--normal", SAMPLES_DIRECTORY / "normal", "--model", directory / "model"
        )
        (directory / "stdout.txt").write_text(result.stdout, "utf-8")

    return build_shared_directory("trained", train_model) / "model"


@pytest.fixture(scope="session")
def briefly_trained_model(build_shared_directory):
    """The path of a model trained for 20 steps on day1.mp4, for tests that need no accuracy."""

    def train_model(directory):
        vadcli.train(get_sample_path("day1"), directory / "model", steps=20)

    return build_shared_directory("briefly-trained", train_model) / "model"


@pytest.fixture(scope="session")
def data_directory():
    """The directory of research data sets."""
    if not os.environ.get("VAD_DATA"):
        pytest.skip("VAD_DATA is not set to the directory of research data sets")
    return Path(os.environ["VAD_DATA"])
