"""Which repairs a template needs: the fewest with which it keeps all words of the samples."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, get_args

from tokenway.core.conversation import Conversation, Image, Message, Part, Role, Tool, ToolCall
from tokenway.formats import repairs
from tokenway.parsers.declarations import CallFormat
from tokenway.templates.base import Template

# S system, U user, A answer, C call, D two calls, T text and a call, R a result for the oldest open
# call, X a result without a call, P a user's two parts. Lower case is a message without text.
_SHAPES = """
U SU SUAU SSU USU UASU UASAU UAS UU SUU UAAU UA SUA AU SAU A S PU sU u UaU
UCR SUCR SUCRAU UCRCR UCRAUCR UDRR UTR UTRTR UTRAU UACRAU UCr
UCRU UCRUCR UCRS UCRSU UCRSAU UCSR UC UCU UCAU UDR UDRU UDRCR CR SCR CRU
UX XU UAX UXAU UCX UCRX UCUR
""".split()
_ROLES: dict[str, Role] = {"S": "system", "U": "user", "P": "user", "R": "tool", "X": "tool"}
_KEY = {"key": {"type": "string", "description": "A value."}}
_CALLED = Tool(
    {
        "name": "called",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": _KEY, "required": ["key"]},
    }
)
_OTHER = Tool({**_CALLED.definition, "name": "probetool"})
_BARE = Tool({"name": "probebare"})

_CALLS, _RESULTS, _IMAGES = "past calls", "tool results", "images that are not a user's"
_TEXT_AND_CALLS, _TEXT_OR_CALLS = "text before calls", "text beside calls"
_SYSTEM, _TOOLS, _LATE_SYSTEM = "system text", "tools", "later system messages"
_SEVERAL_CALLS, _NO_OPENING = "several calls in a turn", "a history that no user opens"
_BROADEST = (_TOOLS, _SYSTEM, _LATE_SYSTEM, _SEVERAL_CALLS, _NO_OPENING)
"""These change the most conversations, so they are the first to go if another would do."""
_REWRITES = (_CALLS, _RESULTS, _TEXT_AND_CALLS, _TEXT_OR_CALLS)
"""Each takes something out of the template's hands, so they are tried only one by one."""


class _Sample(NamedTuple):
    """A small conversation in a shape that clients build up, each text of which is its own word."""

    conversation: Conversation
    words: list[str]
    """What its prompt must hold."""


class Repair(NamedTuple):
    apply: Callable[[Conversation], Conversation]
    """Returns the very same conversation if it has nothing to repair."""
    subject: str
    """What the template refuses or drops without it."""
    field: str = "messages"


class Repairs:
    """Works on guarded conversations too. The plans are made when they are first needed."""

    def __init__(self, template: Template, form: CallFormat | None) -> None:
        """`form` is that of the model's calls, if they can be read."""
        self._template = template
        self._form = form or repairs.PLAIN_CALLS
        self._writer = writer = repairs.CallWriter(self._form, template.files.guard)
        self._all = (
            Repair(repairs.complete_tools, "a tool without a description or parameters", "tools"),
            Repair(
                partial(repairs.tools_as_text, writer=writer if form else None), _TOOLS, "tools"
            ),
            Repair(repairs.join_parts, "a message of several parts"),
            Repair(repairs.fold_instructions, _LATE_SYSTEM),
            Repair(repairs.stray_results_as_user, "results without a call"),
            Repair(repairs.add_missing_results, "calls without a result"),
            Repair(repairs.join_answers, "two assistant messages in a row"),
            Repair(repairs.one_call_a_turn, _SEVERAL_CALLS),
            Repair(repairs.preambles_after_results, _TEXT_OR_CALLS),
            Repair(repairs.results_as_user, _RESULTS),
            Repair(writer.calls_after_text, _TEXT_AND_CALLS),
            Repair(writer.calls_as_text, _CALLS),
            Repair(self._move_images, _IMAGES),
            Repair(repairs.instructions_as_user, _SYSTEM),
            Repair(repairs.fill_empty_messages, "empty messages"),
            Repair(repairs.ask_first, _NO_OPENING),
            Repair(repairs.ask_at_all, "a history without a user"),
            Repair(repairs.join_users, "two user messages in a row"),
            Repair(repairs.ask_last, "a history that ends with the assistant"),
            Repair(repairs.answer_after_results, "a user message after a result"),
            Repair(repairs.instructions_in_last_question, "system text unless a user speaks last"),
        )
        self._plans: dict[bool, Sequence[Repair]] = {}

    def plan(self, *, with_tools: bool) -> Sequence[Repair]:
        if with_tools not in self._plans:
            self._plans[with_tools] = self._make_plan(list(_samples(with_tools=with_tools)))
        return self._plans[with_tools]

    def needed(self, conversation: Conversation) -> list[Repair]:
        return _apply(self.plan(with_tools=bool(conversation.tools)), conversation)[1]

    def repaired(self, conversation: Conversation) -> Conversation:
        if conversation.repairs == "none":
            return conversation
        if conversation.repairs == "all":
            conversation = replace(conversation, tools=conversation.callable_tools)
            return _apply(self._with(_CALLS, _RESULTS), conversation)[0]
        return _apply(self.plan(with_tools=bool(conversation.tools)), conversation)[0]

    def splits_calls(self) -> bool:
        return any(r.apply is repairs.one_call_a_turn for r in self.plan(with_tools=True))

    def _with(self, *rewrites: str) -> list[Repair]:
        return [r for r in self._all if r.subject in rewrites or r.subject not in _REWRITES]

    def _make_plan(self, tried: list[_Sample]) -> list[Repair]:
        # Plans share most of their steps. `steps` keeps each conversation, and so its id, in use.
        steps: dict[tuple[int, int], Conversation] = {}
        texts: dict[int, str] = {}

        def loses(plan: Sequence[Repair], case: _Sample) -> bool:
            conversation = case.conversation
            for repair in plan:
                if (step := (id(repair), id(conversation))) not in steps:
                    steps[step] = repair.apply(conversation)
                conversation = steps[step]
            if (text := texts.get(id(conversation))) is None:
                text = texts[id(conversation)] = self._render(conversation)
            return not (text and all(word in text for word in case.words))

        def losses(plan: Sequence[Repair]) -> int:
            return sum(loses(plan, case) for case in tried)

        always = [r for r in self._all if r.subject == _IMAGES and self._blind_roles]
        if not losses(()):
            return always
        choices = [
            (),
            *[(_TEXT_AND_CALLS,)] * self._can_write_calls(),
            (_TEXT_OR_CALLS,),
            (_RESULTS,),
        ]
        choices += [(_CALLS,), (_RESULTS, _TEXT_OR_CALLS), (_CALLS, _RESULTS)]
        plan = _best([self._with(*rewrites) for rewrites in choices], losses)
        kept = [case for case in tried if not loses(plan, case)]
        for repair in sorted(plan, key=lambda r: (*_BROADEST, r.subject).index(r.subject)):
            others = [other for other in plan if other is not repair]
            if repair not in always and not any(loses(others, case) for case in kept):
                plan = others
        return plan

    def _can_write_calls(self) -> bool:
        """Whether a call in a message's text looks like the template's, and can follow text."""
        if self._form.block.replace("{calls}", self._form.call).startswith(("{", "[{")):
            return False
        conversation = _sample("UCR").conversation
        own, written = (
            "".join(self._render(each).split())
            for each in (conversation, self._writer.calls_as_text(conversation))
        )
        return own == written

    def _render(self, conversation: Conversation) -> str:
        try:
            return self._template.render(conversation)
        except Exception:  # A plug-in's template may fail in any way on a shape that is new to it.
            return ""

    def _move_images(self, conversation: Conversation) -> Conversation:
        return repairs.images_from_user(conversation, self._blind_roles)

    @cached_property
    def _blind_roles(self) -> Collection[Role]:
        """Those in whose messages a template for images writes no placeholder."""
        if not self._template.takes_images:
            return ()
        question = Message("user", ("a",))
        call = Message("assistant", calls=(ToolCall.of("a1B2c3D4e", "f", {}),))

        def controls(role: Role, *parts: Part) -> int:
            message = Message(role, parts, call_id=call.calls[0].id if role == "tool" else None)
            before = {"assistant": [question], "tool": [question, call]}.get(role, [])
            after = [] if role == "tool" else [question]
            text = self._render(Conversation((*before, message, *after)))
            return len(self._template.files.vocabulary.control_pattern.findall(text))

        others = (role for role in get_args(Role) if role != "user")
        return [role for role in others if controls(role, Image(""), "a") <= controls(role, "a")]


def _apply(plan: Sequence[Repair], conversation: Conversation) -> tuple[Conversation, list[Repair]]:
    """The repaired conversation, and the repairs that changed it."""
    used = []
    for repair in plan:
        if (repaired := repair.apply(conversation)) is not conversation:
            conversation = repaired
            used.append(repair)
    return conversation, used


def _best(plans: list[list[Repair]], losses: Callable[[Sequence[Repair]], int]) -> list[Repair]:
    """The first that loses nothing, or else the first that loses least."""
    return next((plan for plan in plans if not losses(plan)), None) or min(plans, key=losses)


def _samples(*, with_tools: bool) -> Iterator[_Sample]:
    for shape in _SHAPES:
        yield _sample(shape, (_CALLED, _OTHER) if with_tools else ())
    if with_tools:
        yield _sample("U", (_CALLED, _BARE))


def _sample(shape: str, tools: tuple[Tool, ...] = ()) -> _Sample:
    words = [tool.name for tool in tools[1:]]
    open_ids: list[str] = []

    def word() -> str:
        words.append(f"probe{len(words):04}")
        return words[-1]

    def call() -> ToolCall:
        open_ids.append(word().replace("probe", "calls"))
        return ToolCall.of(open_ids[-1], _CALLED.name, {"key": words[-1]})

    def message(letter: str) -> Message:
        kind = letter.upper()
        count = {"C": 0, "D": 0, "P": 2}.get(kind, 1)
        parts = tuple(word() if letter == kind else "" for _ in range(count))
        if kind in "RX":
            return Message("tool", parts, call_id=open_ids.pop(0) if kind == "R" else "unknown00")
        calls = tuple(call() for _ in range({"C": 1, "T": 1, "D": 2}.get(kind, 0)))
        # Whether a thought is kept is the maker's choice, so it is not among the words.
        thought = "A thought." if kind == "T" else None
        return Message(_ROLES.get(kind, "assistant"), parts, thought, calls)

    return _Sample(Conversation(tuple(map(message, shape)), tools), words)
