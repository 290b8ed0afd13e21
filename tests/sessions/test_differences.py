"""Where a call that starts a branch differs from its parent."""

import random

import pytest

from tests.support.sessions import Episode


@pytest.fixture
def client(gateway):
    return gateway("qwen", record="sessions")


def test_the_place_is_that_of_the_first_id_that_differs_whatever_the_calls(client):
    chance, episode, sequences, seen = random.Random(5), Episode(client), [], set()
    for _ in range(60):
        earlier = chance.choice(sequences or [[100]])
        prompt = earlier[: chance.randint(1, len(earlier) + 2)]
        prompt += chance.choices(range(100, 110), k=chance.choice([0, 0, 1]))
        count = chance.randint(1, 3)
        outputs = [chance.choices([100, 101], k=count) for _ in range(chance.randint(1, 2))]
        client.engine.play(*outputs)
        body = {"prompt": prompt, "max_tokens": count, "n": len(outputs)}
        client.ok(f"{episode.prefix}/v1/completions", **body)
        for index in range(len(sequences), len(sequences) + len(outputs)):
            call = episode.get(f"/calls/{index}")
            sequences.append(own := call["prompt_token_ids"] + call["token_ids"])
            expected = (None, None)
            if call["diverged_at"] is not None:
                other = sequences[call["parent"]]
                pairs = enumerate(zip(own, other, strict=False))
                at = next((at for at, (one, two) in pairs if one != two), None)
                if at is None:
                    expected = ("nothing" if own == other else "length", None)
                else:
                    expected = ("prompt" if at < len(prompt) else "output", at)
            assert (call["differs_in"], call["differs_at"]) == expected
            seen.add(call["differs_in"])
    assert seen == {None, "prompt", "output", "length", "nothing"}
