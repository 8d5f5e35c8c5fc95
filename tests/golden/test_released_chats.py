"""What was written under the first rules for chats. `released_chats.py` has the jobs."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import released
import released_chats
import tokpack
from released_chats import OPTIONS

pytestmark = pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning")
CHANGED = "rules.* have changed"
AS_WEIGHT = {"fields": {"weight": "label"}}
each_changed_file = pytest.mark.parametrize("name", ["flagged", "labelled"])


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "data/format-1/chats", tmp_path / "chats")


def saved(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def test_a_store_whose_table_is_now_read_otherwise_opens_and_is_reused_only_by_overwriting(folder):
    with pytest.raises(tokpack.MismatchError, match=r"no longer recognised.*overwrite=True"):
        tokpack.tokenize(released_chats.table(), folder / "from-table", **OPTIONS)
    old = tokpack.open(folder / "from-table")
    assert len(old) == 2 and "6869" in old.decode(0)
    new = tokpack.tokenize(released_chats.table(), folder / "from-table", overwrite=True, **OPTIONS)
    assert len(new) == 1 and "\nhi" in new.decode(0)


def test_a_store_of_text_from_a_table_is_reused(folder):
    tokenizer = OPTIONS["tokenizer"]
    assert len(tokpack.tokenize(released_chats.text_table(), folder / "from-text-table", tokenizer=tokenizer)) == 2


def test_a_half_done_job_is_begun_anew_when_asked(folder):
    with pytest.raises(tokpack.MismatchError, match=r"unfinished job.*chat_rules.*overwrite=True"):
        tokpack.tokenize(folder / "flagged.jsonl", folder / "half-done", unit_bytes=2000, **OPTIONS)
    finished, new = (
        tokpack.tokenize(folder / "flagged.jsonl", folder / name, unit_bytes=2000, overwrite=True, **OPTIONS)
        for name in ("half-done", "new")
    )
    assert (finished.fingerprint, finished.counts["flagged_untrained"]) == (new.fingerprint, 30)


def test_what_the_rules_do_not_change_resumes_exactly(folder):
    documents = released_chats.by_index(folder, "same", folder / "cache")
    assert len(tokpack.PackedDataset(documents, 160, plan=folder / "same.plan"))
    for kind, source in {"stream": released_chats.stream(folder, "same"), "loader": released.loader(documents)}.items():
        with warnings.catch_warnings():
            warnings.simplefilter("error" if kind == "loader" else "ignore")
            source.load_state_dict(saved(folder, "same")[kind]["state"])
        assert released.fingerprint(source) == saved(folder, "same")[kind]["rest"]


@each_changed_file
def test_a_stream_goes_on_from_its_saved_row_with_a_notice(folder, name):
    state = saved(folder, name)["stream"]["state"]
    stream, whole = (released_chats.stream(folder, name, **AS_WEIGHT) for _ in range(2))
    with pytest.warns(UserWarning, match=CHANGED):
        stream.load_state_dict(state)
    assert state["window"] == 0 < state["row"]
    assert released.fingerprint(stream) == released.fingerprint(list(whole)[state["row"] :])


def test_a_jsonl_dataset_with_other_masks_keeps_its_plan_and_goes_on_with_a_notice(folder):
    documents = released_chats.by_index(folder, "flagged", folder / "cache")
    assert len(tokpack.PackedDataset(documents, 160, plan=folder / "flagged.plan"))
    loader = released.loader(documents)
    with pytest.warns(UserWarning, match=CHANGED):
        loader.load_state_dict(saved(folder, "flagged")["loader"]["state"])
    assert next(iter(loader)).step == released.ROWS_BEFORE_THE_STATE


def test_a_jsonl_dataset_resumes_only_with_the_records_that_it_had(folder):
    loader = saved(folder, "labelled")["loader"]
    fewer = released_chats.by_index(folder, "labelled", folder / "cache", **AS_WEIGHT)
    with pytest.raises(tokpack.MismatchError, match="30"):
        tokpack.PackedDataset(fewer, 160, plan=folder / "labelled.plan")
    with pytest.raises(tokpack.MismatchError, match="documents was 30 and is now 20"):
        released.loader(fewer).load_state_dict(loader["state"])
    resumed = released.loader(released_chats.by_index(folder, "labelled", folder / "cache", fields={"label": None}))
    resumed.load_state_dict(loader["state"])
    assert released.fingerprint(resumed) == loader["rest"]
