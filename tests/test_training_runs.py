"""The command and the Python call: what is kept, and what happens when a run is cut short."""

import errno
import json
import shlex
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import model
from app.commands import options as flags
from model import ModelError
from model.training.learners import results
from model.training.learners.own_learner import OwnLearner
from model.training.options import Options, parse_options
from model.training.storage import journal
from model.training.storage.run_folder import RunFolder
from tests.serving import until
from tests.support import DATA, edit_json, environment
from tests.tuning import (
    RUSSIAN,
    assert_result_is_what_was_trained,
    assert_same_state,
    events,
    losses,
    sentences,
    text_file,
    tiny_gpt2,
    tune,
)


@pytest.mark.windows
def test_three_flags_give_a_model_that_writes_like_the_data(source, tmp_path, cli):
    (books := tmp_path / "мои книги").mkdir()
    for seed in range(3):
        text_file(books, sentences(40, seed=seed), f"{seed}.txt")
    output = tmp_path / "my model"
    done = cli("finetune", "--model", source, "--data", books, "--output", output)
    assert done.code == 0 and not done.out
    for words in (
        "Training all",
        "held out",
        "This will take",
        "perplexity",
        f'--model "{output}"',
    ):
        assert words in done.err
    first, *_, last = events(output, "eval")
    assert last["eval_loss"] < first["eval_loss"] / 2
    assert {event["version"] for event in journal.read_events(output)} == {1}
    written = cli(
        "generate", "--model", output, "--prompt", "the fog", "--greedy", "--max-new-tokens", 9
    )
    assert written.out.split()[2] in ("wrote", "counted", "rang") and "Note" not in written.err


def test_the_best_model_is_kept_and_overfitting_ends_the_run(source, tmp_path, notices):
    heard = {kind: [] for kind in ("log", "evaluate", "sample", "save")}
    callbacks = {f"on_{kind}": calls.append for kind, calls in heard.items()}
    options = {
        "max_steps": 200,
        "patience": 4,
        "eval_every": 5,
        "save_every": 5,
        "sample_every": 500,
    }
    other = text_file(tmp_path, ["the boats were home in the fog ."] * 3, "other.txt")
    outcome = tune(source, tmp_path, eval_data=other, learning_rate=0.003, **options, **callbacks)
    best = min(heard["evaluate"], key=lambda event: event["eval_loss"])["step"]
    assert (outcome.ending, outcome.best_step, outcome.steps) == ("early stop", best, best + 20)
    assert list(RunFolder(outcome.output).checkpoints()) == [best, best + 15, best + 20]
    assert sum("started to overfit" in notice for notice in notices) == 1
    assert_result_is_what_was_trained(outcome)
    for name, kind in zip(heard, ("train", "eval", "sample", "save")):
        assert heard[name] == events(outcome.output, kind) != []


@pytest.mark.windows
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, cli):
    command = [
        "finetune",
        "--model",
        DATA / "rwkv4",
        "--data",
        text_file(tmp_path),
        "--device",
        "cpu",
    ]
    command += shlex.split(
        "--max-steps 40 --block-size 16 --batch-size 2 --dropout 0.1 --save-every 3 --log-every 2 --sample-every 0 --json"
    )
    killed = tmp_path / "killed"
    arguments = [sys.executable, "-m", "app", *map(str, command), "--output", str(killed)]
    with subprocess.Popen(arguments, env=environment(), stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if json.loads(line)["step"] >= 8)
        assert "Another run" in cli(*command, "--output", killed, "--resume").err
        process.kill()
    assert not events(killed, "end") and model.load(killed).vocab
    with (killed / "log.jsonl").open("ab") as log:
        log.write(b'{"version": 1, "eve')
    until(lambda: cli(*command, "--output", killed, "--resume").code == 0, 20)
    cli(*command, "--output", whole := tmp_path / "whole")
    assert_same_state(killed, whole)
    assert losses(killed) == losses(whole) and events(killed, "eval") == events(whole, "eval")
    assert (killed / "rwkv.pth").read_bytes() == (whole / "rwkv.pth").read_bytes()


def test_ctrl_c_saves_and_stops(source, tmp_path):
    def press(event):
        if event["step"] == 2:
            signal.raise_signal(signal.SIGINT)

    handler, stream = signal.getsignal(signal.SIGINT), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        tune(source, tmp_path, max_steps=5, log_every=1, eval_every=2, on_log=press)
    assert signal.getsignal(signal.SIGINT) is handler and torch.equal(torch.get_rng_state(), stream)
    output = tmp_path / "out"
    assert list(RunFolder(output).checkpoints()) == [2] and model.load(output).vocab
    model.finetune(output, output=output, resume=True)
    assert [event["step"] for event in events(output, "eval")] == [0, 2, 4, 5]
    assert_same_state(output, tune(source, tmp_path, "whole", max_steps=5).output)


def test_a_callbacks_exception_comes_after_a_save(source, tmp_path):
    with pytest.raises(FileNotFoundError, match="no plot"):
        tune(
            source, tmp_path, log_every=2, on_log=lambda event: (tmp_path / "no plot").read_bytes()
        )
    assert list(RunFolder(tmp_path / "out").checkpoints()) == [2]


def test_overwriting_spares_the_base_of_the_model_to_train(tmp_path):
    output = tune(DATA / "megatron-v3", tmp_path, lora_rank=2).output
    copy = shutil.copytree(output / "checkpoint-3", tmp_path / "copy")
    with pytest.raises(ModelError, match="base, which lies in"):
        tune(copy, tmp_path, overwrite=True)
    assert model.load(copy).vocab


def test_a_nan_leaves_the_last_good_save(source, tmp_path):
    output = tune(source, tmp_path, save_every=1, schedule="constant").output
    before = model.load(output).logits([1, 2])
    with pytest.raises(ModelError, match=r"NaN.*last good save is checkpoint-3.*--learning-rate"):
        model.finetune(output=output, resume=True, max_steps=9, learning_rate=1e12)
    assert torch.equal(model.load(output).logits([1, 2]), before)
    assert events(output, "end")[-1]["ending"] == "failed"
    assert_result_is_what_was_trained(
        model.finetune(output=output, resume=True, learning_rate=1e-3)
    )


@pytest.mark.parametrize("name", ["gpt2", "rwkv4"])
def test_a_full_disk_leaves_the_last_good_save(name, source, tmp_path, monkeypatch):
    class FullFile(SimpleNamespace):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    def fill_up(event):
        monkeypatch.setattr(torch, "save", lambda value, file: save(value, FullFile(flush=None)))
        monkeypatch.setattr(
            results, "write_safetensors", lambda path, _: FullFile().write(path.touch())
        )

    save, source, output = torch.save, source if name == "gpt2" else DATA / name, tmp_path / "out"
    with pytest.raises(ModelError, match=r"No space left.*checkpoint-2.*--resume"):
        tune(source, tmp_path, max_steps=4, save_every=2, eval_every=2, on_save=fill_up)
    monkeypatch.undo()
    assert list(RunFolder(output).checkpoints()) == [2] and model.load(output).vocab
    model.finetune(output=output, resume=True)
    assert_same_state(output, tune(source, tmp_path, "whole", max_steps=4).output)


def test_too_small_a_disk_is_refused_before_training(source, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(ModelError, match="saves need about"):
        tune(source, tmp_path)


def test_the_disk_must_have_room_for_a_loras_copy_of_its_base(source, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "base", "zip", source)  # peft cannot name a zip
    room = (source / "model.safetensors").stat().st_size
    monkeypatch.setattr(
        "model.training.checkpointing.disk.shutil",
        SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=room)),
    )
    small = {"method": "lora", "lora_rank": 1, "keep_checkpoints": 1}
    assert tune(source, tmp_path, "named", **small).steps == 3
    with pytest.raises(ModelError, match="saves need about"):
        tune(archive, tmp_path, "copied", **small)


def test_a_rate_of_0_can_decay_exponentially(source, tmp_path):
    options = {"learning_rate": 0, "schedule": "exponential", "final_learning_rate": 1e-5}
    assert tune(source, tmp_path, warmup_steps=0, **options).steps == 3


def test_when_memory_runs_out_the_run_goes_on_in_smaller_pieces(source, tmp_path, monkeypatch):
    options = {"batch_size": 4, "learning_rate": 1e-4}
    whole, real = tune(source, tmp_path, "whole", **options).output, OwnLearner.hidden_states

    def short_of_memory(learner, tokens):
        if torch.is_grad_enabled() and len(tokens) > 1:
            raise torch.OutOfMemoryError
        return real(learner, tokens)

    monkeypatch.setattr(OwnLearner, "hidden_states", short_of_memory)
    assert_same_state(tune(source, tmp_path, **options).output, whole, 2e-5)


def test_an_earlier_run_or_other_files_are_never_lost_by_accident(source, tmp_path):
    output = tune(source, tmp_path, method="lora").output
    (output / "notes.txt").write_text("mine", encoding="utf-8")
    other_text = text_file(tmp_path, sentences(60, RUSSIAN), "other.txt")
    for options, message in [
        ({}, "--resume.*--overwrite"),
        ({"name": source, "overwrite": True}, "not be overwritten"),
        ({"overwrite": True, "data": tmp_path / "missing"}, "no file or folder"),
        ({"overwrite": True, "source": output}, "lies in"),
        ({"resume": True, "batch_size": 9}, "--batch-size cannot be changed"),
        ({"resume": True, "data": other_text}, "not the texts"),
        (
            {"resume": True, "source": tiny_gpt2(tmp_path / "other", initializer_range=1.0)},
            "not the model",
        ),
    ]:
        with pytest.raises(ModelError, match=message):
            tune(options.pop("source", source), tmp_path, **options)
    moved = shutil.copytree(source, tmp_path / "moved")
    assert tune(moved, tmp_path, resume=True, max_steps=5).steps == 5
    assert_result_is_what_was_trained(tune(source, tmp_path, overwrite=True, max_steps=2))
    assert list(RunFolder(output).checkpoints()) == [2] and (output / "notes.txt").exists()
    assert not list(output.glob("adapter*"))
    edit_json(output / "finetune.json", format=2)
    with pytest.raises(ModelError, match="newer Solotron"):
        tune(source, tmp_path, resume=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--epochs 0", "--epochs cannot be '0'"),
        ("--learning-rate nan", "--learning-rate cannot be"),
        ("--save-every often", "as in 0.5epochs"),
        ("--method full --precision int8", "cannot be trained themselves"),
        ("--layers 3", "goes with --from-scratch"),
        ("--from-scratch gpt", "--model cannot go with"),
        ("--input-dropout 0.1", "for LightConv"),
        ("--max-memory 0,01", "needs about"),
        ("--mlm", "BERT"),
    ],
)
def test_bad_flags_are_refused(given, message, source, tmp_path, cli):
    places = "--model", source, "--data", text_file(tmp_path), "--output", tmp_path / "out"
    done = cli("finetune", *places, *given.split())
    assert done.code == 2 and message in done.err and not (tmp_path / "out").exists()


def understood(line):
    args = flags.parse(["finetune", *shlex.split(line)])
    options = parse_options({name: getattr(args, name) for name in Options.model_fields})
    return options.model_dump(exclude_defaults=True) | {"output": args.output.name}


def test_ru_gpts_flags_keep_their_meaning():
    assert understood(
        "--output_dir=essays --model_type=gpt2 --model_name_or_path=a/b --do_train --do_eval --fp16 "
        "--train_data_file=t.txt --eval_data_file=v.txt --per_gpu_train_batch_size 2 --block_size -1 "
        "--gradient_accumulation_steps 3 --num_train_epochs 5 --save_steps 70 --line_by_line --max_steps -1"
    ) == {
        "model": "a/b", "data": ("t.txt",), "eval_data": ("v.txt",), "output": "essays",
        "precision": "fp16", "method": "full", "line_by_line": True, "epochs": 5, "batch_size": 6,
        "seed": 42, "learning_rate": 5e-5, "schedule": "linear", "warmup_steps": 0, "dropout": 0.1,
        "save_every": "70",
    }  # fmt: skip


@pytest.mark.parametrize("start", ["", str(DATA / "rwkv4/rwkv-0.pth")], ids=["new", "loaded"])
def test_an_rwkv_v4neo_command_trains_and_ends(start, tmp_path, cli):
    line = (
        "--wandb '' --data_type utf-8 --vocab_size 0 --ctx_len 16 --epoch_steps 2 --epoch_count 3 "
        "--epoch_begin 0 --epoch_save 2 --micro_bsz 3 --n_layer 2 --n_embd 32 --pre_ffn 0 --head_qk 0 "
        "--lr_init 8e-4 --lr_final 1e-5 --warmup_steps 0 --beta1 0.9 --beta2 0.99 --adam_eps 1e-8 "
        "--accelerator gpu --devices 1 --precision tf32 --strategy deepspeed_stage_2 --grad_cp 1"
    )
    places = (
        "--load_model",
        start,
        "--proj_dir",
        tmp_path / "out",
        "--data_file",
        text_file(tmp_path),
    )
    assert cli("finetune", *places, *shlex.split(line)).code == 0
    [began] = events(tmp_path / "out", "start")
    assert (began["steps"], began["batch_size"], began["checkpointing"]) == (6, 3, True)
    assert [event["step"] for event in events(tmp_path / "out", "save")] == [4, 6]
    assert model.load(tmp_path / "out").facts["layout"] == "RWKV-4"


def test_tensorboard_gets_the_curves_where_it_is_installed(source, tmp_path, monkeypatch):
    """A fake stands in for it."""
    points = []
    writer = SimpleNamespace(add_scalar=lambda *point: points.append(point), close=lambda: None)
    fake = SimpleNamespace(SummaryWriter=lambda *_, **__: writer)
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", fake)
    monkeypatch.setattr(journal, "find_spec", lambda name: True)
    outcome = tune(source, tmp_path)
    assert ("eval/eval_loss", outcome.eval_loss, 3) in points
    assert ("train/loss", losses(outcome.output)[-1], 3) in points
