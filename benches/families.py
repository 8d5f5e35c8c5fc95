"""What the families of tokenizer must do besides being fast: other patterns, huge records, chats and other files."""

import argparse
import base64
import functools
import json
import random
import shutil
import tempfile
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path

import numpy as np
import sentencepiece
import tokpack
from llama_models.llama4.tokenizer import Tokenizer as Llama4
from measure import TOKPACK, Run, check, in_turn, median_run, print_table, run_process, seconds_of
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tokenizers import Tokenizer

RECORD_BYTES = 20_000_000
CHAT_CHARACTERS = 50_000_000
INVENTED = {
    "One pattern": [r"[\t ]?\p{Lu}?[\p{Ll}\p{M}]+|[\t ]?\p{L}+|\p{N}{1,2}| ?[\p{P}\p{S}]{1,4}|\n+|\s+(?!\S)|\s"],
    "Three in sequence": [r"\p{N}{1,4}", r"[\r\n]+", r" ?[\p{L}\p{M}]++| ?[^\s\p{L}\p{M}]+|\s+(?!\S)"],
    "Digits grouped from the right, which backtracks": [
        r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))| ?[\p{L}\p{M}]+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    ],
}
# The libraries whose ids are compared make tokens of the control strings in a text.
MATCH = "--special-tokens=match"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"


def texts_of(path: Path) -> list[str]:
    with path.open() as lines:
        return [json.loads(line)["text"] for line in lines]


def write_jsonl(path: Path, records: Iterator[dict] | list[dict]) -> Path:
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


def job(source: Path, tokenizer: Path, out: Path, *flags: str) -> Run:
    shutil.rmtree(out, ignore_errors=True)
    return run_process([*TOKPACK, "tokenize", source, "--tokenizer", tokenizer, "--output", out, *flags])


def median_runs(jobs: dict[str, Callable[[], Run]]) -> dict[str, Run]:
    return {name: median_run(runs) for name, runs in in_turn(jobs, 3).items()}


def check_ids(store: tokpack.TokenStore, texts: list[str], what: str) -> None:
    library = Tokenizer.from_file(str(store.tokenizer_path / "tokenizer.json")).compile()
    for ids, encoding in zip(store, library.encode_batch(texts), strict=True):
        check(np.array_equal(ids[:-1], np.from_dlpack(encoding.ids_dlpack)), what)


def patterns(arguments: argparse.Namespace, scratch: Path) -> None:
    """The first tokenizer, with its own pattern and with ones that no model has."""
    own = arguments.tokenizer[0]
    folders = {own.name: own}
    for number, (name, steps) in enumerate(INVENTED.items()):
        file = json.loads((own / "tokenizer.json").read_bytes())
        split = {"type": "Split", "behavior": "Isolated", "invert": False}
        file["pre_tokenizer"]["pretokenizers"][:-1] = [split | {"pattern": {"Regex": step}} for step in steps]
        folders[name] = shutil.copytree(own, scratch / f"invented-{number}")
        (folders[name] / "tokenizer.json").write_text(json.dumps(file, ensure_ascii=False))

    def row(path: Path) -> list[str]:
        outputs = {name: scratch / f"out-{folder.name}" for name, folder in folders.items()}
        runs = median_runs({name: functools.partial(job, path, folders[name], outputs[name]) for name in folders})
        for name in INVENTED:
            check_ids(tokpack.open(outputs[name]), texts_of(path), f"{name} on {path}")
        base = runs[own.name].seconds
        return [path.name, *(f"{run.seconds:.2f} s, {run.seconds / base:.1f}x" for run in runs.values())]

    print_table(["Input", *folders], map(row, arguments.files))


def records(arguments: argparse.Namespace, scratch: Path) -> None:
    """One huge record of each kind: its time, that over the time of a quarter of it, and the memory over its size."""
    everything = "".join(text for path in arguments.files for text in texts_of(path))
    han = [character for character in everything if "\u4e00" <= character <= "\u9fff"]
    random.seed(0)
    kinds = {
        "Prose": everything.encode()[:RECORD_BYTES].decode(errors="ignore"),
        "Spaces": " " * RECORD_BYTES,
        "Base64": base64.b64encode(random.randbytes(RECORD_BYTES * 3 // 4)).decode(),
        # Stretches of real text, so that neighbours merge as they really do.
        "Unspaced Chinese": "".join(
            "".join(han[start : start + 20]) for start in random.choices(range(len(han) - 20), k=RECORD_BYTES // 60)
        ),
    }

    def cell(tokenizer: Path, text: str) -> str:
        quarter, whole = (
            job(write_jsonl(scratch / "in.jsonl", [{"text": part}]), tokenizer, scratch / "out", MATCH)
            for part in (text[: len(text) // 4], text)
        )
        store = tokpack.open(scratch / "out")
        if text.strip():
            check_ids(store, [text], f"{tokenizer} on {text[:20]!r}")
        else:
            # The library's regex engine gives up on so many spaces.
            check(store.decode(0).count(" ") >= len(text), f"{tokenizer} on spaces")
        growth, memory = whole.seconds / quarter.seconds, whole.megabytes * 1e6 / RECORD_BYTES
        return f"{whole.seconds:.1f} s ({growth:.1f}x), {memory:.0f}x"

    rows = ([each.name, *(cell(each, text) for text in kinds.values())] for each in arguments.tokenizer)
    print_table(["Tokenizer", *kinds], rows)


def chats(arguments: argparse.Namespace, scratch: Path) -> None:
    """Chats of three exchanges, with their masks, beside the same characters as plain documents."""

    def rows(path: Path) -> Iterator[list[str]]:
        text = "".join(texts_of(path))[:CHAT_CHARACTERS]
        documents = [text[at : at + 4500] for at in range(0, len(text) - 4500, 4500)]
        turns = [("user", 0, 300), ("assistant", 300, 1500)]
        messages = (
            [
                {"role": role, "content": each[at + start : at + end]}
                for at in (0, 1500, 3000)
                for role, start, end in turns
            ]
            for each in documents
        )
        plain = write_jsonl(scratch / "plain.jsonl", ({"text": each} for each in documents))
        chat = write_jsonl(scratch / "chat.jsonl", ({"messages": each} for each in messages))
        for tokenizer in arguments.tokenizer:
            runs = median_runs(
                {
                    "text": functools.partial(job, plain, tokenizer, scratch / "out"),
                    "chat": functools.partial(job, chat, tokenizer, scratch / "out", "--chat-template", CHATML),
                }
            )
            check(len(tokpack.open(scratch / "out")) == len(documents), f"the chats of {tokenizer}")
            seconds = [run.seconds for run in runs.values()]
            yield [path.name, tokenizer.name, *(f"{each:.2f} s" for each in seconds), f"{seconds[1] / seconds[0]:.2f}x"]

    print_table(
        ["Input", "Tokenizer", "As text", "As chats", "Ratio"], (row for path in arguments.files for row in rows(path))
    )


def files(arguments: argparse.Namespace, scratch: Path) -> None:
    """The three other kinds of file, from their makers' packages, beside their own libraries on texts in memory."""
    data = resources.files("mistral_common") / "data"
    model, tekken_file = data / "tokenizer.model.v1", data / "tekken_240911.json"
    pieces, tekken = sentencepiece.SentencePieceProcessor(str(model)), Tekkenizer.from_file(tekken_file)
    encoding = Llama4.get_instance().model
    kinds = {
        "`tokenizer.model`, sentencepiece": (model, pieces.encode),
        "`tekken.json`, mistral-common": (tekken_file, lambda texts: [tekken.encode(t, False, False) for t in texts]),
        "`tiktoken.Encoding`": (encoding, functools.partial(encoding.encode_batch, allowed_special="all")),
    }

    def row(path: Path, name: str) -> list[str]:
        (tokenizer, encode), texts, expected = kinds[name], texts_of(path), []
        shutil.rmtree(scratch / "out", ignore_errors=True)
        ours = seconds_of(lambda: tokpack.tokenize(path, scratch / "out", tokenizer=tokenizer, eos=False))
        theirs = seconds_of(lambda: expected.extend(encode(texts)))
        store = tokpack.open(scratch / "out")
        check([ids.tolist() for ids in store] == [ids for ids in expected if ids], f"{name} on {path}")
        return [path.name, name, f"{store.counts['tokens']:,}", f"{ours:.2f} s", f"{theirs:.1f} s"]

    rows = (row(path, name) for path in arguments.files for name in kinds)
    print_table(["Input", "File and library", "Equal ids", "tokpack", "The library"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (patterns, records, chats, files)}
    epilog = "\n".join(f"{name}: {part.__doc__}" for name, part in parts.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("files", nargs="+", type=Path, help="JSONL; for `records`, prose first and then some Chinese")
    parser.add_argument("--tokenizer", action="append", type=Path, default=[], help="a folder that adds no BOS")
    parsed = parser.parse_args()
    if not parsed.tokenizer and parsed.part != "files":
        parser.error(f"{parsed.part} needs --tokenizer")
    with tempfile.TemporaryDirectory() as folder:
        parts[parsed.part](parsed, Path(folder))
