"""The entries, selection options, coverage gaps and review.csv handling of `vad report`."""

import json
import os
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import vadcli
from tests.helpers import ROOT, SAMPLE_MODEL_PATH, get_sample_path, read_csv_rows, split_sample
from tests.report.helpers import LEFT, RIGHT, create_result, read_page_content
from vadcli.video.frame import Gap

EVENT = (LEFT, 50, [2] * 20)
HEADER = "clip,start_frame,end_frame,verdict"


def parse_march_time(text):
    return datetime.fromisoformat(f"2026-03-{text}").astimezone()


def create_timed_result(camera, start, *objects, **overrides):
    """Write a 20-second result of `camera` that begins at `start`."""
    fields = {"camera": camera, "start_time": start.isoformat(), "duration_s": 20.0}
    create_result(f"{camera}/{start:%d-%H%M%S%z}", *objects, **fields | overrides)


def read_event_columns(*columns):
    rows = [row for row in read_csv_rows("results/report.csv") if row["is_event"] == "1"]
    return [" ".join(row[column] for column in columns) for row in rows]


def read_gaps():
    def format_time(timestamp):
        return timestamp and f"{datetime.fromtimestamp(timestamp):%d %H:%M:%S}"

    return [
        (gap["camera"], format_time(gap["start"]), format_time(gap["end"]), gap["cause"])
        for gap in read_page_content()["gaps"]
    ]


def test_table_matches_page_entries_and_groups_repeats(vad):
    create_timed_result("gate", parse_march_time("14 02:00"), (LEFT, 50, [1.5] * 20))
    create_timed_result(
        "gate", parse_march_time("14 02:20"), (LEFT, 50, [3] * 20), (RIGHT, 120, [1.25] * 20)
    )
    create_timed_result("gate", parse_march_time("14 05:00"), (LEFT, 50, [1.75] * 20))
    create_timed_result("=yard", parse_march_time("14 02:10"), EVENT)
    vad("report")
    rows = read_csv_rows("results/report.csv")
    assert [row["id"] for row in rows] == [event["id"] for event in read_page_content()["events"]]
    assert read_event_columns("camera", "peak_score") == [
        "gate 3.0000",
        "'=yard 2.0000",
        "gate 1.7500",
        "gate 1.5000",
        "gate 1.2500",
    ]
    assert [row["repeat_of"] for row in rows] == ["", "", "", rows[0]["id"], ""]
    assert datetime.fromisoformat(rows[0]["start_time"]) == parse_march_time("14 02:20:05")


def test_event_across_files_is_one_row_even_if_it_starts_before_since(vad):
    split_sample("runner", [f"gate/2026-03-14-02-00-{second:02d}.mp4" for second in (0, 6)], 6)
    Path("gate/2026-03-14-02-10-00.mp4").write_text("no video")
    Path("gate/2026-03-14-02-20-00.mp4").write_bytes(get_sample_path("runner").read_bytes()[:50])
    vad("score", "gate", "--model", SAMPLE_MODEL_PATH, "--no-overlay", status=1)
    (first,), (second,) = (result.events for result in vadcli.load_results("results"))
    Path("results/review.csv").write_text(
        f"{HEADER}\n2026-03-14-02-00-06,0,{second.end_frame},real"
    )
    for options in (("--since", parse_march_time("14 02:00:07")), ()):
        vad("report", *options)
        assert read_event_columns("id", "start_s", "duration_s", "verdict") == [
            f"{first.id} {first.start_s:.4f} {6 + second.end_s - first.start_s:.4f} real"
        ]
    (event,) = (event for event in read_page_content()["events"] if event["isEvent"])
    assert event["video"]
    assert event["videoEnd"] > 6 + second.end_s
    unreadable_gaps = [
        (start, cause[:23]) for _, start, _, cause in read_gaps() if cause != "no video"
    ]
    assert unreadable_gaps == [(f"14 02:{m}:00", f"2026-03-14-02-{m}-00.mp4") for m in (10, 20)]


def test_report_without_events_lists_ten_highest_scores(vad):
    for index in range(6):
        low, high = 0.25 + index / 16, 0.625 + index / 16
        create_result(
            f"night{index}", (LEFT, 20, [low] * 10), (RIGHT, 150, [high - 0.125, high] * 5)
        )
    vad("report")
    rows = read_csv_rows("results/report.csv")
    assert [float(row["peak_score"]) for row in rows] == [n / 16 for n in range(15, 5, -1)]
    assert {row["is_event"] for row in rows} == {"0"}


def test_near_miss_video_is_rendered_and_unused_media_is_deleted(vad):
    vad("score", get_sample_path("quiet"), "--model", SAMPLE_MODEL_PATH, "--no-overlay")
    vad("report")
    before = {Path("results", row["video"]) for row in read_csv_rows("results/report.csv")}
    Path("results/report.files/mine.mp4").write_text("mine")
    vad("report", "--until", 5)
    after = {Path("results", row["video"]) for row in read_csv_rows("results/report.csv")}
    assert after < before
    assert {path for path in before if path.is_file()} == after
    assert Path("results/report.files/mine.mp4").exists()


def test_since_until_and_exclude(vad):
    for camera in ("gate", "yard"):
        for start in ("13 23:00", "14 03:00"):
            create_timed_result(camera, parse_march_time(start), EVENT, (RIGHT, 150, [1.5] * 20))
    create_result("undated", EVENT)

    assert "without a clock time: 1 clip" in vad("report", "--since", "2026-03-14").stderr
    assert {start[:13] for start in read_event_columns("start_time")} == {"2026-03-14T03"}
    vadcli.write_report(until=parse_march_time("13 23:00:10"), exclude=["yard"])
    assert read_event_columns("camera", "start_s") == ["gate 5.0000"]
    assert {timeline["camera"] for timeline in read_page_content()["timelines"]} == {"gate"}
    vad("report", "--since", "0:00:10", "--exclude", "13-*.mp4", "--exclude", "videos/gate")
    assert read_event_columns("camera", "start_s") == ["yard 15.0000"]
    assert "no result matches" in vad("report", "--until", "2020-01-01", status=1).stderr
    assert "takes a clock time" in vad("report", "--since", "lately", status=2).stderr


def test_unscored_intervals_are_listed_as_gaps(vad):
    create_timed_result("gate", parse_march_time("14 02:00"), gaps=(Gap(3, 8, "damage"),))
    create_timed_result("gate", parse_march_time("14 03:00"))
    create_timed_result("yard", parse_march_time("14 02:00"))
    create_timed_result("shed", parse_march_time("13 12:00"))
    vad("report", "--since", "2026-03-14 02:00")
    assert read_gaps() == [
        ("gate", "14 02:00:03", "14 02:00:08", "damage"),
        ("gate", "14 02:00:20", "14 03:00:00", "no video"),
        ("shed", "14 02:00:00", "14 03:00:20", "no video"),
        ("yard", "14 02:00:20", "14 03:00:20", "no video"),
    ]


def test_relative_since_extends_timeline_to_now(vad):
    create_timed_result("gate", datetime.now().astimezone() - timedelta(hours=5))
    vad("report", "--since", "6h")
    hours = [(gap["end"] - gap["start"]) / 3600 for gap in read_page_content()["gaps"]]
    assert hours == pytest.approx([1, 5], abs=0.05)


def test_daylight_saving_transition(vad, berlin_time_zone):
    for start in ("28 23:00", "30 01:00"):
        create_timed_result("gate", parse_march_time(start))
    vad("report")
    page = read_page_content()
    hours = {row["day"]: (row["end"] - row["start"]) // 3600 for row in page["timelines"]}
    assert hours == {"2026-03-30": 1, "2026-03-29": 23, "2026-03-28": 1}
    assert page["utcOffsets"][1:] == [[parse_march_time("29 03:00").timestamp(), 7200]]


def test_spreadsheet_verdicts_are_merged_and_extra_columns_kept(vad):
    for name in "abc":
        create_result(name, EVENT)
    Path("results/review.csv").write_text(f"{HEADER}\na,50,69,real\nb,50,69,real\n")
    os.utime("results/review.csv", (0, 1000))
    lines = [
        "Clip;Start_s;End_s;Verdict;Note",
        "b;5,0;6,9;FALSE;=cat",
        "a;5;6,9;;",
        "c;15;16;real;",
    ]
    Path("excel.csv").write_text("\r\n".join(lines), "utf-8-sig")
    for _ in range(2):
        output = vad("report", "--verdicts", "excel.csv")
        assert "Matched 2 of 3 marks" in output.stdout
        assert "1 mark matched no current event" in output.stderr
        assert read_event_columns("clip", "verdict") == ["a real", "b false", "c "]
        assert [row["note"] for row in read_csv_rows("results/review.csv")] == ["", "'=cat", ""]
    assert vad("report", "--exclude", "a.mp4").stdout == output.stdout


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (f"{HEADER}\na,50,69,maybe", "line 2: the verdict must be"),
        (f"{HEADER}\na,69,50,real", "ends before it starts"),
        ("clip,start_frame,end_frame\na,50,69", "needs the columns"),
    ],
)
def test_invalid_verdict_file_changes_nothing(vad, text, expected_error):
    create_result("a", EVENT)
    Path("results/review.csv").write_text(original_text := f"{HEADER}\na,50,69,real\n")
    Path("new.csv").write_text(text)
    (line,) = vad("report", "--verdicts", "new.csv", status=1).stderr.splitlines()
    assert expected_error in line
    assert Path("results/review.csv").read_text() == original_text


def test_annotation_does_not_match_replaced_video(vad):
    create_result("a", EVENT, is_source_replaced=True)
    rows = "a,50,69,false,id-0123456789abcdef\na,52,69,false,"
    Path("results/review.csv").write_text(f"{HEADER},footage\n{rows}\n")
    assert "2 marks matched no current event" in vad("report").stdout


def test_format_1_results_and_annotations(vad):
    shutil.copytree(ROOT / "tests/project/format1/results", "results")
    Path("results/review.csv").write_text(
        'clip,start_frame,end_frame,start_s,end_s,verdict\n"clip.mp4",18,44,1.8,4.4,false\n'
    )
    vad("report")
    assert read_event_columns("camera", "start_time", "reason", "verdict") == [
        "footage  too fast false"
    ]
    assert Path("results", *read_event_columns("video")).is_file()


def test_foreign_report_csv_is_not_replaced(vad):
    create_result("a", EVENT)
    Path("results/report.csv").write_text("mine")
    assert "not written by vad" in vad("report", status=1).stderr
    assert Path("results/report.csv").read_text() == "mine"


def test_page_reports_gap_when_all_cameras_have_stopped(vad, open_page):
    create_timed_result("gate", parse_march_time("14 03:00"), EVENT)
    assert "the video ends at 2026-03-14 03:00:20" in vad("report", "--since", "12h").stderr
    page = open_page()
    assert page.inner_text("#gap-total") == "Not scored: 12 h · 1 gap · gate"
    assert page.locator(".event").count() == 0


def test_site_report_lists_unreadable_file_of_directory_camera(vad):
    Path("yard").mkdir()
    Path("yard/2026-03-14_21-30-00.mp4").write_text("damaged")
    shutil.copy(get_sample_path("quiet"), "yard/2026-03-14_21-29-00.mp4")
    vad("score", "yard", "--model", SAMPLE_MODEL_PATH, "--out", "results/live/yard", "--no-overlay")
    vad("report", "--since", "2026-03-14")
    assert "2026-03-14_21-30-00.mp4 was not finished" in [cause for *_, cause in read_gaps()]


def test_video_from_other_weeks_creates_no_gap(vad):
    create_timed_result("gate", parse_march_time("02 10:00"))
    create_timed_result("yard", parse_march_time("14 02:00"))
    create_timed_result("shed", parse_march_time("14 03:00"))
    vad("report")
    assert read_gaps() == [
        ("shed", "14 02:00:00", "14 03:00:00", "no video"),
        ("yard", "14 02:00:20", "14 03:00:20", "no video"),
    ]
    rows = [(row["camera"], row["end"] - row["start"]) for row in read_page_content()["timelines"]]
    assert rows == [("shed", 3620), ("yard", 3620), ("gate", 20)]


def test_frames_without_score_are_gaps_and_excluded_from_metrics(vad):
    unscored = {*range(10), *range(100, 150), *range(170, 200)}
    start_time, gaps = parse_march_time("14 02:00"), (Gap(10, 12, "damage"),)
    create_timed_result("gate", start_time, EVENT, unscored=unscored, gaps=gaps)
    vad("report")
    assert read_gaps() == [
        ("gate", "14 02:00:00", "14 02:00:01", "frames could not be scored"),
        ("gate", "14 02:00:10", "14 02:00:12", "damage"),
        ("gate", "14 02:00:12", "14 02:00:15", "frames could not be scored"),
        ("gate", "14 02:00:16", "14 02:00:20", "frames could not be scored"),
    ]

    (result,) = vadcli.load_results("results")
    rows = "".join(f"{result.clip},{times}\n" for times in ("5,6.9", "11,13", "18,19.9"))
    Path("labels.csv").write_text(f"clip,start_s,end_s\n{rows}")
    output = vad("eval", "--gt", "labels.csv", "--json")
    assert "left out, not scored: 90 frames" in output.stderr
    metrics = json.loads(output.stdout)
    assert metrics["unscored_frames"] == {result.clip: 90}
    assert (metrics["frames"], metrics["hit_rate"], metrics["frame_auc"]) == (110, 1, 1)
    assert metrics["normal_s"] == pytest.approx(9)
