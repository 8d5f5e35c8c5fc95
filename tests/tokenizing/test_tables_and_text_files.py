"""CSV files, workbooks, text files and the other ways in which records are saved."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import os
import random
import shutil

import openpyxl
import pytest
import tokpack
from common import advised, jsonl, refusal, run_cli, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from small_chats import PLAIN, chat, marked
from tokpack._tokenize.job import Job

ROWS = [("Code?", "007"), ('Say "é", twice', "é\né"), ("Missing?", "NA"), ("1,5;2", " 1e3")]
CHATS = [f"<user>{question}<eos><assistant>[{answer}<eos>]" for question, answer in ROWS]
TABLE = [("question", "answer"), *ROWS]


def as_csv(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue().encode()


def texts(store):
    return [store.decode(index).removesuffix("<eos>") for index in range(len(store))]


def lines(store):
    return [store.origin(index)[1] for index in range(len(store))]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


SAVED = {
    "plain.csv": as_csv(TABLE),
    "semicolons.csv": as_csv(TABLE, delimiter=";"),
    "tabs.csv": as_csv(TABLE, delimiter="\t"),
    "tabs.TSV": as_csv(TABLE, delimiter="\t"),
    "pipes.csv": as_csv(TABLE, delimiter="|"),
    "excel.csv": b"\xef\xbb\xbf" + as_csv(TABLE, quoting=csv.QUOTE_ALL, lineterminator="\n").replace(b"\n", b"\r\n"),
    "mac.csv": as_csv(TABLE, lineterminator="\n").replace(b"\n", b"\r"),
    "hint.csv": b"sep=;\r\n" + as_csv(TABLE, delimiter=";"),
    "title.csv": as_csv([("Question", ""), ("Exported", "2026-01-31"), (), *TABLE]),
    "gaps.csv": as_csv([("", ""), *TABLE[:2], (), (" ", ""), *TABLE[2:], ("", "")]),
    "index.csv": as_csv([(number or "", *row, "") for number, row in enumerate(TABLE)]),
    "header.csv": as_csv([(" Question ", "ANSWER "), *ROWS]),
    "wide.csv": as_csv([("\uff31uestion", "answer\u3000"), *ROWS]),
    "spaces.csv": "".join(
        ", ".join('"' + cell.replace('"', '""') + '"' for cell in row) + "\n" for row in TABLE
    ).encode(),
    "joined.csv": as_csv(TABLE[:3]) + b"\xef\xbb\xbf" + as_csv([TABLE[0], *TABLE[3:]]),
    "joined-by-hand.csv": as_csv([*TABLE[:3], ("Question", " Answer"), *TABLE[3:]]),
    "unended.csv": as_csv(TABLE).removesuffix(b"\r\n"),
    "packed.csv.gz": gzip.compress(as_csv(TABLE)),
}


def test_a_record_with_a_usual_name_in_a_cell_is_not_taken_for_the_header(tokenize, tmp_path):
    path = write(
        tmp_path / "posts.csv", as_csv([("kind", "body"), ("link", "One"), ("text", "Two"), ("link", "Three")])
    )
    with pytest.raises(tokpack.InputError, match=r'"kind".*"body"'):
        tokenize(path)
    assert texts(tokenize(path, field="body")) == ["One", "Two", "Three"]


@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_its_cells_however_it_is_saved(tokenize, tmp_path, name):
    assert marked(tokenize(write(tmp_path / name, SAVED[name]), chat_template=PLAIN)) == CHATS


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
@given(
    st.lists(st.tuples(*[st.text('ab,;\t|" \né', max_size=700).map("x{}".format)] * 2), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_python_writes_as_csv_is_read_back(tokenize, tmp_path, rows, delimiter, quoting):
    path = write(tmp_path / "a.csv", as_csv([("id", "text"), *rows], delimiter=delimiter, quoting=quoting))
    store = tokenize(path, keep=["id"], unit_bytes=300)
    assert list(zip(store.column("id").tolist(), texts(store), strict=True)) == rows


def test_a_record_has_the_number_of_its_row_in_a_spreadsheet(tokenize, tmp_path):
    for end in b"\n", b"\r\n":
        path = write(tmp_path / "a.csv", b'Title\n\nid,text\n1,"a\nb"\n\n\n2,c\n'.replace(b"\n", end))
        assert lines(tokenize(path)) == [4, 7]


def test_one_column_keeps_its_commas_and_an_unquoted_cell_its_quotes(tokenize, tmp_path):
    assert texts(tokenize(write(tmp_path / "a.csv", b'text\nYes, please; no\n"a,b"\n'))) == ["Yes, please; no", "a,b"]
    assert texts(tokenize(write(tmp_path / "a.tsv", b'id\ttext\n1\t"Hi" he said\n2\t5" disk'))) == [
        '"Hi" he said',
        '5" disk',
    ]


@pytest.mark.parametrize(
    ("row", "reason", "cause"),
    [
        (b"a,b,c", "bad_row", "has 3 cells, and the header 2"),
        (b"a,", "bad_chat", '"answer" is missing, null or empty'),
        (b"\xe9,b", "invalid_utf8", "encoding="),
    ],
)
def test_a_bad_row_is_an_error_or_a_listed_skip(tokenize, tmp_path, row, reason, cause):
    path = write(tmp_path / "a.csv", b"question,answer\nq,a\n" + row + b"\nq,b\n")
    with pytest.raises(tokpack.InputError, match=f"row 3: .*{cause}"):
        tokenize(path, chat_template=PLAIN)
    with pytest.warns(tokpack.TokenLossWarning):
        assert tokenize(path, chat_template=PLAIN, on_error="skip").skipped() == [(str(path), 3, reason)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'id,text\n1,"open\n2,"b"\n3,c\n', "row 2: .*does not close"), (b"text,Text\na,b\n", "two columns are named")],
)
def test_a_table_that_cannot_be_cut_with_certainty_is_refused_even_when_skipping(tokenize, tmp_path, content, cause):
    with pytest.raises(tokpack.InputError, match=cause):
        tokenize(write(tmp_path / "a.csv", content), on_error="skip")


def test_a_workbook_gives_each_cell_as_it_was_typed(tokenize, tmp_path):
    cells = [
        (7, "General", "7"),
        (7, "000", "007"),
        (0.15, "0%", "15%"),
        (0.1 + 0.2, "General", "0.3"),
        (3.14159, "0.00", "3.14159"),
        (1200, '"$"#,##0.00', "$1,200.00"),
        (0.155, "0%", "15.5%"),
        (2.5, '"$"#,##0', "2.5"),
        (19.999, "[Red]0.00", "19.999"),
        (12345678901234, "General", "12345678901234"),
        (True, "General", "TRUE"),
        (datetime.date(2026, 1, 31), "mm-dd-yy", "2026-01-31"),
        (datetime.date(2026, 1, 31), "d mmmm yyyy", "31 January 2026"),
        (datetime.time(7, 42), "h:mm", "7:42"),
    ]
    rows = [["Typed by hand"], [], [None, "Text"], *([None, value] for value, _, _ in cells)]
    book = workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Data=rows)
    for row, (_, code, _) in enumerate(cells, 4):
        book["Data"].cell(row, 2).number_format = code
    book.save(tmp_path / "a.xlsx")
    store = tokenize(tmp_path / "a.xlsx")
    assert texts(store) == [typed for _, _, typed in cells] and lines(store)[0] == 4


def test_a_sheet_that_may_hold_more_rows_is_not_passed_over(tokenize, tmp_path):
    workbook(tmp_path / "a.xlsx", May=TABLE, June=[("Q", "A"), ("q", "a")])
    with pytest.raises(tokpack.InputError, match=r"May.*June.*sheet="):
        tokenize(tmp_path / "a.xlsx", chat_template=PLAIN)


def test_a_stray_quote_does_not_swallow_the_rows_of_a_tsv(tokenize, tmp_path):
    path = write(tmp_path / "a.tsv", b'question\tanswer\nq1\t"Open\nq2\ta2\nq3\tnail of 5"\nq4\ta4\n')
    with pytest.raises(tokpack.InputError, match=r"row 2.*closes only some rows later"):
        tokenize(path, chat_template=PLAIN)
    code = "def f():\n\treturn 1"
    assert texts(tokenize(write(tmp_path / "b.tsv", as_csv([("id", "text"), (1, code)], delimiter="\t")))) == [code]


@pytest.mark.parametrize(
    "rows, cause",
    [
        ([("When does it open?", "Nine"), ("Where?", "Here")], "put a header above it"),
        ([("chat", "role", "text"), (1, "user", "q"), (1, "assistant", "a")], "messages of each in one record"),
        ([("chat", "role", "content"), (1, "user", "q"), (1, "assistant", "a")], "those of a chat in one record"),
    ],
)
def test_a_table_whose_rows_are_no_records_is_refused_by_its_cause(tokenize, tmp_path, rows, cause):
    with pytest.raises(tokpack.InputError, match=cause):
        tokenize(write(tmp_path / "a.csv", as_csv(rows)))


def test_a_merged_cell_stands_in_each_of_its_rows(tokenize, tmp_path):
    book = workbook(tmp_path / "a.xlsx", Data=[("context", "question", "answer"), ("c", "q", "a"), (None, "r", "b")])
    book["Data"].merge_cells("A2:A3")
    book.save(tmp_path / "a.xlsx")
    assert marked(tokenize(tmp_path / "a.xlsx", chat_template=PLAIN))[1] == "<user>c\n\nr<eos><assistant>[b<eos>]"


def test_several_sheets_of_records_need_a_choice(tokenize, tmp_path):
    workbook(path := tmp_path / "a.xlsx", Train=TABLE, Test=TABLE[:2])
    (sheet,) = advised(str(refusal(lambda: tokenize(path, chat_template=PLAIN))), "sheet")
    assert marked(tokenize(path, chat_template=PLAIN, sheet=sheet)) == CHATS
    assert marked(tokenize(path, chat_template=PLAIN, sheet="test")) == CHATS[:1]
    with pytest.raises(tokpack.InputError, match=r'no sheet "Dev". Its sheets are \["Train", "Test"\]'):
        tokenize(path, sheet="Dev")
    with pytest.raises(tokpack.InputError, match="workbook is cut off or damaged"):
        tokenize(write(path, path.read_bytes()[:-100]))
    with pytest.raises(tokpack.InputError, match=r"Save it as a plain \.xlsx"):
        tokenize(write(tmp_path / "a.xls", b"\xd0\xcf\x11\xe0" + bytes(600)))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "mac_roman"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.txt"])
def test_another_encoding_is_an_error_until_it_is_named(tokenize, tmp_path, name, encoding):
    text = "café " * 3000
    content = {"a.csv": f"id,text\n1,{text}\n", "a.jsonl": f'{{"text": "{text}"}}\n', "a.txt": text}[name]
    path = write(tmp_path / name, content.encode(encoding))
    (named,) = advised(str(refusal(lambda: tokenize(path))), "encoding")
    assert named == encoding or encoding == "mac_roman"
    assert texts(tokenize(path, encoding=encoding, unit_bytes=1000)) == [text]


def test_bytes_that_do_not_fit_the_named_encoding_are_a_bad_record(tokenize, tmp_path):
    with pytest.raises(tokpack.InputError, match=r"line 2: .*the file's own encoding"):
        tokenize(write(tmp_path / "a.txt", "日本\n".encode("cp932") + b"\x81\n"), encoding="cp932", sample_by="line")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_text_file_is_cut_by_sample_by(tokenize, tmp_path, end):
    text = "One\n two\n\n \n\nThree\n"
    path = write(tmp_path / "a.md", ("\ufeff" + text.replace("\n", end)).encode())
    by_line, by_paragraph = (tokenize(path, sample_by=unit, unit_bytes=4) for unit in ("line", "paragraph"))
    assert (texts(by_line), lines(by_line)) == (["One", " two", "Three"], [1, 2, 6])
    assert (texts(by_paragraph), lines(by_paragraph)) == (["One\n two", "Three"], [1, 6])
    assert texts(tokenize(path, sample_by="document")) == [text]
    with pytest.raises(tokpack.MismatchError, match='sample_by was "line"'):
        tokenize(path, by_line.path, sample_by="paragraph", unit_bytes=4)


def test_many_text_files_keep_their_order_and_their_text_on_any_number_of_threads(tokenize, tmp_path):
    draw = random.Random(0)
    pieces = ["word ", "é", "\n", "\r\n", "\r", "\n\n"]
    # The longest are more than is read at once.
    contents = ["x" + "".join(draw.choices(pieces, k=draw.choice([3] * 99 + [200_000]))) for _ in range(700)]
    files = [write(tmp_path / f"pages/{number:03}.txt", text.encode()) for number, text in enumerate(contents)]
    for threads in 1, 4:
        assert texts(tokenize(tmp_path / "pages", threads=threads)) == [file.read_text("utf-8") for file in files]


def small_files(folder, changes):
    """Writes 200 files of 4 bytes, with other contents where `changes` has a file's number."""
    paths = [folder / f"part={number // 50}/{number:03}.txt" for number in range(200)]
    return [str(write(path, changes.get(number, b"%04d" % number))) for number, path in enumerate(paths)]


def test_each_small_text_file_has_its_own_origin_partition_and_skip(tokenize, tmp_path):
    files = small_files(tmp_path / "pages", {0: b"a\xff", 70: b"", 71: b"a\xff", 99: gzip.compress(b"0099")})
    write(tmp_path / "pages/part=2/120.z.jsonl", ["a", "b"])
    with pytest.warns(tokpack.TokenLossWarning):
        store = tokenize(tmp_path / "pages", keep=["part"], on_error="skip")
    kept = [number for number in range(200) if number not in (0, 70, 71)]
    of_files = [index for index, text in enumerate(texts(store)) if text not in "ab"]
    assert [texts(store)[index] for index in of_files] == [f"{number:04}" for number in kept]
    assert [store.origin(index) for index in of_files] == [(files[number], 1) for number in kept]
    assert store.column("part")[of_files].tolist() == [number // 50 for number in kept]
    assert store.skipped() == [(files[0], 1, "invalid_utf8"), (files[71], 1, "invalid_utf8")]


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_bad_small_text_files_the_earlier_is_named(tokenize, tmp_path, order):
    bad_record, bad_file = [70, 72][::order]
    files = small_files(tmp_path / "pages", {bad_record: b"a\xff", bad_file: jsonl(["a", "b"])})
    assert str(refusal(lambda: tokenize(tmp_path / "pages")).path) == files[70]


@pytest.mark.parametrize("count", [1, 63, 64, 65, 70])
def test_max_tokens_ends_among_small_text_files_before_a_bad_one(tokenize, tmp_path, count):
    small_files(tmp_path / "pages", {70: jsonl(["a", "b"])})
    store = tokenize(tmp_path / "pages", max_tokens=5 * count)
    assert texts(store) == [f"{number:04}" for number in range(count)]
    assert tokenize(tmp_path / "pages", store.path, max_tokens=5 * count).fingerprint == store.fingerprint


@pytest.mark.parametrize("name", ["part=1/070.txt", "part=1/070.z.jsonl"])
def test_a_file_that_grows_after_the_job_has_planned_with_it_is_refused(tokenize, tmp_path, monkeypatch, name):
    small_files(tmp_path / "pages", {})
    write(tmp_path / "pages/part=1/070.z.jsonl", ["a"])
    run = Job.run

    def plan_grow_and_run(job, display):
        units = run(job, display, task=(0, 0))["units"]
        with open(tmp_path / "pages" / name, "ab") as file:
            file.write(jsonl(["b"]))
        return run(job, display, units=units)

    monkeypatch.setattr(Job, "run", plan_grow_and_run)
    assert f"{name}: it changed while it was being read" in str(refusal(lambda: tokenize(tmp_path / "pages")))


def test_no_record_is_lost_from_a_txt_file_whose_name_is_not_utf_8(tokenize, tmp_path):
    records = [f"{number:0100}" for number in range(15_000)]
    assert texts(tokenize(write(tmp_path / os.fsdecode(b"\xff.txt"), records))) == records


def test_a_folder_of_any_extensions_is_text_under_sample_by(tokenize, tmp_path):
    for name in "a.md", "b.json", "test_c.py":
        write(tmp_path / "code" / name, name.encode())
    assert texts(tokenize(tmp_path / "code", sample_by="document")) == ["a.md", "b.json", "test_c.py"]
    (tmp_path / "code/b.json").unlink()
    with pytest.raises(tokpack.InputError, match="pass sample_by"):
        tokenize(tmp_path / "code")


def test_a_text_file_that_holds_records_is_refused_by_cause(tokenize, tmp_path):
    with pytest.raises(tokpack.InputError, match="holds JSON"):
        tokenize(write(tmp_path / "a.txt", jsonl(["a", "b"])))
    path = write(tmp_path / "b.txt", as_csv(TABLE, delimiter="\t"))
    message = str(refusal(lambda: tokenize(path)))
    assert marked(tokenize(path, chat_template=PLAIN, delimiter=advised(message, "delimiter")[0])) == CHATS
    assert len(tokenize(path, sample_by=advised(message, "sample_by")[0])) == 1
    prose = "First, the question, then the rest.\nYes, and so, on.\n"
    assert texts(tokenize(write(tmp_path / "c.txt", prose.encode()))) == [prose]


RECORDS = [chat(question, answer) for question, answer in ROWS]
LAYOUTS = {
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS, "tags": ["a"]}).encode(),
    "wrapped-indented.json": json.dumps({"conversations": RECORDS}, indent=1).encode(),
    "two-streams.jsonl.xz": lzma.compress(jsonl(RECORDS[:1])) + lzma.compress(jsonl(RECORDS[1:])),
    "two-streams.jsonl.bz2": bz2.compress(jsonl(RECORDS[:1])) + bz2.compress(jsonl(RECORDS[1:])),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_json_is_read_in_each_layout_and_refused_if_it_is_cut_off(tokenize, tmp_path, name):
    assert marked(tokenize(write(tmp_path / "set" / name, LAYOUTS[name]).parent, chat_template=PLAIN)) == CHATS
    with pytest.raises(tokpack.InputError, match=r"cut off|damaged"):
        tokenize(write(tmp_path / name, LAYOUTS[name][:-3]), chat_template=PLAIN, on_error="skip")


def test_one_object_is_a_record_even_if_it_has_a_list(tokenize, tmp_path):
    assert texts(
        tokenize(write(tmp_path / "a.json", json.dumps({"spans": [{"at": 1}], "text": "a"}, indent=2).encode()))
    ) == ["a"]
    assert (
        marked(tokenize(write(tmp_path / "b.json", json.dumps(RECORDS[0], indent=2).encode()), chat_template=PLAIN))
        == CHATS[:1]
    )


def test_a_second_list_in_the_object_is_refused(tokenize, tmp_path):
    path = write(tmp_path / "a.json", json.dumps({"train": RECORDS, "test": RECORDS}).encode())
    with pytest.raises(tokpack.InputError, match='it has "test", which would not be read'):
        tokenize(path, chat_template=PLAIN)


def test_a_table_is_read_by_a_stream_an_append_and_the_command_line(tokenize, tmp_path, byte_tokenizer):
    path = write(tmp_path / "a.csv", as_csv(TABLE, delimiter=";").decode().encode("cp1252"))
    options = {"chat_template": PLAIN, "encoding": "cp1252"}
    store = tokenize(path, **options)
    stream = tokpack.StreamingDataset(path, tokenizer=byte_tokenizer, seq_len=400, overflow="error", **options)
    assert sum((row["labels"] >= 0).sum() for row in stream) == store.counts["trained_tokens"]
    more = write(tmp_path / "b.csv", as_csv([TABLE[0], ("q", "a")]))
    assert len(tokenize([path, more], store.path, append=True, **options)) == len(ROWS) + 1
    shutil.rmtree(store.path)
    flags = ["--chat-template", PLAIN, "--encoding", "cp1252", "--delimiter", ";"]
    run_cli("tokenize", "-", "-t", byte_tokenizer, "-o", store.path, *flags, input=path.read_bytes())
    assert marked(tokpack.open(store.path)) == CHATS


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"encoding": "klingon"}, "no encoding"),
        ({"encoding": "rot13"}, "not one that tokpack reads"),
        ({"delimiter": "||"}, "one ASCII character"),
        ({"sample_by": "line", "sheet": "a"}, "goes with no"),
    ],
)
def test_a_bad_option_for_files_is_refused(tokenize, tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        tokenize(write(tmp_path / "a.csv", b"text\na"), **options)


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.json", json.dumps([{"text": "a"}, {"text": 5}], indent=2), "a.json, record 2"),
        ("a.csv", "text,id\na,1\nb,2,3\n", "a.csv, row 3"),
        ("a.csv.jsonl", '{"text": "a"}\n\n{"text": 5}\n', "a.csv.jsonl, line 3"),
    ],
)
def test_a_warning_names_a_record_as_the_error_does(tokenize, tmp_path, name, content, place):
    path = write(tmp_path / name, content.encode())
    with pytest.raises(tokpack.InputError, match=place):
        tokenize(path)
    with pytest.warns(tokpack.TokenLossWarning, match=place):
        tokenize(path, on_error="skip")
