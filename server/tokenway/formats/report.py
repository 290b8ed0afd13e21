"""What was detected about a model, and what looks wrong: for `tokenway check` and the log."""

from typing import Any

from tokenway.formats.detect import Decision, Probes, template_writes_bos, tokenizer_adds_bos
from tokenway.formats.model_format import ModelFormat


def findings(model_format: ModelFormat) -> dict[str, str]:
    template = model_format.template.value
    stops = [
        f"{id} {model_format.vocabulary.decode([id])} ({model_format.stop_sources[id]})"
        for id in sorted(model_format.stop_ids)
    ]
    probes = Probes(template)
    if model_format.purpose != "generate":
        purpose, length = model_format.purpose, model_format.context_length
        return {"purpose": f"to {purpose} texts of up to {length} tokens"}
    return {
        "template": _explained(model_format.template),
        "reasoning parser": _explained(model_format.reasoning),
        "tool-call parser": _explained(model_format.calls),
        "stop ids": "; ".join(stops + [repr(text) for text in model_format.stop_strings]) or "none",
        "BOS": _explained(model_format.bos),
        "BOS written by": _bos_writer(model_format),
        "thinking switch": "yes" if model_format.switches_thinking else "no",
        **template.findings(),
        "system text": "see below" if probes.system_problem() else "kept",
        "tools in the prompt": "yes" if probes.shows_tools() else "no",
        "images": "yes" if template.takes_images else "no",
        "tokenizer": model_format.files.tokenizer_origin or "as transformers loads it",
        "encoder": model_format.encoder.plain.library,
    }


def _explained(decision: Decision[Any]) -> str:
    return f"{decision.name}: {decision.reason}"


def _bos_writer(model_format: ModelFormat) -> str:
    template, text = model_format.template.value, model_format.files.special_tokens.get("bos_token")
    has_bos = model_format.bos.value is not None
    if not has_bos and text and Probes(template).two_turns().count(text) > 1:
        return f"nobody: {text} opens every turn"
    if not template_writes_bos(template):
        return "tokenway, as the template leaves it out" if has_bos else "nobody"
    if tokenizer_adds_bos(model_format.files):
        return "the template; a plain encode() would double it"
    if model_format.files.asks_for_bos:
        return (
            "the template; a plain encode() adds none, but a loader that obeys add_bos_token does"
        )
    return "the template; a plain encode() adds none"


def warnings(model_format: ModelFormat) -> list[str]:
    template, probes = model_format.template.value, Probes(model_format.template.value)
    if model_format.purpose != "generate":
        return []
    if not model_format.has_template:
        return ["There is no chat template, so only /v1/completions works. Give --chat-template."]
    found = []
    if not probes.two_turns():
        found.append("The template fails on a plain conversation.")
    elif problem := probes.system_problem():
        found.append(problem)
    found += _unread(model_format)
    if not probes.shows_tools():
        found.append("The template drops tools.")
    plans = (model_format.repairs.plan(with_tools=with_tools) for with_tools in (True, False))
    if subjects := dict.fromkeys(repair.subject for plan in plans for repair in plan):
        found.append(
            f"The template cannot write: {'; '.join(subjects)}. Unless the model is strict, such "
            "requests are rearranged, and replies name them as adjusted."
        )
    if not model_format.stop_ids and not model_format.stop_strings:
        found.append("There is no stop token, so replies run until max_tokens.")
    lists = {"stop_token_ids": template.stop_ids, "system_prefix_token_ids": template.prefix_ids}
    for field, ids in lists.items():
        if outside := [id for id in ids if id >= model_format.vocabulary_size]:
            found.append(f"The template's {field} {outside} are not in this vocabulary.")
    if not model_format.encoder.splits_exactly:
        found.append("This tokenizer cannot encode by piece, so every prompt is encoded whole.")
    return found


def _unread(model_format: ModelFormat) -> list[str]:
    parsers, found = model_format.parsers, []
    advice = "Declare the format in a file for --format-file."
    if parsers.misses_thought:
        found.append(
            "The template writes reasoning that cannot be read back, so it arrives in the answer. "
            f"Replies name `reasoning` as adjusted, and a strict model refuses. {advice}"
        )
    elif parsers.misreads_answer:
        found.append(
            f"The reasoning parser {model_format.reasoning.name} does not read back the template's "
            f"answers exactly, so replies may hold markup. {advice}"
        )
    if parsers.ignores_response_template:
        found.append("Not all of the tokenizer's response_template can be followed. " + advice)
    if model_format.calls.value is None:
        cause = "The template writes calls that cannot be read back"
        way = "is told how to write them" if parsers.call_parser else "writes them as text"
        served = f"the model {way}. Replies name `tools` as adjusted, and a strict model refuses"
        outcome = "requests with tools are refused" if parsers.loses_calls else served
        found.append(
            f"{cause if parsers.misreads_calls else 'No call format is known'}, so {outcome}. "
            f"{advice[:-1]}, or name a --tool-call-parser."
        )
    elif parsers.misreads_calls:
        found.append(
            f"The tool-call parser {model_format.calls.name} does not read back all calls that the "
            "template writes. Replies name `tools` as adjusted, and a strict model refuses. "
            + advice
        )
    elif parsers.misses_call_after_text:
        found.append(f"Calls have no marker, so one that follows text arrives as text. {advice}")
    return found
