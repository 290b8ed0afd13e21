"""Arbitrary histories, each spelled in all three protocols. Every text in one is its own word."""

import base64
import json
from random import Random
from typing import NamedTuple

from tests.support.requests import assistant, call, result, system, tool, user

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
_PART_KINDS = ["text"] * 8 + ["empty", "half", "image", "audio", "file", "foreign"]
_NAMES = ["look", "look", "find", "undeclared", ""]


class Part(NamedTuple):
    kind: str
    text: str


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict | str


class Turn(NamedTuple):
    role: str
    parts: list
    calls: tuple = ()
    thought: str | None = None
    call_id: str = ""


class History:
    """`words` must all be in the prompt. Thoughts are not among them: makers drop them at will."""

    def __init__(self, seed, suffix=""):
        """`suffix` follows every word, and changes nothing else."""
        self._random, self._suffix = Random(seed), suffix
        self.words, self._ids, self._open = [], [], []
        self.tools = self._random.choice([[], ["look"], ["look", "find"]])
        self.descriptions = {name: self._word() for name in self.tools[:1]}
        self.switch = self._random.choice([None, None, True, False])
        self.turns = [self._turn() for _ in range(self._random.randint(1, 9))]

    def _word(self):
        self.words.append(f"word{len(self.words):03}x")
        return self.words[-1] + self._suffix

    def _parts(self, *counts):
        kinds = self._random.choices(_PART_KINDS, k=self._random.choice(counts))
        return [Part(k, "" if k in ("empty", "image", "audio") else self._word()) for k in kinds]

    def _call(self):
        pick = self._random.choice
        id = pick([f"call_{len(self._ids)}"] * 5 + ["", "same"])
        self._ids.append(id)
        value = self._word()
        shapes = [{"key": value}, {"key": [value, 1], "more": {"on": True}}, f'{{"key": "{value}']
        return Call(id, pick(_NAMES), pick(shapes))

    def _turn(self):
        pick = self._random.choice
        if self._open and self._random.random() < 0.7:
            id = self._open.pop(self._random.randrange(len(self._open)))
            return Turn("tool", self._parts(1, 1, 2), call_id=id)
        role = pick(["user"] * 4 + ["assistant"] * 5 + ["system", "tool"])
        if role == "tool":
            return Turn(role, self._parts(1), call_id=pick([*self._ids, "unknown", ""]))
        if role != "assistant":
            return Turn(role, self._parts(1, 1, 2))
        calls = tuple(self._call() for _ in range(pick([0, 0, 1, 1, 2, 3])))
        self._open = [made.id for made in calls]
        return Turn(role, self._parts(0, 1), calls, pick([None, f"A thought.{self._suffix}"]))

    def _request(self, tools, **fields):
        switch = {} if self.switch is None else {"enable_thinking": self.switch}
        return {**fields, "tools": tools, **switch}

    def _functions(self):
        """The second has nothing but a name."""
        described = [tool(name, text, key="string") for name, text in self.descriptions.items()]
        return [each["function"] for each in described] + [{"name": n} for n in self.tools[1:]]

    def chat(self):
        def message(turn):
            content = list(map(_chat_part, turn.parts))
            if turn.role == "assistant":
                calls = [call(made.name, made.arguments, made.id) for made in turn.calls]
                return assistant(content or None, *calls, reasoning_content=turn.thought)
            if turn.role == "tool":
                return result(content, turn.call_id)
            return (user if turn.role == "user" else system)(content)

        tools = [{"type": "function", "function": each} for each in self._functions()]
        return self._request(tools, messages=list(map(message, self.turns)))

    def messages(self):
        def message(turn):
            blocks = list(map(_block, turn.parts))
            if turn.role == "tool":
                block = {"type": "tool_result", "tool_use_id": turn.call_id, "content": blocks}
                return user([block])
            if turn.thought:
                blocks.insert(0, {"type": "thinking", "thinking": turn.thought})
            for id, name, arguments in turn.calls:
                blocks.append({"type": "tool_use", "id": id, "name": name, "input": arguments})
            return {"role": turn.role, "content": blocks}

        tools = [
            {"input_schema" if key == "parameters" else key: value for key, value in each.items()}
            for each in self._functions()
        ]
        return self._request(tools, messages=list(map(message, self.turns)), max_tokens=16)

    def responses(self):
        def items(turn):
            content = list(map(_input_part, turn.parts))
            if turn.role == "tool":
                yield {"type": "function_call_output", "call_id": turn.call_id, "output": content}
                return
            if turn.thought:
                thought = {"type": "reasoning_text", "text": turn.thought}
                yield {"type": "reasoning", "summary": [], "content": [thought]}
            if content or not turn.calls:
                yield {"role": turn.role, "content": content}
            for id, name, arguments in turn.calls:
                yield {"type": "function_call", "call_id": id, **call(name, arguments)["function"]}

        tools = [{"type": "function", **each} for each in self._functions()]
        return self._request(tools, input=[item for turn in self.turns for item in items(turn)])


def _text(part):
    return part.text + " \ud83d" * (part.kind == "half")


def _data_url(part):
    return f"data:text/plain;base64,{base64.b64encode(part.text.encode()).decode()}"


def _chat_part(part):
    return {
        "image": {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}},
        "audio": {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        "file": {"type": "file", "file": {"file_data": _data_url(part)}},
        "foreign": {"type": "citation", "quote": part.text},
    }.get(part.kind, {"type": "text", "text": _text(part)})


def _block(part):
    found = [{"type": "web_search_result", "title": part.text, "encrypted_content": "AAAA"}]
    return {
        "image": {"type": "image", "source": {"type": "base64", "data": PIXEL}},
        "audio": {"type": "document", "source": {"type": "file", "file_id": "file_1"}},
        "file": {"type": "document", "source": {"type": "text", "data": part.text}},
        "foreign": {"type": "web_search_tool_result", "tool_use_id": "s", "content": found},
    }.get(part.kind, {"type": "text", "text": _text(part)})


def _input_part(part):
    return {
        "image": {"type": "input_image", "image_url": f"data:image/png;base64,{PIXEL}"},
        "audio": {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        "file": {"type": "input_file", "file_data": _data_url(part)},
        "foreign": {"type": "citation", "quote": part.text},
    }.get(part.kind, {"type": "input_text", "text": _text(part)})


def as_sent(request):
    """Half a character travels as an escape."""
    return json.dumps(request).encode()
