import json
from pathlib import Path

import pytest

from vadcli.live.processed_files import LOG_FILE_NAME, ProcessedFileLog, ProcessedFileRecord

VALID_LINES = ['["a.mp4", 10, "a", 3.0, ["ev-1"]]', '["caf\\udce9.mp4", 10, "day/b", 3, []]']


@pytest.mark.parametrize(
    "line",
    [
        '["x.mp4", 10, "x", null, []]',
        '["x.mp4", 10, "x", NaN, []]',
        '["x.mp4", 10, "x", 1e300, []]',
        '["x.mp4", 10, "x", -1, []]',
        '["x.mp4", "10", "x", 3, []]',
        '["x.mp4", 10, "x", 3, null]',
        '["x.mp4", 10, "x", 3, [[]]]',
        '["x.mp4", 10, 7, 3, []]',
        '["x.mp4", 10, "../x", 3, []]',
        '["x.mp4", 10, "x\\u0000", 3, []]',
        '["x.mp4", 10, "\\ud800", 3, []]',
        '["../x.mp4", 10, "x", 3, []]',
        pytest.param(json.dumps(["x.mp4", 10, str(Path.cwd()), 3, []]), id="absolute"),
        pytest.param("[" * 100_000, id="nested"),
        '["x.mp4", 10, "x"',
        '"abcde"',
        "{}",
        "\xff",
    ],
)
def test_invalid_record_is_ignored_with_a_warning(line, caplog):
    Path(LOG_FILE_NAME).write_text("\n".join([VALID_LINES[0], line, VALID_LINES[1]]), "latin-1")
    records = ProcessedFileLog(Path()).get_recent_records(60)
    assert [record.result for record in records] == ["a", "day/b"]
    assert f"{LOG_FILE_NAME}: ignored 1 invalid record" in caplog.text


def test_record_appended_after_a_truncated_line_is_readable():
    Path(LOG_FILE_NAME).write_text(VALID_LINES[0][:-5])
    record = ProcessedFileRecord("caf\udce9.mp4", 10, "b", 3.0, ["ev-1"])
    ProcessedFileLog(Path()).append_to_file([record])
    assert ProcessedFileLog(Path()).records == {record.file: record}
