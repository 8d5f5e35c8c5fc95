"""A Llama small enough to train on a laptop's CPU, for the other examples."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def tiny_llama(vocab_size):
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **SIZES))


def tiny_reward_model(vocab_size):
    torch.manual_seed(0)
    return LlamaForSequenceClassification(LlamaConfig(vocab_size=vocab_size, num_labels=1, pad_token_id=0, **SIZES))
