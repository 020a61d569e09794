"""Files that OneDrive or a virus scanner holds open. On Windows, and under Wine, the locks are real."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import model
from model.files import whole_files
from model.loading import export
from model.training.storage.run_folder import RunFolder
from tests.contract import PLAIN
from tests.support import PROMPT, RUGPT2
from tests.tuning import assert_same_state, events, held_out_loss, our_gpt, sentences, text_file
from tests.tuning import tune as plain_tune

pytestmark = pytest.mark.windows


class Scanner:
    """It opens files as a program does that lets others read them, and no more."""

    def __init__(self, monkeypatch):
        self.held = {}
        if os.name != "nt":
            self._fake_windows_rules(monkeypatch)

    def hold(self, path):
        self.held[path] = None
        if os.name == "nt":
            import _winapi as api

            share_reading = 1
            self.held[path] = api.CreateFile(
                str(path), api.GENERIC_READ, share_reading, 0, api.OPEN_EXISTING, 0, 0
            )

    def release(self):
        while self.held:
            if (handle := self.held.popitem()[1]) is not None:
                import _winapi

                _winapi.CloseHandle(handle)

    def _fake_windows_rules(self, monkeypatch):
        def refuse(*paths):
            if any(file.is_relative_to(path) for file in self.held for path in paths):
                other = str(paths[1]) if paths[1:] else None
                raise PermissionError(errno.EACCES, "Access is denied", str(paths[0]), None, other)

        def guarded(function, count):
            return lambda *given, **more: refuse(*given[:count]) or function(*given, **more)

        def guarded_open(path, mode="r", *given, open=Path.open, **more):
            if mode not in ("r", "rb"):
                refuse(path)
            return open(path, mode, *given, **more)

        def guarded_rmtree(path, ignore_errors=False, rmtree=shutil.rmtree, **more):
            if not ignore_errors:
                refuse(path)
            if not any(file.is_relative_to(path) for file in self.held):
                rmtree(path, ignore_errors, **more)

        for name, count in (("replace", 2), ("rename", 2), ("unlink", 1)):
            monkeypatch.setattr(Path, name, guarded(getattr(Path, name), count))
        monkeypatch.setattr(Path, "open", guarded_open)
        monkeypatch.setattr(shutil, "rmtree", guarded_rmtree)


@pytest.fixture
def scanner(monkeypatch):
    monkeypatch.setattr(whole_files, "_MOMENT_SECONDS", 0)
    monkeypatch.setattr(whole_files, "LAST_WAIT_SECONDS", 0.1)
    yield (scanner := Scanner(monkeypatch))
    scanner.release()


@pytest.fixture
def tune(tmp_path):
    source, data = our_gpt(tmp_path / "source", PLAIN), text_file(tmp_path, sentences(120))
    options = {"max_steps": 5, "save_every": 1, "eval_every": 1, "log_every": 1, "method": "full"}
    options |= {"keep_checkpoints": 1, "learning_rate": 0.002, "warmup_steps": 0}
    return lambda name="out", **more: plain_tune(source, tmp_path, name, data, **options | more)


def about_holding(notices):
    return [notice for notice in notices if "lock" in notice]


def during(scanner, steps, path):
    """A callback for `on_log`, which comes before a step's saves."""

    def on_log(event):
        if event["step"] == steps.start:
            scanner.hold(path)
        elif event["step"] == steps.stop:
            scanner.release()

    return on_log


def assert_as_if_undisturbed(outcome, tune):
    wanted = tune("undisturbed")
    assert (outcome.ending, outcome.best_step) == ("finished", 5)
    assert outcome.eval_loss == wanted.eval_loss
    assert_same_state(outcome.output, wanted.output)
    ours, theirs = (
        sorted(path.relative_to(output) for path in output.rglob("*"))
        for output in (outcome.output, wanted.output)
    )
    assert ours == theirs and RunFolder(outcome.output).record().result.step == 5
    loss = held_out_loss(outcome.output, model.load(outcome.output, device="cpu").logits)
    assert loss == pytest.approx(outcome.eval_loss, abs=2e-4)


@pytest.mark.parametrize(
    ("name", "notice"),
    [
        ("checkpoint-1/optimizer.safetensors", "checkpoint-1"),
        ("model.safetensors", "model.safetensors"),
        ("finetune.json", "finetune.json"),
        ("tokenizer.json", None),  # it is the same at every step
        ("log.jsonl", None),
    ],
)
def test_a_run_goes_on_and_tries_again_at_the_next_save(
    name, notice, scanner, tune, tmp_path, notices
):
    outcome = tune(on_log=during(scanner, range(2, 4), tmp_path / "out" / name))
    heard = about_holding(notices)
    assert len(heard) == bool(notice) and all("next save" in text for text in heard)
    assert all(notice in text or ".solotron" in text for text in heard)
    assert [event["step"] for event in events(outcome.output, "train")] == [1, 2, 3, 4, 5]
    assert_as_if_undisturbed(outcome, tune)


def test_a_result_that_is_held_to_the_end_is_kept_and_put_in_place_by_resume(
    scanner, tune, tmp_path, notices
):
    output = tmp_path / "out"
    outcome = tune(on_log=during(scanner, range(3, 99), output / "model.safetensors"))
    assert (outcome.ending, outcome.steps, outcome.best_step) == ("finished", 5, 2)
    [kept] = (output / ".solotron/partial").iterdir()
    assert str(kept) in notices[-1] and "--resume" in notices[-1]
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= set(os.listdir(kept))
    with pytest.raises(model.ModelError, match=r"still waits for .*model\.safetensors"):
        model.finetune(output=output, resume=True)
    scanner.release()
    assert_as_if_undisturbed(model.finetune(output=output, resume=True), tune)


def test_a_new_checkpoint_that_is_being_scanned_is_not_lost_at_a_stop(
    scanner, tune, monkeypatch, notices
):
    def scanned(path, value):
        whole_files.save_json(path, value)
        scanner.hold(path)

    steps = []
    with monkeypatch.context() as patch:
        patch.setattr("model.training.checkpointing.saving.save_json", scanned)
        outcome = tune(on_log=steps.append, should_stop=lambda: len(steps) == 2)
    assert outcome.ending == "stopped" and "--resume" in notices[-1]
    assert not RunFolder(outcome.output).checkpoints() and not events(outcome.output, "save")
    scanner.release()
    outcome = model.finetune(output=outcome.output, resume=True)
    assert events(outcome.output, "start")[-1]["step"] == 2
    assert_as_if_undisturbed(outcome, tune)


def test_overwrite_gives_up_a_waiting_save(scanner, tune, tmp_path):
    held = tmp_path / "out/model.safetensors"
    tune(on_log=during(scanner, range(3, 99), held), learning_rate=0.001)
    scanner.release()
    assert_as_if_undisturbed(tune(overwrite=True), tune)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("for_long", [False, True])
def test_convert_waits_for_a_held_file_and_never_deletes_its_work(
    exists, for_long, scanner, cli, tmp_path, monkeypatch
):
    output, kept = tmp_path / "out", []
    if exists:
        output.mkdir()

    def scanned(file, weights, write=export.write_safetensors):
        write(file, weights)
        kept.append(file.parent)
        scanner.hold(file)

    monkeypatch.setattr(export, "write_safetensors", scanned)
    if not for_long:
        monkeypatch.setattr("time.sleep", lambda seconds: scanner.release())
    done = cli("convert", *RUGPT2, "--output", output)
    scanner.release()
    if done.code:
        assert for_long and f"kept in {kept[0]}" in done.err
        output.mkdir(exist_ok=True)
        for file in kept[0].iterdir():
            file.rename(output / file.name)
    else:  # Wine, unlike Windows, renames a folder in which a file is open
        assert not for_long or (os.name == "nt" and not exists)
    assert model.load(output, device="cpu").encode(PROMPT)
