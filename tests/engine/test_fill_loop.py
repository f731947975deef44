"""The fill loop, the window and the dispatches, over a fake pool on a simulated clock."""

import functools
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline.engine.dispatch import AnyWorker, RoundRobin
from feedline.engine.session import LoaderTimeout
from tests.engine.fake_pool import FakePool, open_epoch, outcomes, session_over


def round_robin(prefetch=2, in_order=True, reads_ahead=False):
    return functools.partial(
        RoundRobin, prefetch=prefetch, in_order=in_order, reads_ahead=reads_ahead
    )


def any_worker(prefetch=None):
    return functools.partial(AnyWorker, prefetch=prefetch, divisible=False, threaded=False)


DISPATCHES = [round_robin(), round_robin(1, reads_ahead=True), any_worker(), any_worker(2)]
dispatches = pytest.mark.parametrize("dispatch", DISPATCHES)
times = st.lists(st.sampled_from([0.0001, 0.001, 0.3, 5]), min_size=1, max_size=7)


def uneven(times):
    return lambda number: times[number % len(times)]


def numbers(epoch):
    return [number for _, number, _ in outcomes(epoch)]


@given(
    st.sampled_from(DISPATCHES),
    st.integers(0, 200),
    st.integers(1, 5),
    times,
    st.integers(1, 10**7),
)
def test_each_batch_is_loaded_once_and_delivered_in_order(dispatch, count, workers, times, limit):
    pool = FakePool(workers, uneven(times), batch_bytes=1000)
    assert numbers(open_epoch(session_over(pool, dispatch, limit), count)) == list(range(count))
    assert sorted(pool.submitted) == [(0, number) for number in range(count)]


@given(st.integers(1, 5), times, st.booleans())
def test_round_robin_gives_batch_k_to_worker_k_mod_w(workers, times, reads_ahead):
    pool = FakePool(workers, uneven(times), batch_bytes=10)
    epoch = open_epoch(session_over(pool, round_robin(reads_ahead=reads_ahead)), 300)
    assert all(worker == number % workers for _, number, worker in outcomes(epoch))


def test_round_robin_is_as_far_ahead_in_the_sampler_as_torch():
    epoch = open_epoch(session_over(FakePool(3), round_robin(prefetch=2)), 30)
    assert [epoch.cursor.order.taken for _ in outcomes(epoch)][:24] == list(range(7, 31))


def test_out_of_order_batches_overtake_a_slow_one():
    pool = FakePool(2, lambda number: 99 if number == 2 else 1)
    seen = numbers(open_epoch(session_over(pool, round_robin(in_order=False)), 10))
    assert seen == [0, 1, *range(3, 10), 2]


@pytest.mark.parametrize("prefetch", [None, 2])
def test_all_workers_are_kept_busy(prefetch):
    pool = FakePool(4)
    list(outcomes(open_epoch(session_over(pool, any_worker(prefetch)), 400)))
    assert pool.now <= 400 / 4 + 2


@dispatches
@pytest.mark.parametrize("fit", [0.5, 1, 3])
def test_the_memory_limit_bounds_what_is_in_flight(dispatch, fit):
    pool = FakePool(8)
    epoch, ahead = open_epoch(session_over(pool, dispatch, fit * 10**6), 40), []
    for delivered, _ in enumerate(outcomes(epoch), 1):
        pool.let_pass(10)
        ahead.append(len(pool.submitted) - delivered)
    assert max(ahead) == max(1, fit) and len(ahead) == 40


def test_a_death_ends_the_session_where_it_cannot_be_redone():
    pool = FakePool(2, deaths=[5])
    epoch = open_epoch(session_over(pool, round_robin()), 20)
    with pytest.raises(RuntimeError, match=r"SIGSEGV.* index 5"):
        numbers(epoch)
    assert pool.has_ended
    with pytest.raises(RuntimeError, match="workers were stopped"):
        numbers(epoch)


def test_work_that_is_redone_comes_in_its_turn():
    pool = FakePool(3, deaths=[0, 5, 5, 19], recovers=True)
    with pytest.warns(RuntimeWarning, match="being redone"):
        assert numbers(open_epoch(session_over(pool, any_worker()), 20)) == list(range(20))
    assert pool.stats.worker_deaths == 4


def test_a_batch_that_keeps_killing_workers_is_named():
    pool = FakePool(3, deaths=[7] * 9, recovers=True)
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="3 times on index 7"):
        numbers(open_epoch(session_over(pool, any_worker()), 20))


@dispatches
def test_a_timeout_counts_from_the_last_arrival_and_leaves_the_epoch_usable(dispatch):
    pool = FakePool(1, lambda number: 25 if number == 3 else 9)
    epoch, seen, timeouts = open_epoch(session_over(pool, dispatch, timeout_s=10), 6), [], 0
    while len(seen) < 6:
        try:
            seen += itertools.islice(outcomes(epoch), 1)
        except LoaderTimeout:
            timeouts += 1
    assert [number for _, number, _ in seen] == list(range(6)) and timeouts == 2


@dispatches
@pytest.mark.parametrize("limit", [10**6, 10**12])
def test_an_abandoned_epoch_leaves_nothing_to_the_next(dispatch, limit):
    session = session_over(FakePool(3, uneven([1, 7])), dispatch, limit)
    for _ in range(2):
        epoch = open_epoch(session, 20)
        list(itertools.islice(outcomes(epoch), 3))
        epoch.abandon()
        assert session.window.in_flight == 0
    assert numbers(open_epoch(session, 20)) == list(range(20))


@dispatches
@pytest.mark.parametrize("limit", [10**6, 10**12])
def test_the_next_epoch_loads_while_this_one_ends(dispatch, limit):
    pool = FakePool(2)
    session = session_over(pool, dispatch, limit)
    first, second = open_epoch(session, 10), None
    for _ in outcomes(first):
        pool.let_pass(3)
        if second is not None:
            second.send()
        elif first.dispatch.lets_next_epoch_open:
            second = open_epoch(session, 10, number=1)
    pool.let_pass(3)
    boundary, batches = pool.now, outcomes(second)
    assert next(batches)[:2] == (1, 0) and pool.now == boundary
    assert [outcome[:2] for outcome in batches] == [(1, number) for number in range(1, 10)]


@given(times, st.booleans())
def test_round_robin_lets_the_next_epoch_open_at_the_same_batch_whatever_the_timing(times, ahead):
    session = session_over(
        FakePool(2, uneven(times), batch_bytes=10), round_robin(reads_ahead=ahead)
    )
    epoch = open_epoch(session, 200)
    assert next(n for _, n, _ in outcomes(epoch) if epoch.dispatch.lets_next_epoch_open) == 196
