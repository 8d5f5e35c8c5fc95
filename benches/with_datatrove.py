"""datatrove's deduplication and n-gram decontamination, on two processes. Neither writes the documents out."""

import json
from pathlib import Path

import numpy as np
from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
from datatrove.pipeline.dedup import ExactDedupConfig, ExactDedupFilter, ExactDedupSignature, ExactFindDedups
from datatrove.pipeline.dedup.minhash import (
    MinhashConfig,
    MinhashDedupBuckets,
    MinhashDedupCluster,
    MinhashDedupSignature,
)
from datatrove.pipeline.readers import JsonlReader
from datatrove.utils.logging import logger
from datatrove.utils.text import ngrams, simplify_text

TASKS = 2
NGRAMS = NGramsDecontConfig(n_grams=13)


def write_halves(records: list[dict], folder: Path) -> Path:
    """Writes a file for each of datatrove's tasks."""
    folder.mkdir()
    for task, indices in enumerate(np.array_split(np.arange(len(records)), TASKS)):
        with (folder / f"{task}.jsonl").open("w") as file:
            file.writelines(json.dumps({"text": records[at]["text"]}, ensure_ascii=False) + "\n" for at in indices)
    return folder


def run(steps: list, logs: Path, tasks: int = TASKS) -> int | None:
    """Runs a pipeline, and returns how many documents its last step let through."""
    logger.disable("datatrove")
    stats = LocalPipelineExecutor(steps, tasks=tasks, workers=TASKS, logging_dir=str(logs), start_method="fork").run()
    return stats.stats[-1]["forwarded"].total


def text_of(document: Document) -> str:
    return document.text


def count_unique(folder: Path, scratch: Path) -> int | None:
    config = ExactDedupConfig(content_getter=text_of)
    signatures, found = str(scratch / "signatures"), str(scratch / "found")
    run([JsonlReader(str(folder)), ExactDedupSignature(signatures, config, finder_workers=TASKS)], scratch / "1")
    run([ExactFindDedups(signatures, found, config)], scratch / "2")
    return run([JsonlReader(str(folder)), ExactDedupFilter(found, config)], scratch / "3")


def count_near_duplicates(folder: Path, scratch: Path) -> int:
    """Runs FineWeb's MinHash up to the list of the documents to remove, and returns how many those are."""
    config = MinhashConfig()
    signatures, buckets, removed = (str(scratch / name) for name in ("signatures", "buckets", "removed"))
    run([JsonlReader(str(folder)), MinhashDedupSignature(signatures, config)], scratch / "1")
    run([MinhashDedupBuckets(signatures, buckets, config=config)], scratch / "2", tasks=config.num_buckets)
    run([MinhashDedupCluster(buckets, removed, config)], scratch / "3", tasks=1)
    return sum(file.stat().st_size for file in Path(removed).glob("*.remove")) // 4


def index_of(questions: list[str], folder: Path) -> Path:
    """Writes the index by the filter's own rules, since datatrove's indexer needs lighteval."""
    folder.mkdir()
    search = NGramsDecontFilter(str(folder), NGRAMS)
    words = (search.tokenizer.word_tokenize(simplify_text(question, NGRAMS.norm_config)) for question in questions)
    hashes = {search.hash_func(" ".join(run)) for own in words for run in ngrams(own, NGRAMS.n_grams)}
    np.array(list(hashes), NGRAMS.hash_config.np_descr).tofile(folder / "questions.index.hashes")
    return folder


def count_clean(folder: Path, index: Path, scratch: Path) -> int | None:
    return run([JsonlReader(str(folder)), NGramsDecontFilter(str(index), NGRAMS)], scratch)
