"""Checks, before training starts, that the result that a run would write can be opened."""

import shutil
from dataclasses import replace
from pathlib import Path

from mpu_compat.messages import Message

from ... import checkpoints, report
from ...checkpoints.locate import locate
from ...checkpoints.record import Checkpoint
from ...checkpoints.skeleton import as_in_files, skeleton_of
from ...errors import ModelError
from ...loading.assemble import open_model
from ...networks.config import TransformersConfig
from ...tokenization import find_tokenizer
from ..learners.learner import Base, Learner
from ..learners.origin import Origin
from .saving import write_model, writing


def check_result_opens(origin: Origin, learner: Learner, tokenizer: Path, folder: Path) -> None:
    """Writes the untrained result to `folder`, opens it as `inspect` would, and removes it."""
    folder.mkdir()
    try:
        with writing():
            write_model(folder, learner, Base("", {}), tokenizer)
        with report.held_back():
            _open(origin, learner, folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _open(origin: Origin, learner: Learner, folder: Path) -> None:
    try:
        if learner.writes_adapter and origin.opened:
            source = replace(origin.opened.source, adapter=(adapter := locate(folder)))
            checkpoints.adapters.check_settings(adapter.settings)
            result = checkpoints.adapted(origin.checkpoint, adapter, note="")
            find_tokenizer(source, result, None)
        else:
            result = open_model(folder, None, None).checkpoint
        if isinstance(result.config, TransformersConfig):
            _check_shapes(result)
    except ModelError as error:
        raise ModelError(
            Message(
                "The result of this run would not open ({}), so nothing is trained. Try the "
                "other --method, or leave out any --special-tokens.",
                error,
            )
        ) from None


def _check_shapes(result: Checkpoint) -> None:
    """Checks the weights' shapes against the network that transformers builds from the config."""
    settings, weights = result.standard_form(result)
    if (network := skeleton_of(settings)) is None:
        raise ModelError("transformers cannot build the network that config.json describes.")
    in_memory = network.state_dict()
    for name, tensor in (in_memory | as_in_files(network, in_memory)).items():
        if name in weights and weights[name].shape != tensor.shape:
            raise ModelError(Message("config.json gives another shape for {}.", name))
