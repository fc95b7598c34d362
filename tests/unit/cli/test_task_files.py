"""Reading task files in each format into validated tasks."""

import datetime
import json
import sys

import pytest

from rollout_service.cli.run.task_files import TaskFileOptions, make_tasks, read_rows
from rollout_service.errors import SetupError

VALID_CSV = 'prompt,answer,code\n"Hi, José",84,007\n"Two\nlines",-3,123\n'
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.fixture
def read_tasks(tmp_path):
    """Return a function that writes `content` to a task file and reads its tasks."""

    def read_tasks(name, content, defaults=None, **options):
        path = tmp_path / name
        if isinstance(content, list):
            pyarrow = pytest.importorskip("pyarrow")
            parquet = pytest.importorskip("pyarrow.parquet")
            parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(content)), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        defaults = {"env": "e"} if defaults is None else defaults
        return make_tasks(read_rows(path, TaskFileOptions(**options)), TaskFileOptions(**options), defaults)

    return read_tasks


def to_json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def get_field(name, tasks):
    return [task.body.get(name) for task in tasks]


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        'prompt;answer;code\nHi, José;84;007\n"Two\nlines";-3;123',
        'sep=;\nprompt;answer;code\nHi, José;84;007\n"Two\nlines";-3;123\n',
        'prompt\tanswer\tcode\nHi, José\t84\t007\n"Two\nlines"\t-3\t123\n',
        'answer, "prompt", code\n84, "Hi, José", 007\n-3, "Two\nlines", 123\n',
        'My tasks, second try\n\n Prompt ,ANSWER,Code,\n,,,\n"Hi, José",84,007,\n\n"Two\nlines",-3,123,\n',
        ',prompt,answer,code\n0,"Hi, José",84,007\n,prompt,answer,code\n1,"Two\nlines",-3,123\n',
    ],
)
def test_csv_dialects_produce_the_same_tasks(read_tasks, content):
    tasks = read_tasks("t.csv", content)
    assert get_field("prompt", tasks) == ["Hi, José", "Two\nlines"]
    assert get_field("args", tasks) == [{"answer": 84, "code": "007"}, {"answer": -3, "code": "123"}]


def test_title_line_is_skipped_without_a_prompt_column(read_tasks):
    assert get_field("args", read_tasks("t.csv", "Games\nSecret;Max Value\n3;10\n")) == [{"secret": 3, "max_value": 10}]


@pytest.mark.parametrize(
    ("cell", "value"),
    [("7", 7), ("0.5", 0.5), ("FALSE", False), ('"[1, 2]"', [1, 2])]
    + [(text, text) for text in ("007", "1.50", "1e5", "+1", "NaN", "null", "[0 1)", "9" * 30)],
)
def test_cell_is_converted_only_if_lossless(read_tasks, cell, value):
    (task,) = read_tasks("t.csv", f"prompt,x\n42,{cell}\n")
    assert task.body["prompt"] == "42"
    assert repr(task.body["args"]["x"]) == repr(value)


def test_json_cells_become_messages_and_task_fields(read_tasks):
    cell = json.dumps(MESSAGES).replace('"', '""')
    content = f'prompt,n,budget\n"{cell}",2,"{{""max_turns"": 3}}"\n'
    body = read_tasks("t.csv", content)[0].body
    assert (body["prompt"], body["n"], body["budget"]) == (MESSAGES, 2, {"max_turns": 3})


def test_text_column_is_not_converted(read_tasks):
    body = read_tasks("t.csv", "prompt,answer\nQ,84\n", text_columns={"answer"})[0].body
    assert body["args"] == {"answer": "84"}


def test_encoding_option_decodes_the_file(read_tasks):
    assert get_field("prompt", read_tasks("t.csv", VALID_CSV.encode("utf-16"), encoding="utf-16"))[0] == "Hi, José"


@pytest.mark.parametrize(
    "content",
    [
        '{"prompt": "a\u2028"}\r\n\r\n{"prompt": "b"}',
        '[\n{"prompt": "a\u2028"},\n"b"\n]',
        '\ufeff{"tasks": [{"prompt": "a\u2028"}, {"prompt": "b"}]}',
    ],
)
def test_json_lines_lists_and_request_bodies_are_read(read_tasks, content):
    assert get_field("prompt", read_tasks("t.json", content)) == ["a\u2028", "b"]


def test_data_columns_become_args_or_metadata(read_tasks):
    row = {"id": 7, "question": "Q", "context": "A passage.", "date": "May", "n": 30}
    options = {"prompt_column": "question", "data_columns": {"n"}}
    data = {"context": "A passage.", "date": "May", "n": 30}
    with_env, without_env = (
        read_tasks("t.jsonl", to_json_lines(row), defaults, **options)[0].body for defaults in ({"env": "e"}, {})
    )
    assert with_env == {"id": "7", "prompt": "Q", "env": "e", "args": data, "metadata": {"id": 7}}
    assert without_env == {"id": "7", "prompt": "Q", "metadata": {"id": 7} | data}


def test_row_fields_override_defaults(read_tasks):
    row = {"id": "q", "prompt": "Q", "env": "own", "args": {"a": 1}, "context": "rerender", "metadata": {"m": 1}}
    defaults = {"env": "e", "n": 4, "sampling": {"temperature": 0.5, "top_p": 0.9}}
    (task,) = read_tasks("t.jsonl", to_json_lines(row | {"sampling": {"temperature": 0}}), defaults)
    assert task.body == row | {"n": 4, "sampling": {"temperature": 0, "top_p": 0.9}}


def test_duplicate_rows_become_distinct_tasks(read_tasks):
    tasks = read_tasks("t.jsonl", to_json_lines(*[{"id": "q", "prompt": "Q"}] * 2), {"sampling": {"seed": 5}})
    assert len(set(get_field("id", tasks))) == len({task.key for task in tasks}) == 2
    assert get_field("metadata", tasks) == [{"id": "q"}] * 2
    assert get_field("sampling", tasks) == [{"seed": 5}, {"seed": 6}]


def test_task_key_depends_only_on_its_row_and_the_defaults(read_tasks):
    (first,) = read_tasks("t.csv", "id,prompt,code\nq,A,123\n")
    assert read_tasks("t.csv", "code,prompt,id\n007,B,q\n123,A,q\n")[1].key == first.key
    assert read_tasks("t.csv", "id,prompt,code\nq,A,123\n", {"env": "e", "n": 1})[0].key == first.key
    assert read_tasks("t.csv", "id,prompt,code\nq,A,124\n")[0].key != first.key
    assert read_tasks("t.csv", "id,prompt,code\nq,A,123\n", {"env": "e", "n": 2})[0].key != first.key


def test_verl_ground_truth_becomes_the_answer(read_tasks):
    row = {"prompt": MESSAGES, "data_source": "gsm8k", "reward_model": {"style": "rule", "ground_truth": "072"}}
    extras = [{"index": 0, "day": datetime.date(2020, 1, 2)}, {"index": 1}]
    tasks = read_tasks("t.parquet", [row | {"extra_info": extra} for extra in extras])
    assert get_field("prompt", tasks) == [MESSAGES] * 2
    assert [args["answer"] for args in get_field("args", tasks)] == ["072"] * 2
    assert [metadata["extra_info"] for metadata in get_field("metadata", tasks)] == [
        {"index": 0, "day": "2020-01-02"},
        {"index": 1},
    ]


def test_empty_cell_becomes_none(read_tasks):
    rows = [{"prompt": "A", "n": 2, "x": 1}, {"prompt": "B", "n": None, "x": None}]
    for tasks in read_tasks("t.parquet", rows), read_tasks("t.csv", "prompt,n,x\nA,2,1\nB,,\n"):
        assert get_field("args", tasks) == [{"x": 1}, {"x": None}]


def test_parquet_without_pyarrow_names_the_extra(read_tasks, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(SetupError, match=r"rollout-service\[parquet\]"):
        read_tasks("t.parquet", b"PAR1")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", VALID_CSV.encode("cp1252"), "line 2: not utf-8 .*--encoding"),
        ("t.csv", VALID_CSV + "Hi, you,1,2\n", "line 5: '2' is in column 4.*quotes"),
        ("t.csv", VALID_CSV + "Page 1\n", "line 5: 'Page 1' has 1 of the header's 3 cells"),
        ("t.csv", VALID_CSV + '"open,1,2\nB,1,2\n', "line 5: invalid quoting"),
        ("t.csv", VALID_CSV + ",81,\n", "line 5: no prompt"),
        ("t.csv", "prompt,a,A\nQ,1,2\n", "line 1: two columns are named 'a'"),
        ("t.csv", "prompt;answer\nQ;1,5\n", "line 2: .*'1,5'.*--text-column answer"),
        ("t.csv", "prompt\n\"[{'role': 'user', 'content': 'Q'}]\"\n", "line 2: .*not JSON"),
        ("t.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}\n', "line 3: .*not valid JSON"),
        ("t.jsonl", '{"prompt": "a", "x": NaN}', "line 1: .*NaN"),
        ("t.jsonl", '{"prompt": "a", "x": "\\ud800"}', "line 1: .*surrogate"),
        ("t.jsonl", '{"prompt": "a"}\n3\n', "line 2: 3 is not a row"),
        ("t.jsonl", to_json_lines({"prompt": "a", "samplng": {"seed": 1}}), "line 1: samplng: .*write sampling"),
        ("t.jsonl", to_json_lines({"prompt": "a", "budget": 100}), "line 1: budget: 100 .*--data-column budget"),
        ("t.jsonl", to_json_lines({"prompt": "a", "x": 1, "args": {"x": 2}}), "line 1: 'x' is both"),
        ("t.json", '[{"prompt": "a"}, {"prompt": "b", "n": 0}]', "item 2: n: "),
        ("t.parquet", [{"prompt": "a", "image": b"\0"}], "row 1: image contains bytes"),
        ("t.parquet", VALID_CSV, "not a readable Parquet file"),
        ("t.xlsx", b"PK", "must end in"),
    ],
)
def test_invalid_file_error_has_location_and_cause(read_tasks, name, content, message):
    with pytest.raises(SetupError, match=message):
        read_tasks(name, content)


def test_missing_prompt_error_lists_the_columns(read_tasks):
    with pytest.raises(SetupError, match=r"line 2: .*question, answer.*--prompt-column"):
        read_tasks("t.csv", "question,answer\nQ,1\n", {})
