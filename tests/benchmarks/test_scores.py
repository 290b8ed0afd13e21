"""The benchmark on BFCL gives right and wrong replies the scores that they should have."""

import json
from collections import Counter
from math import comb

import pytest

from benchmarks import bfcl, intervals, scores
from tests.support.gateway import NAME
from tests.support.requests import hermes

pytestmark = pytest.mark.slow

REFUSAL = "I cannot do that."
FIRST = (
    "simple_python simple_java simple_javascript multiple parallel parallel_multiple irrelevance"
).split()
"""The categories of a sample's first cases."""


def an_answer(allowed):
    """BFCL lists the right values of each key, and "" among them if it may be left out."""
    if isinstance(allowed, dict):
        return {key: an_answer(values[0]) for key, values in allowed.items() if "" not in values}
    return list(map(an_answer, allowed)) if isinstance(allowed, list) else allowed


def right_calls(case):
    def spelled(value):
        is_code = "java" in case.category and not isinstance(value, str)
        return json.dumps(value) if is_code else value

    return [
        (name.replace(".", "_"), {key: spelled(v) for key, v in an_answer(arguments).items()})
        for call in case.answer or ()
        for name, arguments in call.items()
    ]


def written(calls):
    objects = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects) or REFUSAL


@pytest.fixture(scope="module")
def order():
    return bfcl.shuffled(0)


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Runs the command, and returns its tables' rows by their first cells."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(count, *flags, **urls):
        words = [NAME, f"--cases={count}", "--concurrency=1", f"--output={tmp_path}", *flags]
        scores.main([*words, *(f"--server={name}={url}/v1" for name, url in urls.items())])
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
        return {label: cells for label, *cells in rows}

    return run


def test_right_wrong_and_failed_replies_are_counted(gateway, order, run, tmp_path):
    cases = order[: len(FIRST)]
    assert [case.category for case in cases] == FIRST
    right = [right_calls(case) for case in cases]
    good = gateway("qwen", *map(written, right))
    bad = gateway(
        "qwen",
        written([(right[0][0][0], {})]),
        REFUSAL,
        [RuntimeError("The engine broke.")],
        written(right[3]),
        written(right[4][1:]),
        written(right[5][::-1]),
        hermes("no_such_tool"),
        max_logprobs=3,  # Any other setting makes it another server.
    )
    rows = run(len(cases), good=good.url, bad=bad.url)
    assert [rows[category][1:] for category in FIRST] == [["1", each] for each in "0001010"]
    assert rows["Accuracy"] == ["100.0% (64.6% to 100.0%)", "28.6% (8.2% to 64.1%)"]
    assert rows["Cases gained and lost against good"] == ["", "0 and 5"]
    assert rows["Difference in points"] == ["", "-71.4 (-100.0 to -10.8)"]
    assert rows["Failed requests, counted as wrong"] == ["0", "1"]
    total, fitting = sum(map(len, right)), sum(map(len, right[3:])) - 1
    assert rows["Calls that fit their schema"] == [
        f"100.0% ({total} of {total})",
        f"{fitting / (fitting + 2):.1%} ({fitting} of {fitting + 2})",
    ]
    differing = json.loads((tmp_path / "disagreements.json").read_text())
    assert [each["case"] for each in differing] == [cases[n].id for n in (0, 1, 2, 4, 6)]
    assert differing[1]["servers"]["bad"]["choice"]["message"]["content"] == REFUSAL
    assert differing[2]["servers"]["bad"]["fault"].startswith("HTTP 500")


def test_a_second_run_asks_only_for_what_is_missing(gateway, order, run, tmp_path):
    first, second, third = (written(right_calls(case)) for case in order[:3])
    client = gateway("qwen", first, [RuntimeError("The engine broke.")])
    assert run(2, one=client.url)["Right"] == ["1"]
    with (tmp_path / "one.jsonl").open("a") as file:
        file.write('{"case": "cut by a ki')
    client.engine.play(second, third)
    assert [run(3, one=client.url)["Right"] for _ in range(2)] == [["3"], ["3"]]
    assert len(client.engine.requests) == 2
    rows = run(3, "--max-tokens=2", one=client.url)
    assert (rows["Right"], rows["Replies cut off"]) == (["0"], ["3"])


def test_a_failed_request_is_wrong_even_where_no_call_is_right(gateway, run):
    client = gateway("qwen", REFUSAL)
    rows = run(len(FIRST), there=client.url, elsewhere=f"{client.url}/nowhere")
    assert rows["irrelevance"] == ["1", "1", "0"]
    assert rows["Failed requests, counted as wrong"] == ["0", f"{len(FIRST)}"]


def test_the_checker_judges_the_values_and_not_only_the_names(order):
    name, arguments = right_calls(order[0])[0]
    texts = [json.dumps(arguments), json.dumps(dict.fromkeys(arguments, "other")), "{", "[]"]
    faults = [order[0].fault_in([{"name": name, "arguments": text}]) for text in texts]
    assert [fault is None for fault in faults] == [True, False, False, False]


def test_a_sample_has_each_category_in_proportion(order):
    sizes = Counter(case.category for case in order)
    assert (len(sizes), len({case.id for case in order})) == (13, 3641)
    for count in (13, 100, 1000):
        found = Counter(case.category for case in order[:count])
        for category, size in sizes.items():
            assert found[category] >= 1
            assert abs(found[category] - size * count / len(order)) < 3


def test_the_intervals_have_their_published_values():
    """From Newcombe (1998), and from Fagerland, Lydersen and Laake (2014)."""
    assert intervals.of_share(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert intervals.of_share(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert intervals.of_paired_difference(1, 7, 21) == pytest.approx((-0.508, -0.013), abs=1e-3)


@pytest.mark.parametrize(("up", "down"), [(0.05, 0.05), (0.1, 0.02), (0.1, 0.4)])
def test_a_paired_interval_holds_the_true_difference_in_95_of_100_samples(up, down):
    total, covered = 100, 0
    for gained in range(total + 1):
        for lost in range(total + 1 - gained):
            low, high = intervals.of_paired_difference(gained, lost, total)
            ways = comb(total, gained) * comb(total - gained, lost)
            chance = ways * up**gained * down**lost * (1 - up - down) ** (total - gained - lost)
            covered += chance * (low <= up - down <= high)
    assert 0.945 < covered < 0.975
