"""Any causal model that transformers can build, with the weights that our own reader gives it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from model import report
from model.checkpoints.record import Checkpoint, some
from model.errors import ModelError, Unsupported
from model.generation.scheduler import is_out_of_memory
from model.loading.building import narrowed
from model.loading.placement import Plan
from model.networks.config import TransformersConfig
from model.networks.formats import Int8Linear
from mpu_compat.layers import ColumnParallelLinear

_STATE_ARGUMENTS = ("cache", "past_key_values", "state")


@contextmanager
def _quiet() -> Iterator[None]:
    """What transformers would log while loading is turned into errors here."""
    logs = transformers.logging
    verbosity, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()


def _build(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    assert isinstance(checkpoint.config, TransformersConfig)
    settings = checkpoint.config.settings
    kind = settings["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise Unsupported(f"the model type {kind!r}, whose code is not part of transformers")
    config_class = transformers.CONFIG_MAPPING[kind]
    if config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Unsupported(f"a network that does not continue text ({kind!r})")
    if kind == "rwkv":  # it would fetch and compile a CUDA kernel wherever ninja is installed
        transformers.models.rwkv.modeling_rwkv.is_ninja_available = lambda: False

    weights = {}
    for done, (name, weight) in enumerate(checkpoint.weights.items()):
        report.progress("Loading weights", done + 1, len(checkpoint.weights))
        tensor = weight.read()
        weights[name] = (
            narrowed(tensor, dtype) if tensor.dim() == 2 and tensor.is_floating_point() else tensor
        )
    try:
        with _quiet():
            network, faults = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[
                config_class
            ].from_pretrained(
                None,
                config=config_class.from_dict(dict(settings)),
                state_dict=weights,
                dtype=dtype,
                output_loading_info=True,
            )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:300]
        raise ModelError(
            f"transformers cannot build this model ({cause}). Check that config.json is its own."
        ) from None
    if faults["missing_keys"]:
        raise ModelError(
            f"The checkpoint lacks {some(faults['missing_keys'])}. Give a complete one."
        )
    if extra := [
        n for n in faults["unexpected_keys"] if not n.endswith(("attention.bias", "masked_bias"))
    ]:
        raise Unsupported(f"weights that this kind of network does not have ({some(extra)})")
    return network.eval().requires_grad_(False)


def _store_narrow(network: Any, plan: Plan, fast: Callable[[nn.Module], nn.Module]) -> None:
    """Leave the matrices in their narrow type, and compute everything in the plan's."""
    head = network.get_output_embeddings()
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Linear:
            bias = (
                None if layer.bias is None else nn.Parameter(layer.bias.to(plan.arithmetic), False)
            )
            stand_in: nn.Module
            if plan.storage == torch.int8 and layer is not head:  # it loses the most by rounding
                stand_in = Int8Linear(layer.weight, bias)
            else:
                with torch.device("meta"):
                    stand_in = ColumnParallelLinear(layer.in_features, layer.out_features)
                stand_in.weight, stand_in.bias = (
                    nn.Parameter(layer.weight.contiguous(), False),
                    bias,
                )
            network.set_submodule(name, fast(stand_in))
        elif type(layer) is nn.Embedding:
            layer.register_forward_hook(lambda _, __, rows: rows.to(plan.arithmetic))
        else:
            for key, parameter in layer.named_parameters(recurse=False):
                setattr(layer, key, nn.Parameter(parameter.to(plan.arithmetic), False))


class TransformersReader:
    name = "transformers"

    def __init__(self, checkpoint: Checkpoint, plan: Plan, kernels: Any) -> None:
        """`kernels` is the CPU kernels' module, where they can be used."""
        self._cores_for = kernels.cores_for if kernels else nullcontext
        self._device, self._arithmetic = plan.device, plan.arithmetic
        stored = checkpoint.dtype if checkpoint.dtype.itemsize == 2 else torch.float16
        dtype = stored if plan.storage == torch.int8 else plan.storage
        self._adopt(_build(checkpoint, dtype))
        if kernels or plan.storage != plan.arithmetic:
            try:
                _store_narrow(self._network, plan, kernels.KernelLinear if kernels else lambda x: x)
                self._network.to(plan.device)
                self.read(self.read(None, [0, 0], 1)[1], [0], 1)
                self.name += " on CPU kernels" if kernels else ""
                return
            except (AttributeError, RuntimeError, TypeError):  # it reaches into its layers' weights
                del self._network
                self._cores_for = nullcontext
                report.notice(f"This kind of model keeps its weights in {plan.arithmetic}.")
                self._adopt(_build(checkpoint, plan.arithmetic))
        self._network.to(plan.device)

    def _adopt(self, network: Any) -> None:
        self._network = network
        arguments = inspect.signature(network.forward).parameters
        self._state_argument = next((n for n in _STATE_ARGUMENTS if n in arguments), None)
        self._trims = "logits_to_keep" in arguments

    def widen(self) -> bool:
        narrow, self._arithmetic = self._arithmetic != torch.float32, torch.float32
        if narrow:
            self._network.float()
        return narrow

    def rewind(self, state: Any, by: int) -> bool:
        layers = getattr(state, "layers", None)  # sliding and recurrent layers have let go
        if not layers or any(type(layer).__name__ != "DynamicLayer" for layer in layers):
            return False
        state.crop(-by)
        return True

    def read(self, state: Any, tokens: list[int], last: int) -> tuple[Tensor, Any]:
        key = self._state_argument
        if key is None:  # it has no cache: the state is the text
            text = (state or []) + tokens
            return self._call(text, last).logits[0, -last:].float(), text
        recurrent = any("Dynamic" not in type(x).__name__ for x in getattr(state, "layers", ()))
        if recurrent and len(tokens) > 1:  # such layers may resume only one token at a time
            steps = [self.read(state, [token], 1)[0] for token in tokens]
            return torch.cat(steps[-last:]), state
        output = self._call(tokens, last, use_cache=True, **{key: state})
        return output.logits[0, -last:].float(), output[key]

    def _call(self, tokens: list[int], last: int, **arguments: Any) -> Any:
        if self._trims:
            arguments["logits_to_keep"] = last
        ids = torch.tensor([tokens]).to(self._device, non_blocking=True)
        with self._cores_for(len(tokens)):
            return self._network(input_ids=ids, **arguments)
