"""Events that stay open while their object remains in view."""

from datetime import datetime, timedelta

import pytest

import vadcli
from tests.helpers import read_csv_rows
from tests.report.helpers import (
    LEFT,
    RIGHT,
    annotate_event,
    create_result,
    get_verdicts,
    read_page_content,
    save_annotations,
)

START_TIME = datetime(2026, 3, 14, 23, 50).astimezone()
FILE_COUNT = 45


def create_recording():
    """Write 15 minutes in 20-second files. An object appears at second 5 and stays to the end."""
    other_objects = {40: [(RIGHT, 80, [2] * 40)], 42: [(RIGHT, 100, [0.75] * 10)]}
    for index in range(FILE_COUNT):
        create_result(
            f"gate/{index}",
            *other_objects.get(index, [] if index else [(LEFT, 50, [3] * 50)]),
            persistent=range(0 if index else 100, 200),
            camera="gate",
            start_time=(START_TIME + timedelta(seconds=20 * index)).isoformat(),
            duration_s=20.0,
            continued_file=f"{index - 1}.mp4" if index else "",
        )
    vadcli.recut()


@pytest.fixture
def recording(prepare_once):
    prepare_once(create_recording)


def test_persistent_event_is_open_only_at_end_of_recording(vad, recording):
    vad("report")
    event, other_event, near_miss = read_page_content()["events"]
    assert (event["isPersistent"], event["isOpen"]) == (True, True)
    assert event["end"] == pytest.approx(20 * FILE_COUNT, abs=0.2)
    assert (other_event["isEvent"], other_event["isPersistent"]) == (True, False)
    assert (near_miss["isEvent"], near_miss["score"]) == (False, 0.75)

    create_result(f"gate/{FILE_COUNT}", duration_s=20.0, continued_file=f"{FILE_COUNT - 1}.mp4")
    vad("report")
    event = read_page_content()["events"][0]
    assert (event["isPersistent"], event["isOpen"]) == (True, False)


def test_page_omits_files_that_only_continue_persistent_event(vad, recording):
    vad("report", "--since", START_TIME + timedelta(seconds=20 * (FILE_COUNT - 1)))
    content = read_page_content()
    (event,) = content["events"]
    assert (event["start"], event["isOpen"]) == (5, True)
    assert len(content["clips"]) == 31 + 1  # The event's first 10 minutes, and the selected file.
    assert len(content["sources"]) == 31 + 1  # The first 10 minutes, and the other event.


def test_persistent_event_is_not_grouped_with_repeats(vad):
    objects = (LEFT, 0, [4] * 10), (LEFT, 50, [3] * 20), (LEFT, 550, [2] * 20)
    create_result("hall", *objects, frame_count=600, persistent=range(70, 150))
    vad("report")
    rows = read_csv_rows("results/report.csv")
    assert [row["repeat_of"] for row in rows] == ["", "", rows[0]["id"]]
    assert [event["isPersistent"] for event in read_page_content()["events"]] == [
        False,
        True,
        False,
    ]


def test_page_shows_still_there_and_keeps_concurrent_event_selectable(vad, recording, open_page):
    vad("report")
    page = open_page()
    assert page.locator(".tag.open").all_text_contents() == ["still there", "", ""]
    assert "still there after 15 min" in page.inner_text("#caption-detail")
    timeline = page.locator(".timeline").first  # The latest day: seconds 600 to 900.
    timeline.click(position={"x": (810 - 600) / 300 * timeline.bounding_box()["width"], "y": 20})
    assert page.inner_text("#caption-file").startswith("File: gate/40")
    annotate_event(page, 0, "r")
    assert (get_verdicts(page), len(save_annotations(page))) == ("r-", 31)
    assert "Matched 31 of 31" in vad("report", "--verdicts", "review.csv").stdout

    create_result(f"gate/{FILE_COUNT}", duration_s=20.0, continued_file=f"{FILE_COUNT - 1}.mp4")
    vad("report")
    page.reload()
    assert "stayed 15 min" in page.locator(".event").first.inner_text()
