"""Models saved in the ways that people save them, against the model that was saved."""

import dataclasses
import json
import os
import shutil
import tempfile
import zipfile

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from safetensors.torch import save_model as save_without_copies
from torch import nn

import model
from model import ModelError
from model.checkpoints import zips
from model.loading import export
from model.loading.inspection import inspect
from model.networks.config import GPTConfig
from tests import naive
from tests.hugging_face import ATTENDING, random_model
from tests.support import (
    DATA,
    SAVED,
    assert_close,
    assert_matches_saved,
    assert_matches_upstream,
    copy_fixture,
    copy_saved,
    load_fixture,
    open_tokenizer,
    random_weights,
    rewrite,
    saved_path,
    write_files,
)

IDS = list(range(5, 45))
KINDS = {
    "gpt2": {"vocab_size": 320, "n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    "llama": ATTENDING | {"tie_word_embeddings": True, "rope_theta": 500.0},
    "opt": ATTENDING | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "bloom": ATTENDING,
}


class WithValueHead(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.pretrained_model, self.v_head = network, nn.Sequential(nn.Linear(32, 1))


def prefixed(network, prefix):
    return {prefix + name: weight for name, weight in network.state_dict().items()}


def table_as(network, name):
    state = network.state_dict()
    table = state.pop("lm_head.weight")
    return {n: w for n, w in state.items() if w.data_ptr() != table.data_ptr()} | {name: table}


WAYS = {
    "whole": lambda network, at: torch.save(network, at / "model.pkl"),
    "whole, old torch": lambda network, at: torch.save(
        nn.DataParallel(network), at / "model.pt", _use_new_zipfile_serialization=False
    ),
    "whole, in a record": lambda network, at: torch.save(
        {"epoch": 3, "net": WithValueHead(network)}, at / "model.pt", pickle_protocol=4
    ),
    "prefix": lambda network, at: torch.save(prefixed(network, "module.my.model."), at / "weights"),
    "compiled": lambda network, at: torch.save(
        {
            "loss": torch.tensor(1.0),
            "weights": prefixed(network, "lm._orig_mod."),
            "optimizer_state_dict": {"state": {"0": torch.ones(1)}},
        },
        at / "last.pth.tar",
    ),
    "value head": lambda network, at: torch.save(WithValueHead(network).state_dict(), at / "a.bin"),
    "score head": lambda network, at: torch.save(
        prefixed(network.base_model, f"{network.base_model_prefix}.")
        | {"score.weight": torch.ones(2, 32)},
        at / "pytorch_model.bin",
    ),
    "tied once": lambda network, at: save_without_copies(network, str(at / "model.safetensors")),
    "only the head": lambda network, at: save_file(
        table_as(network, "lm_head.weight"), at / "m.st"
    ),
}


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_way_of_saving_each_family(kind, way, tmp_path, notices):
    network = random_model(kind, **KINDS[kind])
    shutil.copy(DATA / "rwkv4/tokenizer.json", tmp_path)
    if not way.startswith("whole"):
        network.config.save_pretrained(tmp_path)
    WAYS[way](network, tmp_path)
    assert_close(
        model.load(tmp_path, device="cpu").logits(IDS), network(torch.tensor([IDS])).logits[0]
    )
    has_head = way in ("value head", "score head", "whole, in a record")
    assert any("Ignoring" in notice for notice in notices) == has_head


def test_the_names_of_2019(tmp_path):
    network = random_model("gpt2", **KINDS["gpt2"])
    state = table_as(network, "lm_head.decoder.weight")
    for name in [name for name in state if ".ln_" in name]:
        state[name.replace(".weight", ".g").replace(".bias", ".b")] = state.pop(name)
    torch.save(state, tmp_path / "old.bin")
    loaded = model.load(tmp_path, DATA / "rwkv4", 4, "cpu")
    assert_close(loaded.logits(IDS), network(torch.tensor([IDS])).logits[0])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("{}.v_head.weight", (1, 32)),  # inside the body
        ("soft_prompt.weight", (4, 32)),
        ("lm_head.bias", (320,)),
        ("other_head.weight", (320, 32)),  # it may be the true output layer
        ("{}.lora_A.weight", (2, 32)),
    ],
)
def test_a_weight_that_may_change_the_text_is_never_ignored(kind, name, shape, tmp_path):
    network = random_model(kind, **KINDS[kind])
    network.config.save_pretrained(tmp_path)
    extra = {name.format(network.base_model_prefix): torch.ones(shape)}
    torch.save(network.state_dict() | extra, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"does not have|LoRA weights"):
        model.load(tmp_path, DATA / "rwkv4", device="cpu")


def test_a_trainers_latest_whole_checkpoint_is_taken(tmp_path, notices):
    run = copy_saved("trainer-checkpoints", tmp_path) / "run"
    write_files(
        run, {"checkpoint-1500/model.safetensors": "", "runs/a/events": "", "training_args.bin": ""}
    )
    assert_matches_saved(model.load(run, device="cpu"), "trainer-checkpoints")
    assert "Using checkpoint-1000" in notices[0] and "checkpoint-1500 is not" in notices[0]
    shutil.copytree(run / "checkpoint-500", run, dirs_exist_ok=True)
    assert inspect(run)["files"] == [str(run / "model.safetensors")]  # the finished model


@dataclasses.dataclass
class NanoConfig:
    n_head: int = 4


def karpathys(weights, tied):
    names = {
        "word_embeddings": "wte",
        "position_embeddings": "wpe",
        "transformer.final_layernorm": "ln_f",
        "transformer.layers": "h",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "attention.query_key_value": "attn.c_attn",
        "attention.dense": "attn.c_proj",
        "dense_h_to_4h": "c_fc",
        "dense_4h_to_h": "c_proj",
    }
    state = {}
    for name, weight in weights.items():
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        state["lm_head.weight" if name.startswith("head") else f"transformer.{name}"] = weight
    return state | ({"lm_head.weight": state["transformer.wte.weight"]} if tied else {})


def first_mingpt(state):
    older = {"transformer.": "", "h.": "blocks.", "ln_1": "ln1", "ln_2": "ln2", "lm_head": "head"}
    older |= {
        "attn.c_proj": "attn.proj",
        "mlp.c_fc": "mlp.0",
        "mlp.c_proj": "mlp.2",
        "wte": "tok_emb",
    }
    renamed = {"pos_emb": state.pop("transformer.wpe.weight")[None]}
    for name, weight in state.items():
        for new, old in older.items():
            name = name.replace(new, old)
        parts = ("query", "key", "value") if "c_attn" in name else ("",)
        renamed |= {name.replace("c_attn", p): w for p, w in zip(parts, weight.chunk(len(parts)))}
    return renamed | {"blocks.0.attn.mask": torch.ones(1, 1, 64, 64)}


@pytest.mark.parametrize(
    ("layout", "activation", "wrap"),
    [
        ("nanoGPT", "gelu", lambda s: {"model": s, "model_args": {"n_head": 4, "bias": True}}),
        ("nanoGPT", "gelu_tanh", lambda s: {"model": s, "model_args": {"n_head": 4}}),
        ("build-nanogpt", "gelu_tanh", lambda s: {"model": s, "config": NanoConfig(), "step": 9}),
        (
            "minGPT",
            "gelu_tanh",
            lambda s: s | {"transformer.h.0.attn.bias": torch.ones(1, 1, 64, 64)},
        ),
        ("minGPT", "gelu", first_mingpt),
    ],
)
def test_karpathys_trainers(layout, activation, wrap, tmp_path):
    config = GPTConfig(2, 32, 128, 4, 64, 50, activation)
    weights, text = random_weights(config), "".join(map(chr, range(0x430, 0x430 + 49))) + "\r\n"
    if layout == "minGPT":
        weights["head.linear.weight"] = weights["word_embeddings.weight"].roll(1, 0)
        described = {"model": {"model_type": "gpt-micro", "n_head": None}}
        write_files(tmp_path, {"out/config.json": json.dumps(described)})
        (tmp_path / "input.txt").write_bytes(text.encode())
    else:
        write_files(
            tmp_path, {"out/vocab.json": json.dumps(dict(enumerate(sorted(text[:-2] + "\n"))))}
        )
    torch.save(wrap(karpathys(weights, tied=layout != "minGPT")), tmp_path / "out/model.pt")
    loaded = model.load(tmp_path / "out", device="cpu")
    assert loaded.facts["layout"] == layout and loaded.encode("\nба") == [0, 2, 1]
    assert_close(loaded.logits(IDS), naive.gpt_logits(config, weights, IDS))


@pytest.mark.hub
@pytest.mark.usefixtures("gpt2")
def test_nanogpt_without_a_table_uses_gpt2s_tokenizer(tmp_path, notices):
    state = karpathys(random_weights(GPTConfig(1, 8, 32, 2, 16, 50304)), tied=True)
    torch.save({"model": state, "model_args": {"n_head": 2, "bias": True}}, tmp_path / "ckpt.pt")
    assert model.load(tmp_path, device="cpu").encode("Hello") == [15496]
    assert "openai-community/gpt2" in notices[0]


@pytest.mark.parametrize(
    "part", ["", "checkpoint/run1/model-5", "checkpoint/run1/model-5.data-00000-of-00001"]
)
@pytest.mark.parametrize(
    "tracker", ['model_checkpoint_path: "C:\\\\run1\\\\model-5"\r\n', "", None]
)
def test_any_part_of_a_tensorflow_run_names_it(part, tracker, tmp_path):
    folder = copy_saved("tensorflow-run", tmp_path)
    older = "checkpoint/run1/model-90.index" if tracker else "checkpoint/run1/model-4.index"
    write_files(
        folder,
        {older: "", "samples/run1/samples-100": "", "checkpoint/run1/checkpoint": tracker or ""},
    )
    if tracker is None:
        (folder / "checkpoint/run1/checkpoint").unlink()
    assert_matches_saved(model.load(folder / part, device="cpu"), "tensorflow-run")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model-5.data-00000-of-00001", os.remove, "missing.*data-00000"),
        ("model-5.data-00000-of-00001", lambda p: p.write_bytes(p.read_bytes()[:-9]), "cut short"),
        ("model-5.index", lambda p: p.write_bytes(b"\1" + p.read_bytes()[1:]), "checksum"),
        ("model-5.index", lambda p: p.write_bytes(p.read_bytes()[:-9]), "cut short"),
    ],
)
def test_a_broken_tensorflow_run_is_named(name, damage, message, tmp_path):
    damage((folder := copy_saved("tensorflow-run", tmp_path)) / "checkpoint/run1" / name)
    with pytest.raises(ModelError, match=message):
        model.load(folder)


def test_later_fairseq_stores_a_tied_head_too(tmp_path):
    def tie(state):
        state["model"]["decoder.output_projection.weight"] = state["model"][
            "decoder.embed_tokens.weight"
        ]

    def say_so(state):
        state["cfg"]["model"].share_decoder_input_output_embed = True

    file, logits = copy_saved("fairseq-later", tmp_path) / "checkpoint_best.pt", []
    for change in (tie, say_so):
        rewrite(file, change)
        logits.append(model.load(file, device="cpu").logits(IDS))
    assert_close(*logits)


def test_rwkv_under_a_prefix(tmp_path):
    file = copy_fixture("rwkv4", tmp_path) / "rwkv-0.pth"
    rewrite(file, lambda state: {"state_dict": {f"model.{n}": w for n, w in state.items()}})
    assert_matches_upstream(load_fixture("rwkv4", file), "rwkv4")


def zipped(path, folder, extra=(), separator="/"):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        files = {
            p.relative_to(folder).as_posix(): p.read_bytes()
            for p in folder.rglob("*")
            if p.is_file()
        }
        for name, data in (files | dict(extra)).items():
            entry = zipfile.ZipInfo()
            entry.filename = name.replace("/", separator)
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.windows
@pytest.mark.parametrize("separator", ["/", "\\"])
def test_a_zip_unpacks_only_what_is_needed_and_leaves_nothing(
    separator, tmp_path, temporary, monkeypatch
):
    unpacked, extract = [], zipfile.ZipFile.extract
    monkeypatch.setattr(
        zipfile.ZipFile,
        "extract",
        lambda z, m, *a: unpacked.append(m.filename) or extract(z, m, *a),
    )
    extra = {
        "run/checkpoint-1000/optimizer.pt": b"x",
        "__MACOSX/run/._a.bin": b"x",
        "../../a.yml": b"x",
    }
    path = zipped(tmp_path / "run.zip", SAVED / "trainer-checkpoints", extra, separator)
    facts = inspect(path)
    assert facts["files"] == [
        os.path.join("run.zip", "run", "checkpoint-1000", "model.safetensors")
    ]
    assert not any("optimizer" in name or "500" in name for name in unpacked)
    assert "checkpoint-500" in inspect(path / "run/checkpoint-500")["files"][0]
    assert sorted(p.name for p in tmp_path.rglob("*")) == ["run.zip", "temporary"]


def test_a_zip_takes_a_tokenizer_from_beside_it(tmp_path):
    folder = copy_saved("whole-pickle", tmp_path) / "model"
    (inner := tmp_path / "inner").mkdir()
    shutil.move(folder / "tuned.pt", inner / "tuned")
    zipped(folder / "tuned.ZIP", inner)
    assert_matches_saved(model.load(folder, device="cpu"), "whole-pickle")


def test_a_zip_from_linux_keeps_its_names_and_clears_what_a_killed_run_left(tmp_path, temporary):
    for name, time in (("old", 0), ("new", None)):
        (left := temporary / f"solotron-unpacked-{name}").mkdir()
        os.utime(left, None if time is None else (time, time))
    path = zipped(
        tmp_path / "a.zip", shutil.copytree(saved_path("bpe-dropout"), tmp_path / "in/qqqq").parent
    )
    path.write_bytes(path.read_bytes().replace(b"qqqq/", "ёж/".encode()))  # UTF-8 with no flag
    assert not inspect(path / "ёж")["problems"]
    assert [p.name for p in temporary.iterdir()] == ["solotron-unpacked-new"]


def test_a_classifier_without_an_output_layer_is_called_one(tmp_path):
    config = hf.LlamaConfig(**ATTENDING, tie_word_embeddings=False)
    hf.LlamaForSequenceClassification(config).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"does not continue text.*Classification"):
        model.load(tmp_path)


def test_zips_that_cannot_be_used(tmp_path, temporary, monkeypatch):
    folder = saved_path("bpe-dropout")
    path = zipped(tmp_path / "a.zip", folder, {"padding.json": bytes(100 << 20)})
    with pytest.raises(ModelError, match="200 times"):
        model.load(path)
    with pytest.raises(ModelError, match=r"^a\.zip.config\.json is not valid JSON"):
        model.load(zipped(path, folder, {"config.json": b"{"}))
    with pytest.raises(ModelError, match="has no other"):
        model.load(path / "other")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match="cut short"):
        model.load(path)
    monkeypatch.setattr(zips, "MAX_MEMBERS", 3)
    with pytest.raises(ModelError, match="3 members"):
        model.load(zipped(path, folder))


@pytest.mark.parametrize("kind", ["gpt2", "opt"])
def test_aitextgen_starts_each_line_in_any_family_and_only_once(kind, tmp_path):
    random_model(kind, line_by_line=True, **KINDS[kind]).save_pretrained(tmp_path / "trained_model")
    with pytest.raises(ModelError, match="no tokenizer"):
        model.load(tmp_path)
    plain = shutil.copy(DATA / "rwkv4/tokenizer.json", tmp_path / "aitextgen.tokenizer.json")
    export.convert(tmp_path / "trained_model", tmp_path / "out")
    for name in ("trained_model", "out"):
        loaded = model.load(tmp_path / name, device="cpu")
        assert loaded.encode("the") == [0, *open_tokenizer(plain, 320).encode("the")]


def test_a_folder_of_logs_does_not_hide_a_zip_beside_it(source, tmp_path):
    (tmp_path / "run/logs").mkdir(parents=True)
    zipped(tmp_path / "run/model.zip", source)
    assert model.load(tmp_path / "run", device="cpu").vocab == 320
