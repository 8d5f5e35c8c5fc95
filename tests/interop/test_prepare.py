"""`hf.prepare` changes what packed rows cost, and nothing else about a model."""

import copy
import io
import warnings

import numpy as np
import peft
import pytest
import tokpack
import torch
import transformers
from architectures import documents, error_of, loss_one_by_one, tiny_pretrained, whole_batch, with_gradients
from tokpack import hf
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

each_kind = pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_5_text", "jamba"])


def assert_exact(model, compute=hf.loss, store=None, **packing):
    store = store or documents()
    expected = with_gradients(model, loss_one_by_one(model, store))
    assert error_of(with_gradients(model, compute(model, whole_batch(store, **packing))), expected) < 1e-4


def own_loss(model, batch):
    return hf.prepare(model)(**batch).loss


@each_kind
@pytest.mark.parametrize("packing", [{}, {"align": 8}, {"max_documents": 1}], ids=str)
def test_a_prepared_model_is_exact_when_it_is_called_directly(kind, packing):
    assert_exact(tiny_pretrained(kind), own_loss, **packing)


@pytest.mark.parametrize("seed", range(12))
def test_any_lengths_and_packing_are_exact(seed):
    random = np.random.default_rng(seed)
    model = tiny_pretrained(["mistral", "lfm2", "llama4_text", "gpt_oss"][seed % 4])
    store = documents(random.integers(2, random.choice([6, 40, 160]), random.integers(1, 25)))
    packing = {"seq_len": int(random.choice([160, 512])), "align": int(random.choice([1, 4]))}
    assert_exact(model, [hf.loss, own_loss][seed // 4 % 2], store, **packing)


@each_kind
def test_it_takes_positions_alone_or_with_a_mask_of_ones(kind):
    def loss_with(further):
        def compute(model, batch):
            fields = {name: batch[name] for name in ("input_ids", "position_ids", "labels")}
            return own_loss(model, fields | further(batch))

        return compute

    model = tiny_pretrained(kind)
    assert_exact(model, loss_with(lambda batch: {}))
    assert_exact(model, loss_with(lambda batch: {"attention_mask": torch.ones_like(batch["input_ids"])}))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        for each in result if isinstance(result, tuple | list) else [result]:
            self.size = max(self.size, each.numel() if isinstance(each, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "deepseek_v32", "lfm2"])
def test_a_long_row_takes_the_work_of_short_ones_and_has_no_mask(kind):
    model = tiny_pretrained(kind)
    model.set_attn_implementation("eager")
    store = documents([32] * 128)

    def costs(seq_len):
        batch = whole_batch(store, seq_len)
        hf.loss(model, batch)
        with FlopCounterMode(display=False) as counter, LargestTensor() as largest:
            hf.loss(model, batch).backward()
        return counter.get_total_flops(), largest.size

    # The longest row is half padding.
    assert costs(32) == costs(4096) == costs(8192)


@each_kind
def test_generation_padded_batches_and_saving_are_as_before(kind, tmp_path):
    model = tiny_pretrained(kind).eval()
    ids = torch.randint(3, 200, (2, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 9])
    positions = (mask.cumsum(1) - 1).clamp(min=0)

    def results(folder):
        model.save_pretrained(tmp_path / folder)
        generated = [
            model.generate(ids, attention_mask=mask, max_new_tokens=5, use_cache=each) for each in (True, False)
        ]
        outputs = [model(ids), model(ids, attention_mask=mask, position_ids=positions)]
        files = {file.name: file.read_bytes() for file in (tmp_path / folder).iterdir()}
        tensors = [each.tolist() for each in [*generated, *(output.logits for output in outputs)]]
        return tensors, files, [list(output) for output in outputs], model.config._attn_implementation

    before = results("before")
    assert hf.prepare(model) is model
    hf.loss(model, whole_batch(documents()))
    assert results("after") == before


@each_kind
@pytest.mark.parametrize("way", ["deepcopy", "pickle"])
def test_a_copy_is_prepared_and_has_its_own_weights(kind, way):
    model = tiny_pretrained(kind)
    hf.loss(model, whole_batch(documents()))
    if way == "deepcopy":
        copied = copy.deepcopy(model)
    else:
        torch.save(model, file := io.BytesIO())
        copied = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    assert_exact(copied, lambda model, batch: model(**batch).loss)


@each_kind
@pytest.mark.parametrize("is_prepared_first", [False, True])
def test_lora_trains_exactly_also_on_the_head(kind, is_prepared_first):
    model = tiny_pretrained(kind, tie_word_embeddings=False)
    if is_prepared_first:
        hf.loss(model, whole_batch(documents()))
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj", "lm_head"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(model, config)
    assert_exact(model, lambda model, batch: own_loss(model, batch))
    assert_exact(model)
    assert_exact(model.merge_and_unload().requires_grad_())


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_5_text", "jamba", "mamba", "deepseek_v32"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_recomputes_each_of_several_calls_with_its_own_documents(kind, is_reentrant):
    model = tiny_pretrained(kind)
    first, second = documents(), documents([17, 52, 38, 94, 9, 23, 97, 121, 2])
    padded = {"input_ids": torch.arange(3, 23).view(2, 10), "labels": torch.arange(3, 23).view(2, 10)}
    expected = with_gradients(
        model, loss_one_by_one(model, first) + model(**padded).loss + loss_one_by_one(model, second)
    )
    model.activation_checkpointing_enable({"use_reentrant": is_reentrant})
    found = hf.loss(model, whole_batch(first)) + model(**padded).loss + hf.loss(model, whole_batch(second, 400))
    assert error_of(with_gradients(model, found), expected) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("wrapped", ["DecoderLayer", ("Attention", "GatedDeltaNet", "MLP")])
def test_pytorchs_own_checkpointing_is_exact(kind, wrapped):
    model = tiny_pretrained(kind)
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith(wrapped))
    assert_exact(model)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_compiled_model_is_exact_and_stops_compiling(kind):
    torch.compiler.reset()
    graphs = []
    model = tiny_pretrained(kind)
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    counts = []
    for seed in range(8):
        store = documents(np.random.default_rng(seed).integers(2, 100, 12))
        assert_exact(model, lambda _, batch: hf.loss(compiled, batch), store)
        counts.append(len(graphs))
    assert counts[3] == counts[-1]
    assert any("linear" in graph.code for graph in graphs)


def test_a_padded_batch_still_compiles_to_one_graph():
    torch.compiler.reset()
    model = tiny_pretrained("lfm2")
    hf.loss(model, whole_batch(documents()))
    ids = torch.arange(3, 23).view(2, 10)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids, use_cache=False).logits, model(ids, use_cache=False).logits)


def test_an_interrupted_call_leaves_the_model_as_it_was():
    def interrupt(*unused):
        raise KeyboardInterrupt

    model = tiny_pretrained("llama")
    batch = whole_batch(documents())
    hf.loss(model, batch)
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        hf.loss(model, batch)
    assert model.config._attn_implementation == "sdpa"
    assert_exact(model)


def test_the_proof_leaves_modes_and_the_random_state_alone():
    def loss_after_seeding(model):
        torch.manual_seed(1)
        return hf.loss(model, whole_batch(documents())).item()

    model = tiny_pretrained("llama", attention_dropout=0.3)
    assert loss_after_seeding(model) == loss_after_seeding(model) != hf.loss(model, whole_batch(documents())).item()


@pytest.mark.parametrize("compute", [hf.loss, own_loss])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss", "granitemoehybrid"])
def test_padding_has_no_part_in_the_auxiliary_loss(kind, compute):
    model = tiny_pretrained(kind, output_router_logits=True, router_aux_loss_coef=0.5)
    store = documents()
    ids = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(each) for each in store], batch_first=True)
    mask = torch.arange(ids.shape[1]) < torch.tensor(store.lengths)[:, None]
    unpacked = loss_one_by_one(model, store) + 0.5 * model(ids, attention_mask=mask.long(), use_cache=False).aux_loss
    expected = with_gradients(model, unpacked)
    for seq_len in (168, 1024):
        assert error_of(with_gradients(model, compute(model, whole_batch(store, seq_len))), expected) < 1e-4


def test_a_recurrent_layer_gets_the_joined_row_where_its_kernel_is_there(monkeypatch):
    shapes = []

    def kernel(states, weight, bias=None, activation=None, seq_idx=None, **unused):
        """Convolves as the CUDA kernel does, which looks back only within a number of `seq_idx`."""
        shapes.append(states.shape)
        numbers = torch.zeros_like(states[:, 0]) if seq_idx is None else seq_idx
        places = torch.arange(states.shape[-1])
        looks_back = [(numbers.roll(back, 1) == numbers) & (places >= back) for back in range(weight.shape[1])]
        return sum(
            weight[:, -1 - back, None] * states.roll(back, 2) * is_own[:, None]
            for back, is_own in enumerate(looks_back)
        )

    monkeypatch.setattr("transformers.models.lfm2.modeling_lfm2.causal_conv1d_fn", kernel)
    assert_exact(tiny_pretrained("lfm2"))
    assert shapes[-2:] == [(1, 32, documents().lengths.sum())] * 2


def test_a_users_own_attention_is_kept_and_gets_the_bounds():
    def by_bounds(module, query, key, value, mask, scaling, cu_seq_lens_q=None, **unused):
        """Attends as flash attention does."""
        lengths.append([query.shape[2]] if cu_seq_lens_q is None else cu_seq_lens_q.diff().tolist())
        parts = zip(*(each.split(lengths[-1], dim=2) for each in (query, key, value)), strict=True)
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs = [attend(*each, is_causal=True, scale=scaling, enable_gqa=True) for each in parts]
        return torch.cat(outputs, dim=2).transpose(1, 2), None

    lengths = []
    transformers.AttentionInterface.register("by_bounds", by_bounds)
    model = tiny_pretrained("lfm2")
    model.set_attn_implementation("by_bounds")
    assert_exact(model)
    assert sorted(lengths[-1]) == sorted(documents().lengths)


def test_a_layer_whose_forward_is_replaced_later_still_keeps_to_the_documents():
    model = tiny_pretrained("jamba")
    assert_exact(model)
    for module in model.modules():
        if type(module).__name__ == "JambaMambaMixer":
            module.forward = type(module).forward.__get__(module)
    assert_exact(model)


def test_a_model_that_cannot_be_prepared_says_why_once_and_runs_as_it_did():
    model = tiny_pretrained("gpt_neox_japanese")
    with pytest.warns(UserWarning, match="leaves the attention of GPTNeoXJapaneseModel as it is, since"):
        assert_exact(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_exact(model)
    assert not any("forward" in vars(module) for module in model.gpt_neox_japanese.layers.modules())


def test_anything_but_a_module_is_refused():
    with pytest.raises(TypeError, match="from_pretrained, not str"):
        hf.prepare("openai-community/gpt2")


@pytest.mark.parametrize("compute", [hf.loss, own_loss])
@pytest.mark.parametrize("as_dict", [False, True])
def test_a_users_own_fields_and_a_mask_for_the_padding_change_nothing(compute, as_dict):
    def with_further_fields(model, batch):
        batch["attention_mask"] = (batch.segment_ids >= 0).long()
        batch["weights"] = torch.ones(batch["labels"].shape)
        batch["scores"] = torch.ones(len(batch.documents), 2)
        return compute(model, dict(batch) if as_dict else batch)

    assert_exact(tiny_pretrained("jamba"), with_further_fields)


def test_the_loss_of_a_batch_that_is_padded_at_its_start_keeps_to_its_mask():
    model = tiny_pretrained("llama")
    ids, mask = torch.arange(3, 21).view(2, 9), torch.tensor([[0] * 3 + [1] * 6, [1] * 9])
    labels = ids.masked_fill(mask.cumsum(1) < 2, -100)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels, "position_ids": torch.arange(9).expand(2, 9)}
    expected = model(**batch).loss.item()
    assert hf.loss(model, batch).item() == pytest.approx(expected)


def test_a_layer_that_is_replaced_by_its_copy_still_keeps_to_the_documents():
    model = tiny_pretrained("jamba")
    assert_exact(model)
    model.model.layers[0] = copy.deepcopy(model.model.layers[0])
    assert_exact(model)


def test_attentions_weights_are_refused_for_packed_rows_and_given_for_a_document():
    model = hf.prepare(tiny_pretrained("jamba"))
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="pass one document alone"):
        model(**whole_batch(documents()), output_attentions=True)
    assert model(torch.arange(3, 9)[None], output_attentions=True).attentions[0].shape[2:] == (6, 6)


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[128], init_lora_weights=False),
    ],
    ids=["prompt", "prefix", "activated"],
)
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_an_adapter_that_serves_a_whole_row_is_refused_and_trains_on_one_document_in_each(config):
    model = peft.get_peft_model(tiny_pretrained("llama"), config)
    with pytest.raises(tokpack.MismatchError, match=r"serves a whole row.*max_documents=1"):
        hf.loss(model, whole_batch(documents()))
    batch = whole_batch(documents(), max_documents=1)
    padded = {
        "input_ids": batch["input_ids"],
        "labels": batch["labels"],
        "attention_mask": (batch.segment_ids >= 0).long(),
    }
    assert hf.loss(model, batch).item() == pytest.approx(model(**padded).loss.item(), abs=1e-5)
