"""Records a step as a CUDA graph, for our kernels and for torch's operations alike."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...machine import vram

Replay = Callable[[], Tensor]
Recorder = Callable[[Callable[[], Tensor]], Replay]


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Protects a CUDA graph capture from the destruction of other graphs.

    A graph that the garbage collector destroys meanwhile spoils the capture (pytorch#161037).
    One that is destroyed later frees its stream's cuBLAS workspace, which another model's graphs
    may point to (pytorch#193402). With the workspaces cleared, the capture makes one in its own
    memory pool, and that lasts as long as its graph.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        torch._C._cuda_clearCublasWorkspaces()
        yield
    finally:
        if collecting:
            gc.enable()
        torch._C._cuda_clearCublasWorkspaces()


class CudaRecorder:
    """Records steps into graphs that share one memory pool; they never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, step: Callable[[], Tensor]) -> Replay:
        with vram.CAPTURE_LOCK, torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                step()  # warm up, since libraries cannot initialise during a capture
            torch.cuda.current_stream().wait_stream(self._stream)
            graph = torch.cuda.CUDAGraph()
            capture = torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            )
            with _undisturbed(), capture:
                output = step()

        def replay() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return output

        return replay
