"""Set Solotron up and run it. Needs only Python, 3.11 to 3.14.

    python start.py                            the web UI
    python start.py generate --prompt "..."    any other command
    python start.py test                       the quick tests; further arguments go to pytest

SOLOTRON_TORCH=cpu, cu126 or cu130 overrides the choice of the torch build.
"""

import compileall
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path, PureWindowsPath

from app.launcher import location, pythons

HOME = Path(__file__).resolve().parent


def place_for_venv(home: Path) -> Path:
    """Returns the environment's folder. One that is already installed in `home` stays in use."""
    usual = home / ".venv"
    if os.name != "nt" or (usual / "solotron.json").exists():
        return usual
    on_windows = PureWindowsPath(home)
    return Path(location.elsewhere(on_windows)) if location.objection(on_windows) else usual


VENV = place_for_venv(HOME)
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
STAMP = VENV / "solotron.json"
STAMP_FORMAT = 1
LOG = VENV / "install.log"
LEAST_PIP = 25  # older ones reject wheels on PyTorch's index, and cannot report progress


def hand_over(command: "list[str]") -> int:
    if os.name != "nt":
        os.execv(command[0], command)  # so that signals reach it
    signal.signal(signal.SIGINT, lambda *_: None)  # the console sends Ctrl-C to the child too
    return subprocess.run(command).returncode


if __name__ == "__main__" and pythons.misfit():
    sys.exit(hand_over([pythons.find_another(PYTHON), __file__, *sys.argv[1:]]))

from app.launcher import pip_output  # noqa: E402 (an old Python cannot load these)
from model.machine import gpus, windows  # noqa: E402


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def pip_install(*arguments: str) -> bool:
    """Installs wheels only, so that no compiler is needed. Returns whether pip succeeded."""
    command = [str(PYTHON), "-P", "-m", "pip", "install", "--disable-pip-version-check"]
    command += ["--only-binary", ":all:", *arguments]
    command += ["--progress-bar", "raw" if pip_version() >= LEAST_PIP else "off"]
    # PyTorch's index has only some versions of torch's dependencies. The next step pins them.
    if "--index-url" not in arguments:
        command += ["-c", "constraints.txt"]
    return pip_output.run(command, HOME, LOG)


def ask(*arguments: str) -> "subprocess.CompletedProcess[str]":
    command = [str(PYTHON), "-P", *arguments]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
    )


def pip_version() -> int:
    """Returns pip's major version, or 0 if the environment has no working pip."""
    found = PYTHON.exists() and re.match(r"pip (\d+)", ask("-m", "pip", "--version").stdout)
    return int(found[1]) if found else 0


def update_pip() -> None:
    if pip_version() < LEAST_PIP:
        say("Updating pip")
        if not pip_install("--upgrade", "pip"):
            say("Note: pip could not be updated. Continuing with the old one.")


def has_own_index() -> bool:
    keys = (
        line.partition("=")[0] for line in ask("-m", "pip", "config", "list").stdout.splitlines()
    )
    return any(key.endswith(("index-url", "find-links", "no-index")) for key in keys)


def choose_build() -> str:
    gpu = gpus.best_gpu()
    build = os.getenv("SOLOTRON_TORCH") or gpus.shared_build(gpu)
    if build not in gpus.BUILDS:
        sys.exit(f"SOLOTRON_TORCH must be one of {', '.join(gpus.BUILDS)}.")
    found = f"Found the {gpu.name}" if gpu else "No NVIDIA GPU found"
    say(f"{found}: installing torch for {build}.")
    if gpu and (problem := gpus.gpu_problem(gpu)):
        say(f"Note: {problem} Until then, models run on the CPU.")
    for other in gpus.visible_gpus()[1:] if build != "cpu" else []:
        if not gpus.serves(build, other):
            say(f"Note: this build cannot also run the {other.name}.")
    return build


def install_torch(build: str) -> bool:
    plain = f"torch=={gpus.TORCH_VERSION}"
    if build != "cpu":
        return pip_install(*gpus.pip_arguments(build))
    if has_own_index() and pip_install(plain):
        return True
    if pip_install("--retries", "1", *gpus.pip_arguments(build)):
        return True
    say("Note: PyTorch's index is out of reach. Using the default one, whose build may be larger.")
    return pip_install(plain)


def make_venv() -> None:
    if not pip_version():
        if VENV.parent != HOME:
            why = location.objection(PureWindowsPath(HOME))
            say(f"Note: the libraries cannot go into this folder, because {why}.")
        say(f"Making {VENV}")
        # Without our stamp it may be the user's own environment, such as one that uv made.
        make = [sys.executable, "-m", "venv", *["--clear"] * STAMP.exists(), str(VENV)]
        if subprocess.run(make, stdout=sys.stderr).returncode:
            package = f"python3.{sys.version_info[1]}-venv"
            advice = f"On Debian or Ubuntu, run: sudo apt install {package}"
            sys.exit(f"Could not make {VENV}. {'Check the disk.' if os.name == 'nt' else advice}")
    LOG.unlink(missing_ok=True)
    update_pip()


def read_stamp() -> "dict[str, object]":
    try:
        return dict(json.loads(STAMP.read_text(encoding="utf-8"))) if PYTHON.exists() else {}
    except (OSError, ValueError, TypeError):
        return {}


def advice_after(failed_step: str) -> str:
    if re.search(r"WinError 206|Long Path", pip_output.ending(LOG)):
        return (
            "A path was too long for Windows. Move Solotron's folder to a short one, such as "
            "C:\\solotron, and run this again."
        )
    without_gpu = " To do without the GPU, set SOLOTRON_TORCH=cpu first."
    return "Run this again to resume." + without_gpu * (failed_step == "torch")


def set_up(for_tests: bool) -> None:
    """Each step is recorded once it is complete, so an interrupted install resumes."""
    recipe = b"".join((HOME / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    version = hashlib.sha256(recipe + os.fsencode(HOME)).hexdigest()
    torch = {"torch": f"{gpus.TORCH_VERSION} {os.getenv('SOLOTRON_TORCH', '')}"}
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
            say(f"Installing the libraries{' and the tools for tests' * for_tests}")
            done = pip_install("-e", ".[test]" if step == "tests" else ".")
        if not done:
            sys.exit(f"{pip_output.ending(LOG)}The install did not finish. {advice_after(step)}")
        stamp |= {"format": STAMP_FORMAT, step: value}
        if step == "tests":
            stamp["app"] = value
        STAMP.write_text(json.dumps(stamp), encoding="utf-8")
    for package in ("app", "model", "mpu_compat"):  # pip does this, except for an editable install
        compileall.compile_dir(HOME / package, quiet=2)


def main(arguments: "list[str]") -> int:
    testing = arguments[:1] == ["test"]
    try:
        with windows.staying_awake():
            set_up(testing)
    except KeyboardInterrupt:
        say("Interrupted. Run this again to resume.")
        return 130
    except OSError as error:
        say(f"The install did not finish: {error}. Fix that, and run this again to resume.")
        return 1
    module = ["pytest", *arguments[1:]] if testing else ["app", *arguments]
    if testing:
        os.chdir(HOME)
        os.environ.pop("SOLOTRON_COMMAND", None)
    else:  # for the commands that messages suggest
        script = f'"{sys.argv[0]}"' if " " in sys.argv[0] else sys.argv[0]
        os.environ.setdefault("SOLOTRON_COMMAND", f"python {script}")
    return hand_over([str(PYTHON), "-P", "-m", *module])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
