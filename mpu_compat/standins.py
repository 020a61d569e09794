"""`install()`: the modules that 2019 Megatron scripts import, under the names that they use."""

import collections.abc
import importlib.util
import math
import sys
import sysconfig
from collections.abc import Callable, Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch

import mpu_compat
from mpu_compat import fp16, patches, yttm
from mpu_compat.gpu import gpu_failure
from mpu_compat.layer_norm import LayerNorm, proven_fused_class

Contents = Callable[[], dict[str, Any]]
_TRAINING_ONLY = {
    *("boto3", "botocore", "deepspeed", "ftfy", "langdetect", "nltk", "pandas", "requests"),
    *("sentencepiece", "tensorboard", "tensorboardX", "wandb"),
}
_MPU_PARTS = ("cross_entropy", "initialize", "layers", "mappings", "random", "transformer")


class _Placeholder(type):
    """A stand-in for a missing name. It can be imported and subclassed, but calling it raises."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _placeholder(f"{cls.__name__}.{name}")

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"The script used {cls.__name__}, which is not installed. mpu_compat stands in only "
            "for what generation needs: install that package, or drop the option that uses it."
        )


def _placeholder(name: str) -> _Placeholder:
    return _Placeholder(name, (Exception,), {})  # an exception, so that `except` can name it


class _Finder:
    """Makes modules from dictionaries. Any name that one lacks is a placeholder."""

    def __init__(self, contents_of: Callable[[str], Contents | None]) -> None:
        self._contents_of = contents_of

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        contents = self._contents_of(name)
        loader: Any = self
        return (
            ModuleSpec(name, loader, loader_state=contents, is_package=True) if contents else None
        )

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        root = _placeholder(module.__name__)
        vars(module).update(module.__spec__.loader_state(), __getattr__=lambda n: getattr(root, n))


def _mpu() -> dict[str, Any]:
    return {name: getattr(mpu_compat, name) for name in mpu_compat.__all__}


def _fp16(on_gpu: bool) -> dict[str, Any]:
    class FP16_Module(fp16.FP16_Module):
        _dtype = torch.float16 if on_gpu else torch.float32  # most CPUs only emulate float16

    return {
        "FP16_Module": FP16_Module,
        "fp32_to_fp16": fp16.fp32_to_fp16,
        "fp16_to_fp32": fp16.fp16_to_fp32,
    }


def _gpt2_tokenizer() -> dict[str, Any]:
    import transformers

    class GPT2Tokenizer(transformers.GPT2Tokenizer):  # type: ignore[misc]
        @property
        def encoder(self) -> Any:
            return self.get_vocab()

        @property
        def decoder(self) -> Any:
            return {token: piece for piece, token in self.get_vocab().items()}

    return {"GPT2Tokenizer": GPT2Tokenizer}


def _replacements(on_gpu: bool) -> dict[str, Contents]:
    """Returns, by name, the stand-ins that replace the checkout's or the environment's modules."""
    real_yttm = yttm.real_package()
    modules: dict[str, Contents] = {
        "youtokentome": lambda: {
            "BPE": yttm.BPE,
            "OutputType": yttm.OutputType,
            "hidden": real_yttm,
        },
        "transformers.tokenization_gpt2": _gpt2_tokenizer,
        "torch._six": lambda: {
            "inf": math.inf,
            "nan": math.nan,
            "string_classes": (str, bytes),
            "int_classes": int,
            "container_abcs": collections.abc,
        },
    }
    half = _fp16(on_gpu)
    for parent in ("", "src."):
        modules |= {f"{parent}mpu{part}": _mpu for part in ("", *(f".{p}" for p in _MPU_PARTS))}
        modules |= {
            f"{parent}fp16{p}": half.copy for p in ("", ".fp16", ".fp16util", ".loss_scaler")
        }
    if not (on_gpu and proven_fused_class(torch.device("cuda", torch.cuda.current_device()))):
        norm = {"FusedLayerNorm": LayerNorm}
        modules |= {"apex": dict, "apex.optimizers": dict, "apex.amp": dict}
        modules |= {
            "apex.normalization": norm.copy,
            "apex.normalization.fused_layer_norm": norm.copy,
        }
    if importlib.util.find_spec("tensorboard") is None:
        modules["torch.utils.tensorboard"] = dict
    return modules


def _for_missing(name: str) -> Contents | None:
    """Returns a stand-in for a missing package, but only if a script is importing it.

    Libraries probe for optional packages, so they must still get an ImportError.
    """
    if name != "six" and name.partition(".")[0] not in _TRAINING_ONLY:
        return None
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    libraries = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), "<frozen")
    if (
        frame.f_code.co_filename.startswith(libraries)
        or "site-packages" in frame.f_code.co_filename
    ):
        return None
    six = {
        "PY2": False,
        "PY3": True,
        "string_types": (str,),
        "text_type": str,
        "binary_type": bytes,
    }
    return six.copy if name == "six" else dict


@cache
def install() -> None:
    """Patch this process for old Megatron code. Call it before importing that code."""
    on_gpu = gpu_failure(torch.device("cuda")) is None
    replacements = _replacements(on_gpu)
    for name in replacements:
        sys.modules.pop(name, None)
    sys.meta_path.insert(0, _Finder(replacements.get))
    sys.meta_path.append(_Finder(_for_missing))
    patches.apply(on_gpu)
