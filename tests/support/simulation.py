"""A discrete-event simulation of the real scheduler on a model of vLLM, with an LRU block cache and timed steps."""

import heapq
import itertools
import math
import random
from collections import OrderedDict, defaultdict, deque

from rollout_service.engines.scheduler import KVCacheState, RunShare, ScheduledEpisode, ScheduledGroup, Scheduler
from tests.support.adaptive_limit import AdaptiveLimit

BLOCK_TOKENS = 128
BLOCK_COUNT = 96
CONTEXT_LENGTH = 2048
MAX_PREFILL_TOKENS_PER_STEP = 2048
STEP_OVERHEAD_S = 0.037
DECODE_S_PER_SEQUENCE = 0.002
PREFILL_S_PER_TOKEN = 0.00062


class SimulatedEpisode:
    """The progress of one episode through its `script`."""

    def __init__(self, index, script, group):
        self.index = index
        self.script = script
        self.tool_calls = deque(script.tool_calls)
        self.token_count = script.prompt_tokens
        self.computed_tokens = 0
        self.remaining_turn_tokens = 0
        self.scheduled = ScheduledEpisode(group, CONTEXT_LENGTH, prompt_key=script.group_index)

    def get_block_key(self, block_index):
        """Return the cache key of a block. The episodes of a group share the blocks of their prompt."""
        if (block_index + 1) * BLOCK_TOKENS <= self.script.prompt_tokens:
            return "prompt", self.script.group_index, block_index
        return self.index, block_index

    def start_turn(self):
        self.remaining_turn_tokens = self.script.sampled_tokens

    def sample_token(self):
        self.computed_tokens = self.token_count
        self.token_count += 1
        self.remaining_turn_tokens -= 1

    def call_tool(self):
        """Append the result of the next tool call, and return its latency in seconds."""
        tool_call = self.tool_calls.popleft()
        self.token_count += tool_call.result_tokens
        return tool_call.latency_s


class SimulatedEngine:
    """Continuous batching with prefix caching and preemption, on a KV cache of `block_count` blocks."""

    def __init__(self, block_count):
        self.waiting = deque()
        self.running = []
        self._capacity = block_count - 1  # vLLM reserves one block.
        self._evictable_blocks = OrderedDict()
        self._reference_counts = {}
        self._allocated_counts = defaultdict(int)

    @property
    def cache_usage(self):
        return len(self._reference_counts) / self._capacity

    def add_request(self, episode):
        episode.start_turn()
        self.waiting.append(episode)

    def free_blocks(self, episode):
        """Release the blocks of `episode`. Full blocks stay cached until they are evicted."""
        for block_index in reversed(range(self._allocated_counts.pop(episode, 0))):
            key = episode.get_block_key(block_index)
            self._reference_counts[key] -= 1
            if not self._reference_counts[key]:
                del self._reference_counts[key]
                if (block_index + 1) * BLOCK_TOKENS <= episode.computed_tokens:
                    self._evictable_blocks[key] = None

    def step(self):
        """Run one forward pass. Return its duration in seconds, and the episodes whose turns end with it."""
        for episode in list(self.running):
            while self._allocated_counts[episode] and not self._allocate_blocks(episode):
                preempted = self.running.pop()
                self.free_blocks(preempted)
                self.waiting.appendleft(preempted)
        prefill_tokens = sum(episode.token_count - episode.computed_tokens - 1 for episode in self.running)
        while self.waiting and prefill_tokens < MAX_PREFILL_TOKENS_PER_STEP:
            episode = self.waiting[0]
            cached_tokens = self._count_cached_tokens(episode)
            if not self._allocate_blocks(episode):
                break
            self.running.append(self.waiting.popleft())
            prefill_tokens += episode.token_count - cached_tokens
        duration_s = STEP_OVERHEAD_S + DECODE_S_PER_SEQUENCE * len(self.running) + PREFILL_S_PER_TOKEN * prefill_tokens
        for episode in self.running:
            episode.sample_token()
        finished = [episode for episode in self.running if not episode.remaining_turn_tokens]
        self.running = [episode for episode in self.running if episode.remaining_turn_tokens]
        return duration_s, finished

    def _count_cached_tokens(self, episode):
        block_count = 0
        while (block_count + 1) * BLOCK_TOKENS < episode.token_count:
            key = episode.get_block_key(block_count)
            if key not in self._evictable_blocks and key not in self._reference_counts:
                break
            block_count += 1
        return block_count * BLOCK_TOKENS

    def _allocate_blocks(self, episode):
        """Allocate the blocks for all tokens of `episode`. Return False if they do not fit."""
        required_count = math.ceil(episode.token_count / BLOCK_TOKENS)
        keys = [episode.get_block_key(index) for index in range(self._allocated_counts[episode], required_count)]
        if len(self._reference_counts) + sum(key not in self._reference_counts for key in keys) > self._capacity:
            return False
        for key in keys:
            self._evictable_blocks.pop(key, None)
            self._reference_counts[key] = self._reference_counts.get(key, 0) + 1
        while len(self._reference_counts) + len(self._evictable_blocks) > self._capacity:
            self._evictable_blocks.popitem(last=False)
        self._allocated_counts[episode] += len(keys)
        return True


class Simulation:
    """Runs `scripts` on `engine_count` engines with `block_count` blocks each.

    `limit` is a number of episodes per engine, "adaptive" for TRL's limit, or None for KV-aware admission.
    After `run`, `now` is the total duration in seconds, and `delayed_count` counts the generations that had to wait.
    """

    def __init__(self, scripts, engine_count=1, limit=None, block_count=BLOCK_COUNT):
        self.now = 0.0
        self.delayed_count = 0
        self._running_count = 0
        self._finished_count = 0
        self._events = []
        self._event_ids = itertools.count()
        self._scheduler = Scheduler(random.Random(0))
        self._engines = [SimulatedEngine(block_count) for _ in range(engine_count)]
        self._busy_engines = set()
        for engine in self._engines:
            if limit is None:
                cache = KVCacheState(block_count, BLOCK_TOKENS, engine=engine)
            else:
                cache = KVCacheState(10**9 if limit == "adaptive" else limit, None, is_hard_limit=True, engine=engine)
            self._scheduler.add_cache(cache)
        run = RunShare()
        groups = defaultdict(lambda: ScheduledGroup(run))
        self._pending = deque(
            SimulatedEpisode(index, script, groups[script.group_index]) for index, script in enumerate(scripts)
        )
        self._episodes = {episode.scheduled: episode for episode in self._pending}
        self._adaptive_limit = None
        if limit == "adaptive":
            self._adaptive_limit = AdaptiveLimit(engine_count * block_count * BLOCK_TOKENS, CONTEXT_LENGTH)

    def run(self):
        """Process events until every episode has finished, and return `self`."""
        self._call_later(0, self._start_episodes_periodically)
        if self._adaptive_limit:
            self._call_later(self._adaptive_limit.poll_interval_s, self._poll_engines)
        while self._pending or self._running_count:
            self.now, _, callback, arguments = heapq.heappop(self._events)
            callback(*arguments)
        return self

    def _call_later(self, delay_s, callback, *arguments):
        heapq.heappush(self._events, (self.now + delay_s, next(self._event_ids), callback, arguments))

    def _start_episodes_periodically(self):
        self._start_episodes()
        self._call_later(0.25, self._start_episodes_periodically)

    def _poll_engines(self):
        cache_usage = max(engine.cache_usage for engine in self._engines)
        queued_count = sum(len(engine.waiting) for engine in self._engines)
        self._adaptive_limit.update_limit(cache_usage, queued_count, self._running_count, self._finished_count)
        self._call_later(self._adaptive_limit.poll_interval_s, self._poll_engines)

    def _start_episodes(self):
        max_episodes = self._adaptive_limit.limit if self._adaptive_limit else max(1024, 64 * len(self._engines))
        while self._pending and self._running_count < max_episodes:
            self._running_count += 1
            self._request_generation(self._pending.popleft())
        self._admit_episodes()

    def _request_generation(self, episode):
        if self._scheduler.request_generation(episode.scheduled, episode.token_count, self.now):
            self._send_request(episode)
        else:
            self._admit_episodes()
            self.delayed_count += episode.scheduled.cache is None

    def _admit_episodes(self):
        for scheduled in self._scheduler.schedule(self.now):
            self._send_request(self._episodes[scheduled])

    def _send_request(self, episode):
        engine = episode.scheduled.cache.engine
        engine.add_request(episode)
        if engine not in self._busy_engines:
            self._busy_engines.add(engine)
            self._call_later(0.001, self._step_engine, engine, [])

    def _step_engine(self, engine, finished):
        """End the turns of the `finished` episodes of the previous step, and start the next step of `engine`."""
        for episode in finished:
            engine.free_blocks(episode)
            self._scheduler.finish_generation(episode.scheduled, episode.token_count, self.now)
            if episode.tool_calls:
                self._call_later(episode.call_tool(), self._request_generation, episode)
            else:
                self._scheduler.remove_episode(episode.scheduled, self.now)
                self._running_count -= 1
                self._finished_count += 1
        if finished:
            self._start_episodes()
        if engine.running or engine.waiting:
            duration_s, next_finished = engine.step()
            self._call_later(duration_s, self._step_engine, engine, next_finished)
        else:
            self._busy_engines.remove(engine)
