"""`convert` and `finetune` keep what other tools read in a model's folder."""

import shutil

import pytest
import sentencepiece
import transformers as hf

import model
from model.loading.export import convert
from tests.hugging_face import ATTENDING, random_model
from tests.support import edit_json, read_json, write_files, write_json
from tests.tuning import sentences, text_file, tiny_gpt2, tune

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
OTHER_FILES = {"preprocessor_config.json": "{}", "LICENSE.txt": "Terms", "modeling.py": "raise"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences(200)),
            model_writer=file,
            vocab_size=300,
            model_type="bpe",
            byte_fallback=True,
            minloglevel=2,
            normalization_rule_name="identity",
        )
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, padding_side="left", model_max_length=77)
    tokenizer.pad_token = "<unk>"
    tokenizer.save_pretrained(folder)
    network = random_model("llama", **ATTENDING | {"vocab_size": 300})
    network.generation_config.update(suppress_tokens=[7], **SAMPLING)
    network.save_pretrained(folder)
    return write_files(folder, OTHER_FILES)


@pytest.mark.parametrize("way", ["convert", "full", "lora", "added", "twice"])
def test_side_files_and_their_settings_stay(way, llama, tmp_path):
    output = tmp_path / "out"
    if way == "twice":
        convert(tune(llama, tmp_path, "first", method="lora").output, output)
    elif way == "convert":
        convert(llama, output)
    else:
        tune(llama, tmp_path, **{"special_tokens": "<q>"} if way == "added" else {"method": way})
    for name in ("tokenizer.model", "preprocessor_config.json", "LICENSE.txt"):
        assert (output / name).read_bytes() == (llama / name).read_bytes()
    assert not (output / "modeling.py").exists()
    generation = hf.GenerationConfig.from_pretrained(output).to_dict()
    assert generation.items() >= SAMPLING.items() and generation["suppress_tokens"] == [7]
    tokenizer, text = hf.AutoTokenizer.from_pretrained(output), "the fog <q> rang"
    assert (tokenizer.padding_side, tokenizer.model_max_length) == ("left", 77)
    assert tokenizer.pad_token == "<unk>"
    assert tokenizer.encode(text) == model.load(output, device="cpu").encode(text)
    added = read_json(output / "tokenizer_config.json")["added_tokens_decoder"]
    assert ("300" in added) == (way == "added")


def test_gpt2_keeps_n_ctx_and_the_settings_of_an_old_config(tmp_path):
    source = tiny_gpt2(tmp_path / "source", pad_token_id=3)
    (source / "generation_config.json").unlink()
    edit_json(source / "config.json", **SAMPLING)
    convert(source, converted := tmp_path / "converted")
    for output in (converted, tune(source, tmp_path, data=text_file(tmp_path)).output):
        config = read_json(output / "config.json")
        assert (config["n_ctx"], config["pad_token_id"]) == (48, 3)
        assert read_json(output / "generation_config.json").items() >= SAMPLING.items()


def test_a_zips_licence_stays(llama, tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "zip", llama.parent, llama.name)
    convert(archive, tmp_path / "out")
    assert (tmp_path / "out/LICENSE.txt").read_text(encoding="utf-8") == "Terms"
