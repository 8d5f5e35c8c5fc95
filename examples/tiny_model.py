"""A Llama small enough to train on a laptop's CPU, for the other examples."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def tiny_llama(vocab_size):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **sizes))
