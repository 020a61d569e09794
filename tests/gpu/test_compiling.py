"""NVRTC needs no GPU: finding it, what it makes of the kernels, and keeping the results."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import product

import pytest

from model.backends.cuda import store, tuning
from model.backends.cuda.gpu import driver_name
from model.backends.cuda.kernels import Source, format_number
from model.backends.cuda.nvrtc import Compiler, candidates
from model.backends.cuda.products import Matrix
from model.networks.formats import FLOAT_FORMATS, FORMATS
from tests.contract import SHAPES, network_of
from tests.support import unavailable, write_files

PACKAGES = {"12.6": "nvidia-cuda-nvrtc-cu12", "13.0": "nvidia-cuda-nvrtc"}
TARGETS = [("12.6", f"sm_{number}") for number in (52, 61, 75, 89)]
TARGETS += [("13.0", f"sm_{number}") for number in (86, 120)]


@cache
def compiler_for(cuda):
    """The one in torch's build for that version: 12.6 serves the GTX 9xx and 10xx."""
    try:
        version(PACKAGES[cuda])
    except PackageNotFoundError:
        unavailable(f"NVRTC {cuda}")
    found = Compiler(cuda)
    assert found.version == cuda
    return found


def product_sources(row_counts):
    for precision, shape in product(FORMATS, ("odd", "qwen3")):
        layer = network_of(SHAPES[shape], precision).transformer.layers[0].mlp.dense_h_to_4h
        matrix = Matrix(layer)
        for rows in row_counts:
            yield from (matrix.source(rows, s) for s in tuning.candidates(matrix, rows) if s)


@pytest.mark.parametrize("which", ["a share", pytest.param("all", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("cuda", "architecture"), TARGETS)
@pytest.mark.slow
def test_every_variant_compiles_and_one_row_stays_in_registers(cuda, architecture, which):
    """The targets' shares differ, and together they hold every variant."""
    compiler = compiler_for(cuda)
    one_row = {Source("rows"), Source("sample"), *product_sources([1])}
    for size, dtype in product((64, 80, 96, 128), FLOAT_FORMATS):
        one_row.add(Source.of("attention", SIZE=size, FORMAT=format_number(dtype)))
    sources = sorted(one_row | set(product_sources([2, 4, 8])), key=repr)
    if which == "a share":
        share = sources[TARGETS.index((cuda, architecture)) :: len(TARGETS)]
        sources = list({Source("rows"), Source("sample"), *share})

    def compiled(source):
        return compiler.compile(source.text(), architecture, "--ptxas-options=-v")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for source, (cubin, log) in zip(sources, pool.map(compiled, sources)):
            spilled = set(re.findall(r"(\d+) bytes spill", log))
            assert cubin.startswith(b"\x7fELF") and spilled and "warning" not in log, source
            assert spilled == {"0"} or source not in one_row, source


def test_a_compilers_error_is_passed_on():
    with pytest.raises(RuntimeError, match=r"NVRTC 12\.6 failed.*nonsense"):
        compiler_for("12.6").compile("nonsense x;", "sm_61")


@pytest.mark.windows
@pytest.mark.parametrize(
    ("platform", "cuda", "file"),
    [
        ("win32", "12.6", "torch/lib/nvrtc64_120_0.dll"),
        ("win32", "13.0", "torch/lib/nvrtc64_130_0.dll"),
        ("win32", "12.6", "nvidia/cuda_nvrtc/bin/nvrtc64_120_0.dll"),
        ("linux", "12.6", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        ("linux", "13.0", "nvidia/cu13/lib/libnvrtc.so.13"),
    ],
)
def test_the_library_is_found_where_torchs_wheels_put_it(platform, cuda, file, tmp_path):
    def found():
        return list(candidates(cuda, packages / "torch", platform))

    packages = write_files(tmp_path / "Мои пакеты", {"torch/lib/nvrtc64_112_0.dll": ""})
    assert found() == [(packages / file).name]
    write_files(packages, {file: ""})
    assert found() == [str(packages / file), (packages / file).name]
    assert driver_name(platform) == {"win32": "nvcuda.dll", "linux": "libcuda.so.1"}[platform]


@pytest.mark.windows
@pytest.mark.parametrize(
    "damage",
    [
        lambda kept: b"",
        lambda kept: kept[:-1],
        lambda kept: kept[:-1] + b"?",
        lambda kept: kept.replace(b"kernels 1", b"kernels 2"),
    ],
)
def test_what_was_kept_is_used_unless_it_is_damaged(damage):
    assert store.remembered("source", lambda: b"first") == b"first"
    assert store.remembered("source", lambda: b"second") == b"first"
    [file] = store.folder().iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert store.remembered("source", lambda: b"third") == b"third"
    assert store.remembered("source", lambda: b"fourth") == b"third"
    assert store.remembered("changed source", lambda: b"fifth") == b"fifth"


@pytest.mark.windows
def test_a_folder_that_cannot_be_written_does_no_harm():
    write_files(store.folder().parent, {store.folder().name: "a file in the way"})
    assert store.remembered("source", lambda: b"first") == b"first"
