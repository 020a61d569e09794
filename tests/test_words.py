"""`spare_words`: penalties that count words, and leave a word or a name whole."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import model
from app.api.fields import settings_of
from app.commands import options
from app.ui import controls
from model import Settings
from model.generation.penalties import Penalties
from model.generation.request import Request, Vocabulary
from model.presets import PRESETS
from tests.support import load_fixture, saved_path

HARSH = Settings(
    no_repeat_ngram_size=3,
    dry_multiplier=5,
    presence_penalty=1,
    frequency_penalty=1,
    repetition_penalty=2,
    spare_words=True,
)
NAMES = [
    *("Rodion Raskolnikov", "Anne-Sophie Lindqvist-Okafor", "Ludwig van Beethoven", "O'Flannagan"),
    *("J. R. R. Tolkien", "XK-4471-B9Z", "antidisestablishmentarianism", "MENENIUS AGRIPPA"),
    *("https://example.org/a_b?c=1", "00000000-0000-4000-8000-000000000000", "1,000,000.25"),
    *("Родион Романович Раскольников", "А. С. Пушкин", "Ростов-на-Дону", "ラスコーリニコフ"),
]


class Table:
    """A vocabulary that cuts a text by a pattern, or else into bytes."""

    size, start_id, end_ids, banned_ids = 4000, 0, (), ()

    def __init__(self, pattern=None):
        self.pattern, self.ids, self.pieces = pattern, {}, []

    def encode(self, text):
        if self.pattern:
            pieces = [piece.encode() for piece in re.findall(self.pattern, text)]
        else:
            pieces = [bytes([byte]) for byte in text.encode()]
        ids = [self.ids.setdefault(piece, len(self.ids)) for piece in pieces]
        self.pieces = list(self.ids)
        return ids

    def piece(self, token):
        return self.pieces[token]


def tokenizer_of(kind):
    patterns = {"characters": r"(?s).", "syllables": r"(?s) ?\w{1,3}|.", "bytes": None}
    if kind in patterns:
        return Table(patterns[kind])
    if kind == "sentencepiece":
        return model.load(saved_path(kind)).tokenizer
    return load_fixture(kind).tokenizer


def penalties_for(tokenizer, ids, chosen):
    """Every token but the first counts as written."""
    vocabulary = Vocabulary.of(tokenizer, tokenizer.size)
    penalties = Penalties(Request("", ids[:1], 0, chosen), vocabulary)
    for token in ids[1:]:
        penalties.append(token)
    return penalties


def hindered(tokenizer, ids, first, chosen):
    """The places from `first` on whose token a penalty lowers."""
    penalties, places = penalties_for(tokenizer, ids[:first], chosen), []
    for place, token in enumerate(ids[first:], first):
        edits = penalties.edits(0)
        if token in (*edits.banned, *edits.scaled, *edits.shifted[edits.amounts < 0]):
            places.append(place)
        penalties.append(token)
    return places


def assert_names_are_free(tokenizer, names):
    cut = 0
    for name in names:
        before = f"жил {name} кот, а на маяке"
        ids, first = tokenizer.encode(f"{before} {name}"), len(tokenizer.encode(before))
        while not b"".join(
            map(tokenizer.piece, ids[len(tokenizer.encode(before)) : first])
        ).strip():
            first += 1  # the name has begun once a part of its first letter is written
        assert not hindered(tokenizer, ids, first, HARSH), name
        cut += bool(
            hindered(tokenizer, ids, first, HARSH.model_copy(update={"spare_words": False}))
        )
    assert cut == len(names)


@pytest.mark.parametrize("kind", ["characters", "syllables", "bytes", "rugpt3", "rwkv4"])
def test_a_name_that_has_begun_meets_no_penalty(kind):
    assert_names_are_free(tokenizer_of(kind), NAMES)


def test_so_too_in_youtokentome_and_sentencepiece():
    russian = ["Мирон Коротков", "Коротков-Маяков", "М. Д. Коротков", "маякостроение"]
    assert_names_are_free(tokenizer_of("rugpt2-fp16"), russian)
    assert_names_are_free(tokenizer_of("sentencepiece"), russian)


LOOPS = [
    *("\n", "\n\n", " ", "!", "a", "ha", "ха-", "0", "www.", " the cat", " Bora", " BLAH BLAH"),
    *(" Раскольников", " Rodion Raskolnikov said.", "Иван:\n", "他说我们走吧", "😀", "ラ", " it's"),
]


@pytest.mark.parametrize("kind", ["characters", "syllables", "bytes"])
@pytest.mark.parametrize("loop", LOOPS)
def test_every_loop_meets_the_default_ban(loop, kind):
    tokenizer = tokenizer_of(kind)
    ids = tokenizer.encode("So it went. " + loop * (4 + 80 // len(loop)))
    assert hindered(tokenizer, ids, 1, Settings())


@pytest.mark.parametrize("kind", ["characters", "syllables", "bytes"])
def test_a_run_is_measured_in_words_and_a_name_is_one(kind):
    tokenizer, run = tokenizer_of(kind), " старый студент Родион Раскольников медленно вышел вон"
    ids = tokenizer.encode(f"и{run}, а{run}")
    [place] = hindered(tokenizer, ids, 1, Settings())
    assert b"".join(map(tokenizer.piece, ids[place:])).decode().strip() == "вон"
    last = len(tokenizer.encode(f"и{run}, а старый студент Родион Раскольников "))
    last -= kind == "syllables"
    edits = penalties_for(
        tokenizer, ids[:last], Settings(dry_multiplier=1, spare_words=True)
    ).edits(0)
    assert edits.amounts.tolist() == [-1.75]  # three words, of which two are free


@settings(max_examples=150)
@given(st.lists(st.sampled_from([" a", " a", " cat", " cat", " ёж", ",", "\n"]), min_size=1))
def test_where_each_word_is_one_token_nothing_changes(pieces):
    tokenizer = Table(r"(?s) \w+|.")
    ids = tokenizer.encode("".join(pieces))
    spared, plain = (
        penalties_for(tokenizer, ids, HARSH.model_copy(update={"spare_words": on})).edits(0)
        for on in (True, False)
    )
    assert sorted(spared.banned) == sorted(set(plain.banned))
    for name in ("scaled", "shifted", "amounts"):
        assert np.array_equal(getattr(spared, name), getattr(plain, name))


@settings(max_examples=150)
@given(st.text("aAЯя -.'\n你", min_size=2, max_size=60), st.integers(1, 4), st.data())
def test_sparing_only_lifts_penalties_however_the_text_was_reached(text, size, data):
    tokenizer, chosen = Table(), HARSH.model_copy(update={"no_repeat_ngram_size": size})
    ids = tokenizer.encode(text * 2)
    ids = ids[: data.draw(st.integers(1, len(ids)))]
    stepwise = penalties_for(tokenizer, ids[:1], chosen)
    for token in ids[1:]:
        stepwise.edits(0)
        stepwise.fork().append(0)
        (stepwise := stepwise.fork()).append(token)
    ours, at_once = stepwise.edits(0), penalties_for(tokenizer, ids, chosen).edits(0)
    assert set(ours.banned) == set(at_once.banned) and np.array_equal(ours.amounts, at_once.amounts)
    plain = penalties_for(tokenizer, ids, chosen.model_copy(update={"spare_words": False})).edits(0)
    most = dict(zip(plain.shifted, plain.amounts))
    assert set(ours.banned) <= set(plain.banned) and set(ours.scaled) <= set(plain.scaled)
    assert all(amount >= most[token] for token, amount in zip(ours.shifted, ours.amounts))


def test_it_is_on_unless_a_program_names_the_ban_or_dry():
    assert Settings().spare_words and Settings(presence_penalty=1).spare_words
    assert all(Settings(preset=name).spare_words for name in PRESETS)
    for exact in (
        {"no_repeat_ngram_size": 6},
        {"dry_base": 2},
        {"preset": "story", "dry_multiplier": 1},
    ):
        assert not Settings(**exact).spare_words and Settings(**exact, spare_words=True).spare_words
    assert not Settings(greedy=True, repetition_penalty=1.3).spare_words

    def by_flags(*flags):
        return options.settings_of(options.parse(["generate", *flags])).spare_words

    assert by_flags() and by_flags("--dry-multiplier", "1", "--spare-words")
    assert not by_flags("--no-spare-words") and not by_flags("--no-repeat-ngram-size", "3")
    asked = ({"preset": "story"}, {"dry_multiplier": 1, "spare_words": True}, {"dry_multiplier": 1})
    assert [settings_of(fields, 9)[0].spare_words for fields in asked] == [True, True, False]


def test_the_page_has_it_on_for_a_draft_that_is_older():
    old = {name: value for name, value in controls.DEFAULTS.items() if name != "spare_words"}
    assert controls.settings_from(old).spare_words and controls.DEFAULTS["spare_words"]
    assert not controls.settings_from(old | {"spare_words": False}).spare_words


@pytest.mark.hub
@pytest.mark.parametrize("preset", ["story", "balanced", "careful"])
def test_gpt2_spells_the_hero_of_the_memory(preset, gpt2):
    asked = {"memory": "The hero is Rodion Raskolnikov", "preset": preset, "seed": 0}
    asked |= {"num_samples": 10, "max_new_tokens": 3, "whole_sentences": False}
    spelled = [
        sum(s.text.startswith("olnikov") for s in gpt2.generate("It was Rodion Rask", **asked | on))
        for on in ({}, {"spare_words": False})
    ]
    assert spelled[0] == 10 and spelled[1] <= 2
