"""python -m benchmarks.page: tokens per second in Chromium's editor, against the command line."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile

from playwright.sync_api import sync_playwright

from benchmarks.timing import heading, row

PROMPT, NEW, ROUNDS = "The old lighthouse keeper had", 256, 9
APP = [sys.executable, "-m", "app"]
# From the click until the last token is on the page, by the browser's own clock.
TIMED_CLICK = """() => new Promise(done => {
    const button = document.getElementById("generate"), began = performance.now();
    button.click();
    new MutationObserver(() => button.disabled || done(performance.now() - began))
        .observe(button, {attributes: true});
})"""


def command_line(precision: str) -> float:
    lengths = ["--max-new-tokens", str(NEW), "--min-new-tokens", str(NEW)]
    command = [*APP, "generate", "--precision", precision, "--prompt", PROMPT, "--json", *lengths]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))[
        "tokens_per_second"
    ]


def measure(browser, precision: str, home: str) -> None:
    command = [*APP, "--no-browser", "--port", "0", "--precision", precision]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, env=os.environ | {"SOLOTRON_HOME": home}
    ) as server:
        try:
            page = browser.new_page()
            page.goto(re.search(r"http\S+", server.stderr.readline().decode())[0])
            page.wait_for_selector("#model-badge .ready", timeout=120_000)
            page.get_by_text("All settings").click()
            for name in ("max_new_tokens", "min_new_tokens"):
                page.fill(f"#setting-{name} input[type=number]", str(NEW))
            speeds = []
            for _ in range(ROUNDS):
                page.fill("#text", PROMPT)
                speeds.append((command_line(precision), 1000 * NEW / page.evaluate(TIMED_CLICK)))
            page.close()
        finally:
            server.terminate()
    cli, ui = map(statistics.median, zip(*speeds))
    row(precision, f"{cli:.1f}", f"{ui:.1f}", f"{ui / cli:.0%}")


def main() -> None:
    heading(
        "Streaming, with the browser on the same cores",
        "Precision",
        "Command line",
        "Page",
        "Share",
    )
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as home:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        for precision in ("auto", "int8"):
            measure(browser, precision, home)


if __name__ == "__main__":
    main()
