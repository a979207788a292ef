"""No path or symbolic link in a results directory causes a change outside that directory."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import vadcli
from tests.helpers import get_sample_path, store_result
from vadcli.errors import VadError
from vadcli.results.checksums import compute_checksum
from vadcli.results.names import open_source_transaction
from vadcli.results.store import get_work_path, open_transaction
from vadcli.results.unread import UNREAD, UnreadFile, record_unread_files
from vadcli.video.clips import Clip

RESULTS, OUTSIDE = Path("results"), Path("outside")
EVENT_SCORES = [0] * 20 + [2] * 10 + [0] * 20


def snapshot_outside_files():
    paths = (path for path in Path().rglob("*") if not path.is_relative_to(RESULTS))
    return {path: path.is_file() and path.read_bytes() for path in paths}


@pytest.fixture(autouse=True)
def check_outside_is_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store_result(RESULTS, "/clip.mp4", EVENT_SCORES)
    shutil.copytree(RESULTS / "clip", OUTSIDE)
    (OUTSIDE / "0001.mp4").write_text("the user's video")
    before = snapshot_outside_files()
    yield
    assert snapshot_outside_files() == before


def update_manifest(directory, **fields):
    path = directory / "manifest.vad.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def add_checksum(directory, name):
    checksums = json.loads((directory / "manifest.vad.json").read_text())["checksums"]
    update_manifest(directory, checksums=checksums | {name: compute_checksum(directory / name)})


def create_leftover_staging_directory(clip):
    staging_directory = shutil.copytree(RESULTS / "clip", get_work_path(RESULTS, clip.casefold()))
    update_manifest(staging_directory, clip=clip)
    return staging_directory


def replace_with_link(path, target):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    path.symlink_to(target.absolute())


@pytest.mark.parametrize("clip", ["../outside", "../new", "{cwd}/outside", "link", "link/new"])
def test_leftover_staging_directory_is_not_applied_outside(clip):
    (RESULTS / "link").symlink_to(OUTSIDE.absolute())
    create_leftover_staging_directory(clip.format(cwd=Path.cwd()))
    assert [result.clip for result in vadcli.recut(threshold=1.5)] == ["clip"]


def test_leftover_staging_directory_is_applied_inside():
    create_leftover_staging_directory("camera/other")
    assert {result.clip for result in vadcli.load_results(RESULTS)} == {"clip", "camera/other"}


@pytest.mark.parametrize("name", ["../../outside/0001.mp4", "{cwd}/outside/0001.mp4"])
@pytest.mark.parametrize(
    ("field", "value"), [("checksums", "16:00000000"), ("event_video_ranges_s", [0, 1])]
)
def test_file_names_must_be_relative(name, field, value):
    update_manifest(RESULTS / "clip", **{field: {name.format(cwd=Path.cwd()): value}})
    with pytest.raises(VadError, match=field):
        vadcli.recut(threshold=1.5)


def test_continued_file_is_only_a_lookup_key():
    update_manifest(RESULTS / "clip", continued_file="../outside/0001.mp4")
    assert len(vadcli.recut(threshold=1.5)[0].events) == 1


def test_clip_name_cannot_move_the_work_directory_up():
    update_manifest(RESULTS / "clip", clip="results/clip")
    assert vadcli.recut(threshold=3)[0].events == []


@pytest.mark.parametrize("name", ["events", "kept"])
def test_linked_subdirectory_is_not_written_or_emptied(name):
    (RESULTS / "clip/events").mkdir()
    shutil.copy(OUTSIDE / "0001.mp4", RESULTS / "clip/events")
    add_checksum(RESULTS / "clip", "events/0001.mp4")
    replace_with_link(RESULTS / "clip" / name, OUTSIDE)
    with suppress(VadError):
        vadcli.recut(threshold=1.5)
    with open_transaction(RESULTS, "clip") as transaction:
        transaction.archive_files(["events/0001.mp4"])


def test_leftover_staged_file_is_not_moved_through_a_link():
    (RESULTS / "clip/events").symlink_to(OUTSIDE.absolute())
    staging_directory = get_work_path(RESULTS, "clip")
    (staging_directory / "events").mkdir(parents=True)
    (staging_directory / "events/0001.mp4").write_text("staged")
    shutil.copy(RESULTS / "clip/manifest.vad.json", staging_directory)
    with pytest.raises(VadError, match="symbolic link"):
        vadcli.recut(threshold=1.5)


@pytest.mark.parametrize("name", ["scores.csv", "events.csv", "manifest.vad.json"])
def test_linked_file_is_replaced_and_its_target_is_unchanged(name):
    replace_with_link(RESULTS / "clip" / name, OUTSIDE / name)
    assert vadcli.recut(threshold=3)[0].events == []
    assert not (RESULTS / "clip" / name).is_symlink()


@pytest.mark.parametrize("name", ["clip", ".vad"])
def test_linked_directory_is_refused(name):
    replace_with_link(RESULTS / name, OUTSIDE)
    with pytest.raises(VadError, match="symbolic link"):
        store_result(RESULTS, "/clip.mp4", [0] * 10)


@pytest.mark.parametrize(("suffix", "target"), [("", OUTSIDE), (".lock", OUTSIDE / "0001.mp4")])
def test_link_in_work_directory_is_not_followed(suffix, target):
    replace_with_link(get_work_path(RESULTS, "clip").with_suffix(suffix), target)
    assert vadcli.recut(threshold=3)[0].events == []


@pytest.mark.parametrize("content", ["../outside", None], ids=["unsafe name", "link"])
def test_name_file_is_untrusted(content):
    clip = Clip(get_sample_path("quiet"))
    name_file = get_work_path(RESULTS, str(clip.absolute_path)).with_suffix(".name")
    if content:
        name_file.write_text(content)
    else:
        name_file.symlink_to((OUTSIDE / "0001.mp4").absolute())
    with open_source_transaction(RESULTS, clip, "quiet") as transaction:
        assert transaction.directory == RESULTS / "quiet"


def test_linked_unread_file_list_is_refused():
    (RESULTS / UNREAD).symlink_to((OUTSIDE / "new.json").absolute())
    with pytest.raises(VadError, match="symbolic link"):
        record_unread_files(RESULTS, {"/a.mp4": UnreadFile("yard", "", "is empty")}, [])
