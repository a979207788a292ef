"""The activity gate, compared with full decoding on the output of real encoders."""

from pathlib import Path

import av
import numpy as np
import pytest

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, read_csv_rows, read_sample_frames
from vadcli.video import activity_gate, video
from vadcli.video.frame import get_planes
from vadcli.video.video import open_video

FPS, GOP_LENGTH = 10, 20
EVENT_FRAMES = range(6 * GOP_LENGTH + 4, 6 * GOP_LENGTH + 14)
"""These lie between two keyframes."""
CONSTANT_BIT_RATE = "bframes=0:bitrate=600:vbv-maxrate=600:vbv-bufsize=600"
ENCODINGS = {
    "h264": ("libx264", "bframes=0"),
    "h264_b_frames": ("libx264", "bframes=3:b-adapt=0"),
    "h264_open_gop": ("libx264", "bframes=2:b-adapt=0:open-gop=1"),
    "hevc": ("libx265", "bframes=0:open-gop=0"),
    "hevc_open_gop": ("libx265", "bframes=2:b-adapt=0:open-gop=1"),
}


def generate_images(gop_count=11, object_size=8, noise=1.0):
    """Yield YUV images of an idle scene, which a dark square crosses in `EVENT_FRAMES`."""
    background = read_sample_frames("quiet", "yuv420p")[0]
    random = np.random.default_rng(0)
    noisy = (background + random.normal(0, noise, (13, *background.shape))).round().clip(0, 255)
    for index in range(gop_count * GOP_LENGTH):
        image = random.choice(noisy).astype(np.uint8)
        if index in EVENT_FRAMES:
            left = 90 + 11 * EVENT_FRAMES.index(index)
            image[207 : 207 + object_size, left : left + object_size] = 30
        yield image


def encode_video(images, codec="libx264", parameters="bframes=0", name="clip.mp4"):
    parameters += f":keyint={GOP_LENGTH}:min-keyint={GOP_LENGTH}:scenecut=0"
    if "bitrate" not in parameters:
        parameters += ":crf=28"
    if codec == "libx265":
        parameters += ":log-level=error:info=0"
    with av.open(name, "w") as container:
        options = {"preset": "veryfast", f"{codec[3:]}-params": parameters}
        stream = container.add_stream(codec, FPS, options, width=480, height=320)
        stream.codec_context.thread_count = 1
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "yuv420p")))
        container.mux(stream.encode())
    return Path(name)


def read_video(path, skip_idle):
    with open_video(path, skip_idle=skip_idle) as reader:
        return list(reader), reader.gaps


def assert_matches_full_decoding(path):
    """Return the indices of the skipped frames."""
    (frames, gaps), (expected_frames, expected_gaps) = (read_video(path, x) for x in (True, False))
    assert gaps == expected_gaps
    for frame, expected in zip(frames, expected_frames, strict=True):
        for field in ("index", "time", "is_undamaged", "follows_discontinuity"):
            assert getattr(frame, field) == getattr(expected, field)
        if frame.is_undamaged and not frame.is_skipped:
            assert np.array_equal(get_planes(frame.image)[0], get_planes(expected.image)[0])
    return {frame.index for frame in frames if frame.is_skipped}


def score_with_and_without_gate(path, monkeypatch):
    """Return the events of gated scoring, which must equal those of full decoding."""
    (result,) = vadcli.score(path, SAMPLE_MODEL_PATH, "gated", overlay=False)
    monkeypatch.setattr(video, "is_gate_supported", lambda _: False)
    (expected,) = vadcli.score(path, SAMPLE_MODEL_PATH, "full", overlay=False)
    rows, expected_rows = (read_csv_rows(x.folder / "scores.csv") for x in (result, expected))
    assert [(row["frame"], row["time_s"]) for row in rows] == [
        (row["frame"], row["time_s"]) for row in expected_rows
    ]
    for event, expected_event in zip(result.events, expected.events, strict=True):
        assert event.reason == expected_event.reason
        assert (event.start_s, event.end_s) == pytest.approx(
            (expected_event.start_s, expected_event.end_s), abs=0.21
        )
    return result.events


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_idle_gops_are_skipped_and_a_small_brief_object_is_decoded(encoding, monkeypatch):
    path = encode_video(generate_images(), *ENCODINGS[encoding])
    skipped = assert_matches_full_decoding(path)
    assert skipped.isdisjoint(EVENT_FRAMES)
    assert min(skipped) < EVENT_FRAMES[0] < max(skipped)
    events = score_with_and_without_gate(path, monkeypatch)
    # The pedestrians of the background image never move, which may be an event of its own.
    assert sum(event.end_frame >= EVENT_FRAMES[0] for event in events) == 1


@pytest.mark.parametrize(
    ("noise", "parameters"),
    [
        (5, "bframes=0"),
        (1, CONSTANT_BIT_RATE),
        (0, f"{CONSTANT_BIT_RATE}:filler=1"),
    ],
    ids=["noise", "constant_bit_rate", "padding"],
)
def test_nothing_is_skipped_if_packet_sizes_can_hide_an_object(noise, parameters):
    path = encode_video(generate_images(noise=noise), parameters=parameters)
    assert not assert_matches_full_decoding(path)


def test_gop_is_decoded_if_its_keyframes_differ():
    images = list(generate_images(object_size=0))
    for image in images[6 * GOP_LENGTH :]:
        image[100:108, 100:108] = 255
    skipped = assert_matches_full_decoding(encode_video(images))
    assert 5 * GOP_LENGTH + 1 not in skipped
    assert 4 * GOP_LENGTH + 1 in skipped


@pytest.mark.parametrize(
    ("damage", "suffix"), [("overwritten", "mp4"), ("overwritten", "ts"), ("truncated", "mkv")]
)
def test_damage_in_an_idle_gop_is_reported(damage, suffix):
    path = encode_video(generate_images(object_size=0), name=f"clip.{suffix}")
    damaged_index = 8 * GOP_LENGTH + 8
    assert damaged_index in assert_matches_full_decoding(path)
    with av.open(path) as container:
        position = list(container.demux())[damaged_index].pos
    data = bytearray(path.read_bytes())
    data[position : position + 188] = np.random.default_rng(0).bytes(188)
    if damage == "truncated":
        del data[position + 10 :]
    path.write_bytes(data)
    assert damaged_index not in assert_matches_full_decoding(path)
    assert read_video(path, skip_idle=True)[1]


def test_freeze_lasts_through_skipped_gops(monkeypatch):
    images = read_sample_frames("quiet", "yuv420p")
    path = encode_video(images[np.minimum(np.arange(10 * GOP_LENGTH), 40)])
    assert 8 * GOP_LENGTH + 1 in assert_matches_full_decoding(path)
    (event,) = score_with_and_without_gate(path, monkeypatch)
    assert (event.reason, event.end_frame) == ("camera frozen", 10 * GOP_LENGTH - 1)


def test_seeking_skips_the_same_gops(monkeypatch):
    monkeypatch.setattr(activity_gate, "_RESET_INTERVAL_S", 16)
    path = encode_video(generate_images(gop_count=24), *ENCODINGS["h264_open_gop"])
    frames, _ = read_video(path, skip_idle=True)
    with open_video(path, skip_idle=True) as reader:
        seeked = list(reader.seek_frames(29))
    actual, expected = (
        [(frame.time, frame.is_skipped) for frame in source if frame.time >= 29]
        for source in (seeked, frames)
    )
    assert seeked[0].time > 0
    assert actual == expected
    assert expected[0][1]
