from support import GPT2, as_records, documents, mixed_texts
from transformers import AutoTokenizer


def test_a_loaded_tokenizer_brings_its_added_tokens_and_eos(tokenize):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_special_tokens({"eos_token": "<stop>", "pad_token": "<pad>"})
    tokenizer("leaves its settings behind", truncation=True, max_length=2, padding="max_length")
    texts = [*mixed_texts(200), "a <stop> b"]
    store = tokenize(as_records(texts), tokenizer=tokenizer)
    assert documents(store) == [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts)["input_ids"]]
    assert store.pad_id == tokenizer.pad_token_id
