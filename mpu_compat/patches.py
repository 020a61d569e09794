"""What `install()` changes in torch and in Python itself."""

import builtins
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed
from torch import nn
from torch.overrides import TorchFunctionMode

from mpu_compat.parallel import ONE_PROCESS
from mpu_compat.safe_load import load

_CPU = torch.device("cpu")


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _patch(target: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


class _OnlyReplica(nn.Module):
    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def _one_process() -> None:
    def init_process_group(
        backend: Any = None,
        init_method: Any = None,
        timeout: Any = None,
        world_size: int = 1,
        **_: Any,
    ) -> None:
        if world_size > 1:
            raise ValueError(ONE_PROCESS)
        _patch(torch.distributed, is_initialized=_returning(True))

    idle = ("barrier", "broadcast", "all_reduce", "reduce", "new_group", "destroy_process_group")
    _patch(
        torch.distributed,
        **dict.fromkeys(idle, _returning(None)),
        init_process_group=init_process_group,
        is_initialized=_returning(False),
        get_rank=_returning(0),
        get_world_size=_returning(1),
        all_gather=lambda tensors, tensor, *args, **kwargs: tensors[0].copy_(tensor),
        _backend=None,  # these two are from before torch 1.0
        dist_backend=SimpleNamespace(GLOO="gloo", NCCL="nccl"),
    )
    for module in (nn.parallel, nn.parallel.distributed):
        _patch(module, DistributedDataParallel=_OnlyReplica)


class _CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            named = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return _CPU if named or type(value) is int else value

        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.to:
            args = tuple(map(moved, args))
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": moved(kwargs["device"])}
        return func(*args, **(kwargs or {}))


def _no_gpu() -> None:
    kinds = ("Long", "Int", "Byte", "Bool", "Float", "Half", "Double")
    idle = (
        "set_device",
        "synchronize",
        "empty_cache",
        "set_rng_state",
        "manual_seed",
        "manual_seed_all",
    )
    counters = ("memory_allocated", "max_memory_allocated", "memory_cached", "max_memory_cached")
    _patch(
        torch.cuda,
        **{f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in kinds},
        **dict.fromkeys(idle, _returning(None)),
        **dict.fromkeys(counters, _returning(0)),
        is_available=_returning(False),
        device_count=_returning(1),  # scripts divide by it
        current_device=_returning(_CPU),
        get_rng_state=lambda *args: torch.get_rng_state(),
    )
    _CudaMeansCpu().__enter__()  # type: ignore[no-untyped-call]


def _forgiving(set_state: Callable[..., None]) -> Callable[..., None]:
    """Wraps `set_state` to ignore a random state from another torch version, keeping the seed."""

    def attempt(*args: Any, **kwargs: Any) -> None:
        with suppress(RuntimeError):
            set_state(*args, **kwargs)

    return attempt


def _utf8_text() -> None:
    plain_open = io.open

    def utf8_open(
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if "b" not in mode and encoding in (None, "locale"):
            encoding = "utf-8-sig" if mode in ("r", "rt") else "utf-8"
        return plain_open(file, mode, buffering, encoding, *args, **kwargs)

    _patch(builtins, open=utf8_open)
    _patch(io, open=utf8_open)
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            with suppress(io.UnsupportedOperation):  # stdin, once it has been read from
                stream.reconfigure(encoding="utf-8")


def _portable_clear() -> None:
    system = os.system

    def run(command: str) -> int:
        if command != "clear":
            return system(command)
        return system("cls" if os.name == "nt" else "clear") if sys.stdout.isatty() else 0

    _patch(os, system=run)


def apply(on_gpu: bool) -> None:
    _one_process()
    if not on_gpu:
        _no_gpu()
    _patch(torch, load=load, set_rng_state=_forgiving(torch.set_rng_state))
    _patch(torch.cuda, set_rng_state=_forgiving(torch.cuda.set_rng_state))
    _utf8_text()
    _portable_clear()
