"""In a browser: a verdict applies to the displayed event, and is never lost or reassigned."""

import shutil
from pathlib import Path

import pytest

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, get_sample_path, read_csv_rows
from tests.report.helpers import (
    LEFT,
    RIGHT,
    annotate_event,
    click_event,
    copy_as_recording,
    create_result,
    get_verdicts,
    load_annotations,
    save_annotations,
    wait_for_text,
)
from vadcli.results.recordings import merge_event_segments


@pytest.fixture
def four_events(vad, prepare_once):
    def create_four_events():
        for name, score in zip("abcd", (4, 3, 2, 1.5), strict=True):
            create_result(name, (LEFT, 50, [score] * 20))

    prepare_once(create_four_events)
    vad("report")  # Not shared: a copied report gets a new storage ID when it is rewritten.


def test_verdicts_persist_after_threshold_change_and_directory_move(
    vad, rendered_results, open_page
):
    for name in ("bag", "cyclist", "lawn", "runner"):
        copy_as_recording(rendered_results / name, name, "2026-03-14 21:30")
    vad("report")
    page = open_page()
    for rank, key in enumerate("rffr"):
        annotate_event(page, rank, key)
    rows = save_annotations(page)
    assert page.get_by_text("--verdicts review.csv").first.is_visible()
    assert vadcli.evaluate("review.csv").false_events == 2

    vad("events", "--threshold", 0.8)
    vad("report")
    page.reload()
    assert (get_verdicts(page).strip("-"), page.is_visible("#unmatched")) == ("rffr", False)
    assert [row["end_frame"] for row in save_annotations(page, "lower.csv")] != [
        r["end_frame"] for r in rows
    ]
    Path("results").rename("moved here")
    assert "4 of 4 marks" in vad("report", "moved here", "--verdicts", "review.csv").stdout
    assert get_verdicts(open_page("moved here/report.html")).strip("-") == "rffr"


def test_verdicts_persist_after_video_directory_rename(vad, prepare_once, open_page):
    def score_before_and_after_rename():
        Path("monday").mkdir()
        shutil.copy(get_sample_path("runner"), "monday")
        vad("score", "monday", "--model", SAMPLE_MODEL_PATH, "--no-overlay")
        vad("report")
        shutil.copytree("results", "results before")
        Path("monday").rename("tuesday")
        vad("score", "tuesday", "--model", SAMPLE_MODEL_PATH, "--no-overlay")
        vad("report")
        Path("results").rename("results after")

    prepare_once(score_before_and_after_rename)
    Path("results before").rename("results")
    annotate_event(page := open_page(), 0, "f")
    shutil.rmtree("results")
    Path("results after").rename("results")
    page.reload()
    assert get_verdicts(page) == "f"


def test_page_and_cli_match_annotations_identically(vad, open_page):
    create_result("pair", (LEFT, 40, [9] * 60), (RIGHT, 50, [8] * 30))
    create_result("merges", (LEFT, 20, [7] * 10 + [0.9] * 40 + [6] * 10))
    create_result("splits", (LEFT, 20, [5] * 10 + [1.1] * 40 + [4] * 10))
    vad("report")
    page = open_page()
    page.click(".toggle")
    for rank, key in {1: "f", 2: "f", 3: "r", 4: "f"}.items():
        annotate_event(page, rank, key)
    save_annotations(page)

    def recut_and_compare(*options):
        vad("events", *options)
        vad("report")
        page.reload()
        page.evaluate("document.querySelectorAll('.toggle').forEach(button => button.click())")
        page_verdicts, unmatched_count = get_verdicts(page), page.locator("#unmatched li").count()
        output = vad("report", "--verdicts", "review.csv")
        event_rows = [row for row in read_csv_rows("results/report.csv") if row["is_event"] == "1"]
        assert "".join(row["verdict"][:1] or "-" for row in event_rows) == page_verdicts
        assert (f"{unmatched_count} mark matched no current event" in output.stdout) == bool(
            unmatched_count
        )
        assert len(read_csv_rows("results/review.csv")) == 4
        Path("results/review.csv").unlink()  # The page must use only its stored annotations.
        return page_verdicts, unmatched_count

    assert recut_and_compare("--threshold", 0.8) == (
        "-frf",
        0,
    )  # A merged event with a real part is real.
    assert recut_and_compare("--threshold", 1.2) == ("-ffrff", 0)
    # The concurrent event must not inherit the verdict.
    assert recut_and_compare("--threshold", 1, "--ignore", "200,0,160,240") == ("-frf", 1)
    assert "1 mark matched no current event" in page.inner_text("#unmatched")
    assert len(save_annotations(page, "with unmatched.csv")) == 4
    assert recut_and_compare("--ignore", "none") == ("-ffrf", 0)


def test_annotations_are_shared_between_tabs_but_not_directories(vad, four_events, open_page):
    first_tab, second_tab = open_page(), open_page()
    annotate_event(second_tab, 1, "f")
    first_tab.bring_to_front()
    annotate_event(first_tab, 0, "r")
    for page in (second_tab, first_tab):
        wait_for_text(page, "#reviewed", "2 of 4 reviewed")
    assert first_tab.is_visible("#unsaved")
    assert [row["verdict"] for row in save_annotations(first_tab)] == ["real", "false"]
    assert not first_tab.is_visible("#unsaved")

    shutil.copytree("results", "copy")
    vad("report", "copy")
    copy = open_page("copy/report.html")
    assert (get_verdicts(copy), copy.is_visible("#unmatched")) == ("----", False)
    assert load_annotations(copy, "review.csv") == "Matched 2 of 2 marks in review.csv."
    copy.reload()
    assert get_verdicts(copy) == "rf--"


def test_latest_annotation_wins_across_browser_and_file(vad, four_events, open_page):
    page = open_page()
    for rank in range(3):
        annotate_event(page, rank, "f")
    save_annotations(page, "old.csv")
    annotate_event(page, 0, "r")
    annotate_event(page, 1, "u")
    load_annotations(page, "old.csv")
    assert get_verdicts(page) == "r-f-"
    vad("report", "--verdicts", "old.csv")
    page.reload()
    assert get_verdicts(page) == "r-f-"
    save_annotations(page, "new.csv")
    for path in ("new.csv", "old.csv"):
        vad("report", "--verdicts", path)
        rows = read_csv_rows("results/report.csv")
        assert [row["verdict"] for row in rows] == ["real", "", "false", ""]
    assert vadcli.evaluate("results/review.csv").event_recall == 1

    review = Path("results/review.csv")
    review.write_text(review.read_text().replace(",false,", ",real,"))
    vad("report")
    page.reload()
    assert get_verdicts(page) == "r-r-"


def test_spreadsheet_csv_loads_and_invalid_csv_changes_nothing(four_events, open_page):
    page = open_page()
    lines = ["Monday", "Clip;Start_s;End_s;Verdict;Note", 'a;5,0;6,9;FALSE;"=cat; ""Tom"""', ";;;;"]
    lines += ["b.mp4;0:00:05;0:00:07;Real;", "e;1;2;real;"]
    Path("excel.csv").write_text("\r\n".join(lines), "utf-8-sig")
    assert load_annotations(page, "excel.csv") == "Matched 2 of 3 marks in excel.csv."
    for text, expected_error in {
        "clip,start_frame,end_frame,verdict\nc,50,69,real\nd,50,69,maybe": "row 2 must be real",
        "clip,start_frame,end_frame,verdict\nc,69,50,real": "row 1 has an invalid",
        "frame,time_s,score\n0,0,0": "needs the columns",
    }.items():
        Path("invalid.csv").write_text(text)
        assert expected_error in load_annotations(page, "invalid.csv")
    assert get_verdicts(page) == "fr--"
    assert [row["note"] for row in save_annotations(page)] == ['\'=cat; "Tom"', "", ""]


def test_typing_in_filter_sets_no_verdict(four_events, open_page):
    page = open_page()
    page.focus("#reason")
    page.keyboard.type("too fast", delay=20)
    page.keyboard.press("Escape")
    assert (page.input_value("#reason"), get_verdicts(page)) == ("too fast", "----")
    page.keyboard.press("f")
    assert get_verdicts(page) == "f---"


def test_key_repeat_and_double_tap_annotate_one_event(four_events, open_page):
    page = open_page()
    page.keyboard.down("f")
    page.wait_for_timeout(700)
    page.keyboard.down("f")  # An auto-repeat event.
    page.keyboard.up("f")
    assert get_verdicts(page) == "f---"
    page.dblclick("#real")
    assert get_verdicts(page) == "fr--"
    page.wait_for_timeout(700)
    page.keyboard.type("fff")
    assert get_verdicts(page) == "frf-"


def test_repeated_verdict_is_kept_and_reload_selects_next_unreviewed(four_events, open_page):
    page = open_page()
    annotate_event(page, 0, "r")
    annotate_event(page, 0, "r")
    page.reload()
    assert (get_verdicts(page), page.inner_text("#caption-file")) == ("r---", "File: b")

    page.set_viewport_size({"width": 380, "height": 560})
    page.evaluate("scrollTo(0, 10000)")
    page.keyboard.press("f")  # This only scrolls the player into view.
    assert get_verdicts(page) == "r---"
    page.keyboard.press("f")
    assert get_verdicts(page) == "rf--"


def test_repeats_are_collapsed_and_annotated_only_when_expanded(vad, open_page):
    branch_objects = [(LEFT, first, [2 - first / 1000] * 10) for first in (0, 50, 100)]
    create_result("wind", *branch_objects, (RIGHT, 150, [1.5] * 10))
    vad("report")
    page = open_page()
    assert "2 repeats" in page.inner_text(".toggle")
    page.keyboard.press("f")
    assert (get_verdicts(page), page.locator(".apply-to-group").count()) == ("f-", 0)
    page.click(".toggle")
    assert get_verdicts(page) == "f---"
    page.click(".apply-to-group")
    assert get_verdicts(page) == "fff-"
    click_event(page, 1)
    assert "0:00:05" in page.inner_text("#caption-detail")


def test_later_annotation_of_other_object_does_not_supersede_real_verdict(vad, open_page):
    create_result("pair", (LEFT, 40, [3] * 60))
    ((result, _, event),) = merge_event_segments(vadcli.load_results("results"))[0].segments
    x, y, width, height = event.box
    rows = [
        ("real", x, y, width, height, "2026-03-14T08:00Z"),
        ("false", x + 2, y + 2, width // 2, height // 2, "2026-03-14T09:00Z"),  # merged
        ("false", x + width - 1, y, width, height, "2026-03-14T10:00Z"),  # unmatched
    ]
    Path("review.csv").write_text(
        "clip,footage,start_frame,end_frame,verdict,x,y,width,height,marked\n"
        + "".join(
            f"pair,{result.manifest.video_ids[0]},41,98,{','.join(map(str, row))}\n" for row in rows
        )
    )
    assert "Matched 2 of 3" in vad("report", "--verdicts", "review.csv").stdout
    assert [row["verdict"] for row in read_csv_rows("results/report.csv")] == ["real"]
    page = open_page()
    assert (
        get_verdicts(page),
        page.locator("#unmatched li").count(),
        len(save_annotations(page)),
    ) == ("r", 1, 3)
    annotate_event(page, 0, "f")
    assert get_verdicts(page) == "f"

    create_result("other", (LEFT, 40, [3] * 60))
    assert "matched no" not in vad("report", "--exclude", "pair*").output
    assert not open_page().is_visible("#unmatched")
