"""Write the page with its CSS, scripts and data inlined, so that it opens from a file: URL."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from vadcli.files import SIGNATURE, replace_file_atomically


def write_page(path: Path, content: dict[str, Any]) -> None:
    templates = Environment(loader=PackageLoader("vadcli.report", "assets"), autoescape=True)
    html = templates.get_template("report.html").render(content=content, signature=SIGNATURE)
    with replace_file_atomically(path) as temporary_path:
        temporary_path.write_text(html, "utf-8")
