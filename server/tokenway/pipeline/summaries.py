"""Has the model summarise a conversation of any length, as one job.

The model is first asked at the end of the conversation itself, most of which an engine has cached.
If that leaves no room or brings no summary, it gets the conversation as a text, in as many pieces
as it takes. Their summaries are joined, and summarised in turn until they are short enough.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import ceil
from typing import cast

from tokenway.config.limits import Limits
from tokenway.core.adjustments import Adjustments, left_out_note
from tokenway.core.conversation import Conversation, Message
from tokenway.core.errors import ContextOverflow, InvalidOutput, InvalidRequest
from tokenway.core.events import CallStart, Content, Finish, fold
from tokenway.core.threads import compute
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.choice import Choice, Delta, Outlet
from tokenway.pipeline.job import Job, in_tasks
from tokenway.pipeline.pipeline import Pipeline
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.task import Scope, Task
from tokenway.pipeline.transcript import Transcript

_REQUEST = (
    "Summarize the conversation above as a list of facts, from its first message to its last. List "
    "each request of the user, each answer and result, and what is left to do. Keep all names, "
    "numbers and paths exact."
)
_MOST_TOKENS = 8192
"""Of a summary with its reasoning. It also has at most a quarter of the context."""
_ENOUGH_TOKENS = 2048
"""A prompt that leaves so many has room for a summary."""
_FEWEST_FREE_TOKENS = 64
_TOKENS_PER_WORD = 4
"""Far more than a word takes, since models think first and count badly."""
_CHARACTERS_PER_TOKEN = 8
"""More than in most texts. A longer one is divided before it is tokenised."""
_SAMPLING = """
max_tokens temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty seed
""".split()
_NO_IMAGE = left_out_note("an image", None, "This text cannot show it.")
_UNSEEN_IMAGES = left_out_note("the images", None, "This summary was made without them.")
_LOST_END = left_out_note("the rest of this summary", None, "It was cut off.")


def summary_task(task: Task, conversation: Conversation) -> Task:
    """Whatever the task demands of an answer, such as a call or a schema, does not bind this."""
    source = replace(
        conversation,
        # As the last message, so that nothing in the history is refused as the question would be.
        messages=(*conversation.messages, Message("user", (_REQUEST,))),
        tool_choice="none" if conversation.tool_choice == "none" else "auto",
        forced_tool=None,
        response_format=None,
        add_generation_prompt=True,
        continue_final_message=False,
    )
    return Task(
        source,
        {name: task.sampling[name] for name in _SAMPLING if name in task.sampling},
        thinking_budget=task.thinking_budget,
        truncation="disabled",
        max_tokens_is_ceiling=True,
        append_only=task.append_only,
        cache_salt=task.cache_salt,
        cache_key=task.cache_key,
        priority=task.priority,
        is_summary=True,
    )


class Summariser:
    """Makes the prompts for a `summary_task`. It only computes, so it may run on any thread."""

    def __init__(
        self, pipeline: Pipeline, task: Task, scope: Scope, adjustments: Adjustments
    ) -> None:
        self.pipeline, self._task, self._source = pipeline, task, cast(Conversation, task.source)
        self._scope, self._adjustments = scope, adjustments
        self.history, self.has_images = self._source.messages[:-1], bool(self._source.images)
        self._context = pipeline.context_length or 4 * _MOST_TOKENS
        limits = (
            task.sampling.get("max_tokens"),
            pipeline.settings.override_generation_config.max_new_tokens,
        )
        self.most_tokens = min(_MOST_TOKENS, max(1, self._context // 4), *filter(None, limits))
        self._enough = min(self.most_tokens, _ENOUGH_TOKENS)
        self._request = f"{_REQUEST} Use at most {ceil(self._enough / _TOKENS_PER_WORD)} words."
        self._in_place = self._task_in_place()

    def prompts(self) -> list[Prompt]:
        """Those of the first round, which is mostly the only one."""
        build = partial(self.pipeline.prompts, scope=self._scope, adjustments=self._adjustments)
        return [prompt for task in self._first_tasks() for prompt in build(task)]

    def job(self) -> "SummaryJob":
        return SummaryJob(self, self._jobs(self._first_tasks()), is_in_place=bool(self._in_place))

    def jobs_for_text(self, text: str | None = None) -> list[Job]:
        """Without a text, for that of the history."""
        return self._jobs(self._tasks_for_text(self._history_text() if text is None else text))

    def _first_tasks(self) -> list[Task]:
        return [self._in_place] if self._in_place else self._tasks_for_text(self._history_text())

    def _jobs(self, tasks: Sequence[Task]) -> list[Job]:
        jobs = (self.pipeline.job(task, self._scope, self._adjustments) for task in tasks)
        return [_CheckedJob(job, is_strict=self._adjustments.is_strict) for job in jobs]

    def as_cut_off(self, summary: str) -> str:
        """It has lost the latest facts, so the history's own end follows it."""
        self._adjustments.add("messages", "The summary of `messages` was cut off.")
        end = _as_text(self.history).encode()[-ceil(self.most_tokens / 2) :].decode(errors="ignore")
        return f"{summary}\n\n{_LOST_END}\n\nThe conversation ended with:\n...{end}"

    def _task_in_place(self) -> Task | None:
        messages = (*self.history, Message("user", (self._request,)))
        source = replace(self._source, messages=messages, tool_strict_level="auto")
        with suppress(InvalidRequest):  # It is too long, or a strict model cannot write it.
            room = self._context - self._length(source, must_fit=True)
            return self._with_room(source, room) if room >= self._enough else None
        return None

    def _length(self, source: Conversation, *, must_fit: bool = False) -> int:
        """It may not be used, so its adjustments are not yet the request's."""
        task, trial = self._task, Adjustments(strict=self._adjustments.is_strict)
        prompts = self.pipeline.prompts(
            replace(task, source=source, sampling={}), self._scope, trial, must_fit=must_fit
        )
        return len(prompts[0].ids)

    def _with_room(self, source: Conversation, room: int) -> Task:
        most, budget = min(room, self.most_tokens), self._task.thinking_budget
        if self.pipeline.model_format.reasons:  # A thought must not use up the summary's room.
            budget = most // 2 if budget is None else min(budget, most // 2)
        sampling = {**self._task.sampling, "max_tokens": most}
        return replace(self._task, source=source, sampling=sampling, thinking_budget=budget)

    def _history_text(self) -> str:
        if self.has_images:
            self._adjustments.add("messages", "The history is summarised without its images.")
        return _as_text(self.history)

    def _about(self, text: str) -> Conversation:
        message = Message("user", (f"<conversation>\n{text}\n</conversation>\n\n{self._request}",))
        return replace(self._source, messages=(message,), tools=(), tool_choice="auto")

    def _tasks_for_text(self, text: str) -> list[Task]:
        frame = self._length(self._about(""))
        if (free := self._context - frame) < _FEWEST_FREE_TOKENS:
            raise ContextOverflow(self._context, frame, _FEWEST_FREE_TOKENS)
        reply = min(self.most_tokens, free // 4)  # So that each round has a third as many pieces.
        room = free - reply

        def pieces(text: str) -> Iterator[str]:
            tokens = len(text) // _CHARACTERS_PER_TOKEN
            if tokens <= room and (tokens := self._length(self._about(text)) - frame) <= room:
                yield text
            else:
                for part in _divided(text, ceil(1.05 * tokens / room)):
                    yield from pieces(part)

        tasks: list[Task] = []
        for piece in pieces(text):
            tasks.append(self._with_room(self._about(piece), reply))
            check_limit(len(tasks), self.pipeline.settings, "max_choices", "messages")
        return tasks


def _as_text(history: Sequence[Message]) -> str:
    return "\n\n".join(_turn_as_text(each) for each in history if not each.is_instruction)


def _turn_as_text(message: Message) -> str:
    """Reasoning is left out, as most templates leave out that of past turns."""
    said = "\n".join(part if isinstance(part, str) else _NO_IMAGE for part in message.parts)
    calls = [f"[calls {call.name} with {call.arguments}]" for call in message.calls]
    return f"{message.role}: " + "\n".join(filter(None, [said, *calls]))


def _divided(text: str, count: int) -> Iterator[str]:
    """Into about equal parts, which end with a line or a word where one is near."""
    size, ends = len(text) // count, [0]
    for number in range(1, count):
        end = number * len(text) // count
        near = (text.rfind(gap, end - size // 32, end) + 1 for gap in "\n ")
        ends.append(next(filter(None, near), end))
    return (text[start:end] for start, end in pairwise([*ends, len(text)]))


class _SummaryCheck(Outlet):
    """A client gives up its history for the summary, so there has to be one."""

    def __init__(self, outlet: Outlet, *, must_be_whole: bool) -> None:
        self._outlet = outlet
        self._must_be_whole = must_be_whole
        self._has_text = False

    async def deliver(self, delta: Delta) -> None:
        for event in delta.events:
            if isinstance(event, CallStart):
                raise _no_summary("The model called a tool in place of a summary.")
            self._has_text |= isinstance(event, Content) and bool(event.text.strip())
        if delta.finish and delta.finish.reason == "length" and self._must_be_whole:
            raise _no_summary("The model's summary was cut off at its limit of tokens.")
        if delta.finish and not self._has_text:
            raise _no_summary("The model's summary was empty.")
        await self._outlet.deliver(delta)


def _no_summary(cause: str) -> InvalidOutput:
    return InvalidOutput(f"{cause} Nothing was compacted, so keep the history and try again.")


class _CheckedJob(Job):
    """One prompt. As for a value that breaks its schema, a bad summary is sampled again."""

    def __init__(self, job: Job, *, is_strict: bool) -> None:
        super().__init__(job.prompts, job.choices, job.group)
        self.transcripts = job.transcripts
        self._is_strict = is_strict

    def _checked(self, outlet: Outlet, choice: Choice) -> Outlet:
        """A model that never stops in time must not strand a conversation, so it has two tries."""
        has_another_try = not choice.rejected_tokens and choice.sampling.temperature > 0
        return _SummaryCheck(outlet, must_be_whole=self._is_strict or has_another_try)


class SummaryJob(Job):
    """It has the choices of all its rounds, which its usage so counts, but yields one delta."""

    def __init__(self, summariser: Summariser, first: list[Job], *, is_in_place: bool) -> None:
        super().__init__(first[0].prompts, first[0].choices, first[0].group)
        self.history = summariser.history
        self.context_length = summariser.pipeline.context_length
        self.is_cut_off = False
        self._summariser = summariser
        self._is_in_place = is_in_place
        self._jobs: list[Job] = []
        self._add(first)

    def _add(self, jobs: list[Job]) -> None:
        self._jobs += jobs
        self.prompts = [prompt for job in self._jobs for prompt in job.prompts]
        self.choices = [choice for job in self._jobs for choice in job.choices]
        self.transcripts = [each for job in self._jobs for each in job.transcripts]
        for index, transcript in enumerate(self.transcripts):
            transcript.index = index

    def transcripts_of(self, deltas: Sequence[Delta]) -> list[Transcript]:
        """Those that failed are left to be recorded as aborted."""
        return [each for each in self.transcripts if deltas and each.choice.finish]

    async def run(self, outlet: Outlet) -> None:
        await outlet.deliver((await self.collect(self._summariser.pipeline.settings))[0])

    async def collect(self, limits: Limits) -> list[Delta]:
        for_text, jobs = self._summariser.jobs_for_text, self._jobs.copy()
        try:
            summaries = await self._round(jobs, limits)
        except (InvalidOutput, ContextOverflow):  # Only the engine knows the size of images.
            if not self._is_in_place:
                raise
            self._is_in_place = False
            self._add(jobs := await compute(for_text, is_slow=True))
            summaries = await self._round(jobs, limits)
        while len(jobs) > 1 and _answer_tokens(jobs) > self._summariser.most_tokens:
            count, jobs = len(jobs), await compute(partial(for_text, summaries), is_slow=True)
            if len(jobs) >= count:
                raise _no_summary("The model's summaries were no shorter than their texts.")
            self._add(jobs)
            summaries = await self._round(jobs, limits)
        self.is_cut_off = any(finish.reason == "length" for finish in self.finishes)
        if self.is_cut_off:
            summaries = await compute(partial(self._summariser.as_cut_off, summaries))
        if not self._is_in_place and self._summariser.has_images:
            summaries += f"\n\n{_UNSEEN_IMAGES}"
        return [Delta(0, [Content(summaries)], [], [], Finish("stop"))]

    async def _round(self, jobs: Sequence[Job], limits: Limits) -> str:
        summaries = dict.fromkeys(jobs, "")

        async def run(job: Job) -> None:
            job.group.is_patient = self.group.is_patient
            job.choices[0].pace.timings = self.choices[0].pace.timings
            summaries[job] = fold((await job.collect(limits))[0].events).content or ""

        await in_tasks(run, jobs)
        return "\n\n".join(map(str.strip, summaries.values()))


def _answer_tokens(jobs: Sequence[Job]) -> int:
    return sum(usage.output_tokens - usage.reasoning_tokens for usage in map(Job.usage, jobs))
