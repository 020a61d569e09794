"""python -m benchmarks.page: in Chromium, streaming against the command line, and typing."""

import json
import shutil
import statistics
import subprocess
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from benchmarks.common import APP, PROSE, served
from benchmarks.timing import heading, row

PROMPT, NEW, ROUNDS = "The old lighthouse keeper had", 256, 9
# From the click until the last token is on the page, by the browser's own clock.
TIMED_CLICK = """() => new Promise(done => {
    const button = document.getElementById("generate"), began = performance.now();
    button.click();
    new MutationObserver(() => button.disabled || done(performance.now() - began))
        .observe(button, {attributes: true});
})"""
# From a key's press until the frame after it has been drawn.
TIMED_KEYS = """() => {
    window.delays = [];
    document.onkeydown = ({timeStamp}) =>
        requestAnimationFrame(() => setTimeout(() => delays.push(performance.now() - timeStamp)));
}"""
PASTE = "(field, text) => (field.value = text, field.dispatchEvent(new Event('input')))"


def command_line(precision: str) -> float:
    lengths = ["--max-new-tokens", str(NEW), "--min-new-tokens", str(NEW)]
    command = [*APP, "generate", "--precision", precision, "--prompt", PROMPT, "--json", *lengths]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))[
        "tokens_per_second"
    ]


@contextmanager
def opened(browser, precision: str):
    with served("--precision", precision) as url:
        page = browser.new_page()
        page.goto(url)
        page.wait_for_selector("#editor-pane:not([inert])")
        page.wait_for_selector("#model-badge .ready", timeout=120_000)
        page.locator("input[name=preset]").nth(1).check()  # the command line's settings
        yield page
        page.close()


def streaming(page, precision: str) -> None:
    page.get_by_text("All settings").click()
    for name in ("max_new_tokens", "min_new_tokens"):
        page.fill(f"#setting-{name} input[type=number]", str(NEW))
    speeds = []
    for _ in range(ROUNDS):
        page.fill("#text", "")
        page.fill("#text", PROMPT)
        speeds.append((command_line(precision), 1000 * NEW / page.evaluate(TIMED_CLICK)))
    cli, ui = map(statistics.median, zip(*speeds))
    row(precision, f"{cli:.1f}", f"{ui:.1f}", f"{ui / cli:.0%}")


def typing(page, name: str, text: str) -> None:
    """Seven keys a second, after a continuation, while the draft saves itself."""
    page.click("#new")
    page.locator("#text").evaluate(PASTE, text)
    page.evaluate(TIMED_CLICK)
    page.focus("#text")
    page.evaluate(TIMED_KEYS)
    page.keyboard.type(" And then the keeper went down to the sea." * 2, delay=140)
    delays = page.evaluate("delays")
    row(name, f"{statistics.median(delays):.0f}", f"{statistics.quantiles(delays, n=20)[-1]:.0f}")


def main() -> None:
    million = (PROSE * (1_000_000 // len(PROSE) + 1))[:1_000_000]
    drafts = {"Short": PROSE, "A million": million, "In one paragraph": million.replace("\n", " ")}
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        heading("Milliseconds from a key to the screen", "Draft", "Median", "95th percentile")
        with opened(browser, "int8") as page:
            for name, text in drafts.items():
                typing(page, name, text)
        title = "Streaming, with the browser on the same cores"
        heading(title, "Precision", "Command line", "Page", "Share")
        for precision in ("auto", "int8"):
            with opened(browser, precision) as page:
                streaming(page, precision)


if __name__ == "__main__":
    main()
