import pytest
import tokpack
from datatrove.data import Document
from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer
from datatrove.utils.dataset import DatatroveFileDataset
from support import GPT2, documents, mixed_texts


@pytest.mark.parametrize(
    ("name", "eos", "width"), [(GPT2, "<|endoftext|>", 2), ("HuggingFaceTB/SmolLM3-3B", "<|im_end|>", 4)]
)
def test_datatroves_files_open(tokenize, tmp_path, name, eos, width):
    texts = mixed_texts(200)
    ours = tokenize(iter(texts), tokenizer=name)
    definition = str(ours.tokenizer_path / "tokenizer.json")
    step = DocumentTokenizer(
        str(tmp_path / "ds"), definition, eos_token=eos, shuffle_documents=False, save_loss_metadata=True
    )
    step.run(Document(text, str(number)) for number, text in enumerate(texts))
    opened = tokpack.open(tmp_path / "ds")
    assert documents(opened) == documents(ours) and opened.has_loss_masks
    whole = DatatroveFileDataset(str(next((tmp_path / "ds").glob("*.ds"))), ours.counts["tokens"] - 1, width)[0]
    assert whole["input_ids"].tolist() == [token for ids in documents(opened) for token in ids]
