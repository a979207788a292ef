import random
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest

from vadcli.video.clips import Clip
from vadcli.video.path_layouts import parse_path_timestamp
from vadcli.video.recordings import get_camera_name, get_series

pytestmark = pytest.mark.usefixtures("berlin_time_zone")


@pytest.mark.parametrize(
    ("path", "camera"),
    [
        ("nvr/ch1_20260314213000", "nvr/ch1"),
        ("nvr/Porch-2026-03-14-21-30-00", "nvr/Porch"),
        ("recordings/2026-03-14/20/yard/30.00", "yard"),
        ("gate/2026-03-14/21-30-00", "gate"),
        ("gate/2026/03/14/213000", "gate"),
        ("gate/2026-03-14/2026-03-14_21-30-00", "gate"),
        ("gate/2026-03-14T20:30:00Z", "gate"),
        ("gate/1773520200", "gate"),
        ("gate/1773520200123", "gate"),
        ("nvr/CH01_20260314213000_213500", "nvr/CH01"),
        ("gate/2026-03-14/RecM02_DST20260314_213000_213132_2B14808_32F1DF", "gate/RecM02"),
        ("gate/2026-03-14/001/dav/21/21.30.00-21.59.59[M][0@0][0]", "gate/001"),
        ("exports/Front Door - 3-14-2026, 9.30.00pm", "exports/Front Door"),
        ("gate/14.03.2026 21.30.00", "gate"),
        ("gate/2026-03-14T20:30:00.000Z", "gate"),
        ("gate/2026-03-14T15:30:00-05:00", "gate"),
        ("gate/2026-03-14_09-30-00_PM", "gate"),
        ("gate/2026-03-14/21/20260314_213000", "gate"),
        ("nvr/01/2026-03-14/21-30-00", "nvr/01"),
        ("nvr/192.168.1.64/20260314213000", "192.168.1.64"),
        ("recordings/2026-03-14/20/01/30.00", "recordings/01"),
        ("2026/recordings/2026-03-14/20/02/30.00", "recordings/02"),
        ("gate/2026-03-14/21/30.00", "gate"),
        ("Porch/2026-03-14/2026-03-14 - 21.30.00+0100", "Porch"),
        ("2026/03/14/Porch (ab12)/Porch (ab12) - 2026-03-14 - 15.30.00-0500", "Porch (ab12)"),
        ("gate/2026-03-14T17-00-00-0330", "gate"),
        ("gate/2026-03-14/15-30-00-0500", "gate"),
        ("gate/2026-03-15T02_00_00+05_30", "gate"),
        ("gate/2026-03-14_15-30-00-123456-0500", "gate"),
        ("gate/2026-03-14_21-30-00-123456", "gate"),
        ("gate/2026-03-14_21-30-00-0001", "gate"),
        ("gate/3-14-2026, 3.30.00pm GMT-5", "gate"),
        ("gate/2026-03-14_21h30m00s", "gate"),
        ("gate/2026-03-14_21-30", "gate"),
        ("gate/2026-03-14/21-30", "gate"),
        ("gate/2026-03-14/213000_213500", "gate"),
        ("nvr/2026-03-14/cam01-21-30-00", "nvr/cam01"),
        ("nvr/gate-2026-03-14/21-30-00", "nvr/gate"),
        ("nvr/2026-03-14/21.30.00-21.59.59[M][0@0][0]", "nvr"),
        ("Porch/20260314PM/Porch-20260314-213000-1773520200123-1", "Porch"),
        ("Cam1/20260314PM/Cam120260314-213000-1773520200", "Cam1"),
        ("Porch/20260314PM/Porch_2026-03-14_21-30-00", "Porch"),
        ("motion/01-2-20260314213000", "motion/01"),
        ("motion/02-117-20260314213000", "motion/02"),
        ("motion/117-20260314213000", "motion"),
        ("nvr/ch1_20260314213000_1", "nvr/ch1"),
        ("nvr/ch1_20260314213000_20260314213500_2", "nvr/ch1"),
        ("nvr/Cam1.20260314_203000Z_1", "nvr/Cam1"),
        ("gate/2026-03-14/21.30.00-21.59.59[M][0@0][0]_2", "gate"),
        ("nvr/20260314213000_02", "nvr/02"),
        ("nvr/20260314213000_cam_2", "nvr/cam_2"),
        ("events/1/26/03/14/21/30/00/100-video.h264", "events/1"),
    ],
)
def test_recorder_paths_give_timestamp_and_camera_name(path, camera):
    parsed = parse_path_timestamp(f"/{path}")
    assert parsed.timestamp.astimezone().isoformat() == "2026-03-14T21:30:00+01:00"
    assert get_camera_name(parsed.series) == camera


@pytest.mark.parametrize(
    "path",
    [
        "03-04-2026_21-30-00",
        "Test001",
        "2026-03-14/0001",
        "2026-13-14-21-30-00",
        "21-30-00",
        "events/1/2026-03-14/100/100-video",
        "2026-03-14-21-30-00/clip",
        "1920x1080_123456",
        "events/1/2026-03-14/104512/104512-video",
        "events/1/2026-03-14/101530/101530-video.h264",
        "events/1/2026-03-14/101530/incomplete.h264",
        "2026-03-14/101530/101530",
        "2026-03-14/clip_000123",
        "20260314_0001",
        "2026-03-14/2026-03-14",
        "2026-03-14/2026-03-14 take 21.30.00",
        "2026-03-14/03-04-2026_21-30-00",
        "2026-03-14/14-03-26_21-30-00",
        "2026-03-14/01-21-30-00",
        "2026-03-14/21/10-30",
        "2026-03-14/192.10.10.15_21-30-00",
        "2026-03-14_01_21-30-00",
        "2026-03-14_09.30.00-10.00",
        "2026-03-14_21-30-00_AM",
        "2026-02-30/21/yard/30.00",
        "a1773520200f",
    ],
)
def test_ambiguous_path_has_no_timestamp(path):
    assert parse_path_timestamp(f"/{path}") is None


@pytest.mark.parametrize("event_id", [7, 100, 101530])
@pytest.mark.parametrize("name", ["{}-video.mp4", "{}-video.h264.mp4", "incomplete.h264.mp4"])
def test_zoneminder_events_belong_to_their_monitor(event_id, name):
    path = Path(f"/events/1/2026-03-14/{event_id}", name.format(event_id))
    series, parsed = get_series(Clip(path))
    assert (get_camera_name(series), parsed) == ("events/1", None)


@pytest.mark.parametrize(
    ("template", "zone"),
    [
        ("%Y-%m-%d/%H/{camera}/%M.%S", "utc"),
        ("{camera}/%Y-%m-%d/%Y-%m-%d - %H.%M.%S%z", "offset"),
        ("{camera}/%Y-%m-%dT%H:%M:%S%:z", "offset"),
        ("{camera}/%Y-%m-%d/%H-%M-%S%z", "offset"),
        ("{camera}/%Y-%m-%d/%H-%M-%S", "local"),
        ("{camera}/%Y/%m/%d/%H%M%S", "local"),
        ("{camera}/%Y-%m-%d/001/dav/%H/%H.%M.%S-%H.59.59[M][0@0][0]", "local"),
        ("{camera}/%Y-%m-%d/RecM02_DST%Y%m%d_%H%M%S_%H5959_2B14808_{counter:X}", "local"),
        ("{camera}/%Y%m%d%p/{camera}-%Y%m%d-%H%M%S-{unix_ms}-1", "local"),
        ("{camera}/01-{counter}-%Y%m%d%H%M%S", "local"),
        ("{camera}_%Y%m%d%H%M%S_{part}", "local"),
        ("{camera}-%Y-%m-%d-%H-%M-%S", "local"),
        ("{camera}/{unix_ms}", "utc"),
    ],
)
def test_random_paths_round_trip_to_their_time_and_one_series_per_camera(template, zone):
    generator, series_by_camera = random.Random(0), {}
    for _ in range(300):
        camera = generator.choice(["01", "02", "yard", "ch1", "Front Door"])
        unix_time = generator.randrange(1_500_000_000, 1_999_999_999)
        offset_h = generator.choice([-10, -5, -3.5, 0, 1, 5.75, 13]) if zone == "offset" else 0
        expected = datetime.fromtimestamp(unix_time, timezone(timedelta(hours=offset_h)))
        path = "/nvr/" + expected.strftime(template).format(
            camera=camera,
            counter=generator.randrange(10 ** generator.randrange(1, 7)),
            part=generator.randrange(1, 4),
            unix_ms=unix_time * 1000,
        )
        parsed = parse_path_timestamp(path)
        assert parsed, path
        assert (parsed.timestamp.tzinfo is None) == (zone == "local"), path
        assert parsed.timestamp.replace(tzinfo=parsed.timestamp.tzinfo or UTC) == expected, path
        assert series_by_camera.setdefault(camera, parsed.series) == parsed.series, path
    assert len(set(series_by_camera.values())) == len(series_by_camera)
