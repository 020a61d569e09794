import json
import shlex
import shutil
import signal
import sys

import pytest

from app.commands import options
from model.engine import Model
from tests.fakes import BROKEN_MACHINE
from tests.support import (
    CONTINUATION,
    DATA,
    POISONED,
    PROMPT,
    RUGPT2,
    environment,
    expected,
    poisoned_checkpoint,
    python,
    write_files,
)

GENERATE = ("generate", *RUGPT2, "--device", "cpu")
GREEDY = (*GENERATE, "--greedy", "--max-new-tokens", "5")


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_the_machine_that_started_all_this_prints_russian(tmp_path):
    folder = shutil.copytree(DATA / "rugpt2-fp16", tmp_path / "Мои модели" / "тест 1")
    checkout = write_files(tmp_path / "megatron", {"model/__init__.py": "raise SystemExit(9)"})
    env = environment(write_files(tmp_path / "site", BROKEN_MACHINE), PYTHONIOENCODING="cp1252")
    done = python(
        "-m", "app", *GREEDY, "--model", folder, stdin=PROMPT.encode(), env=env, cwd=checkout
    )
    assert (done.returncode, done.out) == (0, f"{PROMPT}{CONTINUATION}\n"), done.err


def test_json_has_the_promised_keys_and_a_seed_that_repeats_the_run(cli):
    hot = (*GENERATE, "--prompt", PROMPT, "--temperature", "9", "--max-new-tokens", "9", "--json")
    first, second = records(cli(*hot, "--num-samples", "2").out)
    keys = {"prompt", "text", "prompt_ids", "ids", "finish_reason", "seed", "tokens_per_second"}
    assert set(first) == keys | {"version"} and first["ids"] != second["ids"]
    assert records(cli(*hot, "--seed", second["seed"]).out)[0]["ids"] == second["ids"]


def test_text_goes_to_stdout_and_the_rest_to_stderr(cli):
    done = cli(*GREEDY, "--prompt", PROMPT, "--seed", "7")
    assert (done.code, done.out) == (0, f"{PROMPT}{CONTINUATION}\n")
    assert "seed 7" in done.err and "(length)" in done.err and "4 heads" in done.err


@pytest.mark.parametrize("prompt", ["- Кто там?", "--json", "[bold]кот[/bold] %s {0}", ""])
def test_a_prompt_stays_as_it_was_typed(cli, prompt):
    done = cli(*GREEDY, "--prompt", prompt)
    assert done.code == 0 and done.out.startswith(prompt) and len(done.out) > len(prompt) + 1


def test_numbers_as_people_type_them():
    words = ["generate", "--temperature", "0,8", "--top_p", "0", "--top_k", "0", "--stop", r"\n"]
    settings = options.settings_of(options.parse(words))
    assert (settings.temperature, settings.top_p, settings.top_k) == (0.8, 0, 0)
    assert settings.stop == ("\n",) and not settings.takes_likeliest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--prompt a --temperature hot", "temperature cannot be 'hot'"),
        ("--prompt a --top-p 2", "than or equal to 1. Change --top-p"),
        ("--prompt a --max-new-tokens -1", "max_new_tokens cannot be"),
        ("--prompt a --min-new-tokens 200", "above max_new_tokens"),
        ("--prompt a --device gpu", "no device 'gpu'"),
        ("--prompt a --colour", "--help"),
        ("--prompt a --input-file b", "only one"),
        ("--input-file missing.txt", "Cannot read missing.txt"),
        ("--prompt a --model ./missing/model.pt", "missing"),
        ("--prompt a --num-attention-heads 5", "32"),
        ("--prompt a --output-file .", "is a folder"),
        ("", "no prompt"),
    ],
)
def test_a_fault_in_the_input_exits_with_2(cli, arguments, message):
    done = cli(*GENERATE, *arguments.split())
    assert (done.code, done.out) == (2, "") and message in done.err


def test_a_prompt_file_is_one_prompt_and_an_input_file_has_one_on_each_line(cli, tmp_path):
    (path := tmp_path / "prompts.txt").write_bytes(f"{PROMPT}\r\n\r\nstop\r\nкот".encode("utf-16"))
    [whole] = records(cli(*GREEDY, "--prompt-file", path, "--json").out)
    assert whole["prompt"] == f"{PROMPT}\n\nstop\nкот"
    done = cli(*GREEDY, "--input-file", path, "--json")
    assert [record["prompt"] for record in records(done.out)] == [PROMPT, "stop", "кот"]
    assert "3/3" in done.err


@pytest.mark.windows
def test_results_are_never_silently_overwritten(cli, tmp_path):
    write_files(tmp_path, {"in.txt": PROMPT, "out.txt": "a day's work"})
    source, result = tmp_path / "in.txt", tmp_path / "out.txt"
    command = (*GREEDY, "--input-file", source, "--output-file")
    assert "--overwrite" in cli(*command, result).err
    assert cli(*command, source, "--overwrite").code == 2
    assert cli(*command, result, "--overwrite", "--model", tmp_path / "none.pt").code == 2
    assert result.read_bytes() == b"a day's work" and source.read_bytes() == PROMPT.encode()
    assert cli(*command, result, "--overwrite").code == 0
    assert result.read_text(encoding="utf-8") == f"{PROMPT}{CONTINUATION}\n"


def watch_updates(monkeypatch, watcher):
    run = Model.run

    def watched(*arguments):
        for count, update in enumerate(run(*arguments), 1):
            yield update
            watcher(count)

    monkeypatch.setattr(Model, "run", watched)


@pytest.mark.parametrize("name", ["out.txt", "out.jsonl"])
def test_ctrl_c_keeps_what_was_written(cli, tmp_path, monkeypatch, name):
    watch_updates(monkeypatch, lambda count: count == 5 and signal.raise_signal(signal.SIGINT))
    done = cli(*GENERATE, "--greedy", "--prompt", PROMPT, "--output-file", tmp_path / name)
    kept = (tmp_path / name).read_text(encoding="utf-8")
    assert done.code == 130 and CONTINUATION in kept and "Утром" not in kept
    assert "cancelled" in kept + done.err


def test_results_are_on_disk_as_they_finish(cli, tmp_path, monkeypatch):
    write_files(tmp_path, {"in.txt": "кот\n" * 40})
    result, seen = tmp_path / "out.jsonl", set()
    watch_updates(monkeypatch, lambda count: seen.add(result.read_bytes().count(b"\n")))
    cli(*GREEDY, "--input-file", tmp_path / "in.txt", "--output-file", result)
    assert {0, 8, 16, 24, 32} <= seen


@pytest.mark.parametrize("name", ["out.txt", "out.jsonl"])
def test_a_sample_that_fails_is_named_and_the_others_are_written(cli, tmp_path, name):
    write_files(tmp_path, {"in.txt": f"{POISONED}\n{PROMPT}\n{POISONED}\n{PROMPT}"})
    files = ("--input-file", tmp_path / "in.txt", "--output-file", tmp_path / name)
    done = cli(*GREEDY, "--model", poisoned := poisoned_checkpoint(tmp_path), *files)
    assert done.code == 2 and "2 of 4 samples failed: number 1, 3" in done.err and "NaN" in done.err
    written = (tmp_path / name).read_text(encoding="utf-8")
    assert written.count(CONTINUATION) == 2 and not written.startswith("\n")
    if name == "out.jsonl":
        again = cli(*GREEDY, "--model", poisoned, *files, "--resume")
        assert again.code == 2 and "Wrote 2 of 4" in again.err and "number 1, 3" in again.err
        assert (tmp_path / name).read_text(encoding="utf-8") == written


def test_a_terminal_gets_an_interactive_prompt(cli):
    done = cli(*GREEDY, stdin=f"{PROMPT}\n{PROMPT}\n".encode(), terminal=True)
    assert (done.code, done.out) == (0, f"{PROMPT}{CONTINUATION}\n" * 2)


def test_ruGPT2s_command_line_works_with_only_the_programs_name_changed(cli, tmp_path, monkeypatch):
    case = expected("rugpt2-fp16")["prompts"][2]
    monkeypatch.chdir(write_files(tmp_path, {"input.txt": case["text"] + "\n"}))
    folder = (DATA / "rugpt2-fp16").as_posix()
    line = f"""--model-parallel-size 1 --num-layers 2 --hidden-size 32 --load '{folder}'
        --num-attention-heads 4 --max-position-embeddings 64 --tokenizer-type RubertaBPETokenizer
        --tokenizer-path '{folder}/vocab.bpe' --fp16 --cache-dir cache --out-seq-length 30
        --temperature 0.1 --top_k 0 --top_p 0 --recompute"""
    done = cli(
        "generate", *shlex.split(line), "--sample-input-file", "./input.txt", "--num-samples", "0"
    )
    assert (done.code, done.out) == (0, case["full_text"] + "\n")
    assert (tmp_path / "input.txt.out").read_text(encoding="utf-8") == done.out

    cli("generate", *shlex.split(line), "--num-samples", "3", "--genfile", "samples.json")
    samples = records((tmp_path / "samples.json").read_text(encoding="utf-8"))
    assert len(samples) == 3 and all({"text", "length", "finished"} <= set(s) for s in samples)


def test_ru_gpts_flags_keep_their_meaning_and_stay_out_of_the_help():
    line = "generate --model_type=gpt2 --model_name_or_path=m --k=5 --p=0.95 --length=100 --no_cuda"
    args = options.parse([*line.split(), "--num_return_sequences", "2", "--stop_token", "</s>"])
    s = options.settings_of(args)
    assert (args.model, args.device, s.stop) == ("m", "cpu", ("</s>",))
    assert (s.top_k, s.top_p, s.max_new_tokens, s.num_samples) == (5, 0.95, 100, 2)
    assert (s.temperature, s.no_repeat_ngram_size) == (1, 0)
    shown = options.build_parser("generate").format_help()
    assert not any(flag in shown for flag in ("--load", "--length ", "--top_k", "--genfile"))


@pytest.mark.parametrize("name", ["rugpt3", "rwkv4", "lightconv", "dynamicconv_adaptive"])
def test_every_kind_of_model_works_in_every_command(cli, name, tmp_path):
    case = expected(name)["prompts"][0]
    given = ("--model", DATA / name, "--json", *(RUGPT2[2:] if name == "rugpt3" else ()))
    [facts] = records(cli("inspect", *given).out)
    assert facts["layers"] and not facts["problems"] and "Layout" in cli("inspect", *given[:2]).out
    [sample] = records(
        cli("generate", *given, "--prompt", case["text"], "--greedy", "--max-new-tokens", "3").out
    )
    assert sample["ids"] == case["greedy_ids"][:3]
    write_files(tmp_path, {"a.txt": case["text"] * 3, "b.txt": "кот кот кот"})
    a, b, both = records(cli("perplexity", *given, tmp_path / "a.txt", tmp_path / "b.txt").out)
    assert both["tokens"] == a["tokens"] + b["tokens"] and a["stride"]
    assert min(a["loss"], b["loss"]) < both["loss"] < max(a["loss"], b["loss"])


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe has another error there")
def test_a_reader_that_has_had_enough_causes_no_traceback():
    command = shlex.join(map(str, (sys.executable, "-m", "app", *GREEDY, "--prompt", PROMPT)))
    done = python("-c", f"{command} --num-samples 9000 | head -n 1", program="sh")
    assert done.out == f"{PROMPT}{CONTINUATION}\n" and "Traceback" not in done.err
