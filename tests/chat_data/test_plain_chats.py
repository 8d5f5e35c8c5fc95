"""Plain chats take a shorter way to their masks, which must end where the long one does."""

import random

import pytest
from small_chats import PLAIN, TAGGED, chat, marked
from tokpack import InputError

TURNS = "{% for m in messages %}<{{ m.role }}>BODY{% endfor %}{{ '<assistant>' if add_generation_prompt }}"


def template(body):
    return TURNS.replace("BODY", body)


def tagged(reply):
    return template("{% if m.role == 'assistant' %}" + reply + "{% else %}{{ m.content }}<eos>{% endif %}")


TEMPLATES = {
    "as it is": PLAIN,
    "tagged": TAGGED,
    "trims": template("\n{{ m.content | trim }}<eos>\n"),
    "trims line feeds only": template("\n{{ m.content.strip('\\n') }} <eos>"),
    "quotes": template("{{ m.content | tojson }}<eos>"),
    "acts on the text": template("{{ '!' if 'b' in m.content }}{{ m.content }}<eos>"),
    "tags by the text": tagged(
        "{% if 'b' in m.content %}{{ m.content }}<eos>"
        "{% else %}{% generation %}{{ m.content }}<eos>{% endgeneration %}{% endif %}"
    ),
}


def random_text(draw):
    edges = ["", "", " ", "\n", "\n ", " \n\n", "\u3000"]
    words = draw.choices(["a", "b", "é", '"', "\n", " ", "<eos>", "Pother", "Zq7Xkg0z", "<user>"], k=draw.randint(0, 4))
    return draw.choice(edges) + "x" + "".join(words) + draw.choice(edges)


def with_weights(record):
    """The same chat, but not plain."""
    return {"messages": [{**message, "weight": 1} for message in record["messages"]]}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("train_on", ["assistant", "last"])
def test_a_plain_chat_gets_the_text_and_mask_of_the_same_chat_with_weights(run, name, train_on):
    draw = random.Random(0)
    records = [chat(*(random_text(draw) for _ in range(2 * draw.randint(1, 3)))) for _ in range(400)]
    options = {"chat_template": TEMPLATES[name], "train_on": train_on, "on_error": "skip"}
    plain, weighted = run(*records, **options), run(*map(with_weights, records), **options)
    assert len(plain) > 200 and marked(plain) == marked(weighted)


def test_a_chat_is_refused_if_the_template_trims_what_its_tags_hold(run):
    source = tagged("{% set r %}{% generation %}{{ m.content }}{% endgeneration %}{% endset %}{{ r | trim }}<eos>")
    assert marked(run(chat("q", "a"), chat_template=source)) == ["<user>q<eos><assistant>[a<eos>]"]
    with pytest.raises(InputError, match="changes what its generation tags hold"):
        run(chat("q", " a "), chat_template=source)


def test_turns_of_any_length_keep_their_order_and_their_mask(run):
    draw = random.Random(0)
    texts = ["".join(draw.choices("ab é", k=draw.choice([1, 30, 5000, 16_000, 40_000]))) + "." for _ in range(60)]
    turns = zip(texts[::2], texts[1::2], strict=True)
    expected = "".join(f"<user>{question}<eos><assistant>[{reply}<eos>]" for question, reply in turns)
    assert marked(run(chat(*texts))) == [expected]
