"""KV-aware admission: the scheduler's state machine, alone and on a simulated vLLM."""

import collections
import random

import pytest

from rollout_service.engines.scheduler import (
    EpisodeStatus,
    KVCacheState,
    RunShare,
    ScheduledEpisode,
    ScheduledGroup,
    Scheduler,
)
from tests.support.scheduling_workloads import WORKLOADS, make_scripts
from tests.support.simulation import BLOCK_COUNT, Simulation


def make_scheduler(*caches):
    scheduler = Scheduler(random.Random(0))
    for cache in caches:
        scheduler.add_cache(cache)
    return scheduler


def make_run_without_growth():
    """Return a run whose finished episodes added no tokens, so that its episodes reserve no blocks."""
    return RunShare(finished_count=10**30)


def enqueue_episodes(scheduler, count, prompt_tokens, run=None, group=None, prompt_key=None):
    """Request a first generation for `count` new episodes. By default, each has its own group and prompt."""
    run = run or make_run_without_growth()
    episodes = [
        ScheduledEpisode(group or ScheduledGroup(run), 10**6, prompt_key=prompt_key or object()) for _ in range(count)
    ]
    for episode in episodes:
        scheduler.request_generation(episode, prompt_tokens, 0)
    return episodes


def test_shared_prompt_counts_once_toward_capacity():
    same_prompt = make_scheduler(KVCacheState(100, 10))
    distinct_prompts = make_scheduler(KVCacheState(100, 10))
    enqueue_episodes(same_prompt, 30, 405, group=ScheduledGroup(make_run_without_growth()), prompt_key="same")
    enqueue_episodes(distinct_prompts, 30, 405)
    assert len(same_prompt.schedule(0)) == 30
    assert len(distinct_prompts.schedule(0)) == 2


def test_idle_episodes_block_admission_until_the_engine_is_underused():
    scheduler = make_scheduler(KVCacheState(100, 10))
    first, second, third = enqueue_episodes(scheduler, 3, 400)
    assert scheduler.schedule(0) == [first, second]
    for episode in (first, second):
        scheduler.finish_generation(episode, 410, 1)
    assert scheduler.schedule(1.5) == []
    assert scheduler.schedule(60) == [third]


def test_newest_episode_is_preempted_and_readmitted_before_new_episodes():
    scheduler = make_scheduler(KVCacheState(100, 10))
    older, newer, _ = enqueue_episodes(scheduler, 3, 400)
    scheduler.schedule(0)
    for episode in (older, newer):
        scheduler.finish_generation(episode, 400, 0.1)
    assert scheduler.request_generation(older, 700, 0.1) is True
    assert scheduler.request_generation(newer, 500, 0.1) is False
    assert scheduler.schedule(0.1) == []
    scheduler.remove_episode(older, 0.2)
    assert scheduler.schedule(0.2)[0] is newer


def test_episode_larger_than_the_cache_is_admitted_alone():
    scheduler = make_scheduler(KVCacheState(10, 10))
    episodes = enqueue_episodes(scheduler, 2, 5000)
    assert scheduler.schedule(0) == episodes[:1]


def test_runs_share_a_full_cache_by_priority():
    scheduler = make_scheduler(KVCacheState(8, None, is_hard_limit=True))
    training = RunShare(priority=3)
    evaluation = RunShare()
    enqueue_episodes(scheduler, 100, 10, training)
    running = collections.deque(scheduler.schedule(0))
    enqueue_episodes(scheduler, 100, 10, evaluation)
    for _ in range(8):
        scheduler.remove_episode(running.popleft(), 0)
        running += scheduler.schedule(0)
    assert (training.admitted_count, evaluation.admitted_count) == (6, 2)


def test_episodes_migrate_to_a_new_cache_only_while_the_imbalance_is_large():
    old_cache = KVCacheState(10**6, 10)
    new_cache = KVCacheState(10**6, 10)
    scheduler = make_scheduler(old_cache)
    episodes = enqueue_episodes(scheduler, 100, 400)
    scheduler.schedule(0)
    scheduler.add_cache(new_cache)
    for episode in episodes * 3:
        scheduler.finish_generation(episode, 400, 0)
        assert scheduler.request_generation(episode, 400, 0) or scheduler.schedule(0) == [episode]
    assert 20 <= len(new_cache.episodes) <= 30
    assert len(old_cache.episodes) + len(new_cache.episodes) == 100


@pytest.mark.parametrize("seed", range(20))
def test_random_events_leak_no_blocks_and_starve_no_episode(seed):
    rng = random.Random(seed)
    now = 0.0
    scheduler = make_scheduler(KVCacheState(rng.randint(5, 200), 16), KVCacheState(3, None, is_hard_limit=True))
    runs = [RunShare(priority) for priority in (0.1, 1, 5)]
    groups = [ScheduledGroup(rng.choice(runs)) for _ in range(15)]
    remaining_turns = {}
    for _ in range(60):
        group = rng.choice(groups)
        episode = ScheduledEpisode(group, 2000, is_urgent=rng.random() < 0.05, prompt_key=groups.index(group))
        remaining_turns[episode] = rng.randint(1, 6)
    for _ in range(100_000):
        episode = rng.choice(list(remaining_turns))
        now += rng.expovariate(20)
        draw = rng.random()
        if draw < 0.005:
            scheduler.remove_cache(rng.choice(list(scheduler.caches)), now)
            scheduler.add_cache(KVCacheState(rng.randint(5, 200), 16))
        elif draw < 0.007 or (episode.status is EpisodeStatus.IDLE and not remaining_turns[episode]):
            scheduler.remove_episode(episode, now)
            del remaining_turns[episode]
        elif episode.status is EpisodeStatus.IDLE:
            added_tokens = rng.randrange(300) if episode.token_count else 50 + episode.prompt_key % 7 * 30
            scheduler.request_generation(episode, episode.token_count + added_tokens, now)
        elif episode.status is EpisodeStatus.GENERATING:
            scheduler.finish_generation(episode, episode.token_count + 20, now)
            remaining_turns[episode] -= 1
            if draw > 0.95:
                scheduler.migrate_group(episode, now)
        scheduler.schedule(now)
        assert scheduler.waiting_count == sum(other.status is EpisodeStatus.WAITING for other in remaining_turns)
        if not remaining_turns:
            break
    assert not remaining_turns
    assert [run.admitted_count for run in runs] == [0] * 3
    for cache in scheduler.caches:
        assert (cache.used_blocks, cache.reserved_blocks, cache.generating_blocks, cache.request_count) == (0, 0, 0, 0)
        assert cache.episodes == {}
        assert dict(cache.prompt_counts) == {}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_simulated_throughput_is_within_10_percent_of_the_best_fixed_limit(workload):
    scripts = make_scripts(workload, 240, seed=7)
    best_duration_s = min(Simulation(scripts, 2, limit).run().now for limit in (8, 10, 12, 16, 20))
    assert Simulation(scripts, 2).run().now < best_duration_s / 0.9


@pytest.mark.parametrize("workload", WORKLOADS)
def test_large_cache_delays_no_generation(workload):
    scripts = make_scripts(workload, 240, seed=7)
    assert Simulation(scripts, 2, block_count=100 * BLOCK_COUNT).run().delayed_count == 0
