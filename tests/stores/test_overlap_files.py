"""Every line, field and message of an evaluation's files counts as a text to look for."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokpack
from common import run_cli, write
from small_chats import chat

QUESTIONS = ["What is the capital of France?", "How many legs does a spider have?"]
SYSTEM = {
    "role": "system",
    "content": "You are a helpful assistant who answers every question in as few words as it can.",
}
PAGES = [f"Quiz. {QUESTIONS[0]} Paris.", f"Quiz. {QUESTIONS[1]} Eight.", "Nothing of the kind is on this page."]


@pytest.fixture
def pages(tokenize):
    return tokenize([{"text": page} for page in PAGES])


def dropped(store, tmp_path, *arguments):
    done = run_cli("filter", store.path, "--output", tmp_path / "clean", "--json", "--overlaps", *arguments)
    return json.loads(done.stdout)["counts"]["dropped"]


def test_each_line_of_a_text_file_counts(pages, tmp_path):
    file = write(tmp_path / "questions.txt", "\r\n\r\n".join(QUESTIONS).encode("utf-8-sig"))
    assert dropped(pages, tmp_path, file) == {"overlap": 2}
    for given in file, [file], [str(file)], str(file):
        assert pages.overlaps(given).tolist() == [True, True, False]


def test_a_run_of_words_may_cross_the_lines_of_a_text_file(tokenize, tmp_path):
    words = [f"word{number}" for number in range(24)]
    file = write(tmp_path / "wrapped.txt", f"{' '.join(words[:12])}\n{' '.join(words[12:])}".encode())
    assert tokenize([{"text": " ".join(words[5:18])}]).overlaps(file).tolist() == [True]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_each_field_counts(pages, tmp_path, form):
    record = {"a": QUESTIONS[0], "b": {"c": [QUESTIONS[1]]}, "other": PAGES[2]}
    file = write(tmp_path / f"eval.{form}", [record])
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist([record]), file)
    assert dropped(pages, tmp_path, file, "--field", "a", "--field", "b.c") == {"overlap": 2}
    with pytest.raises(ValueError, match='no record of the texts has the field "d"'):
        pages.overlaps(file, field=["a", "d"])
    assert pages.overlaps(file).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_short_values_pictures_and_a_system_prompt_beside_a_question_are_passed_over(pages, tmp_path, form):
    record = {"Problem": QUESTIONS[0], "answer": "1", "level": 3, "system": PAGES[2]}
    file = write(tmp_path / f"eval.{form}", [record])
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist([record | {"image": {"bytes": b"\x89PNG\xff"}}]), file)
    assert pages.overlaps(file).tolist() == [True, False, False]


def test_a_name_in_the_current_folder_is_a_path_unless_it_is_among_texts(pages, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "bench/test.jsonl", [{"question": QUESTIONS[0]}])
    for given in "bench", "./bench", ["bench/"]:
        assert pages.overlaps(given).tolist() == [True, False, False]
    with pytest.warns(UserWarning, match="1 of 2 texts"):
        assert pages.overlaps(["bench", QUESTIONS[1]]).tolist() == [False, True, False]
    with pytest.raises(tokpack.InputError, match="no such file"):
        pages.overlaps([str(tmp_path / "bench/typo")])
    with pytest.raises(tokpack.InputError, match="no field") as caught:
        pages.overlaps("bench", field="prompt")
    assert "on_error" not in str(caught.value)


def test_each_message_counts_and_neither_the_template_nor_a_shared_system_prompt_does(run, tmp_path):
    def with_system(*texts):
        return {"messages": [SYSTEM, *chat(*texts)["messages"]]}

    store = run(*(with_system(page, "Noted.") for page in PAGES))
    file = write(tmp_path / "eval.jsonl", [with_system("Tell me what you would ask a child.", QUESTIONS[1])])
    assert dropped(store, tmp_path, file) == {"overlap": 1}
    with pytest.raises(ValueError, match=r"store of chats.*data files"):
        store.overlaps(store.select([0]))


def test_an_evaluations_folder_may_have_several_splits(pages, tmp_path):
    for name, question in zip(["dev", "train"], QUESTIONS, strict=True):
        write(tmp_path / f"evals/{name}.jsonl", [{"question": question}])
    assert pages.overlaps([tmp_path / "evals"]).tolist() == [True, True, False]


def test_texts_that_can_find_nothing_are_an_error(pages, tmp_path):
    short = write(tmp_path / "short.txt", b"capital of France\nspider legs\nthe kind")
    for texts in ["capital of France"], short:
        with pytest.raises(ValueError, match=r"fewer than 5 words.*lower `words`"):
            pages.overlaps(texts)
    assert pages.overlaps(["capital of France"], words=3).tolist() == [True, False, False]
    with pytest.raises(tokpack.InputError, match="no such file"):
        pages.overlaps(["evals/with/a/long/path/that/is/missing.jsonl"])
    run_cli("filter", pages.path, "--output", tmp_path / "clean", "--overlaps", short, status=2)


def test_named_evaluations_give_the_masks_that_each_gives_alone(tokenize, tmp_path):
    sentences = [" ".join(f"w{number}x{word}" for word in range(5 + number % 14)) for number in range(80)]
    store = tokenize({"text": f"{sentences[number]}. {sentences[3 * number % 80]}"} for number in range(80))
    named = {f"task {number}": sentences[number : number + 3] for number in range(70)}
    named["file"] = write(tmp_path / "quiz.jsonl", [{"question": sentences[75], "answer": sentences[76]}])
    named["store"] = store[77:78]
    masks = store.overlaps(named)
    assert list(masks) == list(named) and all(mask.any() for mask in masks.values())
    assert all(masks[name].tolist() == store.overlaps(texts).tolist() for name, texts in named.items())
    narrowed = store.overlaps(named, field={"file": "question"})["file"]
    assert narrowed.tolist() == store.overlaps(sentences[75:76]).tolist() != masks["file"].tolist()

    with pytest.raises(ValueError, match="'empty' has no texts"):
        store.overlaps({"full": sentences, "empty": []})
    with pytest.raises(ValueError, match="field names the evaluation 'flie'"):
        store.overlaps(named, field={"flie": "question"})
    with pytest.raises(TypeError, match="in 'rows', text 0 is a dict"):
        store.overlaps({"rows": [{"question": sentences[0]}]})


def test_no_question_of_a_table_is_lost_to_its_header_or_an_empty_cell(tokenize, tmp_path):
    questions = ["What is the capital of France?", "Who wrote War and Peace?", "How many legs has a spider?"]
    store = tokenize({"text": f"Page. {question}"} for question in questions)
    frame = pd.DataFrame({"sentence": questions})
    frame.to_csv(tmp_path / "indexed.csv")
    frame.to_csv(tmp_path / "bare.csv", header=False, index=False)
    nulls = write(tmp_path / "nulls.jsonl", [{"question": each, "id": 1} for each in [None, *questions]])
    masks = store.overlaps({"a": tmp_path / "indexed.csv", "b": tmp_path / "bare.csv", "c": str(store.path)})
    assert all(mask.all() for mask in masks.values()) and store.overlaps(nulls, field="question").all()
    with pytest.raises(TypeError, match="Pass one of its columns"):
        store.overlaps(frame)
    assert store.overlaps(frame["sentence"]).all()
