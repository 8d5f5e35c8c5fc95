"""The options that several functions share, each with its type, default and meaning.

This is their one definition. The checks, the command line's flags, `help()` and `docs/options.md` all follow from it.
The groups also type your own settings:

>>> packing: tokpack.options.PackOptions = {"strategy": "next-fit", "seed": None}
>>> tokpack.pack([3, 2, 4], 5, **packing)[0]
[(0, 0, 3), (1, 0, 2)]
"""

import datetime
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypedDict

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from ._pack.plan import PackPlan

StrPath = str | os.PathLike[str]
TokenCount = int | float | str
"""Such as `1e9`, `"256M"`, `"900B"` or `"1.5T"`."""
ByteCount = int | float | str
"""Such as `"256MB"` or `"10GB"`."""

MAX_LENGTH = 2**31 - 1
"""The most tokens in a document or a row, and the highest id."""
MAX_BALANCE = 256
"""The most steps whose rows a loader regroups."""
MAX_SEED = 2**64 - 1

Shape = Literal[
    "text",
    "messages",
    "sharegpt",
    "prompt-completion",
    "question-answer",
    "alpaca",
    "segments",
    "tokens",
    "preference",
    "unpaired",
]
SampleBy = Literal["document", "line", "paragraph"]
OnError = Literal["raise", "skip"]
SpecialTokens = Literal["match", "text"]
TrainOn = Literal["assistant", "last", "all"]
ReasoningContent = Literal["native", "inline", "strip"]
OnDiscard = Literal["auto", "warn", "drop", "error"]
Executor = Literal["threads", "ray"]
Boundaries = Literal["auto", "stored", "scan", "file"]
Strategy = Literal["best-fit", "tight", "next-fit", "concat"]
Overflow = Literal["auto", "split", "truncate", "terminate", "turns", "window", "drop", "error"]
ShortPack = Literal["pad", "padding", "error"]
LongPack = Literal["truncate", "error"]
RowFormat = Literal["hf", "shifted", "megatron", "olmo", "maxtext"]
ReturnTensors = Literal["np", "pt"]
Auto = Literal["auto"]
TreeMask = Literal["dense", "flex"]
ContextLayout = Literal["contiguous", "zigzag", "zigzag-documents"]
LossWeighting = Literal["token", "sample", "sqrt"]
ExportFormat = Literal["megatron", "olmo", "datatrove", "parquet", "bridge", "llamafactory", "axolotl"]


class Option(NamedTuple):
    """An option's default and meaning and, for an integer, its range."""

    default: Any
    meaning: str
    minimum: int = 0
    maximum: int = 2**63 - 1
    unit: Literal["tokens", "bytes"] | None = None
    """What it counts, if it may be written as `900B` or `10GB`."""


class JobOptions(TypedDict, total=False):
    """How `tokenize` runs."""

    threads: Annotated[
        int | None, Option(None, "All cores by default. The output does not depend on it", minimum=1, maximum=1024)
    ]
    overwrite: Annotated[
        bool,
        Option(
            False,
            "Replaces a store once the new one is whole. Units whose input, options and checksums hold are kept",
        ),
    ]
    append: Annotated[bool, Option(False, "Adds the inputs that the store does not have yet, after its documents")]
    repair: Annotated[
        bool, Option(False, "Reads the whole store, and makes only its damaged shards again. It changes no document")
    ]
    max_tokens: Annotated[
        TokenCount | None, Option(None, "Stops with the record that reaches this many tokens", minimum=1, unit="tokens")
    ]
    unit_bytes: Annotated[
        ByteCount,
        Option(
            256_000_000,
            "About how much input goes into one shard. A kill loses only the shards that are not finished",
            minimum=1,
            unit="bytes",
        ),
    ]
    executor: Annotated[
        Executor, Option("threads", "`ray` runs the units on the Ray cluster in use, or on a local one that it starts")
    ]
    progress: Annotated[
        bool | None, Option(None, "Whether to show progress on standard error. By default, only in a terminal")
    ]


class FileOptions(TypedDict, total=False):
    """How files are read, where they do not show it themselves."""

    sample_by: Annotated[
        SampleBy | None, Option(None, "Reads every file as text, whatever its extension, and says what one record is")
    ]
    encoding: Annotated[str | None, Option(None, "Of text, JSON and CSV files that are not UTF-8, such as `cp1252`")]
    delimiter: Annotated[
        str | None,
        Option(None, "Between the cells of a CSV file. By default its header shows it. With it, `.txt` is a table too"),
    ]
    sheet: Annotated[str | None, Option(None, "The name of a workbook's sheet, where several hold records")]


class ReadOptions(TypedDict, total=False):
    """Which part of a record becomes a document, and which records are left out."""

    field: Annotated[
        str | None,
        Option(
            None,
            "Dots reach into objects. By default `text` or a chat's fields, by the first record. "
            "For `preference`, it names the prompt",
        ),
    ]
    fields: Annotated[
        Mapping[str, str | Sequence[str] | None] | None,
        Option(
            None,
            "The record's own name for `text`, `messages`, `prompt`, `completion` or another usual field. "
            "A list joins several with a blank line, and None ignores a field",
        ),
    ]
    shape: Annotated[
        Shape | None, Option(None, "By default, that of each file's first record. `tokens` needs no tokenizer")
    ]
    bos: Annotated[
        bool | str | int | None,
        Option(
            None,
            "True begins each text with the tokenizer's BOS, and false with nothing. By default the tokenizer decides. "
            "May name the token, or in Python give its id",
        ),
    ]
    eos: Annotated[
        bool | str | int,
        Option(
            True,
            "Text gets the tokenizer's own special tokens, then one EOS unless it added that itself. "
            "May name the token, or in Python give its id",
        ),
    ]
    drop_shorter_than: Annotated[
        TokenCount, Option(1, "In tokens. For text, the special tokens around it are not counted", unit="tokens")
    ]
    drop_longer_than: Annotated[TokenCount | None, Option(None, "In tokens, counted in the same way", unit="tokens")]
    on_error: Annotated[
        OnError, Option("raise", "`skip` counts and lists bad records. A cut or corrupt file is still an error")
    ]
    special_tokens: Annotated[
        SpecialTokens | None,
        Option(
            None,
            "`match` makes a token of a control string such as `<s>` inside a text, and `text` encodes it as plain "
            "text. By default a stray BOS, EOS or pad token is plain text, and so is the marker of a turn within a "
            "message. Text in which over 1 in 100 of the first records have a control string needs this option",
        ),
    ]
    strip_newlines: Annotated[bool, Option(False, "Turns each newline of a text into a space")]
    max_record_bytes: Annotated[
        ByteCount, Option(500_000_000, "A larger record is a bad one", minimum=1, maximum=2**62, unit="bytes")
    ]
    max_depth: Annotated[int, Option(1000, "A record that is nested deeper is a bad one", minimum=1)]


class ChatOptions(TypedDict, total=False):
    """How a chat is rendered, and which of its tokens are trained."""

    chat_template: Annotated[
        StrPath | None,
        Option(
            None,
            "In place of the tokenizer's usual template: one of its named ones, a file's path, or a template's text. "
            "A JSON file such as `chat_template.json` gives the template inside it",
        ),
    ]
    template_vars: Annotated[
        Mapping[str, Any] | None, Option(None, "Variables for the template, such as `enable_thinking`")
    ]
    as_chat: Annotated[
        bool | None,
        Option(
            None,
            "For a `prompt` and answers that are strings: true has the template write them, and false joins them. "
            "It is needed if there is a template, unless they have other names, such as `question` and `answer`",
        ),
    ]
    roles: Annotated[
        Mapping[str, str] | None, Option(None, "The role that each of the records' own stands for, such as `user`")
    ]
    system: Annotated[str | None, Option(None, "The system message of each chat that has none")]
    train_on: Annotated[
        TrainOn,
        Option("assistant", "Every reply, the last reply, or every token. A loss flag such as `weight: 0` wins"),
    ]
    reasoning_content: Annotated[
        ReasoningContent,
        Option(
            "native",
            "`native` leaves reasoning to the template, `inline` puts it in `<think>` tags before the reply, "
            "and `strip` removes it",
        ),
    ]
    split_turns: Annotated[
        bool,
        Option(
            False,
            "Makes one document for each reply, with the chat up to it. "
            "It keeps the reasoning that a template drops from earlier turns",
        ),
    ]
    on_discard: Annotated[
        OnDiscard,
        Option(
            "auto",
            "For a chat of which the template leaves something out: train the rest, drop it, or refuse it. "
            "`auto` refuses any loss but the reasoning of earlier turns",
        ),
    ]
    reply_header: Annotated[str | None, Option(None, "The text that a reply follows, where it cannot be found")]
    reply_terminator: Annotated[
        str | None, Option(None, "The text that ends a reply, where it cannot be found. It is trained")
    ]
    date: Annotated[
        str | datetime.date | None,
        Option(
            None,
            "The date that the template sees, as in 2026-01-31. "
            "By default it is the job's start, and stays so across restarts and tasks",
        ),
    ]


class RecordOptions(FileOptions, ReadOptions, ChatOptions, total=False):
    """How a record becomes a document."""


class KeepOptions(TypedDict, total=False):
    """What is stored beside each document."""

    keep: Annotated[
        Sequence[str] | None,
        Option(None, "Fields to store as columns: strings, numbers, booleans or dates. Dots reach into objects"),
    ]


class DocumentOptions(RecordOptions, KeepOptions, total=False):
    """How a record becomes a document with its columns."""


class TokenizeOptions(JobOptions, DocumentOptions, total=False):
    """The options of `tokenize`."""


class TokenFileOptions(TypedDict, total=False):
    """What other tools' token files do not tell."""

    dtype: Annotated["DTypeLike | None", Option(None, "The type of the ids, such as `uint16`")]
    eos_id: Annotated[
        int | None,
        Option(None, "Needed to scan for boundaries, and used for padding and `terminate`", maximum=MAX_LENGTH),
    ]
    bos_id: Annotated[
        int | None,
        Option(None, "With it, a scan ends a document only at an EOS that BOS follows", maximum=MAX_LENGTH),
    ]
    boundaries: Annotated[
        Boundaries,
        Option(
            "auto", "`auto` takes stored ones where there are any, and else scans. `file` makes each file a document"
        ),
    ]


class OpenOptions(TokenFileOptions, total=False):
    """The options of `open`."""

    revision: Annotated[int | None, Option(None, "Opens a store as it was after this many appends", minimum=0)]
    mmap: Annotated[
        bool, Option(True, "False reads with system calls, for file systems on which mapping is slow or unsafe")
    ]
    cache_dir: Annotated[
        StrPath | None,
        Option(
            None,
            "For a bucket, where blocks that will be needed again are kept. Ranks may share it. "
            "By default `$XDG_CACHE_HOME/tokpack/blocks`",
        ),
    ]
    cache_bytes: Annotated[
        ByteCount, Option(10_000_000_000, "The most that `cache_dir` holds", minimum=1, unit="bytes")
    ]


class ArrangementOptions(TypedDict, total=False):
    """How the pieces of documents are laid out in packs."""

    strategy: Annotated[
        Strategy,
        Option(
            "best-fit",
            "Best-fit decreasing; a bounded search that is never worse; greedy and in order; or join and cut",
        ),
    ]
    max_documents: Annotated[int | None, Option(None, "The most pieces in one pack", minimum=1, maximum=MAX_LENGTH)]
    align: Annotated[
        int, Option(1, "Each piece starts at a multiple of this, which must divide a row's length", minimum=1)
    ]
    window: Annotated[
        int | None,
        Option(
            None,
            "Packs this many documents at a time. By default all, or those between two copies in a view",
            minimum=1,
        ),
    ]
    share_prefix: Annotated[
        bool | Literal["record"],
        Option(
            False,
            "A row has an untrained start that its documents have in common only once. "
            "With `record`, in Python, only the sides of a pair or the turns of one chat share theirs",
        ),
    ]
    repeat_bos: Annotated[
        bool | int,
        Option(
            False,
            "Begins each later piece of a split document with BOS, if the document does. "
            "For documents without a tokenizer, give the id in Python",
        ),
    ]


class LayoutOptions(ArrangementOptions, total=False):
    """How documents are cut to fit, and laid out in packs."""

    overflow: Annotated[
        Overflow,
        Option(
            "auto",
            "For a document longer than a row. `terminate` truncates it, and ends it in EOS if that position is "
            "trained. `turns` ends a chat after its last whole reply, and `window` gives it several rows. "
            "`auto` splits one that is trained whole, and refuses one with a prompt",
        ),
    ]


class PackOptions(LayoutOptions, total=False):
    """The options of `pack`."""

    seed: Annotated[
        int | None,
        Option(0, "Shuffles which documents meet, and the order of the packs. None shuffles nothing", maximum=MAX_SEED),
    ]


class FillOptions(TypedDict, total=False):
    """What a row holds where its pieces meet, and after the last."""

    separate_documents: Annotated[
        bool,
        Option(
            True,
            "False gives classic pre-training rows: running positions, no masked joins, and `concat` as the default "
            "strategy where there are no loss masks",
        ),
    ]
    pad_id: Annotated[int | None, Option(None, "By default the tokenizer's pad id, else its EOS, else 0")]


class RowOptions(FillOptions, total=False):
    """How a pack becomes a row."""

    format: Annotated[RowFormat, Option("hf", "Which trainer's keys a row has")]


class DatasetOptions(PackOptions, RowOptions, total=False):
    """The options of `PackedDataset` and `pack_tokens`."""


class SourcesOptions(ArrangementOptions, total=False):
    """How several named stores are packed. These are the options of `hf.evaluate`."""

    overflow: Annotated[
        Overflow | Mapping[str, Overflow], Option("auto", "As for `pack`, or a dict of that for some of the sources")
    ]


class RunOptions(SourcesOptions, RowOptions, total=False):
    """The options of `Run`."""


class StreamOptions(RecordOptions, LayoutOptions, RowOptions, total=False):
    """The options of `StreamingDataset`."""


class WriteOptions(TypedDict, total=False):
    """How an export is written."""

    dtype: Annotated[
        "DTypeLike | None",
        Option(None, "For `megatron`, `olmo` and `datatrove`. By default, what the format's reader expects"),
    ]
    part_bytes: Annotated[
        ByteCount, Option(1 << 30, "For `olmo` and `datatrove`: the size of a token file", minimum=1, unit="bytes")
    ]
    drop_masks: Annotated[
        bool, Option(False, "For `megatron`, which has no loss masks: exports chats all the same, to be trained whole")
    ]
    tokenizer_name: Annotated[str | None, Option(None, "For `datatrove`: the tokenizer that nanotron will load")]
    seq_len: Annotated[
        int | None,
        Option(
            None,
            "The most tokens in a row. It makes `parquet` pack, and `bridge`, `llamafactory` and `axolotl` need it",
            minimum=1,
            maximum=MAX_LENGTH,
        ),
    ]
    neat_packing: Annotated[
        bool,
        Option(False, "For `llamafactory`: packs several documents in a row, for its setting `neat_packing: true`"),
    ]


class ExportOptions(WriteOptions, PackOptions, FillOptions, total=False):
    """The options of `TokenStore.export`."""

    plan: Annotated[
        "PackPlan | StrPath | None", Option(None, "For `parquet`: a plan or its path, in place of packing anew")
    ]
