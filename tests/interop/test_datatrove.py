import pytest
import tokpack
from common import GPT2, as_records, documents, mixed_texts
from datatrove.data import Document
from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer
from datatrove.utils.dataset import DatatroveFileDataset
from transformers import AutoTokenizer


@pytest.mark.parametrize(
    ("name", "eos", "width"), [(GPT2, "<|endoftext|>", 2), ("HuggingFaceTB/SmolLM3-3B", "<|im_end|>", 4)]
)
def test_datatroves_files_open(tokenize, tmp_path, name, eos, width):
    # datatrove would give a text that ends in EOS a second one.
    texts = [text + "." for text in mixed_texts(200)]
    ours = tokenize(as_records(texts), tokenizer=name, special_tokens="match")
    definition = str(ours.tokenizer_path / "tokenizer.json")
    step = DocumentTokenizer(
        str(tmp_path / "ds"), definition, eos_token=eos, shuffle_documents=False, save_loss_metadata=True
    )
    step.run(Document(text, str(number)) for number, text in enumerate(texts))
    opened = tokpack.open(tmp_path / "ds")
    assert documents(opened) == documents(ours) and opened.has_loss_masks
    whole = DatatroveFileDataset(str(next((tmp_path / "ds").glob("*.ds"))), ours.counts["tokens"] - 1, width)[0]
    assert whole["input_ids"].tolist() == [token for ids in documents(opened) for token in ids]


def test_datatrove_reads_an_export_whole(tokenize, tmp_path):
    store = tokenize(as_records(mixed_texts(200)), tokenizer=GPT2, special_tokens="text")
    store.export(tmp_path / "ds", "datatrove", part_bytes=20_000)
    tokens, starts = [], 0
    for path in sorted((tmp_path / "ds").glob("*.ds")):
        tokenizer, count, _ = path.with_suffix(".ds.metadata").read_text().split("\n")
        item = DatatroveFileDataset(str(path), int(count) - 1, int(tokenizer.split("|")[1]), return_positions=True)[0]
        tokens, starts = tokens + item["input_ids"].tolist(), starts + int((item["positions"] == 0).sum())
    assert (tokens, starts) == ([token for ids in documents(store) for token in ids], 200)
    assert AutoTokenizer.from_pretrained(tokenizer.split("|")[0]).decode(store[0]) == store.decode(0)
