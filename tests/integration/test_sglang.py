"""The SGLang engine client, tested through the service against a fake server."""

import asyncio

import pytest

from rollout_client import ServiceError
from rollout_service.errors import SetupError
from rollout_service.testing import ScriptedVllm, tool_call
from tests.support.fake_sglang import OLDEST_VERSION, VERSIONS, FakeSglang, make_error_response
from tests.support.harness import make_script, start_service
from tests.support.models import encode_text, load_qwen_template, load_smollm
from tests.support.sglang_service import start_sglang_service
from tests.support.trajectories import assert_exact_logprobs, get_tool_results
from tests.support.waiting import wait_until


def make_meta_info_setter(**fields):
    """Return a response mutator that sets `fields` in `meta_info`."""
    return lambda body: body["meta_info"].update(fields)


@pytest.mark.parametrize("version", VERSIONS)
async def test_tool_episode_has_exact_tokens_and_logprobs(version):
    script = make_script(tool_call("hour"), "It is nine.")
    async with start_sglang_service(script, version=version, key="k", settings={"engine_api_key": "k"}) as harness:
        trajectory = await harness.run_episode(env="clock")
        assert harness.engine_handles[0].engine.name == harness.engine.url
    assert_exact_logprobs(trajectory)
    (segment,) = trajectory.segments
    assert (get_tool_results(trajectory), trajectory.messages[-1]["content"]) == (["9"], "It is nine.")
    assert (segment.token_ids[-1], segment.loss_mask[-1]) == (load_qwen_template().end_of_turn_id, 1)


async def test_every_sampling_parameter_is_sent_so_that_server_defaults_do_not_apply():
    script = make_script(tool_call("hour"), "It is nine.")
    async with start_sglang_service(script, preferred_sampling_params={"top_k": 5}) as harness:
        await harness.run_episode(env="clock")
    expected = {
        "temperature": 1,
        "top_p": 1,
        "top_k": -1,
        "min_p": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "watermark": {"enabled": False},
    }
    assert harness.engine.requests[0]["sampling_params"].items() >= expected.items()


@pytest.mark.parametrize(
    ("is_deterministic", "sampling", "seed_count"), [(False, {}, 0), (False, {"seed": 1}, 4), (True, {}, 4)]
)
async def test_distinct_seeds_are_sent_only_for_a_seeded_task_or_a_deterministic_server(
    is_deterministic, sampling, seed_count
):
    script = make_script(tool_call("hour"), "It is nine.")
    async with start_sglang_service(script, enable_deterministic_inference=is_deterministic) as harness:
        await harness.run_group(n=2, env="clock", sampling=sampling)
    seeds = {request["sampling_params"].get("sampling_seed") for request in harness.engine.requests}
    assert len(seeds - {None}) == seed_count


async def test_speculative_server_accepts_only_tasks_that_it_samples_exactly():
    async with start_sglang_service(speculative_algorithm="EAGLE") as harness:
        assert_exact_logprobs(await harness.run_episode())
        with pytest.raises(ServiceError, match="applies penalties and min_p inexactly"):
            await harness.run_group(sampling={"presence_penalty": 1})


async def test_server_that_verifies_draft_tokens_greedily_is_rejected_at_startup():
    async with FakeSglang(speculative_algorithm="EAGLE") as engine:
        engine.verifies_greedily = True
        with pytest.raises(SetupError, match="decodes greedily"):
            async with start_service(engine=engine):
                pass


@pytest.mark.parametrize(("stop", "content"), [("two", "one two"), ("<|im_end|>", "one two three")])
async def test_stop_string_ends_the_turn(stop, content):
    async with start_sglang_service(make_script("one two three")) as harness:
        trajectory = await harness.run_episode(sampling={"stop": [stop]})
    assert_exact_logprobs(trajectory)
    assert trajectory.messages[-1]["content"] == content


async def test_invalid_response_is_discarded_and_retried():
    mutators = [
        lambda body: body["meta_info"]["output_token_logprobs"].pop(),
        lambda body: body["meta_info"]["output_token_logprobs"].reverse(),
        lambda body: body["meta_info"]["output_token_logprobs"][0].__setitem__(0, None),
        lambda body: body["prompt_token_ids"].pop(),
        make_meta_info_setter(prompt_tokens=3),
        make_meta_info_setter(finish_reason=None),
        make_meta_info_setter(finish_reason={"type": "stop", "matched": "NaN happened"}),
        make_meta_info_setter(finish_reason={"type": "stop", "matched": 99}),
        make_meta_info_setter(finish_reason={"type": "abort", "status_code": 500, "message": "out of memory"}),
        lambda _: make_error_response(500, "out of memory"),
    ]
    async with start_sglang_service() as harness:
        for mutator in mutators:
            harness.engine.response_mutators.append(mutator)
            trajectory = await harness.run_episode()
            assert_exact_logprobs(trajectory)
            assert (trajectory.turns[0].requests, trajectory.messages[-1]["content"]) == (2, "Done.")


async def test_queue_errors_do_not_count_toward_max_generation_tries():
    def abort_in_queue(body):
        body.update(output_ids=[], meta_info={"finish_reason": {"type": "abort", "message": "in the queue"}})

    async with start_sglang_service(settings={"max_generation_tries": 1}) as harness:
        harness.engine.response_mutators += [abort_in_queue, lambda _: make_error_response(503, "full")]
        assert (await harness.run_episode()).turns[0].requests == 3


async def test_rejected_request_fails_the_episode():
    async with start_sglang_service(settings={"max_generation_tries": 1}) as harness:
        harness.engine.response_mutators.append(lambda _: make_error_response(400, "invalid request"))
        assert "rejected the request" in (await harness.run_episode()).error.message


@pytest.mark.parametrize(("version", "salt_field"), [(OLDEST_VERSION, "extra_key"), ("1.0.1", "cache_salt")])
async def test_pause_aborts_requests_by_id_and_retains_their_tokens_with_the_old_version(version, salt_field):
    async with start_sglang_service(make_script("one two three four five"), version=version) as harness:
        harness.engine.block_until_abort = True
        group_task = asyncio.create_task(harness.run_group(n=20))
        await wait_until(lambda: len(harness.engine.abort_events) == 20)
        await harness.client.pause()
        harness.engine.block_until_abort = False
        await harness.client.resume(1)
        group = await group_task
    for trajectory in group.trajectories:
        assert_exact_logprobs(trajectory)
        first_span, second_span = trajectory.segments[0].versions
        assert (first_span.version, first_span.end - first_span.start, second_span.version) == (0, 3, 1)
    first_request = harness.engine.requests[0]
    last_request = harness.engine.requests[-1]
    request_ids = list(harness.engine.abort_events)
    assert last_request["input_ids"] == first_request["input_ids"] + encode_text("one two three")
    assert last_request[salt_field] != first_request[salt_field]
    assert all(abort.keys() == {"rid"} and abort["rid"] in request_ids for abort in harness.engine.aborts)
    # SGLang aborts by prefix, so no request id may be a prefix of another.
    assert sum(request_id.startswith(prefix) for request_id in request_ids for prefix in request_ids) == len(
        request_ids
    )


async def test_response_is_discarded_if_any_span_has_an_unannounced_label():
    spans = [{"version": "2", "start": 0, "end": 1}, {"version": "3", "start": 1, "end": 3}]
    async with start_sglang_service() as harness:
        await harness.client.resume(3)
        harness.engine.response_mutators.append(make_meta_info_setter(weight_versions=spans))
        trajectory = await harness.run_episode()
    assert [span.version for span in trajectory.segments[0].versions] == [3]
    assert trajectory.turns[0].requests == 2


async def test_paused_server_is_not_counted_as_an_outage():
    async with start_sglang_service() as harness:
        (handle,) = harness.engine_handles
        harness.engine.paused = True
        await wait_until(lambda: handle.is_paused)
        assert (handle.problem, handle.outage_count) == (None, 0)


async def test_requests_to_each_rank_wait_for_the_policy_adapter():
    async with start_sglang_service(attn_dp_size=2, settings={"max_generation_tries": 1}) as harness:
        with pytest.raises(ServiceError, match="load 'tuned' there first"):
            await harness.client.resume(1, model="tuned")
        harness.engine.adapters = {"tuned": "tuned"}
        await harness.client.resume(1, model="tuned")
        harness.engine.adapters = {}
        rollout_task = asyncio.create_task(harness.client.rollout([f"Task {index}." for index in range(8)]))
        await wait_until(lambda: harness.engine_handles[0].held_weights.problem)
        harness.engine.adapters = {"tuned": "tuned"}
        assert {group.status for group in await rollout_task} == {"ok"}
    assert {(body["lora_path"], body["routed_dp_rank"]) for body in harness.engine.requests} == {
        ("tuned", 0),
        ("tuned", 1),
    }


@pytest.mark.parametrize(("info", "context_length"), [({}, 123), ({"max_total_num_tokens": 128, "page_size": 16}, 96)])
async def test_turn_resumes_after_an_abort_one_token_before_the_context_limit(info, context_length):
    def abort_before_last_token(body):
        del body["output_ids"][-1], body["meta_info"]["output_token_logprobs"][-1]
        body["meta_info"]["finish_reason"] = {"type": "abort"}

    async with start_sglang_service(
        make_script(" more" * 200), max_req_len=128, max_req_input_len=122, **info
    ) as harness:
        harness.engine.response_mutators.append(abort_before_last_token)
        trajectory = await harness.run_episode()
    assert_exact_logprobs(trajectory)
    assert len(harness.engine.requests[-1]["input_ids"]) == context_length - 1
    assert len(trajectory.segments[0].token_ids) == context_length


@pytest.mark.parametrize("original_logprobs", [False, True])
async def test_task_gets_the_requested_logprob_mode_or_is_rejected(original_logprobs):
    raw = {"logprobs": "raw"}
    # The sampling parameters, then the logprob mode or error message without and with original logprobs.
    cases = [
        ({}, "processed", "processed"),
        ({"temperature": 0, "top_p": 0.5}, "greedy", "greedy"),
        ({"presence_penalty": 1}, "processed", "processed"),
        ({"temperature": 0.5}, "processed", "without SGLANG_RETURN_ORIGINAL_LOGPROB"),
        ({"temperature": 0.5} | raw, "with SGLANG_RETURN_ORIGINAL_LOGPROB", "raw"),
        ({"top_p": 0.9}, "ignore top_p", "ignore top_p"),
        ({"top_k": 5} | raw, "raw", "raw"),
        ({"frequency_penalty": 1} | raw, "Drop the penalties", "Drop the penalties"),
        ({"repetition_penalty": 3}, "at most 2", "at most 2"),
    ]
    async with start_sglang_service(original_logprobs=original_logprobs) as harness:
        for sampling, *outcomes in cases:
            outcome = outcomes[original_logprobs]
            if outcome not in ("raw", "processed", "greedy"):
                with pytest.raises(ServiceError, match=outcome):
                    await harness.run_group(sampling=sampling)
            else:
                assert (await harness.run_group(sampling=sampling)).logprob_mode == outcome


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"key": "k"}, "ROLLOUT_ENGINE_API_KEY"),
        ({"router_manager": True}, "Give each worker"),
        ({"version": "0.5.9"}, "0.5.15 or later"),
        ({"frontend": "rust"}, "SGLANG_RUST_SERVER"),
        ({"page_size": None}, "does not answer as SGLang does"),
        ({"speculative_algorithm": "DFLASH"}, "without --speculative-algorithm DFLASH"),
        ({"speculative_algorithm": "EAGLE", "speculative_accept_threshold_acc": 0.5}, "accept-threshold-acc"),
        ({"tokenizer_worker_num": 2}, "without --tokenizer-worker-num"),
        ({"preferred_sampling_params": {"top_p": 0.5, "logit_bias": {"5": 1}}}, "without logit_bias in"),
    ],
)
async def test_unsupported_server_is_rejected_at_startup(options, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        async with start_sglang_service(**options):
            pass


async def test_mismatched_tokenizer_is_rejected_at_startup():
    with pytest.raises(SetupError, match="tokenizer of --model is not that of sglang"):
        async with start_sglang_service(settings={"model": load_smollm()}):
            pass


async def test_vllm_server_with_an_sglang_url_is_rejected_at_startup():
    async with ScriptedVllm(load_qwen_template()) as vllm, FakeSglang() as engine:
        engine.url = f"sglang+{vllm.url}"
        with pytest.raises(SetupError, match="does not answer as SGLang does"):
            async with start_service(engine=engine):
                pass
