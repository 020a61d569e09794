"""Opens the model that an earlier run began from, and checks that it is still the same."""

from dataclasses import replace

from mpu_compat.files.containers import open_container
from mpu_compat.files.stored import Region
from mpu_compat.messages import Message

from ... import report
from ...checkpoints import causal, identity, state
from ...errors import ModelError
from ...networks.config import GPTConfig
from ..learners.origin import Origin, open_copy, open_origin
from ..storage.records import Record
from ..storage.run_folder import STATE, RunFolder

ANOTHER_MODEL = Message("This is not the model that the run began from. Give that as --model.")


def reopen_origin(folder: RunFolder, record: Record, named_anew: bool) -> tuple[Origin, bool]:
    """Returns the model that the run began from, and whether it is the run's own copy of it.

    That copy serves if the source is gone or has changed, unless the user has named a new source.
    """
    tokenizer = folder.data / "tokenizer"

    def as_it_began(origin: Origin) -> Origin:
        if _began_in_transformers(folder, record, origin):
            origin = _in_transformers(origin)
        return origin if record.full_lora else replace(origin, reserved_ids=(), full_lora=False)

    def has_its_weights(origin: Origin) -> bool:
        return not record.weights_digest or (
            identity.digest_of_weights(origin.checkpoint) == record.weights_digest
        )

    try:
        with report.held_back() as notices:
            origin = as_it_began(open_origin(record.options, tokenizer, lambda: iter(())))
        if origin.fingerprint() != record.model_fingerprint or not has_its_weights(origin):
            raise ModelError(ANOTHER_MODEL)
    except ModelError:
        # A checkpoint holds every weight that a full fine-tune trains.
        full, latest = record.options.method == "full", list(folder.checkpoints().values())[-1:]
        copy = next(iter(latest), None) if full else folder.base()
        if named_anew or not copy or record.options.from_scratch:
            raise
        origin = as_it_began(open_copy(copy, record.options, tokenizer))
        if not (full or has_its_weights(origin)):
            raise
        report.notice(
            Message(
                "The model that the run began from has changed or is gone. Continuing with its "
                "copy in {}.",
                copy,
            )
        )
        return origin, True
    for notice in notices:
        report.notice(notice)
    return origin, False


def _began_in_transformers(folder: RunFolder, record: Record, origin: Origin) -> bool:
    """Commit 1f76f71 trained most families in transformers, and such a run goes on there.

    Its saved state has transformers' names, and peft's LoRA has other factors than ours.
    """
    if not (isinstance(origin.checkpoint.config, GPTConfig) and origin.checkpoint.text.model_type):
        return False
    for checkpoint in list(folder.checkpoints().values())[-1:]:
        saved = state.tensors_in(open_container(Region.whole(checkpoint / STATE)).value)
        return not any(name.startswith("transformer.layers.") for name in saved)
    return origin.fingerprint() != record.model_fingerprint


def _in_transformers(origin: Origin) -> Origin:
    ours = origin.checkpoint
    theirs = causal.read(*ours.standard_form(ours))
    checkpoint = replace(
        ours, config=theirs.config, weights=theirs.weights, standard_form=theirs.standard_form
    )
    return replace(origin, checkpoint=checkpoint)
