"""Training our own networks: every GPT, RWKV-4 and LightConv."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from ...backends import Backend
from ...backends.eager import Eager
from ...backends.recurrent import Recurrent
from ...checkpoints.record import HEAD, Checkpoint, Weight
from ...loading.building import build_network
from ...loading.placement import Plan
from ...networks.dropout import set_rates
from ...networks.formats import Linear
from ...networks.gpt import GPT
from ...networks.quantised import QuantisedLinear
from ..options import Options
from ..planning.memory import Layout
from . import results
from .learner import SAMPLING, Base, Learner, with_more_rows
from .lora import LoRA
from .origin import Origin


class OwnLearner(Learner):
    network: Any

    def __init__(self, origin: Origin, layout: Layout, options: Options) -> None:
        super().__init__()
        self._origin, self._options, self._full = origin, options, layout.method == "full"
        plan = Plan(layout.device, layout.format, torch.float32, SAMPLING)
        self.network = network = build_network(origin.checkpoint, plan, exact_head=True)
        self.head, self.logit_cap = network.head.linear, network.head.cap
        network.requires_grad_(self._full)
        self._loras = {} if self._full else self._add_loras()
        self.writes_adapter = not self._full and results.takes_adapter(origin.checkpoint)
        if origin.has_special_rows:
            self._add_rows()
        rates = options.model_dump()
        own_rates = {kind: rates[f"{kind}_dropout"] for kind in ("input", "relu", "weight")}
        set_rates(network, {"hidden": options.dropout, "attention": options.dropout, **own_rates})  # type: ignore[dict-item]

    def _add_loras(self) -> dict[str, LoRA]:
        """Wraps every linear layer of every block in a LoRA, and returns the LoRAs by name."""
        in_blocks, loras = set(self.network.stack().modules()), {}
        for name, layer in list(self.network.named_modules()):
            if layer in in_blocks and isinstance(layer, Linear | QuantisedLinear):
                loras[name] = LoRA(layer, self._options.lora_rank, self._options.alpha)
                self.network.set_submodule(name, loras[name])
        return loras

    def _add_rows(self) -> None:
        network, rows = self.network, self._origin.rows
        # In an adaptive softmax, the last matrix is that of the rarest words.
        matrices = [weight for weight in self.head.parameters() if weight.dim() == 2]
        tables = [next(network.parameters()), matrices[-1]]
        if (bias := getattr(self.head, "bias", None)) is not None:
            tables.append(bias)
        for table in {id(table): table for table in tables}.values():
            table.data = with_more_rows(table.data, rows - network.config.vocab)
        network.config = replace(network.config, vocab=rows)
        self.begin_special_rows(tables, self._origin, alone=not self._full)

    def embedding(self) -> Tensor:
        table: Tensor = next(self.network.parameters())
        return table

    def hidden_states(self, tokens: Tensor) -> Tensor:
        hidden: Tensor = self.network(tokens)
        return hidden

    def use_checkpointing(self) -> None:
        def run(forward: Any, *inputs: Any) -> Any:
            training = torch.is_grad_enabled()
            return (
                recomputed(forward, *inputs, use_reentrant=False) if training else forward(*inputs)
            )

        for block in self.network.stack():
            block.forward = partial(run, block.forward)

    def backend(self) -> Backend:
        return (Eager if isinstance(self.network, GPT) else Recurrent)(self.network, SAMPLING)

    def write(self, folder: Path, base: Base) -> None:
        tuned, origin = self._tuned(), self._origin
        if self.writes_adapter:
            results.write_adapter(folder, origin, tuned, self._loras, self._options, base)
        else:
            results.write_model(folder, origin, tuned)

    def _tuned(self) -> Checkpoint:
        """Returns the trained checkpoint.

        A LoRA is merged into the source's own weights, not into the quantised or cast ones in
        memory.
        """
        source = self._origin.checkpoint
        weights = dict(source.weights)
        parameters: dict[str, nn.Parameter] = dict(self.network.named_parameters())
        if HEAD not in parameters:  # the head is tied to the embedding, so a stored copy is stale
            weights.pop(HEAD, None)
        for name in weights.keys() & parameters.keys():
            if parameters[name].requires_grad:
                weights[name] = Weight.in_memory(parameters[name])
        for name, lora in self._loras.items():
            weights[f"{name}.weight"] = weights[f"{name}.weight"].computed(lora.add_to)
        return replace(source, config=self.network.config, weights=weights)
