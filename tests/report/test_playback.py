"""In a browser: the page plays the correct video or displays an error, at any viewport size."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vadcli
from tests.helpers import (
    SAMPLE_MODEL_PATH,
    SAMPLES_DIRECTORY,
    get_sample_path,
    run_ffmpeg,
    store_result,
)
from tests.report.helpers import (
    PLAYER,
    click_event,
    copy_as_recording,
    download_file,
    get_verdicts,
    wait_for_playback,
    wait_for_text,
)


@pytest.fixture
def results(rendered_results):
    shutil.copytree(rendered_results, "results")
    return {result.clip: result for result in vadcli.load_results("results")}


def click_clip_event(page, clip):
    page.locator(".event:not(.near-miss)", has_text=clip).click()


def click_timeline(page, results, clip, seconds):
    """Click at `seconds` into `clip`, on a timeline that concatenates all `results`."""
    offset_s = sum(result.duration_s for name, result in results.items() if name < clip)
    fraction = (offset_s + seconds) / sum(result.duration_s for result in results.values())
    timeline = page.locator(".timeline")
    timeline.click(position={"x": fraction * timeline.bounding_box()["width"], "y": 20})


def assert_plays(page, export):
    assert wait_for_playback(page) < 1.5
    assert page.evaluate(f"{PLAYER}.duration") == pytest.approx(
        export.end_s - export.start_s, abs=0.25
    )


@pytest.mark.parametrize("from_disk", [True, False])
def test_events_and_timeline_positions_play_and_videos_download(
    results, open_page, report_url, from_disk
):
    page = open_page() if from_disk else open_page(report_url)
    click_clip_event(page, "runner")
    assert_plays(page, results["runner"].event_video_ranges[0])
    video = Path("results/runner/events/0001.mp4").read_bytes()
    assert download_file(page, "#save-video") == ("runner_0-00-04_too_fast.mp4", video)

    click_timeline(page, results, "lawn", 5)
    assert 4.5 < wait_for_playback(page) < 6.5
    page.locator(".near-miss").first.click()
    assert wait_for_playback(page) < 1.5
    assert "under the threshold" in page.inner_text("#caption-title")


def test_caption_and_buttons_follow_playhead(results, open_page):
    page, (event,) = open_page(), results["runner"].events
    click_timeline(page, results, "runner", event.start_s - 2)
    wait_for_playback(page)
    page.keyboard.press(" ")
    assert (page.inner_text("#caption-title").lower(), page.is_disabled("#real")) == (
        "no event",
        True,
    )
    page.keyboard.press("r")
    page.fill("#scrubber", str(round(event.start_s + 1)))
    wait_for_text(page, "#caption-title", event.reason)
    page.keyboard.press("f")
    assert page.get_attribute("#false", "aria-pressed") == "true"
    assert sorted(get_verdicts(page)) == [*"---f"]
    page.fill("#scrubber", str(round(event.end_s + 1)))
    wait_for_text(page, "#caption-title", "no event")
    assert page.is_disabled("#false")


def test_open_page_never_plays_renumbered_video(vad, prepare_once, open_page):
    def score_two_events():
        inputs = ("-i", get_sample_path("cyclist"), "-i", get_sample_path("runner"))
        run_ffmpeg(*inputs, "-filter_complex", "concat", "-preset", "ultrafast", "both.mp4")
        vadcli.score("both.mp4", SAMPLE_MODEL_PATH, overlay=False, clips=True)
        vad("report")

    prepare_once(score_two_events)
    (before,) = vadcli.load_results("results")
    events, exports = before.events, before.event_video_ranges
    page = open_page()
    (after,) = vadcli.recut(min_length=events[0].end_s - events[0].start_s + 0.3)
    assert [event.id for event in after.events] == [events[-1].id]  # It is now event 1.
    page.click(f"[data-id={events[0].id}] .event")
    assert_plays(page, exports[0])


@pytest.mark.parametrize("from_disk", [True, False])
def test_missing_or_replaced_video_is_reported(results, open_page, report_url, from_disk):
    for video in Path("results/report.files").glob("*.mp4"):
        video.unlink()
    shutil.copy("results/runner/events/0001.mp4", "results/lawn/overlay.mp4")
    page = open_page() if from_disk else open_page(report_url)
    wait_for_text(page, "#no-video", "is missing")
    click_timeline(page, results, "lawn", 5)
    wait_for_text(page, "#no-video", "has been replaced")
    assert page.evaluate(f"{PLAYER}.readyState") == 0


def test_outdated_video_shows_note(vad, rendered_results, open_page):
    copy_as_recording(rendered_results / "runner", "gate", "2026-03-14 21:30")
    vad("events", "--threshold", 1.3)  # Its source file does not exist.
    vad("report")
    click_event(page := open_page(), 0)
    assert wait_for_playback(page) < 1.5
    assert "outdated" in page.inner_text("#caption-note")


def test_site_timelines_filters_and_responsive_layout(vad, rendered_results, open_page):
    porch = "Porch_camera_at_the_very_back_of_the_old_house_by_the_shed_and_the_compost"
    copy_as_recording(rendered_results / "runner", "gate", "2026-03-13 23:50")
    copy_as_recording(rendered_results / "bag", "gate", "2026-03-14 00:30")
    name = copy_as_recording(rendered_results / "lawn", porch, "2026-03-14 00:10").clip
    vad("report")
    page = open_page()
    assert page.locator(".day h3").all_text_contents() == ["Sat 2026-03-14", "Fri 2026-03-13"]
    assert page.locator(".timeline").count() == 4
    assert "gate · 2026-03-13 23:50:1" in page.inner_text("#gaps")
    assert "no video" in page.locator(".day li").last.inner_text()
    page.locator(".timeline").first.click()
    assert "Not scored" in page.inner_text("#no-video")

    for selector, value, reason in (
        ("#camera", porch, "where nobody goes"),
        ("#day", "Fri 2026-03-13", "too fast"),
        ("#reason", "object left or person down", "object left or person down"),
        ("#clip", name, "where nobody goes"),
    ):
        page.select_option(selector, value)
        assert page.locator(".event:not(.near-miss) .name").all_text_contents() == [reason]
        assert page.text_content("#caption-title") == reason
        page.click("#reset")
    page.select_option("#camera", porch)
    assert f"{porch} · 2026-03-14 00:10:0" in page.inner_text("#caption-detail")
    assert page.locator(".timeline:visible").count() == 2

    is_truncated = "e => e.clientWidth && e.scrollWidth > e.clientWidth + 1"
    has_truncated_text = (
        f"[...document.querySelectorAll('main :is(span, p, #caption)')].some({is_truncated})"
    )
    for width, height, fraction in ((1280, 720, 0.45), (380, 800, 0.3), (844, 390, 0.99)):
        page.set_viewport_size({"width": width, "height": height})
        page.evaluate("scrollTo(0, 0)")
        player_box, transport_box = (
            page.locator(selector).bounding_box() for selector in ("#player", "#transport")
        )
        assert player_box["height"] >= fraction * height
        is_below = transport_box["y"] >= player_box["y"] + player_box["height"]
        assert is_below or transport_box["x"] >= player_box["x"] + player_box["width"]
        assert page.locator("#real").bounding_box()["y"] < height - 30
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert not page.evaluate(has_truncated_text)
    assert not page.evaluate(f"{PLAYER}.controls")

    page.select_option("#filter", "Marked real")
    assert (
        page.inner_text("#empty")
        == page.inner_text("#no-video")
        == "No event matches these filters."
    )
    assert page.is_disabled("#real")


def test_metrics_reference_image_and_zone_editor(vad, results, open_page):
    vad("report", "--gt", SAMPLES_DIRECTORY / "labels")
    page = open_page()
    assert "Frame AUC 0." in page.inner_text("#metrics")
    click_clip_event(page, "runner")
    assert not page.is_visible("#reference-image")
    click_clip_event(page, "bag")
    page.wait_for_function("document.getElementById('reference-image').naturalWidth > 0")
    assert page.is_visible("#reference-image")
    event_pixels, reference_pixels = (
        np.asarray(Image.open(f"results/{page.get_attribute(view, 'src')}"), int)[158:164, 195:203]
        for view in ("#event-image", "#reference-image")
    )
    assert np.abs(event_pixels - reference_pixels).mean() > 30  # Only one shows the bag.

    page.click("#zones summary")
    page.locator("#zone-editor").scroll_into_view_if_needed()
    x, y, width, height = page.locator("#zone-editor").bounding_box().values()
    page.mouse.move(x + 0.75 * width, y + 0.9 * height)
    page.mouse.down()
    page.mouse.move(x + 0.5 * width, y + 0.6 * height)
    page.mouse.up()
    option, zone = page.inner_text("#zone-ignore").split()
    assert list(map(int, zone.split(","))) == pytest.approx([240, 192, 120, 96], abs=2)
    assert "bag: no events" in vad("events", "results/bag", option, zone).stdout


def test_any_codec_and_file_name_plays_without_overlay(vad, prepare_once, open_page):
    name = "<img src=x onerror=alert(1)> #1 100%"

    def score_wmv_file():
        run_ffmpeg("-i", get_sample_path("runner"), "-c:v", "wmv2", "-q:v", 2, "source.wmv")
        Path("source.wmv").rename(f"{name}.wmv")
        vad("score", f"{name}.wmv", "--model", SAMPLE_MODEL_PATH, "--no-overlay")
        vad("report")

    prepare_once(score_wmv_file)
    click_event(page := open_page(), 0)
    assert wait_for_playback(page) < 1.5
    assert page.inner_text("#caption-file") == f"File: {name}"


def test_many_events_without_source_video(vad, prepare_once, open_page):
    def create_many_events():
        store_result("results", "/gone.mp4", ([0] * 25 + [1.1] * 5 + [0] * 25 + [2] * 5) * 100)
        assert "have no videos of their own" in vad("report").stderr

    prepare_once(create_many_events)
    page = open_page()
    assert "199 repeats" in page.inner_text(".toggle")
    assert "source file was missing" in page.inner_text("#no-video")
    page.select_option("#filter", "Uncertain")
    page.click(".toggle")
    assert page.locator(".event").count() == 100


def test_partially_scored_file_plays_requested_time(vad, prepare_once, open_page):
    def score_time_range():
        vad(
            "score",
            get_sample_path("runner"),
            "--model",
            SAMPLE_MODEL_PATH,
            "--since",
            3,
            "--until",
            12,
        )
        vad("report")

    prepare_once(score_time_range)
    page, results = open_page(), {"runner": vadcli.load_results("results")[0]}
    click_timeline(page, results, "runner", 10.5)
    assert 10 < wait_for_playback(page) < 12
    click_timeline(page, results, "runner", 1)
    assert "Not scored" in page.inner_text("#no-video")
