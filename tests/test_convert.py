import shutil
import unicodedata

import pytest
import torch
import transformers as hf
from hypothesis import given, settings

import model
from model import ModelError
from model.loading import export
from model.tokenization.youtokentome import YouTokenToMe
from tests.support import (
    DATA,
    FIXTURES,
    RUGPT2,
    assert_close,
    assert_matches_upstream,
    copy_fixture,
    expected,
    heads_of,
    load_fixture,
    python,
    unavailable,
    write_files,
)
from tests.test_youtokentome import MODELS, TEXTS


@pytest.mark.parametrize("name", [name for name in FIXTURES if "conv" not in name])
def test_plain_transformers_gives_upstreams_ids_and_logits(name, tmp_path):
    export.convert(DATA / name, tmp_path / "out", num_attention_heads=heads_of(name))
    network, faults = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert not any(faults.values()) and len(tokenizer) == network.config.vocab_size
    for case in expected(name)["prompts"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.decode(case["ids"]) == case["text"]
        assert_close(
            network(torch.tensor([case["ids"]])).logits[0, -1], torch.tensor(case["last_logits"])
        )
    again = model.load(tmp_path / "out", device="cpu")
    assert_matches_upstream(again, name)
    assert again.tokenizer.size == load_fixture(name).tokenizer.size  # so padding stays unsampled


@pytest.mark.parametrize("name", ["default.bpe", "special_ids.bpe", "encoder.model"])
def test_exported_youtokentome_vocabularies_give_the_same_ids(name, tmp_path):
    source = shutil.copy(
        DATA / "yttm" / name.replace("encoder.model", "default.bpe"), tmp_path / name
    )
    ours = YouTokenToMe(source, 2048, megatron=name != "encoder.model")
    ours.save(write_files(tmp_path / "out", {"config.json": '{"model_type": "gpt2"}'}))
    theirs = hf.AutoTokenizer.from_pretrained(tmp_path / "out")

    def same(text):
        ids = ours.encode(text)
        assert theirs.encode(text) == ids and theirs.decode(ids) == ours.decode(ids)

    # The two libraries' patterns know different releases of Unicode.
    known = TEXTS.filter(lambda text: "Cn" not in map(unicodedata.category, text))
    settings(max_examples=300)(given(known)(same))()
    for case in MODELS[0]["cases"]:
        same(case["text"])


@pytest.mark.parametrize("name", ["rugpt2-fp16", "rugpt3", "megatron-v0"])
def test_ctranslate2_accepts_the_folder_and_writes_the_same(name, tmp_path):
    try:
        import ctranslate2
    except ImportError:
        unavailable("ctranslate2")
    export.convert(DATA / name, tmp_path / "out", num_attention_heads=heads_of(name))
    ctranslate2.converters.TransformersConverter(str(tmp_path / "out")).convert(
        str(tmp_path / "ct2")
    )
    case = expected(name)["prompts"][0]
    pieces = hf.AutoTokenizer.from_pretrained(tmp_path / "out").convert_ids_to_tokens(case["ids"])
    generator = ctranslate2.Generator(str(tmp_path / "ct2"), compute_type="float32")
    [result] = generator.generate_batch([pieces], max_length=20, include_prompt_in_result=False)
    assert result.sequences_ids[0] == case["greedy_ids"][:20]


def test_large_models_are_written_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 30_000)
    export.convert(DATA / "megatron-v3", tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert not any(
        hf.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)[1].values()
    )
    assert_matches_upstream(model.load(tmp_path, device="cpu"), "megatron-v3")


def test_what_the_format_cannot_express_is_refused(tmp_path):
    sparse = write_files(
        copy_fixture("rugpt3-deepspeed", tmp_path),
        {"ds.json": '{"sparse_attention": {"block": 16}}'},
    )
    for source, precision, message in [
        (sparse, "auto", "sparse"),
        (DATA / "lightconv", "auto", "lightconv"),
        (DATA / "rugpt3", "int8", "int8"),
    ]:
        with pytest.raises(ModelError, match=message):
            export.convert(source, tmp_path / "out", None, 2, precision)
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


@pytest.mark.windows
def test_nothing_is_overwritten_and_the_source_is_untouched(tmp_path, cli):
    source = copy_fixture("megatron-v3", tmp_path)

    def contents():
        return {path: path.read_bytes() for path in source.rglob("*") if path.is_file()}

    before = contents()
    assert cli("convert", "--model", source, "--output", source).code == 2
    assert cli("convert", "--model", source, "--output", tmp_path / "out").code == 0
    assert contents() == before


def test_a_killed_run_leaves_no_output_and_the_next_one_cleans_up(tmp_path, cli):
    killed = "import os, model.loading.export as e, app.__main__ as m; e.write_safetensors = lambda *a, **k: os._exit(9); m.main()"
    assert python("-c", killed, "convert", *RUGPT2, "--output", tmp_path / "out").returncode == 9
    assert not (tmp_path / "out").exists()
    assert cli("convert", *RUGPT2, "--output", tmp_path / "out").code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
