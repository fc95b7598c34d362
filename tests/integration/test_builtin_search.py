"""The `search` environment: document loading, retrieval and grading."""

import json
import sys

import pytest

from rollout_service.envs.builtin.search import open_search
from rollout_service.envs.builtin.search.documents import read_passages
from rollout_service.envs.registry import open_environments
from rollout_service.errors import SetupError
from rollout_service.settings import EnvSettings
from rollout_service.testing import tool_call
from tests.support.harness import make_script, start_service
from tests.support.trajectories import assert_exact_logprobs, get_tool_results

DOCUMENTS = {
    "Danube": "The Danube flows through Vienna.\nIt ends in the Black Sea.",
    "Nile": "The Nile flows through Cairo.",
    "上海": "上海是中国最大的城市，黄浦江穿城而过。",
    "北京": "北京是中国的首都，海上没有它的港口。",
}
PASSAGES = [(title, text.replace("\n", " ")) for title, text in DOCUMENTS.items()]
JSON_LINES = "\n".join(
    json.dumps({"title": title, "text": text}, ensure_ascii=False) for title, text in DOCUMENTS.items()
)


@pytest.fixture
def corpus_directory(tmp_path):
    for title, text in DOCUMENTS.items():
        (tmp_path / f"{title}.txt").write_text(text, encoding="utf-8")
    return tmp_path


async def create_search_environment(documents, **options):
    async with open_search(documents=documents, **options) as cls:
        return cls()


async def test_episode_searches_the_index_built_at_startup(corpus_directory):
    script = make_script(
        tool_call("search", query="Which river passes Cairo?"), "I found it. <answer>The Nile</answer>"
    )
    async with start_service(
        script, env={"qa": {"target": "search", "options": {"documents": str(corpus_directory)}}}
    ) as harness:
        (corpus_directory / "Nile.txt").unlink()
        (corpus_directory / "late.txt").write_text("Cairo, Cairo.")
        args = {"answer": ["Nile river", "Nile"], "documents": str(corpus_directory / "late.txt")}
        trajectory = await harness.run_episode(env="qa", args=args)
        unfinished = await harness.run_episode(env="qa", args=args, budget={"max_turns": 1})
        ungraded = await harness.run_episode(env="qa", args={"answer": []})
    assert_exact_logprobs(trajectory)
    assert get_tool_results(trajectory) == ["[1] Nile\nThe Nile flows through Cairo."]
    assert (trajectory.reward, trajectory.reward_parts) == (2, {"exact_match": 1, "f1": 1})
    assert unfinished.reward == 0
    assert (ungraded.status, ungraded.reward) == ("failed", None)


@pytest.mark.parametrize(
    ("query", "titles"),
    [
        ("FLOWS vienna", ["Danube", "Nile"]),
        ("ｃａｉｒｏ", ["Nile"]),
        ("中国的首都是哪里？", ["北京", "上海"]),
        ("上海", ["上海", "北京"]),
        ("江", ["上海"]),
        ("the 中国 nile sea 首都", ["北京", "Nile"]),
        ("unheard", []),
        ("?!", []),
    ],
)
async def test_search_ranks_matching_passages(corpus_directory, query, titles):
    result = await (await create_search_environment(corpus_directory, passages=2)).search(query)
    assert [line[4:] for line in result.splitlines() if line.startswith("[")] == titles
    assert titles or result == "No passage matches."


async def test_passages_option_may_exceed_the_corpus_size(corpus_directory):
    search = await create_search_environment(corpus_directory, passages=99)
    assert (await search.search("flows")).count("flows") == 2


async def test_query_above_the_length_limit_is_rejected(corpus_directory):
    search = await create_search_environment(corpus_directory)
    with pytest.raises(ValueError, match="longer than 1000"):
        await search.search("a " * 501)


@pytest.mark.parametrize(
    ("answer", "completion", "exact", "f1"),
    [
        ("Black Sea", "the  black sea!", 1, 1),
        ("Black Sea", "<answer>Red</answer> No: <answer>“Black Sea”</answer> Done.", 1, 1),
        (["Vienna", "Black Sea"], "The Red Sea", 0, 0.5),
        ("sea", "sea sea sea", 0, 0.5),
        (1969, "1969.", 1, 1),
        ("北京", "《北京》。", 1, 1),
        ("北京", "北京市", 0, 0.8),
        ("A", "a", 1, 1),
        ("A", "", 0, 0),
    ],
)
async def test_reward_parts_are_exact_match_and_f1(corpus_directory, answer, completion, exact, f1):
    search = await create_search_environment(corpus_directory, exact_match_weight=2)
    await search.reset(answer)
    await search.respond(completion)
    assert await search.get_reward() == {"exact_match": 2 * exact, "f1": pytest.approx(f1)}


@pytest.mark.parametrize("answer", [None, "", "?", [], {"text": "Nile"}])
async def test_gold_answer_without_a_word_is_rejected(corpus_directory, answer):
    with pytest.raises(ValueError, match="answer must be text"):
        await (await create_search_environment(corpus_directory)).reset(answer)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (JSON_LINES, "utf-8"),
        ("\ufeff" + JSON_LINES.replace("\n", "\r\n \r\n") + "\r\n", "utf-8"),
        (JSON_LINES.replace("\n", "\r"), "utf-8"),
        (JSON_LINES.replace('"title"', '"Title"').replace('"text"', '"CONTENTS"'), "utf-8"),
        (JSON_LINES.replace("The Nile", "The\u2028Nile"), "utf-8"),
        (JSON_LINES, "utf-16"),
        (JSON_LINES, "gb18030"),
    ],
    ids=["clean", "windows", "cr", "keys", "separator", "utf-16", "gb18030"],
)
def test_json_lines_variants_give_the_same_passages(tmp_path, text, encoding):
    path = tmp_path / "CORPUS.JSONL"
    path.write_bytes(text.encode(encoding))
    assert read_passages(path, encoding, 800) == PASSAGES


def test_directory_corpus_includes_only_visible_text_files(corpus_directory):
    (corpus_directory / "Danube.txt").unlink()
    (corpus_directory / "Danube.MD").write_bytes(("\ufeff\n" + DOCUMENTS["Danube"]).replace("\n", "\r\n\r\n").encode())
    for name, content in {"._Nile.txt": b"\xff", "map.png": b"\xff", "empty.txt": b""}.items():
        (corpus_directory / name).write_bytes(content)
    (corpus_directory / "more.md").mkdir()
    (corpus_directory / "more.md" / "Po.md").write_text("Turin")
    assert sorted(read_passages(corpus_directory, "utf-8", 800)) == sorted([*PASSAGES, ("more.md/Po", "Turin")])


@pytest.mark.parametrize(
    ("text", "chunks"),
    [
        (
            "It is a short one. And this one has many more words",
            ["It is a short one.", "And this one has", "many more words"],
        ),
        ("一" * 12 + "。" + "二" * 25, ["一" * 12 + "。", "二" * 20, "二" * 5]),
    ],
)
def test_long_documents_are_split_at_sentences_or_words(tmp_path, text, chunks):
    (tmp_path / "long.txt").write_text(text, encoding="utf-8")
    assert read_passages(tmp_path, "utf-8", 20) == [("long", chunk) for chunk in chunks]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b'{"text": "a"}\n\n{"text": }', {}, r"corpus.jsonl, line 3, column 10: Expecting value"),
        (b'[{"text": "a"}]', {}, r"corpus.jsonl, line 1: the record is not a JSON object"),
        (b'{"body": "a"}', {}, r"line 1: the record needs one of the keys text, .* but has \['body'\]"),
        (b'{"text": null}', {}, r"line 1: text must be a string, not null"),
        (b'{"text": "a"}\n{"text": "\xe9"}', {}, r"corpus.jsonl, line 2: the text is not valid utf-8; .* encoding"),
        (b"\n", {}, r"corpus.jsonl has no text"),
        (b"a", {"encoding": "utf-9"}, r"unknown encoding: utf-9"),
        (b"", {"documents": "absent"}, r"absent does not exist"),
        (b"", {"passages": 0}, r"options.passages"),
        (b"", {"top_k": 3}, r"options.top_k: unknown field"),
    ],
)
async def test_invalid_documents_or_options_fail_startup(tmp_path, content, options, message):
    path = tmp_path / "corpus.jsonl"
    path.write_bytes(content)
    with pytest.raises(SetupError, match=message):
        async with open_environments({"search": EnvSettings(options={"documents": str(path)} | options)}):
            pass


async def test_missing_extra_is_named_in_the_error(corpus_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "bm25s", None)
    with pytest.raises(SetupError, match=r"rollout-service\[search\]"):
        await create_search_environment(corpus_directory)
