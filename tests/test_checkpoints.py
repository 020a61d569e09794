import argparse
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import model
from model import ModelError
from model.checkpoints.options import count
from model.loading.inspection import inspect
from model.networks.config import GPTConfig, Sparsity
from model.networks.masks import sparse_visibility
from mpu_compat.safe_load import load
from tests import naive
from tests.archives import flat_weights, nemo_bytes, nemo_config
from tests.support import (
    DATA,
    FIXTURES,
    assert_close,
    assert_matches_upstream,
    copy_fixture,
    deepspeed_mask,
    expected,
    load_fixture,
    random_weights,
    read_json,
    remove,
    rewrite,
    write_files,
)

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.mark.parametrize("name", FIXTURES)
def test_every_fixture_equals_upstream(name):
    loaded = load_fixture(name)
    assert_matches_upstream(loaded, name)
    for case in filter(None, map(expected(name).get, ("nll", "nll_unseen"))):
        assert loaded.score(case["text"]).loss == pytest.approx(case["mean_nll"], abs=1e-4)


@pytest.mark.parametrize(
    "part",
    [
        "iter_0000300",
        "iter_0000300/mp_rank_01",
        "iter_0000300/mp_rank_01/model_optim_rng.pt",
        TRACKER,
    ],
)
def test_any_part_of_a_checkpoint_names_it(part):
    assert_matches_upstream(
        load_fixture("rugpt2-mp2", f' "{DATA / "rugpt2-mp2" / part}" '), "rugpt2-mp2"
    )


@pytest.mark.parametrize(
    "tracker", [None, b"\xef\xbb\xbf400\r\n", "400\r\n".encode("utf-16"), b"0000400 ", b""]
)
def test_trackers_as_people_leave_them(tmp_path, tracker):
    folder = copy_fixture("rugpt2-fp16", tmp_path / "Мои модели" / "тест 1")
    (folder / "iter_0000100").mkdir()
    (folder / TRACKER).unlink() if tracker is None else (folder / TRACKER).write_bytes(tracker)
    assert_matches_upstream(load_fixture("rugpt2-fp16", folder), "rugpt2-fp16")


@pytest.mark.parametrize("name", ["rugpt3-deepspeed", "megatron-v1", "lightning", "rwkv4"])
def test_layouts_are_told_by_content_not_by_name(tmp_path, name):
    file = next(p for p in sorted((DATA / name).rglob("*")) if p.suffix in (".pt", ".ckpt", ".pth"))
    moved = shutil.copy(file, tmp_path / "pytorch_model.bin")
    assert_matches_upstream(load_fixture(name, moved, tokenizer=DATA / name), name)


@pytest.mark.parametrize(
    ("name", "gone", "message"),
    [
        ("rugpt2-mp2", "iter_0000300/mp_rank_01", "missing.*mp_rank_01"),
        ("rugpt2-mp2", "iter_0000300/mp_rank_00", "missing.*mp_rank_00"),
        ("rugpt2-mp2", "iter_0000300/mp_rank_01/model_optim_rng.pt", "missing.*mp_rank_01"),
        ("megatron-v3-pp2", "iter_0000300/mp_rank_00_001", "missing.*mp_rank_00_001"),
        ("megatron-v3-pp2", "iter_0000300/mp_rank_00_000", "missing.*mp_rank_00_000"),
        ("rugpt2-fp16", "iter_0000400", "iteration '400'"),
        ("rugpt2-fp16", "iter_0000400/mp_rank_00/model_optim_rng.pt", "no weights"),
        ("rugpt2-fp16", "vocab.bpe", r"no tokenizer.*\.bpe"),
        ("rugpt3", "merges.txt", r"merges\.txt"),
        ("lightconv", "dict.txt", r"dict\.txt"),
    ],
)
def test_a_missing_file_is_named(tmp_path, name, gone, message):
    path = copy_fixture(name, tmp_path) / gone
    remove(path)
    with pytest.raises(ModelError, match=message):
        load_fixture(name, tmp_path / "copy")


@pytest.mark.parametrize("name", ["rugpt2-fp16", "rugpt3"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "cut short"),
        (lambda data: data[:2000], "cut short"),
        (lambda data: b"", "empty"),
        (lambda data: b"\n<!DOCTYPE html><title>Quota</title>", "HTML"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: b"hello there, world", "not a checkpoint"),
    ],
)
def test_a_failed_download_is_named(tmp_path, cli, name, damage, message):
    file = next(copy_fixture(name, tmp_path).rglob("*.pt"))
    file.write_bytes(damage(file.read_bytes()))
    done = cli("generate", "--model", tmp_path / "copy", "--prompt", "a")
    assert done.code == 2 and message in done.err and file.name in done.err


def test_a_tokenizer_that_does_not_fit_is_refused_with_both_sizes():
    with pytest.raises(ModelError, match=r"1500 tokens.*384 rows"):
        load_fixture("rugpt2-fp16", tokenizer=DATA / "yttm/default.bpe")


def test_two_tokenizers_that_fit_are_not_chosen_between(tmp_path):
    folder = copy_fixture("rugpt2-fp16", tmp_path)
    shutil.copy(DATA / "rugpt2-mp2/vocab.bpe", folder / "other.bpe")
    with pytest.raises(ModelError, match="Several tokenizers"):
        load_fixture("rugpt2-fp16", folder)


def _encoder(state):
    return state["model"]["language_model"]["encoder"]


def _setting(**values):
    return lambda state: vars(state["args"]).update(values)


def _weight(name, *shape):
    return lambda state: _encoder(state).update({name: torch.zeros(shape)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_setting(use_rotary_position_embeddings=True), "rotary"),
        (_setting(swiglu=True), "SwiGLU"),
        (_setting(num_experts=4), "experts"),
        (_setting(apply_residual_connection_post_layernorm=True), "residuals"),
        (_setting(num_layers=3), "3 layers"),
        (_weight("layers.0.mlp.dense_h_to_4h.weight", 256, 32), "SwiGLU"),
        (_weight("layers.0.mlp.router.weight", 4, 32), "experts"),
        (_weight("pooler.dense.weight", 32, 32), "BERT"),
        (_weight("layers.1.adapter.weight", 2, 2), "adapter"),
        (_weight("layers.1.mlp.dense_4h_to_h.bias", 31), r"shape \[31\]"),
        (
            lambda s: _encoder(s).__delitem__("layers.1.input_layernorm.weight"),
            "lacks.*input_layernorm",
        ),
        (
            lambda s: s["model"]["language_model"]["embedding"].__delitem__("position_embeddings"),
            "rotary",
        ),
    ],
)
def test_another_network_is_refused_by_its_feature_and_can_be_inspected(tmp_path, change, message):
    folder = copy_fixture("megatron-v3", tmp_path)
    rewrite(next(folder.rglob("*.pt")), change)
    with pytest.raises(ModelError, match=message):
        model.load(folder)
    facts = inspect(folder)
    assert facts["problems"] and {"name": "argparse.Namespace", "ignored": True} in facts["imports"]


@pytest.mark.parametrize(
    ("key", "message"),
    [("att.ln_x.weight", "RWKV-5"), ("att.time_maa_x", "RWKV-6"), ("att.k_k", "RWKV-7")],
)
def test_later_rwkv_versions_are_refused_by_name(tmp_path, key, message):
    file = copy_fixture("rwkv4", tmp_path) / "rwkv-0.pth"
    rewrite(file, lambda state: state.update({f"blocks.0.{key}": torch.ones(32)}))
    with pytest.raises(ModelError, match=message):
        model.load(file)


def test_september_2020_files_have_the_new_row_order_and_no_version(tmp_path):
    folder = copy_fixture("megatron-v3", tmp_path)
    rewrite(next(folder.rglob("*.pt")), lambda state: state.__delitem__("checkpoint_version"))
    assert_matches_upstream(model.load(folder), "megatron-v3")


def test_an_undecided_head_count_is_asked_for():
    with pytest.raises(ModelError, match="--num-attention-heads one of 1, 2, 4, 8"):
        model.load(DATA / "rugpt2-fp16")
    with pytest.raises(ModelError, match="do not fit"):
        model.load(DATA / "rugpt2-mp2", num_attention_heads=1)


def test_inspect_reads_no_weights(cli, monkeypatch):
    monkeypatch.setattr(
        "mpu_compat.files.stored.StoredTensor.read", lambda self: pytest.fail("read")
    )
    facts = json.loads(cli("inspect", "--model", DATA / "rugpt2-mp2", "--json").out)
    assert (facts["layers"], facts["width"], facts["heads"], facts["tensor_shards"]) == (
        2,
        32,
        None,
        2,
    )
    assert facts["precision"] == "fp16" and facts["memory"]["fp32"] == 4 * facts["parameters"]
    assert facts["tokenizer"]["end_ids"] == [280]
    ignored = {entry["name"]: entry["ignored"] for entry in facts["imports"]}
    assert ignored["fp16.loss_scaler.DynamicLossScaler"] and not ignored["torch.HalfStorage"]
    for name in FIXTURES:
        assert "Cannot run" not in cli("inspect", "--model", DATA / name).out


@pytest.mark.parametrize(
    ("name", "mode"), [("megatron-v3", "w"), ("megatron-v2-tp2", "w:gz"), ("megatron-v3-pp2", "w")]
)
def test_nemo_archives(tmp_path, name, mode):
    (path := tmp_path / "a/b/gpt.nemo").parent.mkdir(parents=True)
    path.write_bytes(nemo_bytes(name, mode, extra={"../../escaped": b"x"}))
    assert_matches_upstream(model.load(path, device="cpu"), name)
    assert not list(tmp_path.rglob("escaped"))
    path.write_bytes(nemo_bytes(name, mode, activation="fast-swiglu"))
    with pytest.raises(ModelError, match="SwiGLU"):
        model.load(path)


def test_nemo_inside_lightning(tmp_path):
    state = {
        "state_dict": flat_weights(next((DATA / "megatron-v3").rglob("*.pt"))),
        "hyper_parameters": {"cfg": argparse.Namespace(_content=nemo_config("megatron-v3"))},
        "pytorch-lightning_version": "1.9",
    }
    torch.save(state, tmp_path / "last.ckpt")
    assert_matches_upstream(model.load(tmp_path, DATA / "megatron-v3", device="cpu"), "megatron-v3")


@pytest.mark.parametrize("form", ["safetensors", "bin", "sharded bin"])
@pytest.mark.parametrize("end", [5, 50256])
def test_hugging_face_folders_with_ai_forevers_quirks(tmp_path, form, end):
    weights = {
        n.removeprefix("model."): w
        for n, w in load(DATA / "lightning/last.ckpt")["state_dict"].items()
    }
    for layer in range(2):
        weights[f"transformer.h.{layer}.attn.bias"] = torch.ones(1, 1, 112, 112, dtype=torch.uint8)
        weights[f"transformer.h.{layer}.attn.masked_bias"] = torch.tensor(-1e4)
    config = {
        "model_type": "gpt2",
        "n_head": 4,
        "n_layer": 2,
        "eos_token_id": end,
        "bos_token_id": end,
    }
    files = {"config.json": "\ufeff" + json.dumps(config), "added_tokens.json": '{"<new>": 320}'}
    if form == "safetensors":
        save_file(weights, tmp_path / "model.safetensors")
    elif form == "bin":
        torch.save(weights, tmp_path / "pytorch_model.bin")
    else:
        places = {n: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, n in enumerate(weights)}
        for file in set(places.values()):
            torch.save({n: w for n, w in weights.items() if places[n] == file}, tmp_path / file)
        files["pytorch_model.bin.index.json"] = json.dumps({"weight_map": places})
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(DATA / "lightning" / name, tmp_path)
    loaded = model.load(write_files(tmp_path, files), device="cpu")
    assert_matches_upstream(loaded, "lightning")
    assert loaded.tokenizer.end_ids == (0,) and max(loaded.encode("<new>")) < 320
    assert loaded.generate("", max_new_tokens=3, min_new_tokens=3)[0].prompt_ids == [0]


@pytest.mark.parametrize(
    ("value", "number"),
    [(12, 12), (12.0, 12), ("12", 12), (1.5, 0), (True, 0), ("a", 0), (10**400, 0), ([1], 0)],
    ids=lambda v: str(v)[:6],
)
def test_counts_as_configs_spell_them(value, number):
    assert count({"block": value}, "absent", "block") == number


def test_the_sparse_pattern_is_deepspeeds():
    slots = torch.arange(512)
    ours = sparse_visibility(Sparsity(128, 16, 8, frozenset()), 16, slots[None], slots)[0]
    assert torch.equal(ours.tril(), deepspeed_mask().bool().tril())


def test_sparse_attention_is_read_from_the_deepspeed_config(tmp_path, notices):
    config = GPTConfig(3, 64, 256, 16, 512, 400, sparsity=Sparsity(128, 16, 8, frozenset({0, 2})))
    weights, ids = random_weights(config), torch.randint(400, (500,)).tolist()
    torch.save({"module": weights}, tmp_path / "mp_rank_00_model_states.pt")
    options = {"tokenizer": DATA / "rugpt3", "num_attention_heads": 16, "device": "cpu"}
    dense = model.load(tmp_path, **options).logits(ids)
    section = read_json(DATA / "rugpt3xl_sparse/layout.json")["hyperparameters"]
    write_files(tmp_path, {"deepspeed_config.json": json.dumps({"sparse_attention": section})})
    sparse = model.load(tmp_path, **options).logits(ids)
    assert_close(sparse, naive.gpt_logits(config, weights, ids, deepspeed_mask()))
    assert_close(sparse[:128], dense[:128])
    assert (sparse[128:] - dense[128:]).abs().max() > 0.01 and "block-sparse" in notices[0]

    write_files(
        tmp_path, {"deepspeed_config.json": json.dumps({"sparse_attention": {"mode": "bigbird"}})}
    )
    with pytest.raises(ModelError, match="bigbird"):
        model.load(tmp_path, **options)
    (tmp_path / "deepspeed_config.json").unlink()
    weights["transformer.layers.0.attention.sparse_self_attention.master_layout"] = torch.ones(
        1
    ).long()
    torch.save({"module": weights}, tmp_path / "mp_rank_00_model_states.pt")
    with pytest.raises(ModelError, match="DeepSpeed config"):
        model.load(tmp_path, **options)
