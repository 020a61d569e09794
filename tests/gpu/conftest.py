import pytest

from benchmarks import synthetic
from model.backends.cuda.gpu import gpu_of
from model.backends.cuda.kernels import Source
from tests.gpu import CUDA

FILES = ("attention", "product", "rows", "sample")


@pytest.fixture
def cuda_gpu(gpu):
    return gpu_of(CUDA)


@pytest.fixture
def plant(monkeypatch):
    """Changes one place in the CUDA source, for every model that is loaded afterwards."""
    text = Source.text

    def change(old, new):
        assert max(text(Source(file)).count(old) for file in FILES) == 1
        monkeypatch.setattr(Source, "text", lambda source: text(source).replace(old, new))
        gpu_of.cache_clear()

    yield change
    gpu_of.cache_clear()


@pytest.fixture(scope="session")
def real_size(tmp_path_factory, pytestconfig):
    """A folder like ruGPT-2's. For the simulated GPU it has fewer and narrower layers."""
    sizes = (2, 128) if pytestconfig.option.simulated_gpu else (24, 1024)
    synthetic.write_rugpt2(folder := tmp_path_factory.mktemp("real size"), *sizes)
    return {"source": folder, "num_attention_heads": sizes[1] // 64}
