"""Repositories of every shape, on a fake hub."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

import model
from model import ModelError, report
from model.checkpoints import hub as ours
from model.loading import export
from tests import fake_hub
from tests.support import DATA, SAVED, assert_matches_saved, saved_path

NAME = "someone/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with fake_hub.serving() as server:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield server


def files_of(folder, under=""):
    paths = [p for p in folder.rglob("*") if p.is_file() and p.name != "expected.json"]
    return {under + path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def assert_opens(name, fixture, **options):
    assert_matches_saved(model.load(name, device="cpu", **options), fixture)


@pytest.mark.parametrize(
    "fixture",
    [
        "trainer-checkpoints",
        "mcore-dist",
        "mcore-llama-tp2",
        "deepspeed-pipe",
        "tensorflow-run",
        "nanogpt",
        "rwkv-world",
        "bert-vocab-txt",
        "lora-adapter",
    ],
)
def test_any_layout_downloads_and_then_needs_no_hub(fixture, hub):
    hub.repositories[NAME] = {"main": files_of(SAVED / fixture)}
    if fixture == "lora-adapter":
        files = files_of(SAVED / fixture / "tuned")
        named = json.loads(files["adapter_config.json"]) | {
            "base_model_name_or_path": "a/base",
            "revision": "v1",
        }
        hub.repositories[NAME] = {
            "main": files | {"adapter_config.json": json.dumps(named).encode()}
        }
        hub.repositories["a/base"] = {"v1": files_of(SAVED / fixture / "base")}
    assert_opens(NAME, fixture)
    hub.requests.clear()
    assert_opens(NAME, fixture)
    assert not hub.requests


@pytest.mark.parametrize(
    ("fixture", "step", "older"),
    [
        ("deepspeed-pipe", "global_step300", "global_step200"),
        ("mcore-llama-tp2", "iter_0000300", "iter_0000200"),
        ("trainer-checkpoints", "run/checkpoint-1000", "run/checkpoint-900"),
    ],
)
def test_only_the_latest_weights_are_downloaded(fixture, step, older, hub):
    files = files_of(SAVED / fixture)
    states = (
        "optimizer.pt",
        "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt",
        "mp_rank_00/distrib_optim.pt",
    )
    extra = files_of(SAVED / fixture / step, f"{older}/")
    extra |= {f"{step}/{name}": b"x" for name in states[: 2 + ("mcore" in fixture)]}
    hub.repositories[NAME] = {"main": files | extra}
    assert_opens(NAME, fixture)
    assert hub.downloads and not any(name in extra or "-500" in name for name in hub.downloads)


def test_several_files_and_no_tokenizer(hub):
    name, weights = "BlinkDL/rwkv-4-world", saved_path("rwkv-world").read_bytes()
    hub.repositories[name] = {"main": {"small.pth": weights, "big one.pth": b"x"}}
    for _ in range(2):  # the second time, one of them is in the cache
        with pytest.raises(
            ModelError, match=r"(?s)big one.pth, small.pth.*--tokenizer.*rwkv_vocab"
        ) as refusal:
            model.load(name)
        assert f"as in {name}/small.pth" in str(refusal.value)
        assert_opens(f"{name}/small.pth", "rwkv-world", tokenizer=SAVED / "rwkv-world")
    assert hub.downloads == ["small.pth"]
    with pytest.raises(ModelError, match="no tokenizer"):
        model.load(f"{name}/small.pth")


@pytest.mark.parametrize(
    "spelling",
    [
        f"{NAME}/inner@v2",
        f"{NAME}@v2/inner/",
        f"{NAME}/inner/model.safetensors@{fake_hub.commit_of('v2')}",
        f' "{constants.HUGGINGFACE_CO_URL_HOME}{NAME}/tree/v2/inner" ',
        f"{constants.HUGGINGFACE_CO_URL_HOME}{NAME}/resolve/v2/inner/model.safetensors?download=true",
        f"{constants.HUGGINGFACE_CO_URL_HOME}{NAME}/blob/v2/inner/config.json",
    ],
)
def test_ways_to_name_a_part_of_a_repository(spelling, hub):
    other = files_of(saved_path("value-head"))
    hub.repositories[NAME] = {
        "main": other,
        "v2": other | files_of(saved_path("bpe-dropout"), "inner/"),
    }
    assert_opens(spelling, "bpe-dropout")
    assert "pytorch_model.bin" not in hub.downloads


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a/gated", "licence.*HF_TOKEN"),
        ("a/absent", "no such public model"),
        (f"{NAME}@v9", "no revision v9"),
        (f"{NAME}/absent.pt", "has no absent.pt"),
        ("ftp://example.invalid/model", "not the address"),
        ("tests/data/absent", "no file or folder"),
    ],
)
def test_what_is_not_there(name, message, hub, monkeypatch):
    monkeypatch.chdir(DATA.parents[1])
    hub.repositories |= {
        own: {"main": files_of(saved_path("value-head"))} for own in (NAME, "a/gated")
    }
    hub.gated.add("a/gated")
    with pytest.raises(ModelError, match=message):
        model.load(name)


def test_a_cache_that_another_program_half_filled_is_completed(hub):
    hub.repositories[NAME] = {"main": files_of(saved_path("generation-config-eos"))}
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(NAME, name)
    assert_opens(NAME, "generation-config-eos")


def test_a_cache_filled_by_commit_is_found_offline(hub, monkeypatch, notices):
    hub.repositories[NAME] = {"main": (files := files_of(saved_path("value-head")))}
    for name in files:
        huggingface_hub.hf_hub_download(NAME, name, revision=fake_hub.commit_of("main"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_opens(NAME, "value-head")
    assert fake_hub.commit_of("main") in notices[0]


def test_xets_two_counts_make_one_bar_that_only_advances():
    shown = []
    with report.listening(SimpleNamespace(progress=lambda *step: shown.append(step))):
        bar = ours._progress_class("weights")
    with XetDownloadProgressReporter(
        reconstruction_desc="", total=100 << 20, log_level=30, tqdm_class=bar
    ) as xet:
        for received, written in ((30, 0), (60, 20), (90, 50), (90, 100)):
            counts = {
                "total_bytes_completed": written << 20,
                "total_transfer_bytes_completed": received << 20,
            }
            rates = {"total_bytes_completion_rate": 1, "total_transfer_bytes_completion_rate": 1}
            xet.update_progress(SimpleNamespace(total_bytes=100 << 20, **counts, **rates))
    assert shown == [("Downloading weights, MiB", done, 100) for done in (30, 60, 90, 100)]


def test_two_models_are_both_scored_and_elsewhere_the_last_counts(cli, tmp_path):
    (text := tmp_path / "text").write_text("the miller counted", encoding="utf-8")
    names = [str(saved_path(name)) for name in ("value-head", "sentencepiece")]
    flags = ("--model", names[0], "--model", names[1])
    scores = [
        json.loads(line) for line in cli("perplexity", *flags, text, "--json").out.splitlines()
    ]
    assert [score["model"] for score in scores] == names and scores[0]["loss"] != scores[1]["loss"]
    done = cli("inspect", *flags, "--json")
    assert json.loads(done.out)["model"] == names[1] and "the last counts" in done.err


def test_notices_name_a_model_by_its_id_and_not_by_its_place_in_the_cache(hub, cli):
    files = files_of(SAVED / "lora-adapter" / "tuned")
    named = json.loads(files["adapter_config.json"]) | {"base_model_name_or_path": "a/base"}
    hub.repositories[NAME] = {"main": files | {"adapter_config.json": json.dumps(named).encode()}}
    hub.repositories["a/base"] = {"main": files_of(SAVED / "lora-adapter" / "base")}
    said = cli("generate", "--model", NAME, "--prompt", "A", "--max-new-tokens", "1").err
    assert f"Merging the LoRA adapter in {NAME} into a/base." in said
    assert f"Tokenizer: {NAME}/tokenizer.json" in said and "models--" not in said


def test_a_converted_model_keeps_its_licence(hub, source, tmp_path):
    others = {"LICENSE": b"Terms", "docs/NOTICE": b"", "README.md": b""}
    hub.repositories[NAME] = {"main": files_of(source) | others}
    export.convert(NAME, tmp_path / "out")
    assert (tmp_path / "out/LICENSE").read_bytes() == b"Terms"
    assert not [*(tmp_path / "cache").rglob("NOTICE"), *(tmp_path / "cache").rglob("README.md")]


def test_a_model_loads_though_its_licence_cannot_be_downloaded(hub, source, monkeypatch):
    hub.repositories[NAME] = {"main": files_of(source) | {"LICENSE": b"Terms"}}

    def download(repository, name, real=huggingface_hub.hf_hub_download, **options):
        return real(repository, "absent" if name == "LICENSE" else name, **options)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert model.load(NAME, device="cpu").vocab == 320
    assert any("absent" in str(request) for request in hub.requests)
