"""The CUDA kernels against the naive network, and planted faults that these tests must catch."""

import pytest

from model.backends.cuda import products
from model.backends.cuda.gpu import CudaGpu, gpu_of
from tests.gpu import CUDA, cases, computes_in, fused

pytestmark = pytest.mark.gpu
FAULTS = AssertionError, RuntimeError  # a wrong result, or an error from the GPU
IN_CI = {("odd", "int4"), ("qwen3", "bf16"), ("sparse", "fp16"), ("heads of 80", "int8")}
IN_CI |= {(name, "fp32") for name in ("neox", "bloom", "sliding", "many tiles")}


@pytest.mark.any_capability
@pytest.mark.parametrize(("name", "precision"), cases(fused.EVERY_CASE, IN_CI))
def test_contract(cuda_gpu, gpu, name, precision):
    steps = 4 if gpu else 12
    fused.check_kernels(cuda_gpu, name, precision, steps=steps)
    if precision in fused.HALF_TYPES:
        fused.check_kernels(
            cuda_gpu, name, precision, computes_in(fused.HALF_TYPES[precision]), steps
        )


@pytest.mark.any_capability
@pytest.mark.parametrize("vocab", cases([7, 1031, 50257, 250_002], {1031}))
def test_sampler(cuda_gpu, gpu, vocab):
    fused.check_sampler(cuda_gpu, vocab, rounds=20, rows=4 if gpu else 16)


@pytest.mark.any_capability
def test_overflow(cuda_gpu, notices):
    fused.check_overflow(cuda_gpu, notices)


@pytest.mark.any_capability
def test_steps_that_were_begun_ahead(cuda_gpu):
    fused.check_steps_ahead(cuda_gpu)


@pytest.mark.any_capability
@pytest.mark.simulated
def test_a_large_matrix_is_expanded_in_bands(cuda_gpu, gpu, monkeypatch):
    monkeypatch.setattr(products, "_EXPANDED_BYTES", 8000)
    gpu.history = []
    fused.check_kernels(cuda_gpu, "odd", "int4", steps=2)
    launched = [name for name, _ in gpu.history]
    assert launched.count("expand") > 2 * launched.count("finish")


BARRIERS = [
    ("many tiles", "if (start) __syncthreads();", ""),
    ("wide heads", "    }\n    __syncthreads();\n\n", "    }\n"),
    ("wide heads", "__syncthreads();\n  if (!finishes)", "if (!finishes)"),
    ("odd", "__syncthreads();  // the new key", "//"),
    ("odd", "total = total;\n  __syncthreads();", "total = total;"),
]
ONE_TOO_FAR = [
    ("odd", "member < SUMS && own < outputs", "member < SUMS && own <= outputs"),
    ("odd", "if (column + i < size)", "if (size && column + i <= size)"),
    ("odd", "seen[a] = at < end", "seen[a] = at <= end"),
    ("odd", "threadIdx.x; i < width;", "threadIdx.x; i <= width;"),
]


@pytest.mark.any_capability
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("name", "old", "new"), cases(BARRIERS + ONE_TOO_FAR, {BARRIERS[-1], ONE_TOO_FAR[-1]})
)
def test_planted_faults_are_caught(name, old, new, plant):
    plant(old, new)
    with pytest.raises(FAULTS):
        fused.check_kernels(gpu_of(CUDA), name, "fp32", steps=1)


@pytest.mark.any_capability
@pytest.mark.simulated
def test_a_planted_missing_wait_is_caught(cuda_gpu, monkeypatch):
    """The host then reads tokens that the GPU has not chosen yet."""
    fused.check_sampler(cuda_gpu, 7, rounds=3)
    monkeypatch.setattr(CudaGpu, "mark", lambda self: lambda: None)
    with pytest.raises(AssertionError):
        fused.check_sampler(cuda_gpu, 7, rounds=3)
