"""The number of live decoders and frames must not depend on the number of files."""

import gc
from pathlib import Path

import av
import pytest

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, run_ffmpeg, split_sample
from vadcli.video.chunks import VideoChunk, VideoChunkReader
from vadcli.video.clips import Clip, find_clips
from vadcli.video.recordings import plan_recordings

FILE_COUNT = 12


@pytest.fixture
def count_objects():
    """Return a function that counts the instances of a type that were created during the test.

    The garbage collector is disabled: it is unaware of FFmpeg's buffers and runs too rarely.
    """
    gc.collect()
    gc.disable()
    gc.freeze()
    yield lambda types: sum(issubclass(type(instance), types) for instance in gc.get_objects())
    gc.unfreeze()
    gc.enable()


@pytest.fixture
def recording():
    split_sample("quiet", [f"camera/{index}.mp4" for index in range(FILE_COUNT)], 1)
    return Path("camera")


def test_probing_retains_no_decoder_or_frame(recording, count_objects):
    run_ffmpeg("-i", recording / "0.mp4", "-frames:v", 1, recording / "single_frame.mp4")
    (files,), unreadable_files = plan_recordings(find_clips([recording])[0], 10)
    assert (len(files), len(unreadable_files)) == (FILE_COUNT, 1)
    assert count_objects((av.CodecContext, av.VideoFrame)) == 0


def test_chunk_reader_retains_one_decoder_and_the_metadata_of_each_file(recording, count_objects):
    (files,), _ = plan_recordings(find_clips([recording])[0], 10)
    chunk_reader = VideoChunkReader(VideoChunk(tuple(files)), 10)
    for _ in chunk_reader:
        assert count_objects(av.CodecContext) == 1
        assert 1 <= count_objects(av.VideoFrame) <= 10
    readers = [file.reader for file in chunk_reader.files]
    assert [
        (reader.gaps, reader.frame_count, reader.size, reader.seekable) for reader in readers
    ] == [([], 10, (480, 320), True)] * FILE_COUNT


def test_closed_frame_directory_reader_retains_no_frame(recording, count_objects):
    Path("frames").mkdir()
    run_ffmpeg("-i", recording / "0.mp4", "frames/%02d.png")
    (clip,), _ = find_clips(["frames"])
    with clip.open(10) as reader:
        assert count_objects(av.VideoFrame) > 0
    assert (count_objects(av.VideoFrame), reader.size) == (0, (480, 320))


def test_scoring_and_rendering_release_the_codecs_of_each_file(
    recording, count_objects, monkeypatch
):
    codec_counts, open_clip = [], Clip.open

    def count_and_open(*arguments):
        codec_counts.append(count_objects(av.CodecContext))
        return open_clip(*arguments)

    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr(Clip, "open", count_and_open)
    assert len(vadcli.score(recording, SAMPLE_MODEL_PATH, workers=1)) == FILE_COUNT
    assert len(codec_counts) >= 3 * FILE_COUNT
    assert max(codec_counts) <= 2
    assert count_objects((av.CodecContext, av.VideoFrame)) == 0
