"""Small templates and chats of our own, and a way to see a mask."""

import itertools

TURN = (
    "<{{ m.role }}>{{ m.reasoning_content }}{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}<eos>"
)
PLAIN = "{% for m in messages %}" + TURN + "{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
TAGGED = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
    "{%- generation -%} {{ m.content }}<eos> {%- endgeneration %}{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}"
)


def chat(*texts, **fields):
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), **(text if isinstance(text, dict) else {"content": text})} for text in texts]
    return {"messages": messages, **fields}


def marked(store):
    """Each document's text, with what is trained in brackets."""

    def document(index):
        runs = itertools.groupby(zip(store.loss_mask(index), store[index].tolist(), strict=True), lambda pair: pair[0])
        decoded = ((trained, store._tokenizer.native.decode([id for _, id in pairs])) for trained, pairs in runs)
        return "".join(f"[{text}]" if trained else text for trained, text in decoded)

    return [*map(document, range(len(store)))]


def call(arguments):
    return {"content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def text(words):
    return {"type": "text", "text": words}


def result(content, **fields):
    return {"role": "tool", "content": content, **fields}


def function(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
