"""The eager decode step replayed as a CUDA graph, which removes the cost of launching kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from model import report
from model.backends.eager import Eager
from model.networks.gpt import GPT

SPAN_BUCKET = 256
Replay = Callable[[], Tensor]
Recorder = Callable[[Callable[[], Tensor]], Replay]


class CudaRecorder:
    """Records steps into graphs that share one memory pool; they never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, step: Callable[[], Tensor]) -> Replay:
        with torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                step()  # libraries set up their workspaces per stream, which a capture forbids
            torch.cuda.current_stream().wait_stream(self._stream)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                output = step()

        def replay() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return output

        return replay


class Graphed(Eager):
    name = "CUDA graphs"

    def __init__(
        self,
        network: GPT,
        arithmetic: torch.dtype,
        max_rows: int,
        new_recorder: Callable[[torch.device], Recorder] = CudaRecorder,
    ) -> None:
        self._new_recorder = new_recorder
        self._failed = False
        super().__init__(network, arithmetic, max_rows)

    def _adopt(self, cache: Tensor) -> None:
        super()._adopt(cache)
        self._graphs: dict[tuple[int, int], tuple[Tensor, Replay]] = {}  # they point into the cache
        self._recorder: Recorder | None = None

    def _step(self, tokens: list[list[int]], last: int) -> Tensor:
        if self._failed:
            return super()._step(tokens, last)
        rows = self.capacity_for(len(tokens))
        span = min((max(self.lengths) // SPAN_BUCKET + 1) * SPAN_BUCKET, self.context)
        spare = [0] * (rows - len(tokens))  # these write into rows that hold nothing
        inputs = torch.tensor([[new[0] for new in tokens] + spare, self.lengths + spare])
        if (rows, span) not in self._graphs:
            try:
                self._graphs[rows, span] = self._capture(inputs, span)
            except Exception as error:
                self._failed, self.name = True, Eager.name
                self._graphs.clear()
                cause = str(error).partition("\n")[0] or type(error).__name__
                report.notice(f"CUDA graphs failed ({cause}). Continuing without them, slower.")
                return super()._step(tokens, last)
        buffer, replay = self._graphs[rows, span]
        buffer.copy_(inputs, non_blocking=True)
        return replay()[: len(tokens)].clone()  # the next replay overwrites its output

    def _capture(self, inputs: Tensor, span: int) -> tuple[Tensor, Replay]:
        """Record on other inputs than the check uses, so that a frozen input shows."""
        decoy = torch.stack([(inputs[0] + 1) % self.network.config.vocab, inputs[1] + 1])
        decoy[1].clamp_(max=span - 1)  # it writes only to slots that a real step will overwrite
        buffer = decoy.to(self.device)
        self._recorder = self._recorder or self._new_recorder(self.device)
        replay = self._recorder(lambda: self.decode(buffer, span))
        buffer.copy_(inputs)
        replayed = replay().clone()
        expected = self.decode(buffer, span)
        tolerance = max(1e-4, 4 * torch.finfo(self.arithmetic).eps)
        if not torch.allclose(replayed, expected, tolerance, tolerance, equal_nan=True):
            raise RuntimeError("a replay differed from the eager step")
        return buffer, replay
