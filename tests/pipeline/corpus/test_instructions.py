"""Instruction data is read whole, and `corpus.column` joins several columns."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import documents_in, json_lines, table_text

from tokengraft.pipeline.audit.report import read_corpus
from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.corpus.read import read_documents
from tokengraft.pipeline.corpus.readers.records import Tally

RULE, ASK, GIVEN, ANSWER = "Be brief, and be kind.", "Is this sentence true?", "The Dnipro is a river.", "так"


def chat(**turns):
    return [{"role": role, "content": content} for role, content in turns.items()]


EXCHANGE = chat(user=ASK, assistant=ANSWER)
WITH_INPUT = chat(user=f"{ASK}\n\n{GIVEN}", assistant=ANSWER)
WITH_SYSTEM = chat(system=RULE) + EXCHANGE
SHAREGPT = [{"from": "human", "value": ASK}, {"from": "gpt", "value": ANSWER}]
LAYOUTS = {
    "alpaca": ({"output": ANSWER, "input": GIVEN, "instruction": ASK}, WITH_INPUT),
    "alpaca without input": ({"instruction": ASK, "input": "", "output": ANSWER}, EXCHANGE),
    "dolly": ({"instruction": ASK, "context": GIVEN, "response": ANSWER, "category": "qa"}, WITH_INPUT),
    "completion": ({"Prompt": ASK, "Completion": ANSWER}, EXCHANGE),
    "orca": ({"id": "t0.1", "system_prompt": RULE, "question": ASK, "response": ANSWER}, WITH_SYSTEM),
    "a number for an answer": ({"problem": ASK, "answer": 42}, chat(user=ASK, assistant="42")),
    "sharegpt": ({"conversations": SHAREGPT, "system": RULE}, WITH_SYSTEM),
    "a system prompt given twice": ({"system": RULE, "messages": WITH_SYSTEM}, WITH_SYSTEM),
    "turns for a prompt": ({"prompt": WITH_SYSTEM[:2], "completion": WITH_SYSTEM[2:]}, WITH_SYSTEM),
    "speakers in any case": ({"conversations": [{**SHAREGPT[0], "from": "Human"}, SHAREGPT[1]]}, EXCHANGE),
    "lima": ({"conversations": [ASK, ANSWER], "source": "stackexchange"}, EXCHANGE),
    "history": (
        {"instruction": ASK, "output": ANSWER, "history": [["Hello", "Hi"]]},
        chat(user="Hello", assistant="Hi") + EXCHANGE,
    ),
}


def write(folder, suffix, records):
    path = folder / f"data.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif suffix == "csv":
        rows = ([v if isinstance(v, str) else json.dumps(v) for v in record.values()] for record in records)
        path.write_text(table_text([records[0], *rows]))
    else:
        path.write_text(json_lines(records) if suffix == "jsonl" else json.dumps(records, indent=2))
    return path


def read(path, **settings):
    return list(read_documents([path], CorpusSettings(**settings), Tally()))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_field_of_instruction_data_is_read_in_spoken_order(tmp_path, caplog, layout, suffix):
    record, expected = LAYOUTS[layout]
    assert read(write(tmp_path, suffix, [record] * 3)) == [expected] * 3
    assert not caplog.records


def test_fields_that_only_late_records_have_are_read(tmp_path):
    plain = {"instruction": ASK, "output": ANSWER}
    late = [plain | {"input": GIVEN}, plain | {"system": RULE}, {"text": GIVEN}, {"conversations": SHAREGPT}]
    documents = read(write(tmp_path, "jsonl", [plain] * 150 + late))
    assert documents[149:] == [EXCHANGE, WITH_INPUT, WITH_SYSTEM, GIVEN, EXCHANGE]


def test_other_lists_named_like_conversations_are_not_turns(tmp_path, saved):
    assert read(write(tmp_path, "jsonl", [{"text": GIVEN, "messages": ["checked"]}] * 2)) == [GIVEN] * 2
    assert read(saved("a.json", json.dumps({"conversations": [{"messages": EXCHANGE}] * 2}))) == [EXCHANGE] * 2


def test_a_text_column_that_holds_the_fields_is_read_alone(tmp_path, caplog):
    record = {"instruction": ASK, "output": ANSWER, "text": f"### {ASK}\n### {ANSWER}"}
    assert read(write(tmp_path, "parquet", [record])) == [record["text"]]
    assert not caplog.records


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_listed_columns_are_joined_in_their_order_without_the_blank_ones(tmp_path, suffix):
    records = [{"body": GIVEN, "id": "1", "title": ASK}, {"body": RULE, "id": "2", "title": " "}]
    path = write(tmp_path, suffix, records)
    assert documents_in(path, column=["Title", "body"]) == [f"{ASK}\n\n{GIVEN}", RULE]
    assert read_corpus([str(path)], ["body", "title"]) == [f"{GIVEN}\n\n{ASK}", RULE]


def test_listed_columns_may_be_positions_paths_or_turns(tmp_path, saved):
    assert documents_in(saved("a.tsv", f"1\t{ASK}\t{GIVEN}\n2\t{RULE}\t\n"), column=[3, 2])[0] == f"{GIVEN}\n\n{ASK}"
    path = write(tmp_path, "jsonl", [{"page": {"title": ASK}, "body": GIVEN, "system": RULE, "messages": EXCHANGE}])
    assert read(path, column=["page.title", "body"]) == [f"{ASK}\n\n{GIVEN}"]
    assert read(path, column=["system", "messages"]) == [WITH_SYSTEM]
    assert read(path, column="messages") == [EXCHANGE]


def test_listed_columns_leave_a_file_of_plain_texts_readable(tmp_path):
    path = write(tmp_path, "parquet", [{"text": GIVEN, "messages": None}, {"text": "", "messages": EXCHANGE}])
    assert read(path, column=["system", "messages"]) == [GIVEN, EXCHANGE]


def test_a_list_of_one_column_is_the_same_setting_as_that_column():
    assert CorpusSettings(column=["body"]) == CorpusSettings(column="body")


def test_a_keyword_and_a_label_beside_a_passage_are_no_exchange(tmp_path):
    assert read(write(tmp_path, "jsonl", [{"passage": GIVEN, "query": "river", "answer": 1}])) == [GIVEN]


def test_a_field_that_first_comes_late_is_not_dropped_in_silence(tmp_path, caplog):
    records = [{"instruction": ASK, "output": ANSWER}] * 150 + [{"instruction": ASK, "why": GIVEN, "output": ANSWER}]
    read(path := write(tmp_path, "jsonl", records))
    assert "set corpus.column to [instruction, why, output]" in caplog.text
    assert GIVEN in str(read(path, column=["instruction", "why", "output"])[-1])


# In alphabetical order, since older versions of pyarrow write a struct's fields so.
CALL = {"arguments": {"city": "Київ"}, "name": "weather"}
CALLED = '{"arguments": {"city": "Київ"}, "name": "weather"}'


@pytest.mark.parametrize(
    ("container", "turns", "said"),
    [
        *(
            (
                container,
                [
                    {
                        "role": "assistant",
                        "content": None,
                        "tool_calls": [{"type": "function", "function": CALL}],
                    },
                    {"role": "tool", "content": "Sunny", "tool_call_id": "1"},
                ],
                [CALLED, "Sunny"],
            )
            for container in ("jsonl", "parquet")
        ),
        ("jsonl", [{"role": "assistant", "content": "", "function_call": CALL}], [CALLED]),
        ("jsonl", [{"from": "function_call", "value": CALLED}, {"from": "observation", "value": "9"}], [CALLED, "9"]),
        ("jsonl", [{"role": "tool", "content": {"sky": "clear"}}], ['{"sky": "clear"}']),
        ("jsonl", [{"role": "assistant", "content": None, "reasoning_content": "Hm"}], ["Hm"]),
        (
            "jsonl",
            [
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, {"type": "tool_use"} | CALL]},
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "content": "Sunny"}, {"type": "image"}],
                },
            ],
            ["Hm", CALLED, "Sunny"],
        ),
    ],
)
def test_a_conversation_with_tools_is_plain_text(tmp_path, container, turns, said):
    documents = read(write(tmp_path, container, [{"messages": EXCHANGE}, {"messages": [EXCHANGE[0], *turns]}]))
    assert documents == [EXCHANGE, "\n\n".join([EXCHANGE[0]["content"], *said])]


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "Yes", "reasoning_content": "Hm"},
        {"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}]},
    ],
)
def test_a_conversation_with_reasoning_stays_a_conversation(tmp_path, answer):
    path = write(tmp_path, "jsonl", [{"messages": [EXCHANGE[0], {"role": "assistant"} | answer]}])
    assert read(path) == [[EXCHANGE[0], {"role": "assistant", "content": "Yes"}]]
