"""Results copied from someone else can contain any link, path or value."""

import json
import os
import shutil
from pathlib import Path

import pytest

import vadcli
from tests.helpers import read_csv_rows
from tests.report.helpers import LEFT, create_result, read_page_content

EVENT = (LEFT, 50, [2] * 20)


def test_media_directory_that_links_outside_is_rejected(vad):
    create_result("a", EVENT)
    Path("outside").mkdir()
    (outside_file := Path("outside/0123456789abcdef.jpg")).write_text("private")
    Path("results/report.files").symlink_to("../outside")
    assert "remove the symbolic link" in vad("report", status=1).stderr
    assert list(Path("outside").iterdir()) == [outside_file]


@pytest.mark.parametrize("target_exists", [True, False])
def test_links_in_media_directory_are_not_followed(vad, rendered_results, target_exists):
    shutil.copytree(rendered_results, "results")
    outside_file = Path("outside").absolute()
    if target_exists:
        outside_file.write_text("private")
    for path in list(Path("results/report.files").iterdir()):
        if path.suffix != ".mp4":
            path.unlink()
            path.symlink_to(outside_file)
    vad("report")
    assert not any(path.is_symlink() for path in Path("results/report.files").iterdir())
    assert outside_file.read_text() == "private" if target_exists else not outside_file.exists()


def test_media_that_link_outside_result_are_not_copied(vad, rendered_results):
    shutil.copytree(rendered_results / "runner", "results/runner")
    thumbnail = Path("results/runner/events/0001.jpg")
    thumbnail.symlink_to(thumbnail.rename("outside.jpg").absolute())
    vad("report")
    assert read_page_content()["events"][0]["thumbnail"] is None


def test_identity_file_that_names_pipe_does_not_block(vad):
    create_result("a", EVENT)
    for directory in ("outside", "results/report.files"):
        Path(directory).mkdir()
    os.mkfifo("outside/identity.json")
    record = {"id": "1", "folder": str(Path("outside").absolute())}
    Path("results/report.files/identity.json").write_text(json.dumps(record))
    vad("report")
    assert read_page_content()["storageId"] == "1"


def test_paths_and_extreme_values_in_review_csv_are_only_data(vad):
    create_result("a", EVENT)
    Path("review.csv").write_text(
        "clip,start_frame,end_frame,verdict,marked\n"
        "../outside,50,69,real,\na,50,69,false,0001-01-01T00:00+23:00\n"
    )
    assert "Matched 1 of 2" in vad("report", "--verdicts", "review.csv").stdout
    assert sorted(path.name for path in Path().iterdir()) == ["results", "review.csv"]


@pytest.mark.parametrize(("field", "value"), [("duration_s", None), ("clip", "../outside")])
def test_damaged_manifest_is_named_and_other_clips_continue(vad, field, value):
    for name in "ab":
        create_result(name, EVENT)
    path = Path("results/a/manifest.vad.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: value}))
    stderr = vad("report", status=1).stderr
    assert str(path) in stderr
    assert field in stderr
    assert [row["clip"] for row in read_csv_rows("results/report.csv")] == ["b"]

    Path("labels.csv").write_text("clip,start_frame,end_frame\nb,50,69\n")
    with pytest.raises(vadcli.IncompleteError, match=r"manifest\.vad\.json") as raised:
        vadcli.evaluate("labels.csv")
    assert raised.value.done.frame_auc == 1
