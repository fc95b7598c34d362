"""Measures how many tokens each condenser saves on a lookup task, and how often it retains the required fact."""

import argparse
import asyncio
import contextlib
import gc
import random
import time
from datetime import UTC, datetime

import uvloop

from rollout_service.chat import ChatModel
from rollout_service.engines import EnginePool
from rollout_service.engines.scheduler import Scheduler
from rollout_service.engines.vllm.client import VllmEngine
from rollout_service.episode import SamplingTarget
from rollout_service.episode.condensing.blocks import CondensedBlockStore, SummaryCache
from rollout_service.episode.condensing.keyword import KeywordCondenser
from rollout_service.episode.condensing.model import ModelCondenser
from rollout_service.episode.truncation import truncate_middle
from rollout_service.policy.gate import PolicyGate
from rollout_service.runtime.deadline import Deadline
from rollout_service.runtime.throttle import EventLoopThrottle
from rollout_service.settings import Settings
from rollout_service.task import Condense

from .workload import PROSE

MAX_RESULT_TOKENS = 512
SYLLABLES = ["ka", "lo", "mir", "ten", "su", "dra", "vel", "po", "zan", "ri"]
CHINESE = "的一是在不了有和人这中大为上个国我以要他时来用们生到作地于出就分对成会可主发年动同工也能下过子说产种"


def make_lookup_task(index, kind):
    """Return a document of about 4,000 tokens with 20 facts of one form, a question about one, and its answer."""
    rng = random.Random(index)
    if kind == "chinese":
        filler = ["".join(rng.choices(CHINESE, k=rng.randint(10, 30))) + "。" for _ in range(90)]
        names = ["".join(rng.sample("赵钱孙李周吴郑王冯陈褚卫蒋沈韩杨", 3)) for _ in range(20)]
        fact = "{}金库的密码是{}。"
        question = "{}金库的密码是什么？"
    else:
        start = rng.randrange(len(PROSE) - 16_000)
        filler = [sentence + ". " for sentence in PROSE[start : start + 16_000].split(". ")]
        names = ["".join(rng.sample(SYLLABLES, 3)).capitalize() for _ in range(20)]
        fact = "The code of the {} vault is {}. "
        question = "What is the code of the {} vault?"
    codes = {name: str(rng.randrange(10**5, 10**6)) for name in names}
    for name, code in codes.items():
        filler.insert(rng.randrange(len(filler)), fact.format(name, code))
    question_text = "Which number opens it?" if kind == "unnamed" else question.format(names[0])
    return "".join(filler), question_text, codes[names[0]]


async def condense_document(condenser, tokenizer, text, question):
    """Return `text` condensed to `MAX_RESULT_TOKENS`, as a tool result of an episode that asks `question`."""
    block_store = CondensedBlockStore(Condense(), SummaryCache(condenser), tokenizer, Deadline(0), MAX_RESULT_TOKENS)
    await block_store.condense_prompt([{"role": "user", "content": question}], MAX_RESULT_TOKENS)
    return await block_store.condense_result(text)


async def compare_methods(methods, tokenizer, task_count):
    """Print the token savings and fact retention of `methods` on `task_count` tasks of each kind."""
    print("| Question | Method | Tokens saved | Fact retained |\n|---|---|---|---|")
    for kind in ("named", "unnamed", "chinese"):
        for name, condenser in methods.items():
            tasks = [
                make_lookup_task(index, kind)
                for index in range(max(1, task_count // 5) if name == "model" else task_count)
            ]
            if condenser:
                outputs = await asyncio.gather(
                    *(condense_document(condenser, tokenizer, text, question_text) for text, question_text, _ in tasks)
                )
            else:
                outputs = [truncate_middle(tokenizer, text, MAX_RESULT_TOKENS)[0] for text, _, _ in tasks]
            original_token_count = sum(tokenizer.count_tokens(text) for text, _, _ in tasks)
            saved_fraction = 1 - sum(map(tokenizer.count_tokens, outputs)) / original_token_count
            retained_count = sum(code in text for text, (_, _, code) in zip(outputs, tasks, strict=True))
            print(f"| {kind} | {name} | {saved_fraction:.0%} | {retained_count} of {len(tasks)} |", flush=True)


async def measure_keyword_speed(tokenizer, document_count):
    """Print the keyword condenser's throughput. The token limit fits all summaries, so every block is condensed."""
    for kind in ("named", "chinese"):
        text = "".join(make_lookup_task(index, kind)[0] for index in range(document_count))
        stall_durations = []
        block_store = CondensedBlockStore(
            Condense(), SummaryCache(KeywordCondenser(0.2)), tokenizer, Deadline(0), 10**9
        )
        condensation = asyncio.create_task(block_store.condense_result(text))
        start_time = time.perf_counter()
        while not condensation.done():
            yield_time = time.perf_counter()
            await asyncio.sleep(0)
            stall_durations.append(time.perf_counter() - yield_time)
        megabytes = len(text.encode()) / 1e6
        seconds = time.perf_counter() - start_time
        stall_ms = 1000 * max(stall_durations)
        print(f"{kind}: {megabytes:.1f} MB at {megabytes / seconds:.1f} MB/s; longest stall {stall_ms:.0f} ms")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model name or path")
    parser.add_argument("--engine", help="a vLLM URL, for the model condenser")
    parser.add_argument("--tasks", type=int, default=100, help="lookup tasks of each kind")
    parser.add_argument("--documents", type=int, default=250, help="documents for the throughput measurement")
    options = parser.parse_args()
    model = ChatModel.load(options.model)
    methods = {"truncation": None, "keyword": KeywordCondenser(Condense().ratio)}
    gc.freeze()  # The service also freezes its startup objects.
    await measure_keyword_speed(model.tokenizer, options.documents)
    with contextlib.ExitStack() as stack:
        if options.engine:
            settings = Settings(model=options.model, engine=options.engine)
            engine = VllmEngine(options.engine, model.tokenizer, None)
            pool = EnginePool([engine], settings, Scheduler(), EventLoopThrottle())
            target = SamplingTarget(model, pool, PolicyGate())
            stack.callback(asyncio.create_task(pool.run()).cancel)
            methods["model"] = ModelCondenser(Condense(summary_tokens=256), target, datetime.now(UTC))
        await compare_methods(methods, model.tokenizer, options.tasks)


if __name__ == "__main__":
    uvloop.run(main())
