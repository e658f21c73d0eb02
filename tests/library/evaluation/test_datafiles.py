import csv
import io
import json

import pandas
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.library.evaluation import helpers
from tests.support import corpus
from tracegrade import ConfigError, evaluate, read_dataset, read_traces

ROWS = [
    {"inputs": {"question": "Why, Zoë?"}, "outputs": "007", "expectations": {"expected_response": "NA"}},
    {"inputs": {"question": "Who?"}, "outputs": 'Say "me"\nnow', "expectations": {"expected_response": "1,5"}},
]
CSV = 'question,outputs,expected_response\n"Why, Zoë?",007,NA\nWho?,"Say ""me""\nnow","1,5"\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def separated(delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(csv.reader(io.StringIO(CSV)))
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_dataset(tmp_path / name, **options)

    return write_and_read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", CSV),
        ("excel.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("old-mac.csv", CSV.replace("\n", "\r")),
        ("semicolons.csv", "sep=;\n" + separated(";")),
        ("unicode.txt", separated("\t").encode("utf-16")),
        ("title.csv", "Questions, March\n\nInputs,Outputs,\n" + CSV),
        ("gaps.csv", CSV.replace("NA\n", "NA\n\n  \n,,\n") + ",,\n"),
        ("joined.csv", CSV.replace("NA\n", "NA\nquestion,outputs,expected_response\n")),
        ("headings.csv", CSV.replace("question,outputs,expected_response", "Question , Answer,Ground Truth")),
        ("dotted.csv", CSV.replace("question,", "inputs.question,").replace(",expected", ",expectations.expected")),
        ("decomposed.csv", CSV.replace("ë", "e\u0308").replace("Why, ", "Why,\xa0")),
        ("notes.csv", CSV.replace("response\n", "response,\n").replace("NA\n", "NA,check this\n")),
        ("plain-label.csv", CSV.replace("expected_response", "expectations")),
        ("fenced.csv", f"```csv\n{CSV}```\n"),
        ("pandas.csv", pandas.DataFrame(ROWS).to_csv()),
        ("plain.jsonl", LINES),
        ("powershell.jsonl", LINES.replace("\n", "\r\n").encode("utf-16")),
        ("decomposed.jsonl", LINES.replace("ë", "e\u0308")),
        ("commas.jsonl", "// cases\n" + LINES.replace("}\n", "},\n\n")),
        ("array.jsonl", ARRAY),
        ("lines.json", LINES.encode("utf-8-sig")),
        ("typed.json", ARRAY.replace('"NA"', '"NA", // why not')),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS})),
        ("pandas.json", pandas.DataFrame(ROWS).to_json()),
        ("columns.json", json.dumps(pandas.DataFrame(ROWS).to_dict("list"))),
        ("flat.json", json.dumps(list(csv.DictReader(io.StringIO(CSV))))),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_file_reads_the_same_however_it_was_saved(read, name, content):
    assert read(name, content) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "Where, then?,x,y\n", "row 4 has 4 cells"),
        ("a.csv", CSV + "Where?\n", "row 4 has 1 cells"),
        ("a.csv", CSV + '"Where?,x,y\nWhen?,x,y\n', "row 4 has a stray or unclosed quote"),
        ("a.csv", CSV + ",x,y\n", "row 4: it has no inputs"),
        ("a.csv", 'inputs,outputs\n"{""q"": }",x\n', "row 2: its 'inputs' is not valid JSON"),
        ("a.csv", "question,answer,response\na,b,c\n", "row 2: both 'answer' and 'response'"),
        ("a.csv", "question,Question\na,b\n", "same name"),
        ("a.csv", "name,price\na,1\n", "no column of inputs"),
        ("a.csv", CSV.encode("cp1252"), "line 2.*--encoding cp1252"),
        ("a.csv", "question,outputs\n", "no rows"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.csv", CSV + "Total,,12\n", "row 4 starts with 'Total', and may be a row of totals"),
        ("a.csv", "question,expected\na,1\nb,2\nTotal,3\n", "may be a row of totals"),
        ("a.csv", "question;expected\na;1,50 €\nb;2,25 €\nTotal;3,75 €\n", "may be a row of totals"),
        ("a.csv", "question,topic\nWhy?,a\n,Checked in March\n", "row 3: it has no inputs"),
        ("a.csv", "question,notes\nWhy?,a\ninput,output\nWho?,b\n", "row 3 looks like the header, but row 1"),
        ("a.csv", "Frage,Antwort\nWhy?,a\nprompt,b\nWho?,c\n", "row 3 looks like the header, but row 1"),
        ("a.csv", "question,contexts\nWhy?,\"['one', 'tw\"\n", "row 2: its 'contexts' .* cut short"),
        ("a.csv", "question,contexts\nWhy?,[Document(page_content='one')]\n", "row 2: its 'contexts'"),
        ("a.jsonl", '{"query": "Why?", "documents": [{"id": 3}]}', "a document without text"),
        ("a.jsonl", '{"query": "Why?", "tools_called": [{"output": 3}]}', "a call without a name"),
        ("a.json", '{"question": ["a", "b"], "answer": ["c", "d"]}', "ambiguous.*'question'"),
        ("a.json", '{"question": {"x": "a", "y": "b"}, "answer": {"x": "c", "y": "d"}}', "ambiguous.*'question'"),
        ("a.json", '{"prompt": "Be brief.", "cases": [{"question": "a"}]}', "ambiguous.*'cases'"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "rows under each of 'train', 'test'"),
        ("a.jsonl", LINES + '\n{"inputs": \n' + LINES, r"row 3 \(line 4\)"),
        ("a.jsonl", LINES + '{"outputs": 1}\n', "row 3 .*no inputs"),
        ("a.jsonl", LINES + '"text"\n', "row 3 .*is a str"),
        ("a.json", ARRAY[:-1], "after row 2.*cut short"),
        ("a.json", "", "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_malformed_file_is_refused_with_the_row_and_the_cause(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(name, content)


def test_rows_that_are_named_like_totals_are_rows(read):
    questions = ["median", "mean", "sum", "Average", "total"]
    rows = read("a.csv", "question,expected\n" + "".join(f"{question},2\n" for question in questions))
    assert [row["inputs"]["question"] for row in rows] == questions


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_lone_row_whose_lists_have_one_length_is_one_row(read, name):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}]
    assert read(name, json.dumps({"messages": messages, "expected_facts": ["seven", "on weekdays"]})) == [
        {"inputs": {"messages": messages}, "expectations": {"expected_facts": ["seven", "on weekdays"]}}
    ]


def test_another_encoding_can_be_named(read):
    assert read("a.csv", CSV.encode("cp1252"), encoding="cp1252") == ROWS


def test_other_columns_are_tags_unless_the_application_takes_them(read):
    text = 'Topic,Customer Name,Expected Facts\nx,Ann,"one\ntwo"\n'
    assert read("a.csv", text, predict_fn=lambda customer_name: "") == [
        {"inputs": {"customer_name": "Ann"}, "expectations": {"expected_facts": ["one", "two"]}, "tags": {"topic": "x"}}
    ]


def test_a_dataframe_that_was_read_from_csv_gets_its_dicts_back():
    frame = pandas.read_csv(io.StringIO(pandas.DataFrame(ROWS).to_csv()))
    assert list(evaluate(frame, [helpers.given]).result_df["request"]) == [row["inputs"] for row in ROWS]


def test_commas_in_a_file_of_one_column_are_text(read):
    assert read("a.csv", "question\nWhy, then?\n") == [{"inputs": {"question": "Why, then?"}}]


CELLS = st.text(st.sampled_from("ab1 ,;\t|\"'\n{}é東"), min_size=1).filter(lambda cell: cell == cell.strip())


@settings(derandomize=True, max_examples=100, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_cells_survive_any_separator(read, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("question", "outputs"), *rows])
    assert read("a.csv", text.getvalue()) == [{"inputs": {"question": one}, "outputs": two} for one, two in rows]


def test_trace_files_and_saved_tables_of_traces_are_data(tmp_path):
    folder = corpus.case("mlflow-rag").folder
    [trace] = read_traces(folder)
    (tmp_path / "trace.json").write_text(trace.to_json(), encoding="utf-8")
    table = evaluate(folder, [helpers.given]).result_df
    table.to_csv(tmp_path / "table.csv")
    table.to_json(tmp_path / "table.jsonl", orient="records", lines=True)
    for name in ("trace.json", "table.csv", "table.jsonl"):
        [row] = evaluate(tmp_path / name, [helpers.given]).result_df.to_dict("records")
        assert (row["trace_id"], row["request"], row["response"]) == (trace.trace_id, trace.inputs, trace.outputs)


def test_protobuf_traces_are_read_under_any_name(read):
    [request] = corpus.case("mlflow-rag").requests
    expected = [trace.answer for trace in read_traces(corpus.case("mlflow-rag").folder)]
    assert [trace.answer for trace in read("dump", request.body)] == expected
    assert read("cases", "\n" + CSV) == ROWS


def test_the_command_takes_a_folder_of_traces_and_warns_in_plain_words(cli, tmp_path):
    (tmp_path / "idle.py").write_text("import tracegrade\n@tracegrade.scorer\ndef idle(session): return 1\n")
    done = cli("evaluate", corpus.case("otel-nocontent-chat").folder, "--scorers", "idle.py")
    assert done.exit_code == 3
    assert "Warning: 'idle' scored no session" in done.stderr and "UserWarning" not in done.stderr
