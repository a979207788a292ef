import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import vadcli
from tests.helpers import store_result
from vadcli.evaluation.labels import read_labels
from vadcli.evaluation.matching import match_labels

GROUND_TRUTH = {"a": [False] * 750 + [True] * 6 + [False] * 44, "b": [False] * 30}
FRAME_HEADER, TIME_HEADER = "clip,start_frame,end_frame\n", "clip,start_s,end_s\n"
allow_shared_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(autouse=True)
def results(temporary_working_directory):
    for name, ground_truth in GROUND_TRUTH.items():
        store_result("results", f"/site/cam1/{name}.mp4", [0.5] * len(ground_truth))
    Path("gt").mkdir()


def read_ground_truth(path):
    return {
        clip.result.clip: clip.ground_truth.tolist()
        for clip in match_labels(path, vadcli.load_results("results")).clips
    }


def write_labels(text, name="labels.csv"):
    Path("gt", name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path("gt", name)


@pytest.mark.parametrize(
    "text",
    [
        FRAME_HEADER + "a,750,755\nb,,\n",
        "\ufeffClip; Start Frame ;END_FRAME\r\n\r\n A.MP4 ; 750.0 ; 755\r\n;;\r\ncam1\\b\r\n",
        'Night, north gate\n\n"clip"\t"start_frame"\t"end_frame"\t\n"cam1/a"\t750\t755\t\nb\n',
        FRAME_HEADER + "a,7.5e+02,7.55E+02\nb,,\n",
        TIME_HEADER + "a,7.5e+01,75.5\nb,,",
        TIME_HEADER + "a,00:01:15,1:15.5\nb,,",
        'sep=;\nclip;start_s;end_s\na;75,0;"75,500"\nb;;',
        "clip,start_s,end_s,start_frame,end_frame\na,1,2,750,755\nb,,,,",
        "clip,start_frame,end_frame,verdict\na,750,752,real\na,753,755,\na,1,9,FALSE\nb,1,9,false",
        "clip,start_frame,end_frame,label\na,0,749,0e+00\na,750,755,1.0\nb,0,29,Normal",
        "clip;start (s);end (s);Anomaly?\na;1;2;no\na;75;75,5;yes\nb;;;no",
        "clip,start_frame,end_frame,Verdict (real/false)\na,750,755,real\nb,1,9,false",
        'clip,start_frame,end_frame,"Verdict [real, false]"\na,750,755,real\nb,1,9,false',
    ],
)
def test_csv_dialects(text):
    assert read_ground_truth(write_labels(text)) == GROUND_TRUTH


def save_masks():
    for name, ground_truth in GROUND_TRUTH.items():
        Path(f"gt/{name}_gt").mkdir()
        for frame_number, flag in enumerate(ground_truth, 1):
            Image.fromarray(np.eye(4, dtype=np.uint8) * 255 * flag).save(
                f"gt/{name}_gt/{frame_number}.bmp"
            )


LABEL_WRITERS = {
    "script": lambda: write_labels(
        "T = {};\nT{end+1}.gt_frame = [751:753, 754:756]; % x\nT{end+1}.gt_frame = [];", "x.m"
    ),
    "mat": lambda: scipy.io.savemat(
        "gt/x.mat", {"gt": np.array([np.array([[751], [756]]), np.zeros((2, 0)), None], object)[:2]}
    ),
    "concatenated": lambda: np.save(
        "gt/frame_labels.npy", np.array([GROUND_TRUTH["a"] + GROUND_TRUTH["b"]], int)
    ),
    "npy": lambda: [
        np.save(f"gt/{name}.npy", ground_truth) for name, ground_truth in GROUND_TRUTH.items()
    ],
    "column": lambda: [
        np.savetxt(f"gt/{name}.txt", ground_truth) for name, ground_truth in GROUND_TRUTH.items()
    ],
    "ucf": lambda: write_labels(
        "a.mp4  Abuse  751  756  -1  -1  \nb.mp4  Normal  -1  -1  -1  -1  \n", "x.txt"
    ),
    "masks": save_masks,
}


@pytest.mark.parametrize("name", LABEL_WRITERS)
def test_all_formats_give_equal_labels(name):
    LABEL_WRITERS[name]()
    write_labels("Labels for the yard.", "README.txt")
    assert read_ground_truth("gt") == GROUND_TRUTH


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("x.csv", FRAME_HEADER + "b,5,35", "b ends at frame 29"),
        ("x.csv", FRAME_HEADER + "b,30,31", "b ends at frame 29"),
        ("x.csv", FRAME_HEADER + "a,5,900\nb,5,90", "not 900; b ends at frame 29"),
        ("x.csv", "clip,start_s,end_s,label\nb,1,2,fine", "the label must be"),
        ("x.csv", "clip,start_s,end_s,label\nb,,,1", "the row has no range"),
        ("x.csv", "clip,start_s,end_s,label,verdict\nb,1,2,0,real", "the label is normal"),
        ("x.csv", TIME_HEADER + "b,1,0:09", "b ends at 0:00:02.9"),
        ("x.csv", FRAME_HEADER + "b,9,5", "line 2: the range of b ends before it starts"),
        ("x.csv", FRAME_HEADER + "b,5,", "'' is not a frame number"),
        ("x.csv", FRAME_HEADER + "b,1.5,9", "'1.5' is not a frame number"),
        ("x.csv", TIME_HEADER + "b,1,5,2,5", "more values than the header"),
        ("x.csv", TIME_HEADER + 'a,1,"1,234"', "thousands or decimals"),
        ("x.csv", "clip,start,end\nb,1,2", "needs the columns"),
        ("x.csv", "b,1,2", "found no header"),
        ("x.csv", "clip,start_s,end_s,verdict\nb,1,2,maybe", "the verdict must be"),
        ("x.csv", FRAME_HEADER + "c,1,2", "no label names a scored clip"),
        ("x.csv", FRAME_HEADER.encode("utf-16"), "not UTF-8"),
        ("b.txt", "0\n1\n", "b has 30 frames, but 2 are labeled"),
        ("b.txt", "0\n2\n", "must be 0 or 1"),
        ("x.m", "T{1}.gt_frame = [1:5];", "lists 1 clips by position, but 2"),
        ("x.m", "T{1}.gt_frame = [1:5];\nT{2}.gt_frame = [1:41];", "b ends at frame 29"),
        ("x.m", "T{1}.gt_frame = [system('x')];", "is not a range"),
        ("x.mat", "no matrix", "cannot be read as MATLAB"),
    ],
)
def test_invalid_labels_report_cause(vad, name, text, cause):
    (line,) = vad("eval", "--gt", write_labels(text, name), status=1).stderr.splitlines()
    assert cause in line


def test_unused_columns_are_logged(vad):
    labels = write_labels("clip,start_frame,end_frame,Is it OK?,reason\na,750,755,no,\nb")
    assert vad("eval", "--gt", labels).stderr.endswith("columns that are not used: Is it OK?\n")
    assert vad("eval", "--gt", "results").stderr == ""


def test_ranges_slightly_past_clip_end_are_truncated(vad):
    labels = write_labels(
        "a.mp4  Arson  751  801  -1  -1\nb.mp4  Fighting  1  2  21  33\n", "ucf.txt"
    )
    output = vad("eval", "--gt", labels, "--json")
    assert json.loads(output.stdout)["anomalous_frames"] == 50 + 12
    assert "a by 1 frame, b by 3 frames" in output.stderr


def test_pickle_is_never_loaded():
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("executed"),)

    np.save("gt/a.npy", np.array([Payload()]))
    with pytest.raises(vadcli.VadError, match=r"a\.npy"):
        read_ground_truth("gt")
    assert not Path("executed").exists()


def test_oversized_file_is_rejected_without_reading():
    with Path("gt/x.csv").open("wb") as file:
        file.truncate(2 * 10**9)
    with pytest.raises(vadcli.VadError, match="over the limit"):
        read_ground_truth("gt")


def test_ambiguous_names_conflicting_files_and_mixed_models():
    write_labels(FRAME_HEADER + "b,1,2")
    write_labels(FRAME_HEADER + "b,1,3", "other.csv")
    with pytest.raises(vadcli.VadError, match="disagree about b"):
        read_ground_truth("gt")
    store_result("results", "/site/cam2/b.mp4", [0.5] * 30, name="cam2/b")
    with pytest.raises(
        vadcli.VadError, match=r"b could be any of /site/cam1/b\.mp4, /site/cam2/b\.mp4"
    ):
        read_ground_truth("gt")
    store_result("results", "/site/c.mp4", [0.5] * 30, model="another")
    assert vadcli.evaluate(write_labels(FRAME_HEADER + "a,1,2")).frames
    with pytest.raises(vadcli.VadError, match="c and a were scored by different models"):
        vadcli.evaluate(write_labels(FRAME_HEADER + "a,1,2\nc"))


def test_single_class_gives_null_metrics_and_exclusions_are_listed(vad):
    output = vad("eval", "--gt", write_labels(FRAME_HEADER + "b\nc,1,2"), "--json")
    metrics = json.loads(output.stdout)
    assert (metrics["frame_auc"], metrics["frame_eer"]) == (None, None)
    assert metrics["left_out"] == {"without_labels": ["a"], "without_scores": ["c"]}
    assert "left out, without labels: a" in output.stderr


def test_header_only_events_file_labels_clip_as_normal():
    assert read_ground_truth("results/b/events.csv") == {"b": GROUND_TRUTH["b"]}


@allow_shared_fixtures
@given(st.lists(st.booleans(), min_size=30, max_size=30), st.sampled_from(",;\t"), st.booleans())
def test_flags_round_trip_through_csv(flags, delimiter, in_seconds):
    cells = [f"0:{frame / 10:04.1f}" if in_seconds else frame for frame in np.flatnonzero(flags)]
    text = (
        (TIME_HEADER if in_seconds else FRAME_HEADER)
        + "b\n"
        + "".join(f"b,{cell},{cell}\n" for cell in cells)
    )
    assert read_ground_truth(write_labels(text.replace(",", delimiter))) == {"b": flags}


@allow_shared_fixtures
@given(
    st.sampled_from([FRAME_HEADER, TIME_HEADER, "T.gt_frame = ", ""]),
    st.text('ab019,;:.-[]" \n\0é'),
    st.sampled_from(["x.csv", "b.txt", "x.m", "x.mat", "b.npy"]),
)
def test_arbitrary_text_gives_labels_or_vad_error(header, text, name):
    with suppress(vadcli.VadError):
        assert all(
            len(ground_truth) == len(GROUND_TRUTH[clip])
            for clip, ground_truth in read_ground_truth(write_labels(header + text, name)).items()
        )


def test_label_files_of_public_datasets(data_directory):
    def read_ranges(path):
        return [label.frame_ranges for label in read_labels(data_directory / path)]

    directory = "as_distributed/labels"
    assert read_ranges(f"{directory}/ped2.mat") == read_ranges("ped2/labels/UCSDped2.m")
    assert read_ranges(f"{directory}/ped2.mat")[0] == [(60, 179)]
    assert (
        sum(
            last - first + 1 for first, last in read_ranges(f"{directory}/frame_labels_ped2.npy")[0]
        )
        == 1648
    )
    assert (
        read_ranges(f"{directory}/avenue.mat")[0][:2]
        == read_ranges(f"{directory}/frame_labels_avenue.npy")[0][:2]
    )
    assert read_ranges(f"{directory}/Temporal_Anomaly_Annotation.txt")[0] == [(164, 239)]
    assert read_ranges("as_distributed/ped2_Test009_gt_bmp") == [[(0, 2)]]
    store_result("more", "/avenue/08.avi", [0.5] * 36)
    store_result("more", "/shanghai/01_0014", [0.5] * 265)
    clips = match_labels(data_directory / directory, vadcli.load_results("more")).clips
    assert [(clip.result.clip, bool(clip.read_mask)) for clip in clips] == [
        ("08", True),
        ("01_0014", False),
    ]
    assert clips[1].ground_truth.sum() == 76


def test_misses_and_false_events_are_listed(vad):
    store_result("results", "/site/cam1/c.mp4", [0] * 20 + [2] * 10 + [0] * 20)
    labels = write_labels(FRAME_HEADER + "a,750,755\nc,,\n")
    stdout = vad("eval", "--gt", labels).stdout
    assert "0 of 1 found\n  missed: a 0:01:15.0-0:01:15.5" in stdout
    assert "false: c 0:00:02.0-0:00:02.9" in stdout
    metrics = json.loads(vad("eval", "--gt", labels, "--json").stdout)
    assert metrics["unfounded"] == [{"clip": "c", "start_s": 2, "end_s": 2.9}]
