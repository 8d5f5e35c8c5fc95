"""A released view that points into two stores, of which one has grown since, and released signatures."""

import json

import pytest
import tokpack
from common import documents, tree
from released_sharing import digest, halves
from released_views import FOLDER, SEQ_LEN, joined, loader, view_of

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def test_a_view_has_its_documents_columns_and_accounts():
    saved, view = tokpack.open(FOLDER / "view"), view_of(FOLDER)
    saved.verify()
    assert saved.counts == EXPECTED["counts"] and documents(saved) == documents(view)
    assert all(saved.column(name).tolist() == view.column(name).tolist() for name in ("id", "name"))
    assert all(saved.token_column("half", at).tolist() == halves(ids).tolist() for at, ids in enumerate(saved))
    assert digest(tokpack.PackedDataset(saved, SEQ_LEN, plan=FOLDER / "view.plan")) == EXPECTED["rows"]


@pytest.mark.parametrize("kind", ["blend", "run"])
@pytest.mark.parametrize("name", ["view", "joined"])
def test_a_state_goes_on(name, kind):
    sample = json.loads((FOLDER / f"{name}.json").read_text())[kind]
    resumed = loader(tokpack.open(FOLDER / "view") if name == "view" else joined(FOLDER), kind)
    resumed.load_state_dict(sample["state"])
    assert digest(resumed) == sample["rest"]


def test_signatures_under_one_name_never_change(tmp_path):
    tokpack.open(FOLDER / "web", revision=1).save_signatures(tmp_path)
    assert tree(tmp_path) == tree(FOLDER / "signatures")
