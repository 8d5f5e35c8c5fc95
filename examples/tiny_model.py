"""Models that are small enough to train on a laptop's CPU, for the other examples and the recipes."""

import torch
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    MixtralConfig,
    MixtralForCausalLM,
)

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def tiny_llama(vocab_size):
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **SIZES))


def tiny_teacher(vocab_size):
    """Returns a model that is untrained, but that has confident predictions, as a trained one would."""
    model = tiny_llama(vocab_size)
    model.lm_head.weight.data *= 30
    return model


def tiny_reward_model(vocab_size):
    torch.manual_seed(0)
    return LlamaForSequenceClassification(LlamaConfig(vocab_size=vocab_size, num_labels=1, pad_token_id=0, **SIZES))


def tiny_expert_model(vocab_size):
    torch.manual_seed(0)
    return MixtralForCausalLM(MixtralConfig(vocab_size=vocab_size, num_key_value_heads=2, num_local_experts=4, **SIZES))
