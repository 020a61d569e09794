"""Writing GGUF files, checked by reading them back. `test_gguf_programs.py` asks llama.cpp."""

import os
from types import SimpleNamespace

import pytest
import torch

import model
from model import ModelError, report
from model.loading.assemble import open_model
from model.loading.gguf_export import convert, modelfile, tensors
from tests.chatting import chat_model
from tests.gguf_files import GPT2, LLAMA, TEXTS, WRITTEN, header_of, source_of
from tests.gguf_tokenizers import TOKENIZERS, model_with
from tests.support import DATA, assert_close, edit_json
from tests.tuning import tiny_gpt2


def types_of(file):
    return {name: tensor.type.name for name, tensor in header_of(file).tensors.items()}


@pytest.mark.parametrize("name", WRITTEN)
def test_each_family_is_read_back_with_the_same_logits(name, tmp_path, notices):
    source, heads = source_of(name, tmp_path), 4 if name == "rugpt3" else None
    convert(source, tmp_path / "m.gguf", None, heads, "fp32")
    ours, theirs = (
        model.load(source, None, heads, "cpu"),
        model.load(tmp_path / "m.gguf", device="cpu"),
    )
    assert theirs.facts["layout"] == f"GGUF {WRITTEN[name]}"
    assert (theirs.context < ours.context) == any("sliding window" in one for one in notices)
    ids = ours.encode(TEXTS[1])[: theirs.context]
    tolerance = 0.01 if any("GELU" in notice for notice in notices) else 1e-4
    assert_close(theirs.logits(ids), ours.logits(ids)[:, : ours.tokenizer.rows], tolerance)


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("opt", "relu activation"),
        ("persimmon", "norms on queries and keys"),
        ("sparse", "block-sparse attention"),
        ("rwkv4", "RWKV"),
        ("lightconv", "fairseq"),
        ("bert-vocab-txt", "WordPiece"),
    ],
)
def test_what_llama_cpp_cannot_do_is_refused_by_name(name, named, tmp_path):
    with pytest.raises(ModelError, match=f"{named}.*cannot be written as GGUF"):
        convert(source_of(name, tmp_path), tmp_path / "out/m.gguf")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_tokenizer_is_carried_over_or_the_difference_is_named(kind, tmp_path, notices):
    source = model_with(kind, tmp_path)
    convert(source, tmp_path / "m.gguf")
    ours, theirs = (
        model.load(one, device="cpu").tokenizer for one in (source, tmp_path / "m.gguf")
    )
    for text in TEXTS[:2]:
        assert theirs.encode(text) == ours.encode(text)
    assert theirs.end_ids[: len(ours.end_ids)] == ours.end_ids
    warned = [notice for notice in notices if "splits some text" in notice]
    assert bool(warned) == (kind == "bpe without bytes")
    assert all("no token for" in notice and "ordinary" not in notice for notice in warned)


def test_added_byte_tokens_are_never_generated(tmp_path):
    convert(DATA / "rugpt2-fp16", tmp_path / "m.gguf", num_attention_heads=4)
    loaded = model.load(tmp_path / "m.gguf", device="cpu")
    added = loaded.logits(loaded.encode("кот\nи 🦙"))[:, 301:]
    assert_close(added, torch.full((len(added), 256), -1000), 1)


def test_the_output_layer_keeps_more_bits_than_the_rest(tmp_path):
    for source, head in ((GPT2, "F16"), (LLAMA, "Q8_0")):
        for precision, body in (("int8", "Q8_0"), ("int4", "Q4_1")):
            convert(source, file := tmp_path / f"{head}{body}.gguf", precision=precision)
            types = types_of(file)
            assert (types["token_embd.weight"], types["blk.0.ffn_up.weight"]) == (head, body)
            assert types["output_norm.weight"] == "F32"
            ids = list(range(3, 40))
            a, b = (
                model.load(f, device="cpu", precision="fp32").logits(ids) for f in (source, file)
            )
            assert torch.cosine_similarity(a[:, : b.shape[1]].flatten(), b.flatten(), 0) > 0.95


def test_auto_keeps_the_stored_type_and_rows_of_odd_lengths_stay_in_16_bits(tmp_path):
    source = source_of("llama", tmp_path)
    assert convert(source, tmp_path / "a.gguf").precision == "bf16"
    convert(source, tmp_path / "b.gguf", precision="int4")
    assert types_of(tmp_path / "b.gguf")["blk.0.ffn_down.weight"] == "F16"  # it has 48 columns
    assert tensors.usual_precision(open_model(GPT2, None, None).checkpoint) == "int8"


def test_weights_beyond_fp16_are_refused(tmp_path):
    source = tiny_gpt2(tmp_path / "source", initializer_range=1e5)
    with pytest.raises(ModelError, match="too large for fp16"):
        convert(source, tmp_path / "m.gguf", precision="fp16")
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.windows
def test_nothing_is_replaced_and_a_stop_leaves_nothing(cli, tmp_path):
    def stop(label, done, total):
        if label == report.Stage.WRITING and done == 5:
            raise KeyboardInterrupt

    file = (folder := tmp_path / "Мои модели") / "Кот.gguf"
    with (
        pytest.raises(KeyboardInterrupt),
        report.listening(SimpleNamespace(notice=id, progress=stop)),
    ):
        convert(GPT2, file)
    assert not os.listdir(folder)
    (folder / ".Кот.gguf.partial").write_bytes(b"left by a run that was killed")
    done = cli("convert", "--model", GPT2, "--output", file)
    assert done.out.startswith("ollama create kot -f ") and "Modelfile" in done.out
    first = (folder / "Modelfile").read_text(encoding="utf-8")
    assert first.startswith('FROM "./Кот.gguf"\nTEMPLATE """{{ .Prompt }}"""\n')
    assert "not be overwritten" in cli("convert", "--model", LLAMA, "--output", file).err
    assert convert(LLAMA, folder / "b.gguf").modelfile.name == "b.Modelfile"
    file.unlink()
    assert convert(GPT2, file).modelfile.read_text(encoding="utf-8") == first
    assert sorted(os.listdir(folder)) == ["Modelfile", "b.Modelfile", "b.gguf", "Кот.gguf"]


def test_different_names_stay_different_in_ollama(tmp_path):
    stems = ("Анна моя", "Борис", "猫", "犬", "a" * 70, "a" * 71)
    names = [modelfile.create_command(tmp_path / f"{s}.gguf", tmp_path).split()[2] for s in stems]
    assert names[:2] == ["anna-moya", "boris"] and len(set(names)) == len(stems)


def test_a_chat_keeps_its_template_and_the_token_that_ends_a_turn(tmp_path):
    source = chat_model(tmp_path / "source", "own end token")
    written = convert(source, tmp_path / "m.gguf")
    ours, theirs = (model.load(one, device="cpu") for one in (source, tmp_path / "m.gguf"))
    assert theirs.chat_template.source == ours.chat_template.source
    assert theirs.tokenizer.end_ids == (*ours.tokenizer.end_ids, *ours.encode("</turn>"))
    assert 'PARAMETER stop "</turn>"' in written.modelfile.read_text(encoding="utf-8")


@pytest.mark.parametrize("start", ["{{ bos_token }}", ""])
def test_a_chat_gets_the_start_token_as_often_as_in_training(start, tmp_path, notices):
    source = model_with("as llama", tmp_path)
    template = (
        start + "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    )
    (source / "tokenizer_config.json").write_text("{}", encoding="utf-8")
    settings = {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    edit_json(source / "tokenizer_config.json", chat_template=template, **settings)
    written = convert(source, tmp_path / "m.gguf")
    assert header_of(tmp_path / "m.gguf").metadata["tokenizer.ggml.add_bos_token"] == bool(start)
    assert "<s>" not in written.modelfile.read_text(encoding="utf-8")
    assert len(notices) == (not start) and all("start tokens" in notice for notice in notices)
