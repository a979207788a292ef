import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.helpers import ROOT


def test_the_wheel_holds_the_package_and_nothing_else():
    shutil.copytree(
        ROOT,
        "source",
        ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "*.mp4"),
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "source"],
        check=True,
        capture_output=True,
    )
    (wheel,) = Path("source/dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    metadata_names = {name for name in names if ".dist-info/" in name}
    package = {
        path.relative_to("source").as_posix()
        for path in Path("source/vadcli").rglob("*")
        if path.is_file()
    }
    assert (
        names - metadata_names == package >= {"vadcli/py.typed", "vadcli/report/assets/report.html"}
    )
    assert {"LICENSE", "entry_points.txt"} <= {Path(name).name for name in metadata_names}
