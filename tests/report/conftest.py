import functools
import http.server
import shutil
import threading
from contextlib import chdir
from pathlib import Path

import pytest

import vadcli
from tests.helpers import find_program


@pytest.fixture(scope="session")
def rendered_results(scored_results_directory, build_shared_directory):
    """The sample results with overlays, event videos and a report. Tests must copy them."""

    def render_results(directory):
        root = shutil.copytree(scored_results_directory, directory / "results")
        vadcli.recut(root, clips=True)
        vadcli.write_report(root)

    return build_shared_directory("rendered", render_results) / "results"


@pytest.fixture
def prepare_once(build_shared_directory):
    """Copy the files that `build` creates to the working directory. It runs once per session."""

    def prepare(build):
        def build_in(directory):
            with chdir(directory):
                build()

        shared_directory = build_shared_directory(build.__name__, build_in)
        shutil.copytree(shared_directory, ".", dirs_exist_ok=True)

    return prepare


@pytest.fixture(scope="package")
def playwright():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as instance:
        yield instance


@pytest.fixture(scope="package", params=["chromium", "firefox-esr"])
def browser(request, playwright, tmp_path_factory):
    options = {
        "executable_path": find_program(request.param),
        "downloads_path": tmp_path_factory.mktemp("downloads"),
    }
    if request.param == "chromium":
        instance = playwright.chromium.launch(args=["--disable-background-networking"], **options)
    else:  # This channel drives a Firefox without Playwright's patches.
        instance = playwright.firefox.launch(channel="moz-firefox", **options)
    instance.download_directory = options["downloads_path"]
    yield instance
    instance.close()


@pytest.fixture
def open_page(browser):
    """Open tabs in one browser context. A script error or an external request fails the test."""
    context, failures = browser.new_context(), []
    context.set_default_timeout(20_000)

    def check_request(request):
        if request.url.startswith("http") and not request.url.startswith("http://127.0.0.1"):
            failures.append(request.url)

    def open_tab(location="results/report.html"):
        page = context.new_page()
        page.on("pageerror", lambda error: failures.append(error))
        page.on("request", check_request)
        page.goto(location if "://" in location else Path(location).absolute().as_uri())
        return page

    yield open_tab
    context.close()
    assert failures == []


@pytest.fixture
def report_url():
    """The page's URL on the server of `python -m http.server`, which ignores Range headers."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path.cwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"http://127.0.0.1:{server.server_port}/results/report.html"
        server.shutdown()
