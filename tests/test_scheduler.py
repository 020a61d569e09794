"""Many callers in one running batch: each gets what it would get alone, and none holds up another."""

import itertools
import random
import threading
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from model import ModelError, Settings
from model.backends import Limits
from model.backends.cpu.backend import Kernels
from model.backends.eager import Eager
from model.checkpoints.record import TextHints
from model.engine import Model
from model.generation.task import Priority
from model.report import WindowSlid
from model.tokenization import auto
from tests.contract import LLAMA, network_of
from tests.support import DATA, assert_close, load_fixture

BYTES = auto.from_pair(
    DATA / "lightning/vocab.json", DATA / "lightning/merges.txt", 320, TextHints()
)
POISON = 7
WILD = {"temperature": 1.5, "top_k": 0, "top_p": 0}


def new_model(limits=Limits(4, 6), context=5000, make=Kernels):  # noqa: B008
    """Its `steps` are the feeds of each step so far."""
    backend = make(network_of(replace(LLAMA, vocab=320, context=context)), limits)
    loaded, forward = Model(backend, BYTES, 320, {}), backend.forward
    backend.chunk, backend.shared_chunk, loaded.steps = 100, 20, []
    backend.forward = lambda feeds: loaded.steps.append(feeds) or forward(feeds)
    return loaded


def text(seed, length):
    return random.Random(seed).choices(range(10, 320), k=length)


def exactly(count, **more):
    return {"min_new_tokens": count, "max_new_tokens": count, "seed": 1} | WILD | more


class Caller:
    def __init__(self, loaded, prompts, chosen, priority=Priority.NORMAL):
        self.cancelled, self.updates, self.ended = threading.Event(), [], False
        requests = loaded.requests(prompts, Settings(**chosen))
        self._items = loaded.follow(requests, self.cancelled.is_set, priority)
        self.read()

    def read(self):
        for update in self._items:
            if update is None:
                return
            self.updates.append(update)
        self.ended = True

    @property
    def samples(self):
        return [u.sample for u in sorted(self.updates, key=lambda u: u.index) if u.sample]

    @property
    def ids(self):
        return [sample.ids for sample in self.samples]


def step(loaded, *callers, times=1):
    for _ in range(times):
        loaded.scheduler.step()
        for caller in callers:
            caller.read()


def finish(loaded, *callers):
    for _ in range(5000):
        if all(caller.ended for caller in callers):
            return
        step(loaded, *callers)
    pytest.fail("it never ended")


def alone(prompts, chosen, **options):
    return [new_model(**options).generate([p], **chosen)[0].ids for p in prompts]


def tokens_fed(loaded, work):
    loaded.steps.clear()
    work()
    return sum(len(feed.tokens) for feeds in loaded.steps for feed in feeds)


CALLS = st.tuples(
    st.integers(0, 2),  # which beginning its prompt has
    st.sampled_from([1, 5, 40, 150, 230]),
    st.fixed_dictionaries(
        {
            "max_new_tokens": st.integers(0, 40),
            "seed": st.integers(0, 2),
            "num_samples": st.integers(1, 4),
        },
        optional={
            "top_k": st.sampled_from([0, 1, 5]),
            "temperature": st.just(2),
            "repetition_penalty": st.just(1.3),
            "no_repeat_ngram_size": st.just(2),
            "stop": st.just("e"),
        },
    ),
    st.sampled_from(Priority),
    st.integers(0, 6),  # steps until the next caller comes
)


@settings(max_examples=60)
@given(
    st.lists(CALLS, min_size=1, max_size=6),
    st.sampled_from([Limits(4, 6), Limits(1, 1), Limits(3, 3), Limits(4, 6, cache_bytes=60_000)]),
)
def test_whoever_else_runs_each_gets_the_text_that_it_gets_alone(calls, limits):
    loaded, callers = new_model(limits, context=160), []
    for beginning, length, chosen, priority, wait in calls:
        callers.append(Caller(loaded, [text(beginning, length)], chosen, priority))
        step(loaded, *callers, times=wait)
    finish(loaded, *callers)
    assert all(len(feeds) <= limits.rows for feeds in loaded.steps)
    for caller, (beginning, length, chosen, _, _) in zip(callers, calls):
        assert len(caller.samples) == chosen["num_samples"]
        for sample in caller.samples:
            own = chosen | {"seed": sample.seed, "num_samples": 1}
            assert [sample.ids] == alone([text(beginning, length)], own, context=160)


def test_callers_with_different_settings_share_steps():
    loaded = new_model()
    callers = [Caller(loaded, [text(i, 5)], exactly(10, top_k=i)) for i in range(4)]
    finish(loaded, *callers)
    assert [len(feeds) for feeds in loaded.steps] == [4] * 10


def test_a_long_prompt_is_read_in_chunks_while_others_write_and_start():
    loaded = new_model()
    writer = Caller(loaded, [text(0, 5)], exactly(300))
    step(loaded, writer)
    reader = Caller(loaded, [text(1, 3000)], exactly(1))
    step(loaded, writer, reader, times=10)
    newcomer = Caller(loaded, [text(2, 9)], exactly(1))
    step(loaded, writer, reader, newcomer)
    assert len(writer.updates) == 12 and newcomer.ended and not reader.updates
    assert max(sum(len(feed.tokens) for feed in feeds) for feeds in loaded.steps) == 21
    finish(loaded, writer, reader)
    assert reader.ids == alone([text(1, 3000)], exactly(1))


def test_chunks_shrink_far_into_a_text():
    loaded = new_model(context=20_000)
    loaded.generate([text(1, 13_000)], **exactly(1))
    assert max(len(feed.tokens) * feed.start for [feed] in loaded.steps) <= 100 * 4096


def test_a_cancel_is_heard_between_chunks():
    loaded = new_model()
    reader = Caller(loaded, [text(1, 3000)], exactly(5))
    step(loaded, reader, times=2)
    reader.cancelled.set()
    assert tokens_fed(loaded, lambda: finish(loaded, reader)) == 0
    assert [(s.finish_reason, s.ids) for s in reader.samples] == [("cancelled", [])]


def test_scoring_joins_the_batch_too():
    loaded = new_model()
    writer = Caller(loaded, [text(0, 5)], exactly(100))
    step(loaded, writer)
    logits = loaded.logits(text(1, 400))
    writer.read()
    assert len(writer.updates) > 20 and torch.equal(logits, new_model().logits(text(1, 400)))


def test_the_page_goes_before_a_batch_which_loses_nothing():
    loaded, prompts = new_model(), [text(i, 30) for i in range(9)]
    batch = Caller(loaded, prompts, exactly(40), Priority.BACKGROUND)
    step(loaded, batch, times=5)
    page = Caller(loaded, [text(20, 150)], exactly(10, num_samples=2), Priority.INTERACTIVE)
    step(loaded, batch, page, times=12)
    assert page.ended and not batch.samples
    finish(loaded, batch)
    assert batch.ids == alone(prompts, exactly(40))
    assert tokens_fed(loaded, lambda: loaded.generate([text(20, 150)], **exactly(1))) == 1


def test_a_large_request_shares_its_rows_with_a_newcomer():
    loaded = new_model()
    large = Caller(loaded, [text(0, 5)], exactly(100, num_samples=30))
    step(loaded, large, times=3)
    small = Caller(loaded, [text(1, 5)], exactly(4))
    step(loaded, large, small, times=4)
    assert small.ended


def test_a_stream_that_nobody_reads_pauses_alone_and_goes_on_later():
    loaded = new_model(Limits(1, 2))
    unread, other = (Caller(loaded, [text(i, 5)], exactly(400)) for i in range(2))
    finish(loaded, other)
    assert len(loaded.steps) == 400 + 128
    assert tokens_fed(loaded, lambda: finish(loaded, unread)) == 400 - 128
    assert unread.ids == alone([text(0, 5)], exactly(400))


def test_a_stream_that_is_dropped_stops():
    loaded = new_model()
    next(loaded.stream("The keeper", **exactly(400)))
    assert tokens_fed(loaded, lambda: loaded.generate([text(0, 1)], **exactly(9))) == 9


def test_samples_that_end_at_once_do_not_stall_beside_a_running_text():
    loaded = new_model()
    writer = Caller(loaded, [text(0, 5)], exactly(100))
    empty = Caller(loaded, [text(1, 5)], exactly(0, num_samples=1000))
    step(loaded, writer, empty, times=10)
    assert len(empty.samples) == 1000


@pytest.mark.parametrize("shared", [0, 3, 300])
@pytest.mark.parametrize("name", ["kernels", "eager", "rwkv4"])
def test_texts_that_take_turns_keep_their_caches(name, shared):
    loaded = new_model(make=Eager if name == "eager" else Kernels)
    if name == "rwkv4":
        loaded = load_fixture(name)
        loaded.steps, forward = [], loaded.scheduler.backend.forward
        loaded.scheduler.backend.forward = lambda feeds: (
            loaded.steps.append(feeds) or forward(feeds)
        )
    texts, fed = [text(9, shared) + text(i, 60) for i in range(5)], []
    for ids in texts * 2:
        fed.append(
            tokens_fed(
                loaded, lambda ids=ids: ids.extend(loaded.generate([ids], **exactly(1))[0].ids)
            )
        )
    assert fed[5:] == [1] * 5
    assert name == "rwkv4" or max(fed[1:5]) <= 60


def test_the_cache_that_was_used_longest_ago_goes_first():
    loaded = new_model(Limits(2, 3))

    def cost(number):
        return tokens_fed(loaded, lambda: loaded.generate([text(number, 150)], **exactly(1)))

    assert [cost(number) for number in (0, 1, 2, 0, 3, 0, 2, 1)] == [
        150,
        150,
        150,
        1,
        150,
        1,
        1,
        150,
    ]


def test_a_long_text_is_continued_retried_and_stepped_back_in_its_own_slot():
    loaded, prompt = new_model(), text(0, 900)
    longer = prompt + loaded.generate([prompt], **exactly(16))[0].ids
    for again in (longer, prompt, prompt[:-5] + text(1, 6)):
        assert tokens_fed(loaded, lambda again=again: loaded.generate([again], **exactly(1))) <= 6
    assert len(loaded.scheduler.backend._caches) == 1


def test_prompts_with_one_beginning_read_it_once():
    loaded, prompts = new_model(), [text(9, 500) + text(i, 10) for i in range(4)]
    assert tokens_fed(loaded, lambda: loaded.generate(prompts, **exactly(1))) <= 500 + 4 * 10


@pytest.mark.parametrize("make", [Kernels, Eager])
def test_a_row_with_nan_ends_alone_and_spoils_no_later_text(make):
    loaded, prompts = new_model(make=make), [text(0, 60), [POISON, *text(1, 20)], text(2, 3)]
    network = loaded.scheduler.backend.network
    network.word_embeddings.weight = torch.nn.Parameter(
        network.word_embeddings.weight.clone(), False
    )
    network.word_embeddings.weight[POISON] = torch.nan
    greedy = exactly(4, greedy=True)
    with pytest.raises(ModelError, match="NaN") as caught:
        loaded.generate(prompts, **greedy)
    assert [sample.ids for sample in caught.value.samples] == alone(prompts[::2], greedy)
    later = [text(3, 2), text(4, 70), text(5, 1)]
    assert [sample.ids for sample in loaded.generate(later, **greedy)] == alone(later, greedy)


@pytest.mark.parametrize("error", [ValueError("a fault"), torch.OutOfMemoryError()])
def test_a_row_that_makes_a_step_fail_ends_alone(error):
    loaded = new_model()
    backend, forward = loaded.scheduler.backend, loaded.scheduler.backend.forward

    def failing(feeds):
        logits = forward(feeds)
        if any(feed.start + len(feed.tokens) > 100 for feed in feeds):
            raise error
        return logits

    backend.forward = failing
    first, faulty, last = (Caller(loaded, [text(n, n)], exactly(30)) for n in (5, 90, 9))
    finish(loaded, first, faulty, last)
    assert first.ids + last.ids == alone([text(5, 5), text(9, 9)], exactly(30))
    assert str(faulty.updates[-1].error).startswith(("a fault", "Memory ran out"))


def test_the_batch_shrinks_when_memory_is_short_and_then_recovers():
    loaded, short = new_model(), True
    backend, forward = loaded.scheduler.backend, loaded.scheduler.backend.forward

    def limited(feeds):
        if short and len(feeds) > 1:
            raise MemoryError
        return forward(feeds)

    backend.forward, prompts = limited, [text(i, 5) for i in range(4)]
    caller = Caller(loaded, prompts, exactly(400))
    step(loaded, caller, times=20)
    assert {len(feeds) for feeds in loaded.steps} == {1}
    short = False
    finish(loaded, caller)
    assert max(map(len, loaded.steps)) == 4 and caller.ids == alone(prompts, exactly(400))


def test_long_texts_wait_for_room_and_push_out_idle_caches():
    per_token = 2 * 2 * 16 * 4
    loaded = new_model(Limits(4, 6, cache_bytes=1000 * per_token))
    loaded.generate([text(i, 400) for i in range(5)], **exactly(20))
    assert max(map(len, loaded.steps)) == 2 and len(loaded.scheduler.backend._caches) == 2


def test_ctrl_c_in_a_step_costs_other_streams_nothing():
    loaded = new_model()
    backend, forward, calls = (
        loaded.scheduler.backend,
        loaded.scheduler.backend.forward,
        itertools.count(),
    )

    def interrupted(feeds):
        logits = forward(feeds)
        if next(calls) == 5:
            raise KeyboardInterrupt
        return logits

    backend.forward = interrupted
    other = Caller(loaded, [text(0, 5)], exactly(30))
    with pytest.raises(KeyboardInterrupt):
        loaded.generate([text(1, 5)], **exactly(30))
    finish(loaded, other)
    assert other.ids == alone([text(0, 5)], exactly(30)) and len(loaded.steps[-1]) == 1


def test_a_notice_goes_to_its_own_caller_only(notices):
    loaded = new_model(context=64)
    sliding = Caller(loaded, [text(0, 60)], exactly(40, num_samples=2))
    loaded.generate([text(1, 5)], **exactly(50))
    assert not notices
    finish(loaded, sliding)
    assert [(type(notice), notice.context) for notice in notices] == [(WindowSlid, 64)]


def test_threads_share_the_batch():
    loaded, results, together = new_model(), {}, threading.Barrier(4)

    def work(number):
        together.wait()
        results[number] = loaded.generate([text(number, 30)], **exactly(300))[0].ids
        assert_close(loaded.logits(text(number, 9)), new_model().logits(text(number, 9)), 0)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert [results[n] for n in range(4)] == alone([text(n, 30) for n in range(4)], exactly(300))
    assert max(Counter(map(len, loaded.steps))) > 1
