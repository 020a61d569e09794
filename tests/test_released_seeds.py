"""A seed keeps giving the text that it gave in the first release."""

import json

import pytest

import model
from model.loading import calibration
from tests.support import DATA, FIXTURES, load_fixture

CASES = [
    json.loads(line) for line in (DATA / "release-aa4310b/seeds.jsonl").read_bytes().splitlines()
]
MODELS = [
    pytest.param(name, precision, marks=[] if name in FIXTURES else [pytest.mark.hub])
    for name, precision in sorted({(case["model"], case["precision"]) for case in CASES})
]
# In one text of each, the first release's penalties counted the pieces of a word as a run.
CORRECTED = {"dynamicconv", "lightning", "megatron-v3"}


@pytest.mark.parametrize(("name", "precision"), MODELS)
def test_recorded_seeds(name, precision, request, monkeypatch):
    # The first release quantised the output layer only in GPT-2's kind of network.
    monkeypatch.setattr(
        calibration, "quantises_head", lambda config, _: getattr(config, "is_like_gpt2", False)
    )
    if name in FIXTURES:
        loaded = load_fixture(name, precision=precision)
    else:
        request.getfixturevalue("gpt2")  # skips where there is no hub
        loaded = model.load(name, device="cpu", precision=precision)
    changed = [
        case
        for case in CASES
        if (case["model"], case["precision"]) == (name, precision)
        and loaded.generate(case["prompt"], **case["settings"])[0].text != case["text"]
    ]
    assert len(changed) == (name in CORRECTED)
    for case in changed:
        samples = loaded.generate(case["prompt"], spare_words=False, **case["settings"])
        assert samples[0].text == case["text"]
