"""Training the models that only transformers runs, with peft for a LoRA."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mpu_compat.messages import Message

from ... import report
from ...backends import Backend, is_out_of_memory
from ...backends.transformers import Transformers
from ...checkpoints.options import read_json, with_text_settings
from ...checkpoints.record import Weight
from ...checkpoints.writing import write_safetensors
from ...errors import ModelError, cause_of
from ...files.whole_files import write_json
from ...loading import transformers_model
from ...loading.export import write_config
from ...networks.foreign import store_in_format
from ...networks.formats import FP32, Linear
from ...networks.quantised import QuantisedLinear
from ...quiet import quiet_transformers
from ..options import Options
from ..planning.memory import Layout
from .learner import SAMPLING, Base, Learner
from .lora import Frozen
from .origin import Origin

_DROPOUT = re.compile(r"(.*_)?(dropout|pdrop)(_prob|_rate)?")
# transformers uses these layers' weights directly, which would bypass an adapter.
_NOT_ADAPTED = {"mamba": {"out_proj", "dt_proj", "x_proj"}, "rwkv": {"output", "value"}}


class TransformersLearner(Learner):
    network: Any
    _adapted: Any  # peft's wrapper, or None

    def __init__(self, origin: Origin, layout: Layout, options: Options) -> None:
        super().__init__()
        self._origin, self.writes_adapter = origin, layout.method == "lora"
        self._settings, stored = origin.checkpoint.standard_form(origin.checkpoint)
        changes = dict.fromkeys(filter(_DROPOUT.fullmatch, self._settings), options.dropout)
        if self._settings["model_type"] == "rwkv":
            changes["rescale_every"] = 0  # or each evaluation would divide the weights in place
        dropping = replace(
            origin.checkpoint, standard_form=lambda _: (self._settings | changes, stored)
        )
        dtype = layout.format.float_type(origin.checkpoint.dtype)
        self.network = network = transformers_model.build(dropping, dtype)
        try:
            with quiet_transformers():
                if origin.rows > origin.checkpoint.config.vocab:
                    network.resize_token_embeddings(origin.rows, mean_resizing=False)
                self._adapted = self._add_loras(options) if self.writes_adapter else None
                if layout.format != FP32:
                    self._store_in_format(layout)
                network.to(layout.device)
                if not self.writes_adapter:
                    network.requires_grad_()
                if origin.has_special_rows:
                    ends = network.get_input_embeddings(), network.get_output_embeddings()
                    tables = [layer.weight for layer in ends]
                    self.begin_special_rows(tables, origin, self.writes_adapter)
                    if ends[0].padding_idx in origin.reserved_ids:  # that row gets no gradient
                        ends[0].padding_idx = None
                self._find_head(layout.device)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise ModelError(
                Message(
                    "This kind of model cannot be trained in this way ({}). Try --precision "
                    "fp32, or --method full.",
                    cause_of(error),
                )
            ) from None

    def _add_loras(self, options: Options) -> Any:
        import peft

        network, head = self.network, self.network.get_output_embeddings()
        layers = {
            name.rpartition(".")[2]: layer
            for name, layer in network.named_modules()
            if isinstance(layer, nn.Linear | Conv1D) and layer is not head
        }
        # If a model has plain linear layers, a subclass is something else, such as a router.
        plain = {name for name, layer in layers.items() if type(layer) in (nn.Linear, Conv1D)}
        targets = plain or set(layers)
        for family, names in _NOT_ADAPTED.items():
            if family in self._settings["model_type"]:
                targets -= names
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=options.lora_rank,
            lora_alpha=options.alpha,
            target_modules=sorted(targets),
            target_parameters=self._expert_stacks() if self._origin.full_lora else None,
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        )
        return peft.get_peft_model(network, config)

    def _expert_stacks(self) -> list[str] | None:
        """Returns the names of expert weights, which are 3-D parameters, not linear layers."""
        names = {
            ".".join(f"{name}.{key}".split(".")[-2:])
            for name, layer in self.network.named_modules()
            if "Experts" in type(layer).__name__
            for key, weight in layer.named_parameters(recurse=False)
            if weight.dim() == 3
        }
        return sorted(names) or None

    def embedding(self) -> Tensor:
        table: Tensor = self.network.get_input_embeddings().weight
        return table

    def _store_in_format(self, layout: Layout) -> None:
        network = self.network
        store_in_format(network, layout.format, torch.float32)
        head = network.get_output_embeddings()
        for name, layer in list(network.named_modules()):
            if isinstance(layer, Linear | QuantisedLinear) and layer is not head:
                network.set_submodule(name, Frozen(layer))

    def _find_head(self, device: torch.device) -> None:
        """Sets `head` to the output layer if that alone turns hidden states into the logits.

        Otherwise `head` is the identity and `hidden_states` returns logits, so they cannot be
        computed in chunks.
        """
        tokens = torch.arange(4, device=device)[None] * (self._origin.checkpoint.config.vocab // 4)
        self.head = nn.Identity()
        with torch.no_grad():
            logits = self.hidden_states(tokens)
            try:
                self.head = self.network.get_output_embeddings()
                if torch.equal(self.head(self.hidden_states(tokens)), logits):
                    return
            except (AttributeError, RuntimeError, TypeError):
                pass
        self.head = nn.Identity()

    def hidden_states(self, tokens: Tensor) -> Tensor:
        whole = isinstance(self.head, nn.Identity)
        with quiet_transformers():
            body = self.network if whole else self.network.base_model
            output = body(input_ids=tokens, use_cache=False)
        result: Tensor = output.logits if whole else output.last_hidden_state
        return result

    def use_checkpointing(self) -> None:
        if not self.network.supports_gradient_checkpointing:
            report.notice("This kind of model has no checkpointing, so it needs more memory.")
            return
        self.network.activation_checkpointing_enable()
        self.network.disable_input_require_grads()  # only reentrant checkpointing needs them

    def backend(self) -> Backend:
        config = replace(self._origin.checkpoint.config, vocab=self._origin.rows)
        return Transformers(self.network, config, torch.float32, SAMPLING)

    def write(self, folder: Path, base: Base) -> None:
        origin = self._origin
        with quiet_transformers():
            if self._adapted:
                self._write_adapter(folder, base)
            else:  # one file, so that it can be replaced atomically
                self.network.save_pretrained(folder, max_shard_size=1 << 50)
                grown = with_text_settings(self._settings, vocab_size=origin.rows)
                write_config(grown, origin.tokenizer, None, folder)
        _give_usual_mode(folder)

    def _write_adapter(self, folder: Path, base: Base) -> None:
        import peft

        self._adapted.active_peft_config.save_pretrained(folder)
        file = folder / "adapter_config.json"
        ours = {"base_model_name_or_path": base.name, "inference_mode": True}
        write_json(file, read_json(file) | ours)
        tensors = peft.get_peft_model_state_dict(
            self._adapted, save_embedding_layers=self._origin.has_special_rows
        )
        weights = {name: Weight.in_memory(tensor) for name, tensor in tensors.items()}
        write_safetensors(folder / "adapter_model.safetensors", weights, base.fingerprint)


def _give_usual_mode(folder: Path) -> None:
    """Gives weight files the folder's permissions, since safetensors makes them owner-only."""
    usual = folder.stat().st_mode & 0o666
    for file in folder.glob("*.safetensors"):
        with suppress(OSError):  # some disks have no modes
            file.chmod(usual)
