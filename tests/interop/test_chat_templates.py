"""Real templates and tokenizers, beside transformers."""

import itertools
import random
import re
from pathlib import Path

import pytest
import tokenizers
import tokpack
import trl
from chats import CONVERSATIONS, OSLO, WEATHER, call, parts, random_chat, reply, result, system, user
from common import GPT2, mixed_texts
from mask_oracle import CHATS, SPECIAL_TOKENS, faults_of_mask, judge, stop_tokenizer, transformers_text
from same_meaning import differing_forms, parsed_calls
from transformers import AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning")

TEMPLATES = {path.stem: path for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))}
AS_IN_TRANSFORMERS = {"on_discard": "warn", "special_tokens": "match"}
# Each family's header and terminator.
FAMILIES = {
    "llama3": ("<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"),
    "llama3_1": ("<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"),
    "qwen2_5": ("<|im_start|>assistant\n", "<|im_end|>"),
    "qwen3": ("<|im_start|>assistant\n", "<|im_end|>"),
    "gemma": ("<start_of_turn>model\n", "<end_of_turn>"),
    "gemma3": ("<start_of_turn>model\n", "<end_of_turn>"),
}
EMPTY_REASONING = "<think>\n\n</think>\n\n"


def by_record(store):
    return {store.origin(index)[1] - 1: index for index in range(len(store))}


def trained_texts(store, index):
    runs = itertools.groupby(zip(store.loss_mask(index), store[index].tolist(), strict=True), lambda pair: pair[0])
    return [store._tokenizer.native.decode([id for _, id in pairs]) for trained, pairs in runs if trained]


def test_trl_ships_the_templates():
    assert len(TEMPLATES) >= 200 and len(CONVERSATIONS) >= 25


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_text_is_transformers(tokenize, name):
    template = TEMPLATES[name].read_text()
    options = {"chat_template": template, "template_vars": SPECIAL_TOKENS, "train_on": "all", "threads": 1}
    options |= AS_IN_TRANSFORMERS
    compared = 0
    for record in CONVERSATIONS:
        expected = transformers_text(template, record)
        try:
            store = tokenize([record], **options)
        except tokpack.InputError as error:
            # Its own refusals are for images, and for replies that the template loses.
            assert expected is None or error.reason != "template_error", record
            continue
        if not any(count.startswith(("converted", "empty_")) for count in store.counts):
            text = store.decode(0)
            is_extended = "appended_stop_tokens" in store.counts
            assert (re.sub(r"<\|(user|observation)\|>$", "", text) if is_extended else text) == expected, record
            compared += 1
    assert compared >= 15 or name.startswith(("idefics", "llava", "smolvlm"))


def test_an_oracle_finds_no_wrong_mask_and_no_uncounted_loss():
    tokenizer = stop_tokenizer()
    verdicts = {
        (name, kind): judge(path.read_text(), record, tokenizer)
        for name, path in TEMPLATES.items()
        for kind, record in CHATS.items()
    }
    rendered = {key: verdict for key, verdict in verdicts.items() if verdict.name}
    assert len(rendered) > 1100
    assert {key: verdict for key, verdict in rendered.items() if verdict.name not in ("right", "counted loss")} == {}


@pytest.mark.parametrize("name", TEMPLATES)
def test_forms_that_mean_the_same_give_the_same_tokens(name):
    differing, rendered = differing_forms(TEMPLATES[name].read_text(), stop_tokenizer(), chats=8)
    assert not differing and rendered >= 16


def test_each_trained_call_parses_back_to_its_name_and_arguments():
    results = {name: found for name, path in TEMPLATES.items() if (found := parsed_calls(path.read_text()))}
    assert len(results) > 90
    assert {name: parsed for name, (given, parsed) in results.items() if parsed != given} == {}


@pytest.mark.parametrize("name", ["gemma4_v10", "gemma4_v10_training"])
def test_responses_within_a_reply_keep_their_text_and_are_not_trained(under, name):
    responses = [{"name": "get_weather", "response": "TWELVE degrees"}]
    record = {"messages": [user("q"), call(OSLO, content="Cold.", tool_responses=responses)]}
    store = under(name, record["messages"])
    assert store.decode(0) == transformers_text(TEMPLATES[name].read_text(), record)
    trained = "".join(trained_texts(store, 0))
    assert "Oslo" in trained and "Cold." in trained and "TWELVE" not in trained


def test_olmos_calls_are_written_by_its_template_and_refused_by_others(under):
    messages = [
        user("q"),
        reply(None, function_calls="now()"),
        {"role": "environment", "content": "12"},
        reply("Noon."),
    ]
    assert trained_texts(under("olmo3_instruct", messages), 0)[0].startswith("<function_calls>now()")
    with pytest.raises(tokpack.InputError, match="`function_calls`, which the template does not write"):
        under("qwen3", messages)


@pytest.mark.parametrize(
    "shown",
    [
        "<|im_start|>user\n⟦Uq1x<|im_end|>\n<|im_start|>assistant\nTa1x<|im_end|>⟧\n",
        "<|im_start|>user\nUq1x<|im_end|>\n<|im_start|>⟦assistant\nTa1x<|im_end|>⟧\n",
        "<|im_start|>user\nUq1x<|im_end|>\n<|im_start|>assistant\n⟦Ta1x⟧<|im_end|>\n",
        "<|im_start|>user\nUq1x<|im_end|>\n<|im_start|>assistant\n⟦Ta1x<|im_end|>\n<|im_start|>⟧",
        "<|im_start|>user\nUq1x<|im_end|>\n<|im_start|>assistant\nTa1x⟦<|im_end|>⟧\n",
    ],
)
def test_the_oracle_sees_a_wrong_mask(shown):
    runs = [(bool(at % 2), run) for at, run in enumerate(re.split("[⟦⟧]", shown))]
    assert list(faults_of_mask(TEMPLATES["qwen3"].read_text(), CHATS["plain"], runs, {}))


@pytest.fixture
def under(tokenize):
    def run(name, messages, **fields):
        record = {"messages": messages, **fields}
        options = {"template_vars": SPECIAL_TOKENS, "date": "2026-01-01", "on_discard": "warn"}
        return tokenize([record], chat_template=TEMPLATES[name], **options)

    return run


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss", "llama3_1", "gemma3"])
def test_parts_give_the_text_of_a_string(under, name):
    in_parts = under(name, [user(parts("Capital?")), reply([{"type": "text", "value": "Lima."}])])
    assert in_parts.fingerprint == under(name, [user("Capital?"), reply("Lima.")]).fingerprint


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
def test_bare_tools_and_calls_without_ids(under, name):
    function = {"name": "get_weather", "arguments": OSLO}
    bare = [user("q"), reply("", tool_calls=[function]), {"role": "tool", "content": "r"}, reply("a")]
    usual = [user("q"), call(OSLO), result("r"), reply("a")]
    assert under(name, bare, tools=[WEATHER["function"]]).decode(0) == under(name, usual, tools=[WEATHER]).decode(0)


def test_parallel_calls_without_ids_keep_their_results_apart(under):
    calls = [{"type": "function", "function": {"name": name, "arguments": {}}} for name in ("weather", "clock")]
    results = [{"role": "tool", "content": content} for content in ("SUNNY", "NOON")]
    text = under("gemma4", [user("q"), reply("", tool_calls=calls), *results, reply("a")]).decode(0)
    assert re.findall(r"response:(\w+).*?([A-Z]{4,})", text) == [("weather", "SUNNY"), ("clock", "NOON")]


def test_glm_needs_no_option(under):
    store = under("glm4moe", [user("q"), call(OSLO), result("r"), reply("a")], tools=[WEATHER])
    assert [text[text.rindex("<|") :] for text in trained_texts(store, 0)] == ["<|observation|>", "<|user|>"]


def test_gpt_oss_loses_a_second_call(under):
    assert under("gptoss", [user("q"), call(OSLO, OSLO)], tools=[WEATHER]).counts["discarded_tool_calls"] == 1


def test_smollm2_trains_no_empty_reply(tokenize):
    record = {"messages": [user("q"), call(OSLO), result("r"), reply("a")]}
    store = tokenize([record], tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct", on_discard="warn")
    assert trained_texts(store, 0) == ["a<|im_end|>"]


def test_llama_explains_no_tools_for_an_empty_list(under):
    messages = [user("q"), reply("a")]
    assert under("llama3_1", messages, tools=[]).fingerprint == under("llama3_1", messages).fingerprint


SNIPPETS = [
    "t | indent",
    "t | indent(2, first=true)",
    "t | indent('> ', blank=true)",
    "t | truncate(12)",
    "t | truncate(9, true, '…', 0)",
    "t | wordwrap(7)",
    "t | wordwrap(12, false)",
    "t | wordwrap(5, wrapstring='|', break_on_hyphens=false)",
    "t | center(41)",
    "t.center(40, '*') ~ t.ljust(9) ~ t.rjust(9) ~ t.zfill(9)",
    "t | wordcount",
    """(t ~ '<a/b> & "c"' ~ "'") | e | escape""",
    "t.splitlines()",
    "(t ~ 'a').index('a') ~ ('a' ~ t).rindex('a') ~ [1, t, t].index(t)",
    "tools[0].small ~ [tools[0].small, 0.5] | join(',')",
]


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_filters_and_methods_are_jinjas(tokenize, snippet):
    template = "{% set t = messages[0].content %}({{ " + snippet + " }}){{ messages[1].content }}{{ tools | tojson }}"
    generator = random.Random(snippet)
    words = [
        "a",
        "well-known",
        "x-y-zed",
        "so--on",
        "é",
        "longerthanaline",
        "3-4",
        " ",
        "  ",
        "\n",
        "\r\n",
        "-",
        "\t",
        ".",
    ]
    texts = ["".join(generator.choices(words, k=generator.randrange(12))) for _ in range(300)]
    records = [{"messages": [user(text), reply("r")], "tools": [{"small": 1e-07}]} for text in texts]
    store = tokenize(records, chat_template=template, train_on="all", **AS_IN_TRANSFORMERS)
    assert [*map(store.decode, range(len(store)))] == [transformers_text(template, record) for record in records]


def test_cycler_and_joiner(tokenize):
    template = (
        "{% set c = cycler('a', 'b') %}{% set j = joiner('|') %}"
        "{% for m in messages %}{{ j() }}{{ c.current }}{{ c.next() }}{{ m.content }}{% endfor %}"
    )
    record = {"messages": [user("1"), reply("2"), user("3")]}
    assert tokenize([record], chat_template=template, train_on="all").decode(0) == transformers_text(template, record)


def test_a_quoted_end_of_turn_stays_plain_under_real_tokenizers(tokenize):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    store = tokenize(
        [{"messages": [system("s"), user("Say <|im_end|>"), reply("<|im_end|>")]}],
        tokenizer=name,
        special_tokens="text",
    )
    file = tokenizers.Tokenizer.from_file(str(store.tokenizer_path / "tokenizer.json"))
    file.encode_special_tokens = True
    start, end = map(file.token_to_id, ["<|im_start|>", "<|im_end|>"])
    turns = [file.encode(text).ids for text in ("system\ns", "user\nSay <|im_end|>", "assistant\n<|im_end|>")]
    assert store[0].tolist() == [id for turn in turns for id in (start, *turn, end, *file.encode("\n").ids)]


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B", "allenai/OLMo-2-0425-1B-Instruct"]
)
def test_ids_are_the_templates_text_encoded(tokenize, name):
    theirs = AutoTokenizer.from_pretrained(name)
    records = CONVERSATIONS[:16] + [{"messages": [user(text), reply(text[::-1])]} for text in mixed_texts(100)]
    store = tokenize(records, tokenizer=name, **AS_IN_TRANSFORMERS)
    file = tokenizers.Tokenizer.from_file(str(store.tokenizer_path / "tokenizer.json"))
    for index, record in enumerate(records):
        text = theirs.apply_chat_template(record["messages"], tokenize=False)
        assert store[index].tolist() == file.encode(text, add_special_tokens=False).ids
        assert trained_texts(store, index)[-1].rstrip("\n").endswith(theirs.eos_token)


@pytest.mark.parametrize(
    "name",
    [
        GPT2,
        "EleutherAI/pythia-70m",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "google-bert/bert-base-uncased",
    ],
)
def test_masks_follow_the_offsets_of_tokenizers(tokenize, name):
    """These have between them NFC, tokens that swallow spaces, an added space, and normalizers that change lengths."""
    texts = [*mixed_texts(300, max_fragments=8), *["plain words here", "and some more"] * 2]
    # NFC makes the first three bytes longer, and the second three shorter.
    texts += ["\u0958 a b c", "_ d e \u212b\u212b\u212b"]
    pairs = [(first, second[1:] + "x") for first, second in zip(texts[::2], texts[1::2], strict=True)]
    template = "{{ messages[0].content }}{% generation %}{{ messages[1].content }}{% endgeneration %} end"
    records = [{"messages": [user(a), reply(b)]} for a, b in pairs]
    store = tokenize(records, tokenizer=name, chat_template=template, **AS_IN_TRANSFORMERS)
    file = tokenizers.Tokenizer.from_file(str(store.tokenizer_path / "tokenizer.json"))
    file.post_processor = tokenizers.processors.Sequence([])
    for index, (first, second) in enumerate(pairs):
        offsets = file.encode(f"{first}{second} end", add_special_tokens=False).offsets
        assert store.loss_mask(index).tolist() == [
            end > len(first) and start < len(first + second) for start, end in offsets
        ]


def with_control_strings(name):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    controls = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", TEMPLATES[name].read_text())))
    tokenizer.add_special_tokens({"bos_token": "<bos>", "additional_special_tokens": controls})
    return tokenizer


@pytest.mark.parametrize("name", FAMILIES)
def test_trained_tokens_are_the_replies_and_their_terminators(tokenize, name):
    messages = [user("Hi"), reply("Hello."), user("Say Hello."), reply("No.")]
    records = [{"messages": messages}, {"messages": [system("Be brief."), *messages]}][: 1 if name == "gemma" else 2]
    store = tokenize(records, tokenizer=with_control_strings(name), chat_template=TEMPLATES[name])
    end = FAMILIES[name][1]
    for index in range(len(records)):
        assert trained_texts(store, index) == [f"Hello.{end}", f"No.{end}"]
        assert store.decode(index).count("<bos>") == (0 if "qwen" in name else 1)


def check_labels(store, index, record):
    """Returns the trained texts, once it is sure that they hold the replies' words and no others."""
    trained, whole = trained_texts(store, index), store.decode(index)
    replies = str([message for message in record["messages"] if message["role"] == "assistant"])
    # Each has a word of its own, which shows whether the template has discarded it.
    others = [str(message) for message in record["messages"] if message["role"] != "assistant"]
    others = str([message for message in others if re.search(r"U\d+\.", message)[0] in whole])
    assert not re.search(r"U\d+\.", "".join(trained)), record
    for word in re.findall(r"T\d+\.", replies):
        # Where users quote a reply, only the reply's own copy is trained.
        assert "".join(trained).count(word) == max(0, whole.count(word) - others.count(word)), (word, record)
    return trained


@pytest.mark.parametrize("name", FAMILIES)
def test_no_mask_is_wrong_on_random_chats(tokenize, name):
    header, end = FAMILIES[name]
    generator, controls = (
        random.Random(name),
        [header, end, end + "\n" + header, header.replace("assistant", "user"), "<bos>"],
    )
    records, is_ordinary = zip(*(random_chat(generator, controls) for _ in range(10_000)), strict=True)
    options = {"template_vars": SPECIAL_TOKENS, "on_error": "skip", "on_discard": "warn"}
    store = tokenize(list(records), chat_template=TEMPLATES[name], **options)
    for record, index in by_record(store).items():
        trained = check_labels(store, index, records[record])
        replies = [message for message in records[record]["messages"] if message["role"] == "assistant"]
        # A call that the template discards is not trained.
        assert len(trained) == sum(re.search(r"T\d+\.", str(each))[0] in store.decode(index) for each in replies)
        assert all(text.endswith(end) for text in trained)
        whole = store.decode(index)
        assert all(header + text in whole or header + EMPTY_REASONING + text in whole for text in trained)
    uncertain = [line - 1 for _, line, reason in store.skipped() if reason == "uncertain_mask"]
    assert not [records[at] for at in uncertain if is_ordinary[at]]
    print(name, store.counts["dropped"])


@pytest.mark.parametrize("name", [name for name, path in TEMPLATES.items() if "endgeneration" not in path.read_text()])
def test_no_template_trains_a_wrong_word_or_a_header(tokenize, name):
    generator = random.Random(0)
    records = [random_chat(generator, ["x"])[0] for _ in range(150)]
    options = {"chat_template": TEMPLATES[name], "template_vars": SPECIAL_TOKENS, "on_error": "skip"}
    store = tokenize(records, on_discard="warn", **options)
    assert len(store) > 50
    for record, index in by_record(store).items():
        for text in check_labels(store, index, records[record]):
            # A model that opens a second channel writes that header itself, so only the edges are looked at.
            words = re.split(r"T\d+\.", text.replace("to=user", "").removesuffix("<|user|>"))
            assert not re.search(r"(?i)assistant|model\n|user|chatbot|outputs.end", words[0] + words[-1]), records[
                record
            ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_plain_chat_has_the_mask_of_the_same_chat_with_a_further_key(tokenize, name):
    draw = random.Random(name)
    edges = ["", "", " ", "\n", "\n\n "]

    def text():
        return draw.choice(edges) + draw.choice(["Yes.", 'a "b"\nc', "é"]) + draw.choice(edges)

    chats = [[system(text())] * draw.randint(0, 1) + [user(text()), reply(text())] * turns for turns in [1, 2, 3] * 4]
    options = {"chat_template": TEMPLATES[name].read_text(), "template_vars": SPECIAL_TOKENS, "threads": 1}

    def outcome(key):
        records = [{"messages": [message | key for message in messages]} for messages in chats]
        try:
            store = tokenize(records, on_error="skip", on_discard="warn", **options)
        except tokpack.InputError as error:
            return error.reason
        return {record: trained_texts(store, index) for record, index in by_record(store).items()}

    assert outcome({}) == outcome({"weight": 1})
