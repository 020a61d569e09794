"""Tokenizers that transformers saved, against `AutoTokenizer`."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import tokenizers
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from model import ModelError
from model.checkpoints import hub
from model.tokenization import in_transformers
from tests.support import DATA, GPT2, SAVED, open_tokenizer, read_json, write_json

END = "<|endoftext|>"
TEXTS = (
    f"In 1984,  25 ёжиков{END} <mark> and <new> e\u0301 Word<new>s\n\n<s> The </s>x",
    "<new>  a <mark>b 北京 don't",
    " plain",
    "",
)
sometimes = st.sampled_from([False, False, False, True])
rules = st.fixed_dictionaries(
    dict.fromkeys(("single_word", "lstrip", "rstrip"), sometimes) | {"normalized": st.booleans()}
)
pieces = st.sampled_from(["<mark>", "<new>", END, "The"])
named = pieces | st.builds(lambda piece, own: own | {"content": piece}, pieces, rules)
roles = st.fixed_dictionaries(
    {}, optional=dict.fromkeys(("bos_token", "eos_token", "pad_token"), named)
)
switches = ("add_prefix_space", "add_bos_token", "add_eos_token", "split_special_tokens")
CLASSES = [
    None,
    None,
    "GPT2Tokenizer",
    "GPT2TokenizerFast",
    "PreTrainedTokenizerFast",
    "GPTNeoXTokenizer",
]
folders = st.fixed_dictionaries(
    {
        "model_type": st.sampled_from(["gpt2"] * 4 + ["opt", "llama", "qwen2", "gpt_neox"]),
        "class": st.sampled_from(CLASSES),
        "switches": st.dictionaries(st.sampled_from(switches), st.booleans(), max_size=2),
        "roles": roles,
        "older_roles": st.just({}) | roles,
        "extra": st.just([]) | st.lists(pieces, max_size=2, unique=True),
        "added": st.dictionaries(pieces, st.tuples(rules, st.booleans()), max_size=3),
        "listed": st.sampled_from(["nowhere", "config", "config", "other rules", "added_tokens"]),
        "described": st.booleans(),
        "template": st.sampled_from([None, None, f"{END} $A", f"$A {END}", f"{END} $A {END}"]),
        "lowercase": sometimes,
        "dropout": sometimes,
    }
)


def prompt_ids(theirs, text):
    """Their ids, less the marks after the text."""
    marked, bare = theirs.encode("a"), theirs.encode("a", add_special_tokens=False)
    start = next(at for at in range(len(marked)) if marked[at : at + len(bare)] == bare)
    return marked[:start] + theirs.encode(text, add_special_tokens=False)


def write_folder(folder, plan):
    core = tokenizers.Tokenizer.from_file(str(DATA / "rwkv4/tokenizer.json"))
    core.model.save(str(folder))
    for piece, (own, special) in plan["added"].items():
        core.add_tokens([tokenizers.AddedToken(piece, special=special, **own)])
    core.normalizer = tokenizers.normalizers.Lowercase() if plan["lowercase"] else None
    core.model.dropout = 0.5 if plan["dropout"] else None
    if plan["template"]:
        marks = [(END, core.token_to_id(END))]
        core.post_processor = tokenizers.processors.TemplateProcessing(
            plan["template"], None, marks
        )
    if plan["described"] or plan["class"] == "PreTrainedTokenizerFast":
        core.save(str(folder / "tokenizer.json"))

    added = {t.pop("id"): t for t in json.loads(core.to_str())["added_tokens"]}
    config = plan["switches"] | {
        role: value | {"__type": "AddedToken"} if isinstance(value, dict) else value
        for role, value in plan["roles"].items()
    }
    config |= {"tokenizer_class": plan["class"]} if plan["class"] else {}
    config |= {"additional_special_tokens": plan["extra"]} if plan["extra"] else {}
    if plan["listed"] == "added_tokens":
        write_json(folder / "added_tokens.json", {t["content"]: i for i, t in added.items()})
    elif plan["listed"] != "nowhere":
        added[max(added)]["lstrip"] ^= plan["listed"] == "other rules"
        config["added_tokens_decoder"] = added
    if plan["older_roles"]:
        write_json(folder / "special_tokens_map.json", plan["older_roles"])
    write_json(folder / "tokenizer_config.json", config)
    write_json(folder / "config.json", {"model_type": plan["model_type"]})


def test_generated_folders_give_auto_tokenizers_ids(tmp_path, monkeypatch):
    routes, slow = [], in_transformers.load
    monkeypatch.setattr(in_transformers, "load", lambda *a: routes.append("slow") or slow(*a))

    @settings(max_examples=400)
    @given(folders)
    def same(plan):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        write_folder(folder, plan)
        try:
            theirs = hf.AutoTokenizer.from_pretrained(folder)
        except (ValueError, TypeError):
            return  # it has no opinion
        theirs.backend_tokenizer.model.dropout = None
        routes.append("tried")
        ours = open_tokenizer(folder, 400)
        for text in TEXTS:
            assert ours.encode(text) == prompt_ids(theirs, text)
            assert ours.decode(ours.encode(text)) == theirs.decode(ours.encode(text))

    same()
    assert routes.count("slow") > 50 and routes.count("tried") - routes.count("slow") > 50


@pytest.mark.hub
@pytest.mark.usefixtures("gpt2")
@pytest.mark.parametrize(
    ("name", "without"),
    [
        (GPT2, ()),
        (GPT2, ("tokenizer.json",)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ()),
        ("FacebookAI/roberta-base", ()),
        ("FacebookAI/roberta-base", ("tokenizer.json",)),
        ("google-bert/bert-base-cased", ()),
        ("google-bert/bert-base-uncased", ("tokenizer.json",)),
        ("google-t5/t5-small", ()),
        ("google-t5/t5-small", ("tokenizer.json",)),
    ],
)
def test_real_tokenizers(name, without, tmp_path):
    ignored = shutil.ignore_patterns("*.safetensors", *without)
    folder = shutil.copytree(hub.fetch(name, weights=False), tmp_path / "copy", ignore=ignored)
    theirs = hf.AutoTokenizer.from_pretrained(folder)
    ours = open_tokenizer(folder, len(theirs))
    for text in (*TEXTS, "Привет, мир! Café <mask> [MASK] <extra_id_3> naïve 🙂"):
        assert ours.encode(text) == prompt_ids(theirs, text)


def test_a_class_that_only_python_runs(tmp_path):
    write_json(tmp_path / "vocab.json", {"<unk>": 0, "a": 1, "b": 2, "a@@": 3, "ab": 4, "b@@": 5})
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b</w>\n", encoding="utf-8")
    write_json(tmp_path / "config.json", {"model_type": "ctrl"})
    ours, theirs = open_tokenizer(tmp_path, 6), hf.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode("aab ba") == theirs.encode("aab ba") == [3, 4, 5, 1]
    assert ours.decode([3, 4, 5, 1]) == "aab ba" and ours.unsettled(ours.decode([4, 3])) == 2


def test_a_folders_own_class_is_never_run(tmp_path, notices):
    shutil.copy(DATA / "rwkv4/tokenizer.json", tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')", encoding="utf-8")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    write_json(tmp_path / "tokenizer_config.json", own)
    core = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert open_tokenizer(tmp_path, 320).encode("The cat") == core.encode("The cat").ids
    assert not (tmp_path / "ran").exists() and "used as it is" in notices[0]


def test_a_class_that_needs_another_package_says_which(tmp_path, monkeypatch):
    def lacking(*arguments, **options):
        raise ImportError("You need to install sacremoses")

    monkeypatch.setattr(hf.AutoTokenizer, "from_pretrained", lacking)
    shutil.copy(SAVED / "bert-vocab-txt/model/vocab.txt", tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "BioGptTokenizer"})
    with pytest.raises(ModelError, match="sacremoses"):
        open_tokenizer(tmp_path, 273)


def test_ai_forevers_kind_of_folder_needs_no_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(in_transformers, "load", lambda *a: pytest.fail("the slow way"))
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(SAVED / "add-bos-token/model" / name, tmp_path)
    ids, flags = read_json(tmp_path / "vocab.json"), {"normalized": True, "special": True}
    listed = {ids[piece]: flags | {"content": piece} for piece in ("<pad>", "</s>")}
    config = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "</s>")
    config |= {
        "added_tokens_decoder": listed,
        "tokenizer_class": "GPT2Tokenizer",
        "errors": "replace",
    }
    write_json(tmp_path / "tokenizer_config.json", config)
    write_json(tmp_path / "config.json", {"model_type": "gpt2"})
    assert open_tokenizer(tmp_path, 330).encode("</s><pad>") == [ids["</s>"], ids["<pad>"]]


def test_added_tokens_that_transformers_renumbers_are_named(tmp_path, notices):
    shutil.copy(SAVED / "bert-vocab-txt/model/vocab.txt", tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
    for first, warnings in ((273, 0), (275, 1)):
        write_json(tmp_path / "added_tokens.json", {"<new>": first})
        open_tokenizer(tmp_path, 280)
        assert sum("added tokens <new>" in notice for notice in notices) == warnings
