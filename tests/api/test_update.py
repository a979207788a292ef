"""Where and how an update writes its model."""

import os
import shutil
import stat
from pathlib import Path

import pytest

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH
from vadcli.models.model import load_model


@pytest.fixture
def model_path():
    return Path(shutil.copy(SAMPLE_MODEL_PATH, "yard.safetensors"))


def test_update_replaces_the_base_model_and_not_the_default_model(vad, model_path):
    Path("models").mkdir()
    other_path = Path(shutil.copy(SAMPLE_MODEL_PATH, "models/model.safetensors"))
    arguments = ("train", "--from", model_path, "--ignore", "0,0,40,40")
    assert "yard.safetensors exists; add --overwrite" in vad(*arguments, status=1).stderr
    assert model_path.read_bytes() == SAMPLE_MODEL_PATH.read_bytes()
    assert "Wrote yard.safetensors" in vad(*arguments, "--overwrite").stdout
    assert load_model(model_path).roi.ignore == ((0, 0, 40, 40),)
    assert other_path.read_bytes() == SAMPLE_MODEL_PATH.read_bytes()


@pytest.mark.skipif(os.name != "posix", reason="needs file modes and symlinks")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444], ids=oct)
def test_update_follows_a_symlink_and_keeps_permissions(model_path, mode):
    model_path.chmod(mode)
    Path("link").symlink_to(model_path)
    vadcli.update("link", threshold=1.2, overwrite=True)
    assert Path("link").is_symlink()
    assert load_model(model_path).threshold == 1.2
    assert stat.S_IMODE(model_path.stat().st_mode) == mode


def test_update_deletes_only_its_own_stale_partial_files(model_path):
    stale_name, active_name = ".0123abcd.partial.safetensors", ".4567abcd.partial.safetensors"
    foreign_name = "download.partial.safetensors"
    for name in (stale_name, active_name, foreign_name):
        Path(name).touch()
    for name in (stale_name, foreign_name):
        os.utime(name, (0, 0))
    os.utime(active_name, (2**32, 2**32))
    vadcli.update(model_path, threshold=1.2, overwrite=True)
    assert {path.name for path in Path().iterdir()} == {active_name, foreign_name, model_path.name}
