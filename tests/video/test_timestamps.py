import os
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from benchmarks.common import write_video
from tests.helpers import get_sample_path, run_ffmpeg, split_sample, write_sample_stills
from vadcli.errors import UsageError
from vadcli.video.clips import find_clips
from vadcli.video.recordings import plan_recordings
from vadcli.video.selection import TimeRange

pytestmark = pytest.mark.usefixtures("berlin_time_zone")


def find_recordings(path=".", **options):
    return plan_recordings(find_clips([path])[0], 10, **options).recordings


def format_start_times(recording):
    return [f"{file.start_time:%H:%M%z}" for file in recording]


def write_blank_video(name, duration_minutes):
    write_video(Path(f"{name}.mp4"), np.zeros((duration_minutes, 32, 32)), 1 / 60)


def test_repeated_dst_hour_is_one_recording():
    for time in ("01-45", "02-10", "02-35", "02-00", "02-25", "02-50", "03-15"):
        write_blank_video(f"2026-10-25_{time}-00", 25)
    (recording,) = find_recordings()
    assert format_start_times(recording) == [
        *("01:45+0200", "02:10+0200", "02:35+0200"),
        *("02:00+0100", "02:25+0100", "02:50+0100", "03:15+0100"),
    ]


def test_skipped_dst_hour_is_not_a_gap():
    for time in ("01-30", "03-00", "04-00"):
        write_blank_video(f"2026-03-29_{time}-00", 30)
    assert list(map(format_start_times, find_recordings())) == [
        ["01:30+0100", "03:00+0200"],
        ["04:00+0200"],
    ]
    assert [len(files) for files in find_recordings(utc=True)] == [1, 1, 1]
    assert format_start_times(find_recordings(utc=True)[0]) == ["03:30+0200"]


def test_start_time_comes_from_path_or_metadata_but_not_mtime():
    metadata_options = ("-metadata", "creation_time=2026-03-14T20:30:00Z")
    run_ffmpeg("-i", get_sample_path("runner"), "-c", "copy", *metadata_options, "stated.mp4")
    run_ffmpeg(
        "-i", get_sample_path("runner"), "-c", "copy", *metadata_options, "2026-03-15_08-00-00.mp4"
    )
    run_ffmpeg("-i", get_sample_path("runner"), "-c", "copy", "plain.mp4")
    os.utime("plain.mp4", (1773520200, 1773520200))
    start_times = [file.start_time and file.start_time.isoformat() for (file,) in find_recordings()]
    assert start_times == ["2026-03-15T08:00:00+01:00", None, "2026-03-14T21:30:00+01:00"]


def test_files_without_timestamps_are_joined_by_visual_continuity():
    split_sample("runner", [f"cut/part{index}.mp4" for index in (8, 9, 10, 11)], 4)
    assert [len(files) for files in find_recordings("cut")] == [4]
    Path("cut/part9.mp4").unlink()
    assert [len(files) for files in find_recordings("cut")] == [1, 2]
    with pytest.raises(UsageError, match="each begin one"):
        find_recordings("cut", start_time=datetime.now().astimezone())


@pytest.mark.parametrize("camera", ["ped2", "ped1", "falls", "avenue"])
def test_numbered_dataset_clips_are_separate_recordings(data_directory, camera):
    assert {len(files) for files in find_recordings(data_directory / camera / "test")} == {1}


def test_time_range_accepts_clock_times_durations_and_offsets():
    start = datetime(2026, 3, 14, 21, 30).astimezone()
    assert TimeRange.parse("2026-03-14 21:31", "2026-03-14T20:33Z").intersect_file(start, 600) == (
        60,
        180,
    )
    assert TimeRange.parse("0:01:30", "100").intersect_file(None, 600) == (90, 100)
    assert TimeRange.parse("1:30", None).intersect_file(None, 600) == (90, 600)
    assert TimeRange.parse("12h", None).intersect_file(start, 600) is None
    recent = datetime.now().astimezone() - timedelta(hours=12, minutes=1)
    assert TimeRange.parse("12h", None).intersect_file(recent, 600) == pytest.approx(
        (60, 600), abs=5
    )
    for since, until in (("soon", None), ("12 parsecs", None), ("20", "10")):
        with pytest.raises(UsageError, match="--since"):
            TimeRange.parse(since, until)


def test_recorder_snapshots_are_not_a_clip():
    for directory in ("nvr/2026-03-14/001/jpg/21/30", "nvr/frames"):
        write_sample_stills(directory, "t", 3)
    assert len(find_clips(["nvr"])[0]) == 2
    write_blank_video("nvr/2026-03-14/001/dav/21/21.30.00-21.59.59", 2)
    assert [clip.path.stem for clip in find_clips(["nvr"])[0]] == ["21.30.00-21.59.59", "frames"]
