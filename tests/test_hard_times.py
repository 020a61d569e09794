"""Full disks, damaged caches, early interrupts and very long inputs."""

import json
import os
import signal
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import model
from model.tokenization import long_texts
from tests.hugging_face import ATTENDING, save_model
from tests.support import (
    DATA,
    PROMPT,
    RUGPT2,
    environment,
    load_fixture,
    open_tokenizer,
    python,
    saved_path,
    write_files,
)
from tests.test_cli import GENERATE, records, watch_updates
from tests.test_tokenizer_kinds import WORDS, train_sentencepiece
from tests.tuning import tune

posix = pytest.mark.skipif(os.name == "nt", reason="needs Unix's limits, modes or links")

SWALLOWS = """
import signal
try:
    signal.raise_signal(signal.SIGINT)
except BaseException as error:
    {}
"""


@pytest.mark.windows
@pytest.mark.parametrize("library", ["pydantic", "torch"])
@pytest.mark.parametrize("reaction", ["pass", "raise ImportError('DLL load failed')", "raise"])
def test_ctrl_c_during_an_import_ends_quietly(library, reaction, tmp_path):
    write_files(tmp_path, {f"{library}.py": SWALLOWS.format(reaction)})
    done = python("-m", "app", *GENERATE, "--prompt", PROMPT, env=environment(tmp_path))
    assert (done.returncode, done.out, done.err) == (130, "", "")


def test_ctrl_c_in_a_batch_counts_only_whole_samples(cli, tmp_path, monkeypatch):
    write_files(tmp_path, {"in.txt": f"{PROMPT}\n" * 40})
    watch_updates(monkeypatch, lambda count: count == 60 and signal.raise_signal(signal.SIGINT))
    files = ("--input-file", tmp_path / "in.txt", "--output-file", tmp_path / "out.jsonl")
    done = cli(*GENERATE, *files, "--greedy", "--max-new-tokens", 5)
    reasons = [r["finish_reason"] for r in records((tmp_path / "out.jsonl").read_text("utf-8"))]
    assert "cancelled" in reasons and f"Wrote {reasons.count('length')} of 40" in done.err


ON_A_SMALL_DISK = """
import os, resource, sys, app.__main__, model.backends.cpu.layers
if sys.argv[-1] == "--json":
    os.dup2(os.open("out.jsonl", os.O_WRONLY | os.O_CREAT), 1)
resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
app.__main__.main()
"""


@posix
@pytest.mark.parametrize("output", [("--output-file", "out.jsonl"), ("--json",)])
@pytest.mark.slow
def test_a_full_disk_gives_one_error_and_whole_lines(output, tmp_path):
    flags = ("--prompt", PROMPT, "--num-samples", 20, "--max-new-tokens", 5)
    done = python("-u", "-c", ON_A_SMALL_DISK, *GENERATE, *flags, *output, cwd=tmp_path)
    assert done.returncode == 2 and done.err.splitlines()[-1].startswith("Error: Cannot write")
    written = (tmp_path / "out.jsonl").read_text(encoding="utf-8")
    assert written.endswith("\n") and 1 < len(records(written)) < 20
    assert "Traceback" not in done.err and os.listdir(tmp_path) == ["out.jsonl"]


CACHED = """
from model.backends.cpu import cache
def triple(x):
    return 3 * x
"""
ROUNDS = """
import json, pathlib, kernel
def started():
    compiled = kernel.cache.compile_cached(kernel.triple, "int64(int64)")
    return [compiled(7), len(compiled.stats.cache_hits)]
def zeros(raw):
    return raw[: len(raw) // 3] + bytes(4096) + raw[len(raw) // 3 + 4096 :]
seen = [started(), started()]
for pattern in ("*.nbc", "*.nbi", "*.sha256"):
    for damage in (zeros, lambda raw: raw[: len(raw) // 2]):
        [file] = pathlib.Path().rglob(pattern)
        file.write_bytes(damage(file.read_bytes()))
        seen += [started(), started()]
print(json.dumps(seen))
"""


@pytest.mark.windows
@pytest.mark.slow
def test_a_damaged_kernel_cache_is_made_again_once(tmp_path):
    write_files(tmp_path, {"kernel.py": CACHED})
    env = environment(tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    done = python("-c", ROUNDS, env=env, cwd=tmp_path)
    assert json.loads(done.out) == [[21, 0], [21, 1]] * 7, done.err


def check_pieces(tokenizer, monkeypatch):
    monkeypatch.setattr(long_texts, "PIECE", 23)
    words = [word for word in [*WORDS, " the", " of", "'s", "12", "\n\n"] if not tokenizer.unknown_characters(word)]  # fmt: skip

    @settings(max_examples=25)
    @given(st.lists(st.sampled_from(words), min_size=60, max_size=200).map("".join))
    def same(text):
        assert long_texts.encode(tokenizer, text) == tokenizer.encode(text)

    same()


@pytest.mark.parametrize(
    "name", ["rugpt2-fp16", "rugpt3", "dynamicconv", "sentencepiece", "add-bos-token", "rwkv-world"]
)
def test_a_text_in_pieces_has_the_ids_of_the_whole(name, monkeypatch):
    loaded = load_fixture(name) if (DATA / name).is_dir() else model.load(saved_path(name))
    check_pieces(loaded.tokenizer, monkeypatch)


def test_so_it_has_where_tokens_span_words(tmp_path, monkeypatch):
    theirs = train_sentencepiece(tmp_path / "a.model", model_type="bpe", split_by_whitespace=False)
    check_pieces(open_tokenizer(tmp_path, len(theirs)), monkeypatch)


def test_scoring_never_encodes_a_long_text_whole(rugpt2, monkeypatch):
    text, encode, lengths = f"{PROMPT}. " * 200, rugpt2.tokenizer.encode, []
    whole = rugpt2.score(text)
    monkeypatch.setattr(long_texts, "PIECE", 500)
    monkeypatch.setattr(rugpt2.tokenizer, "encode", lambda t: lengths.append(len(t)) or encode(t))
    assert rugpt2.score(text) == whole and max(lengths) < 800


def test_a_sliding_window_model_reads_a_long_prompt_in_chunks(tmp_path):
    shape = ATTENDING | {"num_key_value_heads": 4, "max_position_embeddings": 32768}
    save_model(tmp_path, "starcoder2", shape | {"sliding_window": 8})
    loaded, read = model.load(tmp_path, device="cpu"), []
    loaded.scheduler.backend.network.register_forward_pre_hook(
        lambda _, __, given: read.append(given["input_ids"].shape[1]), with_kwargs=True
    )
    loaded.generate([[5] * 6000], max_new_tokens=1)
    assert sum(read) == 6000 and max(read) <= 512


def test_an_unused_limit_costs_nothing(rugpt2):
    def cost(limit):
        calls = []
        tracemalloc.start()
        sys.setprofile(lambda *_: calls.append(None))
        try:
            rugpt2.generate([PROMPT] * 20, stop=[" "], seed=1, max_new_tokens=limit)
            return len(calls), tracemalloc.get_traced_memory()[1]
        finally:
            sys.setprofile(None)
            tracemalloc.stop()

    _, small, large = cost(128), cost(128), cost(1_000_000)
    assert all(more < 1.5 * less for less, more in zip(small, large))


@posix
def test_weights_get_the_mode_of_any_other_file(cli, tmp_path):
    cli("convert", *RUGPT2, "--output", tmp_path / "converted")
    save_model(tmp_path / "phi", "phi", ATTENDING | {"num_key_value_heads": 2})
    for method in ("full", "lora"):
        tune(tmp_path / "phi", tmp_path, method, method=method, max_steps=1)
    usual = (write_files(tmp_path, {"a": ""}) / "a").stat().st_mode
    for name in ("converted", "full", "lora"):
        assert {file.stat().st_mode for file in (tmp_path / name).rglob("*.safetensors")} == {usual}


@pytest.mark.parametrize("linked", [False, pytest.param(True, marks=posix)])
def test_convert_fills_an_empty_folder_and_does_not_replace_it(cli, tmp_path, linked):
    """A mount point could not be replaced."""
    (folder := tmp_path / "disk").mkdir()
    before, output = folder.stat().st_ino, tmp_path / "link" if linked else folder
    if linked:
        output.symlink_to(folder)
    write_files(folder, {f".{output.name}.partial/left by a killed run": ""})
    assert cli("convert", *RUGPT2, "--output", output).code == 0
    assert folder.stat().st_ino == before and not list(folder.glob(".*"))
    assert model.load(folder, device="cpu").encode(PROMPT)
