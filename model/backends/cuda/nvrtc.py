"""NVIDIA's compiler library, which comes in torch's CUDA wheels, so that no toolkit is needed."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch


def candidates(cuda: str, torch_folder: Path, platform: str = sys.platform) -> Iterator[str]:
    """Yields NVRTC's paths in torch's wheels, then its bare name for the system to find."""
    major, packages = cuda.partition(".")[0], torch_folder.parent / "nvidia"
    windows = platform == "win32"
    name = f"nvrtc64_{major}0_0.dll" if windows else f"libnvrtc.so.{major}"
    kind = "bin" if windows else "lib"
    folders = (torch_folder / "lib", packages / "cuda_nvrtc" / kind, packages / f"cu{major}" / kind)
    yield from (str(folder / name) for folder in folders if (folder / name).is_file())
    yield name


class Compiler:
    def __init__(self, cuda: str) -> None:
        found = list(candidates(cuda, Path(torch.__file__).parent))
        if Path(found[0]).is_absolute():  # NVRTC opens its builtins by name, so preload them
            for part in Path(found[0]).parent.glob("*nvrtc-builtins*"):
                with suppress(OSError):
                    ctypes.CDLL(str(part))
        self._library: Any = ctypes.CDLL(found[0])
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor = c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self.version = f"{major.value}.{minor.value}"

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} gave {self._library.nvrtcGetErrorString(code).decode()}")

    def _fetch(self, what: str, program: c_void_p) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{what}Size", program, byref(size))
        self._call(f"nvrtcGet{what}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    def compile(self, text: str, architecture: str, *more_options: str) -> tuple[bytes, str]:
        """Returns a cubin and the log. A driver older than this compiler would refuse its PTX."""
        program = c_void_p()
        options = [option.encode() for option in (f"-arch={architecture}", *more_options)]
        self._call(
            "nvrtcCreateProgram", byref(program), text.encode(), b"kernels.cu", 0, None, None
        )
        try:
            array = (c_char_p * len(options))(*options)
            failed = self._library.nvrtcCompileProgram(program, len(options), array)
            log = self._fetch("ProgramLog", program).decode(errors="replace").strip("\0\n ")
            if failed:
                raise RuntimeError(f"NVRTC {self.version} failed: {log}")
            return self._fetch("CUBIN", program), log
        finally:
            self._library.nvrtcDestroyProgram(byref(program))
