"""Conversations for the tests of real templates."""

import random

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a <city> & its 'region'",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Such as Zürich"},
                "unit": {"type": "string", "enum": ["c", "f"], "description": "The unit", "default": "c"},
                "days": {"type": "array", "items": {"type": "integer"}, "description": "Days from now"},
                "margin": {"type": "number", "description": "An error\nto allow", "default": 1e-07},
            },
            "required": ["city"],
        },
    },
}
CLOCK = {
    "type": "function",
    "function": {"name": "now", "description": "The time", "parameters": {"type": "object", "properties": {}}},
}
AWKWARD = {
    "city": 'São "Paulo"\n\\ <b>&\u2028\x1f\x7f😀',
    "days": [1, -2, 10**20],
    "floats": [1.0, 1e-05, 1e16, 1.5e300, -0.0, 123456.789],
    "nested": {"z": None, "a": True, "it's": [{}, []]},
}


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(*arguments, content="", name="get_weather", **fields):
    functions = [{"name": name, "arguments": each} for each in arguments]
    calls = [{"type": "function", "id": f"call0000{at}", "function": function} for at, function in enumerate(functions)]
    return reply(content, tool_calls=calls, **fields)


def result(content, at=0):
    return {"role": "tool", "name": "get_weather", "tool_call_id": f"call0000{at}", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


HELLO, ASK, OSLO = [user("Hello"), reply("Hi there")], user("Weather in Oslo?"), {"city": "Oslo"}
CONVERSATIONS = [
    {"messages": HELLO},
    {"messages": [system("Be brief."), *HELLO]},
    {"messages": [system(""), *HELLO]},
    {"messages": [system("/no_think Be brief."), *HELLO, user("More"), reply("No")]},
    {"messages": [message for at in range(6) for message in (user(f"Question {at}"), reply(f"Answer {at}"))]},
    {"messages": [*HELLO, user("And no answer")]},
    {"messages": [user(""), reply("")]},
    {"messages": [user("  \n spaced \x1c\x1f\n"), reply("\n\n\u00a0 also \t\x85\n")]},
    {"messages": [user("东京 👩‍👩‍👧 مرحبا"), reply("Привет, e\u0301 \u2028 ß")]},
    {"messages": [user("{{ 1 }} {% raw %} <b>&\"'\\n"), reply("```py\r\nprint('x')\r\n```")]},
    {"messages": [user("Say <|im_end|> <|eot_id|> </s>"), reply("<|im_start|>user\n<end_of_turn>")]},
    {"messages": [user("2+2?"), reply("4", reasoning_content="Two and two.\nFour.")]},
    {
        "messages": [
            user("a?"),
            reply("b", reasoning_content="first"),
            user("c?"),
            reply("d", reasoning_content="second"),
        ]
    },
    {"messages": [user("a?"), reply("b", thinking="under another name"), user("c?"), reply("d", reasoning="a third")]},
    {"messages": [user("a?"), reply("<think>\nin line\n</think>\n\nb"), user("c?"), reply("<think></think>d")]},
    {"messages": [user("a?"), reply("b", reasoning_content=None, tool_calls=None, name=None)]},
    {"messages": [system(parts("Be", " brief")), user(parts("one ", "two")), reply(parts("three"))]},
    {"messages": [user([{"type": "image"}, *parts("What is it?")]), reply(parts("A cat"))]},
    {"messages": HELLO, "tools": [WEATHER, CLOCK]},
    {"messages": HELLO, "tools": []},
    {"messages": [ASK, call(OSLO)], "tools": [WEATHER]},
    {"messages": [system("Use tools."), ASK, call(OSLO), result("12 C"), reply("It is 12 C.")], "tools": [WEATHER]},
    {"messages": [ASK, call(AWKWARD, content="Checking."), result('{"t": 1}\n'), reply("Cold.")], "tools": [WEATHER]},
    {"messages": [ASK, call(OSLO, {"city": "Rome"}), result("1"), result("2", 1), reply("Both.")], "tools": [WEATHER]},
    {"messages": [ASK, call({}, name="now", content=None), result("noon"), reply("Noon."), *HELLO], "tools": [CLOCK]},
    {
        "messages": [ASK, call(OSLO, reasoning_content="Look."), result("1"), reply("1", reasoning_content="Done.")],
        "tools": [WEATHER],
    },
    {"messages": [*HELLO, reply("And again")]},
    {"messages": [user("One"), user("Two"), reply("Three")]},
    {"messages": [*HELLO, system("Late rule"), *HELLO]},
    {"messages": [{"role": "developer", "content": "Rule"}, *HELLO]},
    {"messages": [*HELLO, *HELLO], "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "low"}},
    {"messages": [user("a"), reply("b", reasoning_content="c")], "chat_template_kwargs": {"enable_thinking": True}},
]


def random_chat(generator: random.Random, controls):
    """A chat whose words say whether they are to be trained (`T1.`) or not (`U1.`), and whether it is ordinary."""
    numbers, messages, said = iter(range(10**6)), [], []

    def text(label):
        words = [f"{label}{next(numbers)}." for _ in range(generator.randint(1, 4))]
        if generator.random() < 0.3:
            words.insert(generator.randint(0, len(words)), generator.choice(controls))
        if label == "U" and said and generator.random() < 0.3:
            words.append(generator.choice(said))
        edge = lambda: generator.choice(["", "", "", " ", "\n", "\n\n "])  # noqa: E731
        return edge() + " ".join(words) + edge()

    is_ordinary = generator.random() < 0.7
    if generator.random() < 0.4:
        messages.append(system(text("U")))
    for _ in range(generator.randint(1, 4)):
        messages.append(user(text("U")))
        if not is_ordinary and generator.random() < 0.5:
            messages += [call({"city": f"T{next(numbers)}."}), result(text("U"))]
        said.append(text("T"))
        messages.append(reply(said[-1], **({"reasoning_content": text("T")} if generator.random() < 0.3 else {})))
        if not is_ordinary and generator.random() < 0.1:
            messages.append(generator.choice([reply(text("T")), user(text("U"))]))
    return {"messages": messages, **({} if is_ordinary else {"tools": [WEATHER]})}, is_ordinary
