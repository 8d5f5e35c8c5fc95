"""Random histories of one store, in which a user follows each error's advice. No document is lost or comes twice."""

import collections
import contextlib
import gzip
import itertools
import random
import re
import time

import numpy as np
import pytest
import tokpack
from common import flip, jsonl, start, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OPTIONS = {"keep": ["id"], "unit_bytes": 400}
STEPS = 25


def records(ids):
    return [{"text": f"record {id} " * (id % 3 + 1), "id": id} for id in ids]


def ids_of(store):
    return store.column("id").tolist()


class User:
    """Does random things to a store, and knows which records it must have.

    Attributes:
        owed: The ids that the user has had stored, and has not asked to replace.
        files: The ids in each input file.
        listed: The ids in a list of records, which grows.
        followed: How often each kind of advice was taken.
    """

    def __init__(self, folder, tokenizer, seed, followed):
        self.random, self.folder, self.tokenizer, self.followed = random.Random(seed), folder, tokenizer, followed
        self.root = folder / "store"
        self.new_ids, self.new_names = itertools.count(), (folder / f"file-{number}" for number in itertools.count())
        self.owed, self.files, self.listed, self.view = set(), {}, [], None

    def fresh_ids(self):
        return list(itertools.islice(self.new_ids, self.random.randint(1, 25)))

    def new_file(self, ids):
        is_zipped = self.random.random() < 0.3
        path = next(self.new_names).with_suffix(".jsonl.gz" if is_zipped else ".jsonl")
        return write(path, gzip.compress(jsonl(records(ids))) if is_zipped else records(ids))

    def some_files(self):
        ids = self.fresh_ids()
        self.files[self.new_file(ids)] = ids
        return self.random.sample(sorted(self.files), self.random.randint(1, len(self.files)))

    def stored(self):
        return ids_of(tokpack.open(self.root)) if (self.root / "manifest.json").exists() else []

    def advice(self, error, *known):
        """Picks one of the cures that the message offers. An error with none fails the test."""
        offered = [cure for cure in known if cure.lower() in str(error).lower()]
        assert offered, error
        cure = self.random.choice(offered)
        self.followed[cure] += 1
        if cure == "overwrite=True" and (stored := self.stored()):
            # Only then has the user asked to replace them.
            assert f"replace its {len(stored)} documents" in str(error) and len(tokpack.open(self.root).revisions) == 1
        return cure

    def tokenize(self, inputs, ids, root=None, **options):
        """Makes the call, and then whatever its errors advise, until one succeeds."""
        root = root or self.root
        try:
            store = tokpack.tokenize(inputs, root, tokenizer=self.tokenizer, **OPTIONS | options)
        except tokpack.MismatchError as error:
            cures = "append=True", "overwrite=True", "another folder", "second store", "only the new", "own options"
            cure = self.advice(error, *cures)
            if cure == "append=True":
                self.tokenize(inputs, ids, **options, append=True)
            elif cure == "overwrite=True":
                self.tokenize(inputs, ids, **options | {"append": False, "overwrite": True})
            elif cure == "own options":
                self.tokenize(inputs, ids, **options | {"eos": not options.get("eos", True)})
            elif cure == "only the new":
                self.add_only_the_new(inputs, ids, error, options)
            else:
                self.tokenize(inputs, ids, next(self.new_names), **options)
            return
        assert set(ids) <= set(ids_of(store)) and len(set(ids_of(store))) == len(store)
        if root == self.root:
            self.owed = set(ids) if options.get("overwrite") else self.owed | set(ids)

    def add_only_the_new(self, inputs, ids, error, options):
        if repeated := re.search(r"already has the first (\d+)", str(error)):
            return self.tokenize(inputs[int(repeated[1]) :], ids[int(repeated[1]) :], **options)
        stored = set(self.stored())
        changed = [path for path in inputs if str(path) in str(error)]
        new = [[id for id in self.files[path] if id not in stored] for path in changed]
        remaining = [path for path in inputs if path not in changed] + [self.new_file(own) for own in new]
        return self.tokenize(remaining, ids, **options)

    def with_files(self, **options):
        paths = self.some_files()
        self.tokenize(paths, [id for path in paths for id in self.files[path]], **options)

    def job(self):
        self.with_files(eos=self.random.random() < 0.8)

    def append(self):
        self.with_files(append=True)

    def overwrite(self):
        self.with_files(overwrite=True, eos=self.random.random() < 0.8)

    def append_a_grown_list(self):
        self.listed += self.fresh_ids()
        stored = set(self.stored())
        # An overwrite may have removed its start and left a later part, which only the user can know.
        if not stored & set(self.listed) or self.listed[0] in stored:
            self.tokenize(records(self.listed), self.listed, append=True)

    def move_or_grow_a_file(self):
        path = self.random.choice(self.some_files())
        ids = self.files.pop(path) + (self.fresh_ids() if self.random.random() < 0.5 else [])
        path.unlink()
        self.files[self.new_file(ids)] = ids

    def leave_a_job_unfinished(self):
        options = self.random.choice([{"append": True}, {"overwrite": True}, {"overwrite": True, "eos": False}])
        with contextlib.suppress(tokpack.MismatchError):
            tokpack.tokenize(self.some_files(), self.root, tokenizer=self.tokenizer, task=(0, 2), **OPTIONS | options)

    def kill_a_job(self):
        paths, flag = self.some_files(), self.random.choice(["--append", "--overwrite"])
        jobs = set(self.root.glob("unfinished/*/*"))
        process = start(
            "tokenize", *paths, "-t", self.tokenizer, "-o", self.root, "--keep", "id", "--unit-bytes", 400, flag
        )
        while process.poll() is None and set(self.root.glob("unfinished/*/*")) <= jobs:
            time.sleep(0.001)
        time.sleep(self.random.uniform(0, 0.03))
        process.kill()
        process.communicate()
        ids = [id for path in paths for id in self.files[path]]
        if flag == "--overwrite" and self.stored() == ids:
            self.owed = set(ids)

    def open_a_view(self):
        if self.stored():
            whole = tokpack.open(self.root)
            self.view = whole.filter(np.arange(len(whole)) % 4 != 1), set(ids_of(whole))
            self.view += (set(ids_of(self.view[0])),)

    def save_the_view(self, overwrite=None):
        if self.view is None:
            return
        view, seen, kept = self.view
        overwrite = self.random.random() < 0.7 if overwrite is None else overwrite
        try:
            view.save(self.root, overwrite=overwrite)
        except tokpack.MismatchError as error:
            cure = self.advice(error, "open it again", "overwrite=True", "another folder")
            if cure == "open it again":
                self.open_a_view()
            if cure != "another folder":
                self.save_the_view(overwrite=True)
            return
        # The user has chosen to drop only what the filter saw.
        self.owed -= seen - kept

    def export(self):
        if not self.stored():
            return
        store = tokpack.open(self.root)
        path, overwrite = self.random.choice([store.prefixes[0], self.folder / "pair"]), False
        while True:
            try:
                store.export(path, "megatron", overwrite=overwrite)
                break
            except tokpack.StoreError as error:
                is_to_replace = (
                    self.advice(error, "exists. Pass overwrite", "name a path outside") != "name a path outside"
                )
                path, overwrite = (path, True) if is_to_replace else (next(self.new_names), False)
        assert tokpack.open(path).fingerprint == store.fingerprint

    def damage_and_repair(self):
        if not self.stored():
            return
        store = tokpack.open(self.root)
        recipe = store._native.summary["recipe"]
        file, bit = f"{self.random.choice(store.prefixes)}.bin", self.random.randrange(64)
        flip(file, bit)
        with pytest.raises(tokpack.StoreError) as raised:
            store.verify()
        if self.advice(raised.value, "repair=True", "same save again") == "repair=True":
            try:
                options = {"tokenizer": self.tokenizer, "eos": recipe["eos"], **OPTIONS}
                tokpack.tokenize(self.some_files(), self.root, repair=True, **options)
                return
            except tokpack.MismatchError as error:
                self.advice(error, "copy their files from elsewhere")
        flip(file, bit)

    def check(self):
        stored = self.stored()
        assert len(set(stored)) == len(stored) and self.owed <= set(stored)
        if stored:
            store = tokpack.open(self.root)
            store.verify()
            assert [store.decode(index).split()[1] for index in range(len(store))] == [*map(str, stored)]


ACTIONS = {
    User.job: 3,
    User.append: 6,
    User.overwrite: 2,
    User.append_a_grown_list: 3,
    User.move_or_grow_a_file: 4,
    User.leave_a_job_unfinished: 3,
    User.kill_a_job: 0.5,
    User.open_a_view: 1,
    User.save_the_view: 1,
    User.export: 1,
    User.damage_and_repair: 2,
}


@pytest.mark.parametrize("first_seed", [0, 15])
def test_following_the_advice_loses_no_document_and_repeats_none(tmp_path, byte_tokenizer, first_seed):
    followed = collections.Counter()
    for seed in range(first_seed, first_seed + 15):
        user = User(tmp_path / str(seed), byte_tokenizer, seed, followed)
        for action in user.random.choices(list(ACTIONS), list(ACTIONS.values()), k=STEPS):
            print(seed, action.__name__)
            action(user)
            user.check()
    assert {"append=True", "overwrite=True", "another folder", "only the new", "repair=True"} <= set(followed)
