"""DRY, bans, whole sentences and the memory."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import model
from model import ModelError, Settings
from model.generation.bans import phrases_of
from model.generation.dry import Dry
from model.generation.sentences import Sentences
from model.window import window_start
from tests.support import DATA, PROMPT, expected, load_fixture, saved_path

PIECES = [b"a", b" b", b"c", b" :", b".\n"]
WILD = {"temperature": 1.5, "top_k": 0, "top_p": 0, "seed": 0}


def dry_by_definition(ids, chosen):
    """llama.cpp's, where a breaker is any token that holds one."""
    breakers = {3, 4}
    if chosen.dry_penalty_last_n >= 0:
        ids = ids[max(0, len(ids) - chosen.dry_penalty_last_n) :]
    since_breaker = next(
        (n for n, token in enumerate(reversed(ids)) if token in breakers), len(ids)
    )
    found = {}
    for at, token in enumerate(ids):
        runs = [
            n for n in range(min(at, since_breaker) + 1) if ids[at - n : at] == ids[len(ids) - n :]
        ]
        if (beyond := max(runs) - chosen.dry_allowed_length) >= 0 and token not in breakers:
            found[token] = max(found.get(token, 0), chosen.dry_multiplier * chosen.dry_base**beyond)
    return found


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from([0, 0, 0, 1, 1, 1, 2, 3, 4]), min_size=1, max_size=40),
    st.builds(
        Settings,
        dry_multiplier=st.sampled_from([0.8, 2]),
        dry_base=st.sampled_from([1, 1.75]),
        dry_allowed_length=st.integers(1, 4),
        dry_penalty_last_n=st.sampled_from([-1, -1, 0, 3, 12]),
    ),
)
def test_dry_equals_llama_cpps_definition(ids, chosen):
    dry = Dry(chosen, SimpleNamespace(piece=PIECES.__getitem__))
    assert dry.penalties(np.array(ids)) == pytest.approx(dry_by_definition(ids, chosen))


def test_dry_stays_finite_in_an_endless_loop():
    dry = Dry(Settings(dry_multiplier=2), SimpleNamespace(piece=PIECES.__getitem__))
    assert 1e29 < dry.penalties(np.zeros(4096, np.int64))[0] <= 1e30


@pytest.mark.parametrize("name", ["rugpt2-fp16", "rugpt3", "rwkv4"])
def test_a_breaker_is_found_however_it_is_cut_into_tokens(name):
    tokenizer = load_fixture(name).tokenizer
    ids = np.array(tokenizer.encode("рыжий кот жил рыжий кот"))

    def penalised(*breakers):
        return Dry(Settings(dry_multiplier=1, dry_sequence_breakers=breakers), tokenizer).penalties(
            ids
        )

    assert penalised() and not penalised("ий кот")


def test_dry_breaks_a_greedy_loop(source):
    loaded = model.load(source)
    plain, dry = (
        loaded.generate("The", greedy=True, min_new_tokens=40, max_new_tokens=40, **more)[0].ids
        for more in ({}, {"dry_multiplier": 5, "dry_sequence_breakers": []})
    )
    assert (
        len(set(zip(plain, plain[1:], plain[2:]))) < 20 < 35 < len(set(zip(dry, dry[1:], dry[2:])))
    )


def holds(text, ban):
    """The slow and plain meaning of a ban."""
    words = r"\s+".join(map(re.escape, ban.rstrip("*").split()))
    return re.search(rf"(?i)(?<!\w){words}" + ("" if ban.endswith("*") else r"(?!\w)"), text)


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(["я", " я", "Я", "б", " б", "яб", " ", ".", "б.", "\n"]), max_size=8),
    st.sampled_from(["я", "яб", "я б", "бя*", "яяб"]),
    st.booleans(),
)
def test_a_token_is_banned_exactly_when_it_would_complete_the_phrase(texts, ban, in_halves):
    pieces = [text.encode() for text in texts]
    if in_halves:
        pieces = [part for piece in pieces for part in (piece[:-1], piece[-1:]) if part]
    tokenizer = type("Pieces", (), {"size": len(pieces), "piece": lambda _, t: pieces[t]})()
    [phrases] = phrases_of(tokenizer, (ban,))
    state = phrases.after_prompt([], False)
    for token in range(len(pieces)):
        text = b"".join(pieces[: token + 1]).decode(errors="ignore")
        assert (token in phrases.banned(state)) == bool(holds(text, ban))
        if holds(text, ban):
            break
        state = phrases.after(state, token)


@pytest.mark.parametrize("name", ["rugpt2-fp16", "rugpt3", "rwkv4", "dynamicconv", "sentencepiece"])
def test_banned_words_never_appear(name):
    loaded = load_fixture(name) if (DATA / name).is_dir() else model.load(saved_path(name))
    options = WILD | {"num_samples": 12, "min_new_tokens": 30, "max_new_tokens": 30}
    words = re.findall(r"\w{2,}", " ".join(s.text for s in loaded.generate("", **options)))
    bans = sorted(set(words), key=lambda word: (-words.count(word), word))[:5]
    for sample in loaded.generate("", ban=[ban.upper() for ban in bans], **options):
        assert sample.text and not any(holds(sample.text, ban) for ban in bans)


def test_a_phrase_that_the_prompt_began_is_not_finished(rugpt2):
    [sample] = rugpt2.generate(
        PROMPT + " жил рыжий", greedy=True, ban="рыжий кот", max_new_tokens=9
    )
    assert not sample.text.startswith(" кот") and sample.text


def test_logit_bias_forces_and_bans(rugpt2):
    [first] = rugpt2.generate(PROMPT, greedy=True, max_new_tokens=1)[0].ids
    assert first not in rugpt2.generate(PROMPT, greedy=True, logit_bias={first: -100})[0].ids
    assert set(rugpt2.generate(PROMPT, greedy=True, logit_bias={"77": 100})[0].ids) == {77}
    with pytest.raises(ModelError, match="below 384"):
        rugpt2.generate(PROMPT, logit_bias={384: 1})
    with pytest.raises(ModelError, match="Every token is banned"):
        rugpt2.generate(PROMPT, logit_bias=dict.fromkeys(range(384), -100))


MARKED = [  # with | where a sentence ends
    'He left.| "Why?" she asked.| Mr. Smith, i.e. J. R. Smith, paid 3.5 for No. 7!| So did I.| And',
    "Он ушёл.| «Куда?» — спросила она.| В 1812 г. А. С. Пушкин жил на ул. Мойки, т. е. там…| — Да!| И",
    'She said, "Go home."|\n\n1. Visit www.example.com today.| It can\'t.| Well... maybe',
    "кот жил на маяке.| утром кот считал лодки.| днём",
]


@given(st.sampled_from(MARKED), st.integers(1, 9))
def test_sentences_end_where_a_reader_would_say(marked, size):
    text, sentences, ends = marked.replace("|", ""), Sentences(""), {0}
    for at in range(0, len(text), size):
        sentences.push(text[at : at + size])
        ends.add(sentences.end)
    wanted = {found.start() - n for n, found in enumerate(re.finditer(r"\|", marked))}
    assert ends - {0} <= wanted and max(ends) == max(wanted) and (size > 1 or ends > wanted)


@pytest.mark.parametrize("seed", range(8))
def test_whole_sentences_are_the_beginning_of_the_same_text(rugpt2, seed):
    options = {"seed": seed, "temperature": 1.2, "max_new_tokens": 9 + 4 * seed}
    [whole] = rugpt2.generate(PROMPT, whole_sentences=True, **options)
    [plain] = rugpt2.generate(PROMPT, **options)
    assert whole.text.endswith(".") and plain.text.startswith(whole.text)
    assert whole.ids == plain.ids[: len(whole.ids)]
    assert rugpt2.decode(whole.prompt_ids + whole.ids) == PROMPT + whole.text
    assert "".join(rugpt2.stream(PROMPT, whole_sentences=True, **options)) == whole.text


def test_a_text_too_short_for_a_sentence_is_kept_with_a_notice(rugpt2, notices):
    [sample] = rugpt2.generate(PROMPT, whole_sentences=True, greedy=True, max_new_tokens=2)
    assert sample.text == " жил рыжий" and "No sentence ended" in notices[0]


@pytest.mark.parametrize("beams", [1, 2])
def test_the_memory_stays_at_the_start_of_the_window(rugpt2, beams):
    memory, prompt = "Утром кот считал лодки", expected("rugpt2-fp16")["training_text"]
    options = {"greedy": True, "min_new_tokens": 70, "max_new_tokens": 70, "num_beams": beams}
    [request] = rugpt2.requests([prompt], Settings(memory=memory, **options), 0)
    updates = list(rugpt2.run([request]))
    pinned, sample = rugpt2.encode(memory), updates[-1].sample
    ids = sample.prompt_ids + sample.ids
    assert sample.prompt == prompt and ids[: len(pinned)] == pinned
    for end, update in enumerate(updates, len(sample.prompt_ids)):
        window = pinned + ids[window_start(end, 64) + len(pinned) : end]
        wanted = rugpt2.logits(window)[-1].log_softmax(-1)[ids[end]]
        assert update.choice.logprob == pytest.approx(wanted.item(), abs=1e-3)


def test_a_memory_may_take_half_of_the_context(rugpt2):
    with pytest.raises(ModelError, match="the limit is 32"):
        rugpt2.generate(PROMPT, memory="кот " * 40)
