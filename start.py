"""Set Solotron up in .venv and run it. Needs only Python 3.11 or later.

    python start.py                            the web UI
    python start.py generate --prompt "..."    any other command
    python start.py test                       the tests; further arguments go to pytest

SOLOTRON_TORCH=cpu, cu126 or cu130 overrides the choice of the torch build.
"""

import compileall
import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("Solotron needs Python 3.11 or later. Get it from https://www.python.org/downloads/")

from model import cards

HOME = Path(__file__).resolve().parent
VENV = HOME / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
STAMP = VENV / "solotron.json"
STAMP_FORMAT = 1


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def pip_install(*arguments: str) -> bool:
    """Wheels only, so no compiler is ever wanted. pip's output stays out of stdout."""
    command = [str(PYTHON), "-P", "-m", "pip", "install", "--disable-pip-version-check"]
    command += ["--only-binary", ":all:", *arguments]
    # PyTorch's index has only some versions of torch's dependencies. The next step pins them.
    if "--index-url" not in arguments:
        command += ["-c", "constraints.txt"]
    result = subprocess.run(command, cwd=HOME, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    return result.returncode == 0


def ask(*arguments: str) -> "subprocess.CompletedProcess[str]":
    command = [str(PYTHON), "-P", *arguments]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
    )


def has_own_index() -> bool:
    keys = (
        line.partition("=")[0] for line in ask("-m", "pip", "config", "list").stdout.splitlines()
    )
    return any(key.endswith(("index-url", "find-links", "no-index")) for key in keys)


def choose_build() -> str:
    card = cards.best_card()
    build = os.getenv("SOLOTRON_TORCH") or cards.build_for(card)
    if build not in cards.BUILDS:
        sys.exit(f"SOLOTRON_TORCH must be one of {', '.join(cards.BUILDS)}.")
    found = f"Found the {card.name}" if card else "No NVIDIA card found"
    say(f"{found}: installing torch for {build}.")
    if card and (problem := cards.card_problem(card)):
        say(f"Note: {problem} Until then, models run on the CPU.")
    return build


def install_torch(build: str) -> bool:
    plain = f"torch=={cards.TORCH_VERSION}"
    if build != "cpu":
        return pip_install(*cards.pip_arguments(build))
    if has_own_index() and pip_install(plain):
        return True
    if pip_install("--retries", "1", *cards.pip_arguments(build)):
        return True
    say("Note: PyTorch's index is out of reach. Using the default one, whose build may be larger.")
    return pip_install(plain)


def make_venv() -> None:
    if PYTHON.exists() and ask("-m", "pip", "--version").returncode == 0:
        return
    say(f"Making {VENV}")
    if subprocess.run(
        [sys.executable, "-m", "venv", "--clear", str(VENV)], stdout=sys.stderr
    ).returncode:
        sys.exit("Could not make .venv. On Debian or Ubuntu, run: sudo apt install python3-venv")


def read_stamp() -> "dict[str, object]":
    try:
        return dict(json.loads(STAMP.read_text(encoding="utf-8"))) if PYTHON.exists() else {}
    except (OSError, ValueError, TypeError):
        return {}


def set_up(for_tests: bool) -> None:
    """Each step is recorded once it is complete, so an interrupted install resumes."""
    recipe = b"".join((HOME / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    version = hashlib.sha256(recipe + os.fsencode(HOME)).hexdigest()
    torch = {"torch": f"{cards.TORCH_VERSION} {os.getenv('SOLOTRON_TORCH', '')}"}
    steps = torch | {"tests" if for_tests else "app": version}
    stamp = read_stamp()
    if not os.getenv("SOLOTRON_TORCH") and str(stamp.get("torch")).startswith(steps["torch"]):
        del steps["torch"]  # an earlier override stays in force
    if all(stamp.get(step) == value for step, value in steps.items()):
        return
    make_venv()
    stamp = read_stamp()  # gone, if the environment had to be made again
    if "torch" not in stamp:
        steps = torch | steps
    for step, value in steps.items():
        if stamp.get(step) == value:
            continue
        if step == "torch":
            done = install_torch(choose_build())
        else:
            done = pip_install("-e", ".[test]" if step == "tests" else ".")
        if not done:
            sys.exit(
                "The install did not finish; pip's message above says why. Run this again to "
                "resume. To do without the card, set SOLOTRON_TORCH=cpu first."
            )
        stamp |= {"format": STAMP_FORMAT, step: value}
        if step == "tests":
            stamp["app"] = value
        STAMP.write_text(json.dumps(stamp), encoding="utf-8")
    for package in ("app", "model", "mpu_compat"):  # pip does this, except for an editable install
        compileall.compile_dir(HOME / package, quiet=2)


def main(arguments: "list[str]") -> int:
    testing = arguments[:1] == ["test"]
    try:
        set_up(testing)
    except KeyboardInterrupt:
        say("Interrupted. Run this again to resume.")
        return 130
    module = ["pytest", *arguments[1:]] if testing else ["app", *arguments]
    command = [str(PYTHON), "-P", "-m", *module]
    if testing:
        os.chdir(HOME)
    if os.name != "nt":
        os.execv(command[0], command)  # so that signals reach it
    signal.signal(signal.SIGINT, lambda *_: None)  # the console sends Ctrl-C to the child too
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
