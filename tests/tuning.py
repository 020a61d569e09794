"""Texts and tiny models to fine-tune, and ways to look at what a run left."""

import random
import shutil
from dataclasses import replace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import model
from model.checkpoints import own_form
from model.checkpoints.writing import write_safetensors
from model.files.whole_files import write_json
from model.training.data.corpus import Corpus
from model.training.data.samples import Samples
from model.training.storage import journal
from model.training.storage.run_folder import RunFolder
from tests.hugging_face import random_model
from tests.support import DATA, as_checkpoint, assert_close, random_weights

TOKENIZER = DATA / "rwkv4/tokenizer.json"  # byte-level, of 320 tokens at most
ENGLISH = ("the keeper", "a boy", "the fog"), ("wrote", "counted", "rang"), ("boats", "a bell")
RUSSIAN = ("Рыжий кот", "Старый маяк", "Утром кот"), ("считал", "видел"), ("лодки", "море")
QUIET = {"sample_every": 0, "eval_every": 0, "save_every": 0, "device": "cpu", "report": False}
NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)


def sentences(count, words=ENGLISH, seed=0):
    choose = random.Random(seed).choice
    return [" ".join(map(choose, words)) + " ." for _ in range(count)]


def text_file(folder, lines=None, name="text.txt", encoding="utf-8"):
    text = "\n".join(sentences(60) if lines is None else lines) + "\n"
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def tiny_gpt2(folder, **settings):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 48, "vocab_size": 320}
    ends = {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.1}
    random_model("gpt2", **sizes | ends | NO_DROPOUT | settings).save_pretrained(folder)
    shutil.copy(TOKENIZER, folder)
    return folder


def our_gpt(folder, config):
    """Any variant of the block, in our own form."""
    config = replace(config, vocab=320)
    settings, weights = own_form.form_of(as_checkpoint(config, random_weights(config)))
    folder.mkdir()
    write_json(folder / "config.json", settings | {"solotron_format": 1})
    write_safetensors(folder / "model.safetensors", weights)
    shutil.copy(TOKENIZER, folder)
    return folder


def tune(source, folder, name="out", data=None, **options):
    data = data or text_file(folder)
    return model.finetune(source, data, folder / name, **QUIET | {"max_steps": 3} | options)


def events(output, kind):
    return [event for event in journal.read_events(output) if event["event"] == kind]


def losses(output):
    return [event["loss"] for event in events(output, "train")]


def state(output):
    """The latest checkpoint's trained weights and moments."""
    *_, latest = RunFolder(output).checkpoints().values()
    return {
        name: tensor.clone() for name, tensor in load_file(latest / "optimizer.safetensors").items()
    }


def assert_same_state(one, other, tolerance=0):
    ours, theirs = state(one), state(other)
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert_close(tensor, theirs[name], tolerance)


def samples_of(output):
    folder = RunFolder(output)
    options = folder.record().options
    return Samples.of(Corpus.open(folder.data), options.block_size, options)


def held_out_loss(output, logits_of):
    """As a loaded result measures it, a sample at a time."""
    samples = samples_of(output)
    texts = [torch.from_numpy(samples.corpus.read(*span)) for span in samples.held_out]
    logits = torch.cat([logits_of(ids[:-1]) for ids in texts])
    return F.cross_entropy(logits, torch.cat([ids[1:] for ids in texts])).item()


def assert_result_is_what_was_trained(outcome, tolerance=2e-4):
    loaded = model.load(outcome.output, device="cpu")
    assert abs(outcome.eval_loss - outcome.first_eval_loss) > 10 * tolerance
    assert abs(held_out_loss(outcome.output, loaded.logits) - outcome.eval_loss) < tolerance
    return loaded
