"""Opening GGUF files: from a disk, the hub and Ollama's store."""

import hashlib
import json
import shutil
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import model
from model import ModelError
from model.checkpoints.gguf import blocks, rope
from model.checkpoints.gguf.header import FileTensor
from model.loading import export, placement
from model.loading.assemble import open_model
from model.loading.building import build_network
from model.loading.gguf_export import convert
from model.networks.formats import INT4, INT8
from model.networks.positions import Llama3Scaling, Rotary
from model.networks.quantised import Int4Linear
from mpu_compat.files.stored import Region
from tests.chatting import chat_file, talks
from tests.gguf_files import GPT2, LLAMA, QWEN2, edited, source_of
from tests.support import DATA, assert_close, read_json, write_files
from tests.test_hub import NAME, hub  # noqa: F401
from tests.tuning import assert_result_is_what_was_trained, tune

IDS = list(range(3, 40))
Type = gguf.GGMLQuantizationType


def logits(name, precision="fp32", **options):
    return model.load(name, device="cpu", precision=precision, **options).logits(IDS)


@pytest.mark.windows
@pytest.mark.parametrize("file", [GPT2, LLAMA, QWEN2], ids=lambda file: file.parent.name)
def test_a_file_gives_llama_cpps_ids_and_logits(file, notices):
    wanted = read_json(file.with_name("expected.json"))
    exact, usual = (model.load(file, device="cpu", precision=kind) for kind in ("fp32", "auto"))
    assert sorted(exact.tokenizer.end_ids) == wanted["end_ids"] and not notices
    for case in wanted["tokenizer_cases"]:
        assert exact.tokenizer.encode(case["text"]) == case["ids"]
    for case in wanted["prompts"]:
        ids, start = case["ids"] + case["greedy_ids"], len(case["ids"]) - 1
        # llama.cpp looks GELU up in a 16-bit table.
        tolerance = 1e-2 if file == GPT2 else 2e-4
        assert_close(exact.logits(ids)[start], torch.tensor(case["last_logits"]), tolerance)
        assert exact.logits(ids)[start:-1].argmax(-1).tolist() == case["greedy_ids"]
        ours, theirs = (one.logits(ids).log_softmax(-1) for one in (usual, exact))
        assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < 0.01


@pytest.mark.parametrize(("file", "name"), [(GPT2, "int8"), (QWEN2, "int4"), (LLAMA, "int4+int8")])
def test_auto_keeps_a_file_about_as_small_as_it_is(file, name):
    facts = model.load(file, device="cpu").facts
    assert facts["running"]["precision"] == name and facts["memory"][name] < facts["memory"]["fp16"]


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q4_1, Type.Q4_K])
def test_four_bit_types_keep_their_levels(kind, tmp_path):
    block, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(256, size=(5 * 3, size), dtype=np.uint8)
    factors = np.array([0.0123, -0.0456], np.float16).view(np.uint8)
    data[:, : 2 if kind == Type.Q4_0 else 4] = factors[: 2 if kind == Type.Q4_0 else 4]
    (file := tmp_path / "data").write_bytes(data.tobytes())
    weight = blocks.weight_of([FileTensor((5, 3 * block), kind, Region.whole(file))] * 2)
    layer = Int4Linear(torch.empty(weight.shape, device="meta"), None).keep(weight.four_bit.read())
    values = weight.read()
    assert_close(layer.expanded(slice(None), torch.float32), values, values.abs().max() / 200)


def test_a_second_rounding_is_said_and_spares_the_rows_that_have_four_bits(notices, monkeypatch):
    checkpoint = open_model(LLAMA, None, None).checkpoint
    roomy = placement.plan(checkpoint, None, "auto")
    need = (
        placement.weight_bytes(checkpoint, INT4, torch.float32) + 4 * checkpoint.config.cache_values
    )
    need += placement.head_copy_bytes(checkpoint.config, INT4, roomy.device)
    monkeypatch.setattr(placement, "free_memory", lambda: placement.WORKSPACE["cpu"] + need)
    tight = placement.plan(checkpoint, None, "auto")
    assert "to fit the model" in notices[0] and "a second time" in notices[1]
    layers = [build_network(checkpoint, plan).stack()[0].attention for plan in (roomy, tight)]
    assert [layer.query_key_value.format for layer in layers] == [INT8, INT4]
    stored = checkpoint.weights["transformer.layers.0.attention.query_key_value.weight"].read()
    errors = (layers[1].query_key_value.expanded(slice(None), torch.float32) - stored).abs()
    assert 10 * errors[:384].mean() < errors[384:].mean()  # Q and K are Q4_K, and V is Q6_K


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from([4, 8, 64, 128]),
    st.floats(50, 1e6),
    st.floats(2, 64),
    st.sampled_from([32, 2048, 8192]),
    st.floats(1.5, 8),
)
def test_any_llama3_scaling_is_found_from_its_divisors(channels, base, factor, trained, many):
    rotary = Rotary(channels, base, scaling=Llama3Scaling(factor, trained, 1, many))
    found = rope._with_divisors(replace(rotary, scaling=None), rope.divisors_of(rotary))
    assert torch.allclose(found.frequencies(), rotary.frequencies(), rtol=1e-4, atol=0)


ONES = np.ones(32, np.float32)


@pytest.mark.parametrize(
    ("file", "keys", "tensors", "named"),
    [
        (LLAMA, {"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        (LLAMA, {"general.architecture": "clip"}, {}, "mmproj"),
        (LLAMA, {"general.type": "adapter"}, {}, "LoRA adapter in GGUF"),
        (LLAMA, {"llama.expert_count": 8}, {}, "llama.expert_count = 8"),
        (LLAMA, {"llama.logit_scale": 0.5}, {}, "llama.logit_scale = 0.5"),
        (LLAMA, {"llama.attention.causal": False}, {}, "llama.attention.causal = False"),
        (LLAMA, {"llama.rope.scaling.type": "longrope"}, {}, "'longrope'"),
        (LLAMA, {"llama.rope.dimension_count": 32}, {}, "dimension_count = 32"),
        (LLAMA, {"llama.attention.head_count_kv": [2]}, {}, "head_count_kv"),
        (LLAMA, {"llama.block_count": None}, {}, "lacks the key llama.block_count"),
        (LLAMA, {"llama.block_count": 2}, {}, "lacks the weight blk.1"),
        (LLAMA, {"tokenizer.ggml.model": "rwkv"}, {}, "tokenizer 'rwkv'"),
        (LLAMA, {"tokenizer.ggml.tokens": None}, {}, "tokenizer.ggml.tokens"),
        (LLAMA, {}, {"rope_freqs.weight": np.arange(32, 0, -1, np.float32)}, "rope_freqs"),
        (LLAMA, {}, {"rope_factors_long.weight": ONES}, "LongRoPE"),
        (LLAMA, {}, {"blk.0.attn_q_norm.weight": ONES}, "blk.0.attn_q_norm.weight"),
        (LLAMA, {}, {"output_norm.weight": ONES}, r"output_norm.weight of shape \[32\]"),
        (LLAMA, {}, {"output_norm.weight": np.ones(256, np.int32)}, "tensor type I32"),
        (QWEN2, {"tokenizer.ggml.pre": "chameleon"}, {}, "pre-tokenizer 'chameleon'"),
    ],
)
def test_what_would_be_computed_differently_is_refused_by_name(
    file, keys, tensors, named, tmp_path
):
    with pytest.raises(ModelError, match=named):
        model.load(edited(file, tmp_path / "m.gguf", keys, tensors), device="cpu")


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "limit of 65,536"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"a", 9, 8, 1 << 60), "limit of 8,388,608"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 60), "past the end"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"<!DOCTYPE html>", "HTML page"),
        (LLAMA.read_bytes()[:-1000], "cut short"),
    ],
    ids=range(7),
)
def test_a_bad_header_is_refused(data, named, tmp_path):
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(ModelError, match=named):
        model.load(tmp_path / "m.gguf")


def test_a_missing_pre_tokenizer_is_said_and_another_tokenizer_can_be_given(tmp_path, notices):
    file = edited(QWEN2, tmp_path / "m.gguf", {"tokenizer.ggml.pre": None})
    model.load(file, device="cpu")
    assert "--tokenizer" in notices.pop()
    assert "qwen2" in model.load(file, QWEN2, device="cpu").tokenizer.name and not notices


def test_any_part_of_a_split_file_opens_it_and_a_missing_one_is_named(tmp_path):
    edited(LLAMA, tmp_path / "m.gguf", split_max_tensors=4)
    first, second, third = sorted(tmp_path.iterdir())
    assert torch.equal(logits(second), logits(LLAMA)) and torch.equal(
        logits(tmp_path), logits(LLAMA)
    )
    third.unlink()
    with pytest.raises(ModelError, match=f"missing: .*{third.name}"):
        logits(first)
    with pytest.raises(ModelError, match="the rest of its 3 files"):
        logits(first.rename(tmp_path / "renamed.gguf"))


def test_what_lies_beside_a_file_is_no_part_of_it(tmp_path, notices):
    beside = ("config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json")
    downloads = tmp_path / "downloads"
    write_files(
        downloads,
        dict.fromkeys((*beside, "chat_template.jinja", "LICENSE", "mmproj-f16.gguf"), "{"),
    )
    shutil.copy(GPT2, downloads / "Модель.GGUF")
    assert model.load(downloads, device="cpu").chat_template is None
    export.convert(downloads, tmp_path / "out")
    assert not notices and not (tmp_path / "out/LICENSE").exists()
    shutil.copy(LLAMA, downloads / "other.gguf")
    with pytest.raises(ModelError, match=r"several checkpoints \(other.gguf, Модель.GGUF\)"):
        model.load(downloads)


def test_a_folder_with_other_weights_opens_those(tmp_path):
    shutil.copy(GPT2, shutil.copytree(DATA / "megatron-v3", tmp_path / "m"))
    assert model.load(tmp_path / "m", device="cpu").facts["container"] != "GGUF"


def test_from_a_repository_only_one_sensible_quantisation_is_downloaded(hub, notices, tmp_path):  # noqa: F811
    names = ["m.Q2_K.gguf", "m.Q8_0.gguf", "m-f16.gguf", "mmproj-Q4_K_M.gguf", "config.json"]
    edited(LLAMA, tmp_path / "m.Q4_K_M.gguf", split_max_tensors=8)
    parts = {f"Q4_K_M/{file.name}": file.read_bytes() for file in sorted(tmp_path.glob("*.gguf"))}
    hub.repositories[NAME] = {"main": dict.fromkeys(names, GPT2.read_bytes()) | parts}
    assert torch.equal(logits(NAME), logits(LLAMA)) and hub.downloads == list(parts)
    assert "m.Q4_K_M-00001" in notices[0] and "(F16, Q2_K, Q8_0)" in notices[0]
    asked = len(hub.requests)
    assert torch.equal(logits(NAME), logits(LLAMA)) and len(hub.requests) == asked
    assert torch.equal(logits(f"{NAME}/m.Q8_0.gguf"), logits(GPT2))
    named = read_json(tune(NAME, tmp_path, method="lora").output / "adapter_config.json")
    assert named["base_model_name_or_path"] == f"{NAME}/{next(iter(parts))}"


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Adds a model to a fake of Ollama's store."""
    monkeypatch.setenv("OLLAMA_MODELS", str(folder := tmp_path / "store"))

    def add(place, **layers):
        listed = []
        for kind, data in layers.items():
            digest = hashlib.sha256(data).hexdigest()
            (folder / "blobs").mkdir(parents=True, exist_ok=True)
            (folder / f"blobs/sha256-{digest}").write_bytes(data)
            listed.append(
                {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
            )
        write_files(folder, {f"manifests/{place}": json.dumps({"layers": listed})})

    return add


@pytest.mark.windows
def test_a_model_in_ollamas_store_opens_by_its_name(store, notices, tmp_path):
    with pytest.raises(ModelError, match=r"no Ollama models in .*store.*OLLAMA_MODELS"):
        logits("ollama:cat")
    store("ollama.example/library/cat/latest", model=GPT2.read_bytes())
    store("ollama.example/Anna/cat/0.5b", model=LLAMA.read_bytes(), system=b"Purr.")
    store("hub.example/a/b-GGUF/Q4_0", model=QWEN2.read_bytes())
    store("ollama.example/library/tuned/latest", model=GPT2.read_bytes(), adapter=b"GGUF")
    store("ollama.example/library/remote/cloud")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "store").rglob("*")}
    for name, file in {
        "cat": GPT2,
        "anna/cat:0.5b": LLAMA,
        "hub.example/a/b-GGUF:Q4_0": QWEN2,
    }.items():
        assert torch.equal(logits(f"ollama:{name}"), logits(file))
    assert len(notices) == 1 and "system message" in notices[0]
    for name, why in {"dog": "cat:latest", "tuned": "adapter", "remote:cloud": "no GGUF"}.items():
        with pytest.raises(ModelError, match=why):
            logits(f"ollama:{name}")
    tuned = tune("ollama:cat", tmp_path, method="lora").output
    assert read_json(tuned / "adapter_config.json")["base_model_name_or_path"] == "ollama:cat"
    assert not torch.equal(logits(tuned), logits(GPT2))
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "store").rglob("*")}


def test_ollamas_own_spelling_of_gemma3_is_understood(tmp_path):
    convert(source_of("gemma3", tmp_path), file := tmp_path / "m.gguf")
    keys = {"gemma3.rope.freq_base": None, "gemma3.rope.freq_base_swa": None}
    keys |= {"gemma3.attention.layer_norm_rms_epsilon": None, "gemma3.vision.block_count": 1}
    keys |= {"gemma3.rope.local.freq_base": 1e4, "gemma3.mm.tokens_per_image": 4}
    theirs = edited(file, tmp_path / "theirs.gguf", keys, {"v.blk.0.attn_q.bias": ONES})
    assert torch.equal(logits(theirs), logits(file))
    long = edited(theirs, tmp_path / "long.gguf", {"gemma3.context_length": 131_072})
    assert open_model(long, None, None).checkpoint.config.rotary.scaling.factor == 8


@pytest.mark.parametrize("file", [GPT2, LLAMA, QWEN2], ids=lambda file: file.parent.name)
def test_a_lora_on_a_file_names_it_as_its_base_and_converts(file, tmp_path, notices):
    outcome = tune(file, tmp_path, method="lora", max_steps=15, learning_rate=0.01)
    assert any("is quantised (Q" in notice for notice in notices)
    assert not (outcome.output / "base").exists()
    assert model.load(outcome.output, device="cpu").facts["running"]["precision"] == "int8"
    export.convert(outcome.output, tmp_path / "merged")
    assert_close(logits(tmp_path / "merged"), logits(outcome.output))
    assert (logits(outcome.output) - logits(file)).abs().max() > 1e-3
    assert_result_is_what_was_trained(outcome, 0.02)


def test_compare_finds_the_very_file_among_others(cli, tmp_path):
    for name, file in {"m-Q8_0.gguf": GPT2, "m-Q4_K_M.gguf": LLAMA}.items():
        shutil.copy(file, tmp_path / name)
    run = tune(tmp_path / "m-Q8_0.gguf", tmp_path, method="lora").output
    done = cli("compare", "--model", run, "--device", "cpu")
    assert done.code == 0 and "m-Q8_0.gguf" in done.out, done.err


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("smollm3", {"smollm3.attention.rope_pattern": [True, True, True, False, True]}),
        ("nemotron", {"nemotron.attention.layer_norm_rms_epsilon": 1e-5}),
    ],
)
def test_the_converters_further_keys_are_accepted(name, keys, tmp_path):
    convert(source_of(name, tmp_path), file := tmp_path / "m.gguf")
    assert torch.equal(logits(edited(file, tmp_path / "theirs.gguf", keys)), logits(file))


def test_every_command_takes_a_file(cli, tmp_path):
    chats = chat_file(tmp_path, talks(12, 1))
    for command, *flags in (
        ("inspect",),
        ("doctor",),
        ("generate", "--prompt", "кот", "--max-new-tokens", 3, "--regex", "[а-я]+"),
        ("perplexity", chats),
        (
            "finetune",
            "--data",
            chats,
            "--output",
            tmp_path / "run",
            "--max-steps",
            2,
            "--no-report",
        ),
        ("convert", "--output", tmp_path / "folder"),
    ):
        done = cli(command, "--model", QWEN2, *flags)
        assert done.code == 0, done.err
    assert "Q4_0, Q8_0" in cli("inspect", "--model", QWEN2).out
    assert cli("chat", "--model", QWEN2, "--max-new-tokens", 3, stdin=b"Hi\n").code == 0
    folder, file = (model.load(one, device="cpu") for one in (tmp_path / "folder", QWEN2))
    assert folder.chat_template.source == file.chat_template.source
    assert folder.tokenizer.end_ids == file.tokenizer.end_ids
