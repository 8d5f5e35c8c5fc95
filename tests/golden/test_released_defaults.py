"""What commit 07f6e9b wrote under defaults that have since changed. `released_defaults.py` has the jobs."""

import json
import re
import shutil
import warnings
from pathlib import Path

import pytest
import released
import released_defaults as jobs
import tokpack
from common import tree, write
from small_chats import chat, marked

SAMPLES = Path(__file__).parents[1] / "data/format-1/defaults"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
OLDER_CHATS = "rules for chats have changed since"
pytestmark = pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning", f"ignore:the {OLDER_CHATS}")
# What a stream needs before it can be made. It takes the rest from its state.
STREAM_OPTIONS = {
    "text": {},
    "formatted": {"special_tokens": "match"},
    "chats": {"overflow": "drop"},
    "quoted": {"overflow": "drop"},
    "discards": {"overflow": "drop"},
    "labelled": {"overflow": "drop", "fields": {"weight": "label"}},
    "strings": {"overflow": "drop", "as_chat": False},
}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "defaults"))


def rest_after(source, saved):
    source.load_state_dict(saved["state"])
    return released.fingerprint(source)


@pytest.mark.parametrize("name", jobs.JOBS)
def test_a_store_opens_whole_and_is_reused_with_one_notice(name):
    files = {path: content for path, content in tree(name).items() if path != "manifest.json"}
    with pytest.warns(UserWarning, match="keeps the rules and defaults.*into a new folder") as caught:
        store = jobs.tokenize(name)
    assert len(caught) == 1
    assert {"fingerprint": store.fingerprint, "counts": store.counts} == EXPECTED["stores"][name]
    assert store.verify()["documents"] == len(store) and files.items() < tree(name).items()


def test_opening_or_verifying_older_chats_gives_a_notice():
    with pytest.warns(UserWarning, match=OLDER_CHATS):
        store = tokpack.open("quoted")
    with pytest.warns(UserWarning, match=OLDER_CHATS):
        store.select([0]).verify()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tokpack.open("text").verify()


@pytest.mark.parametrize(
    ("name", "as_before"),
    [
        ("labelled", {"fields": {"weight": "label"}}),
        ("strings", {"as_chat": False}),
        ("discards", {"on_discard": "warn"}),
        ("quoted", {"special_tokens": "match"}),
        ("text", {"special_tokens": "match"}),
        ("beside", {"field": "text"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*keeps the rules")
def test_the_upgrade_step_reuses_the_store_and_gives_its_documents_anew(name, as_before):
    reused, new = jobs.tokenize(name, **as_before), jobs.tokenize(name, "new", **as_before)
    assert reused.fingerprint == new.fingerprint == EXPECTED["stores"][name]["fingerprint"]


def test_only_an_older_store_lends_its_value_and_only_for_a_changed_default():
    with pytest.raises(tokpack.MismatchError, match="split_turns was true and is now false"):
        tokpack.tokenize("turns.jsonl", "turns", **jobs.CHAT)
    with pytest.raises(tokpack.MismatchError, match='special_tokens was "match" and is now "text"'):
        jobs.tokenize("text", special_tokens="text")
    jobs.tokenize("text", "new", special_tokens="match")
    with pytest.raises(tokpack.MismatchError, match='special_tokens was "match" and is now "auto"'):
        jobs.tokenize("text", "new")


@pytest.mark.filterwarnings("ignore:.*encoded as plain text")
def test_overwriting_takes_todays_defaults():
    assert jobs.tokenize("quoted", overwrite=True).counts["plain_control_strings"] == 5
    with pytest.raises(tokpack.InputError, match="as_chat=True"):
        jobs.tokenize("strings", overwrite=True)
    assert tokpack.open("strings").fingerprint == EXPECTED["stores"]["strings"]["fingerprint"]


def test_text_is_appended_under_the_stores_own_default():
    write(Path("more.jsonl"), ["a <s> b"])
    with pytest.warns(UserWarning, match="keeps the rules and defaults"):
        grown = tokpack.tokenize("more.jsonl", "text", tokenizer="tokenizer", append=True)
    assert grown.revisions[0].fingerprint == EXPECTED["stores"]["text"]["fingerprint"]
    assert 376 in grown[-1]


def test_chats_go_into_a_second_store_that_joins_the_first():
    write(Path("more.jsonl"), [chat("a", "b")])
    with pytest.raises(tokpack.MismatchError, match=r"second store.*tokpack\.open\(\[first, second\]\)"):
        tokpack.tokenize("more.jsonl", "chats", append=True, **jobs.CHAT)
    tokpack.tokenize("more.jsonl", "second", **jobs.CHAT)
    both = tokpack.open(["chats", "second"])
    assert len(both) == 46 and "[b<|im_end|>]" in marked(both)[-1]


@pytest.mark.parametrize("name", jobs.SPLITS)
def test_a_default_split_comes_back_by_index(name):
    store, saved = tokpack.open(name), EXPECTED["splits"][name]
    by_content, _ = store.split(jobs.FRACTIONS)
    with pytest.raises(tokpack.MismatchError, match='by="index"'):
        jobs.loader(by_content).load_state_dict(saved["state"])
    with pytest.raises(tokpack.MismatchError, match='by="index"'):
        tokpack.PackedDataset(by_content, jobs.SEQ_LEN, plan=f"{name}-split.plan")

    training, _ = parts = store.split(jobs.FRACTIONS, by="index")
    assert [*map(jobs.ids, parts)] == saved["parts"]
    assert len(tokpack.PackedDataset(training, jobs.SEQ_LEN, plan=f"{name}-split.plan"))
    assert rest_after(jobs.loader(training), saved) == saved["rest"]


def test_splits_by_content_that_are_now_refused_or_changed_can_be_had_again():
    first, second, _ = tokpack.open("text").split([0.5, 0.25, 0.25])
    assert [jobs.ids(first), jobs.ids(second)] == EXPECTED["split again"]
    by_record = tokpack.open("pairs").split(jobs.FRACTIONS, by="record")
    assert [*map(jobs.ids, by_record)] == EXPECTED["pairs by content"]


def test_chats_that_were_dropped_resume_under_drop_or_their_plan():
    store, saved = tokpack.open("chats"), EXPECTED["loaders"]["chats"]
    with pytest.raises(tokpack.PlanError, match='overflow="drop"'):
        jobs.loader(store)
    assert rest_after(jobs.loader(store, {"overflow": "drop"}), saved) == saved["rest"]
    assert rest_after(jobs.loader(store, {"plan": "chats.plan"}), saved) == saved["rest"]


def test_chats_that_all_fit_resume_with_no_argument():
    for loader, name in (jobs.loader(tokpack.open("quoted")), "quoted"), (jobs.run(["text", "quoted"]), "run"):
        assert rest_after(loader, EXPECTED["loaders"][name]) == EXPECTED["loaders"][name]["rest"]


@pytest.mark.parametrize(
    ("name", "stores", "options"),
    [("joined", ["text", "quoted"], {}), ("unseparated", ["quoted"], {"separate_documents": False})],
)
def test_a_state_of_other_packing_is_refused_with_the_arguments_that_resume_it(name, stores, options):
    store, saved = tokpack.open(stores), EXPECTED["loaders"][name]
    with pytest.raises(tokpack.MismatchError, match="to resume it, pass") as caught:
        jobs.loader(store, options).load_state_dict(saved["state"])
    advised = dict(re.findall(r'(\w+)="([\w-]+)"', str(caught.value)))
    assert rest_after(jobs.loader(store, options | advised), saved) == saved["rest"]


def test_a_run_of_text_and_long_chats_resumes_with_an_overflow_for_the_chats():
    saved = EXPECTED["loaders"]["run of long chats"]
    with pytest.raises(tokpack.PlanError, match=r'overflow={"chats": "drop"}'):
        jobs.run(["text", "chats"])
    assert rest_after(jobs.run(["text", "chats"], overflow={"chats": "drop"}), saved) == saved["rest"]
    with pytest.raises(tokpack.MismatchError, match=r'pass overflow={"chats": "drop", "text": "split"}'):
        jobs.run(["text", "chats"], overflow="drop").load_state_dict(saved["state"])


def test_a_blend_resumes_and_has_its_last_rows_too():
    saved = EXPECTED["loaders"]["blend"]
    assert rest_after(jobs.blend(drop_last=True), saved) == saved["rest"]
    loader = jobs.blend()
    loader.load_state_dict(saved["state"])
    *whole, short = loader
    assert released.fingerprint(whole) == saved["rest"] and short.global_targets > 0


@pytest.mark.parametrize("name", jobs.STREAMS)
def test_a_stream_resumes_with_one_notice_and_its_next_state_loads_too(name):
    saved, stream = EXPECTED["streams"][name], jobs.stream(name, **STREAM_OPTIONS[name])
    with pytest.warns(UserWarning, match="goes on from the saved row") as caught:
        stream.load_state_dict(saved["state"])
    assert len(caught) == 1 and stream.state_dict()["row"] == saved["state"]["row"]
    again = jobs.stream(name, **STREAM_OPTIONS[name])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        again.load_state_dict(stream.state_dict())
    rest = released.fingerprint(stream)
    assert rest == released.fingerprint(again)
    # Formatted texts no longer get a second EOS.
    assert (rest == saved["rest"]) == (name != "formatted")


@pytest.mark.parametrize(
    ("name", "options", "packing"),
    [
        ("text", {"special_tokens": "match"}, {}),
        ("quoted", {"special_tokens": "match"}, {}),
        ("chats", {}, {"overflow": "drop"}),
    ],
)
def test_a_jsonl_dataset_whose_records_come_out_the_same_resumes_exactly(name, options, packing):
    saved, loader = EXPECTED["by index"][name], jobs.loader(jobs.by_index(name, **options), packing)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert rest_after(loader, saved) == saved["rest"]


@pytest.mark.parametrize("name", ["text", "quoted"])
@pytest.mark.filterwarnings("ignore:.*encoded as plain text")
def test_a_jsonl_dataset_whose_records_differ_goes_on_from_the_saved_row(name):
    loader = jobs.loader(jobs.by_index(name))
    with pytest.warns(UserWarning, match="goes on from the saved row"):
        loader.load_state_dict(EXPECTED["by index"][name]["state"])
    assert next(iter(loader)).step == released.ROWS_BEFORE_THE_STATE
    # Under one set of rules, other tokens can only mean other data or options.
    with pytest.raises(tokpack.MismatchError, match="from another run"):
        jobs.loader(jobs.by_index(name, special_tokens="match")).load_state_dict(loader.state_dict())
