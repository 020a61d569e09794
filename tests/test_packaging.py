"""Every way to install gives working commands, from a folder with a `model` package of its own."""

import json
import shutil
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import CONTINUATION, PROMPT, ROOT, RUGPT2, environment, python, write_files

BUILT_FROM = ("app", "model", "mpu_compat", "solotron", "pyproject.toml", "README.md", "NOTICE")


def succeed(*arguments, **options):
    """An install compiles the CPU kernels anew, which is quicker without optimising."""
    done = python(*arguments, env=environment(PYTHONPATH="", NUMBA_OPT="0"), **options)
    assert done.returncode == 0, done.err
    return done.out


def as_folder(source):
    return source


def as_wheel(source):
    succeed("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ".", cwd=source)
    return next(source.glob("solotron-*-py3-none-any.whl"))


def as_git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *arguments], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("form", [as_folder, as_wheel, as_git_url])
@pytest.mark.slow
def test_an_install_gives_working_commands(form, tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in BUILT_FROM:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, source)
    # It borrows this environment's libraries, but not its link to the checkout: no network needed.
    venv.create(home := tmp_path / "env")
    packages, scripts = (
        Path(sysconfig.get_path(name, "venv", {"base": home})) for name in ("purelib", "scripts")
    )
    (packages / "libraries.pth").write_text(
        f"import sys; sys.path += {site.getsitepackages()!a}", encoding="ascii"
    )
    own = scripts / "python"
    succeed(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        form(source),
        program=own,
        cwd=tmp_path,
    )

    for pattern in (
        "app/ui/static/*",
        "app/ui/messages/*.toml",
        "model/backends/cuda/kernels/*.cu*",
    ):
        shipped = {path.name for path in packages.glob(pattern)}
        assert shipped and shipped == {path.name for path in ROOT.glob(pattern)}
    assert list(packages.glob("solotron-*.dist-info/licenses/NOTICE"))
    checkout = write_files(tmp_path / "ruGPT2", {"model/__init__.py": "raise SystemExit('theirs')"})
    backend = "kernels" if form is as_wheel else "torch"  # compiling them once is enough
    flags = (*RUGPT2, "--prompt", PROMPT, "--greedy", "--max-new-tokens", 5, "--backend", backend)
    assert (
        succeed(*flags, program=scripts / "generate", cwd=checkout) == f"{PROMPT}{CONTINUATION}\n"
    )
    loading = f"solotron.load({str(RUGPT2[1])!a}, None, 4, backend={backend!a})"
    script = f"import solotron; print(ascii({loading}.encode('a')))"
    assert json.loads(succeed("-c", script, program=own, cwd=checkout))
    assert "perplexity" in succeed("--help", program=scripts / "solotron", cwd=checkout)
    assert (
        json.loads(succeed("-m", "app", "inspect", *RUGPT2, "--json", program=own, cwd=checkout))[
            "layers"
        ]
        == 2
    )
