"""The image's dependency layer. The Dockerfile runs it beside start.py, with a torch variant."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import start
from app.launcher import pip_output
from model.machine import gpus


def share_base_packages(folder: Path) -> None:
    """The base's torch and apex stay in use, and its numpy too if that is new enough."""
    where = {"base": str(start.VENV)}
    own = Path(sysconfig.get_path("purelib", "venv", where))
    (own / "base.pth").write_text(f"import site; site.addsitedir({str(folder)!r})\n", "utf-8")
    path = start.HOME / "constraints.txt"
    pins = path.read_text(encoding="utf-8").splitlines(keepends=True)
    path.write_text("".join(p for p in pins if not p.startswith(("torch==", "numpy=="))), "utf-8")
    os.environ["PIP_CONSTRAINT"] = str(path)  # NVIDIA's images set pins of their own here


def main(variant: str) -> bool:
    if variant not in gpus.BUILDS:
        sys.exit(f"TORCH_VARIANT must be one of {', '.join(gpus.BUILDS)}.")
    make = [sys.executable, "-m", "venv", "--system-site-packages", str(start.VENV)]
    if subprocess.run(make, capture_output=True).returncode:  # no ensurepip: use the base's pip
        subprocess.run([*make, "--without-pip"], check=True)
    start.update_pip()

    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        start.say("The base image has torch: keeping it.")
        share_base_packages(Path(torch.origin).parents[1])
    elif not start.install_torch(variant):
        return False
    project = tomllib.loads((start.HOME / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return start.pip_install(*(d for d in project["dependencies"] if not d.startswith("torch")))


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1]) else pip_output.ending(start.LOG))
