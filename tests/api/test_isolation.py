"""One key's prompts are not in another's prefix cache."""

import re

import pytest

from tests.support.gateway import Client, in_thread

KEYS = {"api_key": ["key-a", "key-b"]}


def salt(gateway, key, **fields):
    Client(gateway.port, key).chat(**fields)
    return gateway.engine.requests[-1].cache_salt


def test_each_key_has_its_own_salt_which_a_request_can_only_narrow(gateway):
    client = gateway("qwen", **KEYS)
    own = salt(client, "key-a")
    others = [
        salt(client, "key-b"),
        salt(client, "key-b", cache_salt=own),
        salt(client, "key-a", cache_salt="team"),
        salt(client, "key-b", cache_salt="team"),
    ]
    assert len({None, own, *others}) == 6
    with in_thread("qwen", api_key=["third", "key-a"]) as another_gateway:
        assert salt(another_gateway, "key-a") == own


@pytest.mark.parametrize("options", [{}, {**KEYS, "share_prefix_cache": True}])
def test_without_keys_or_by_a_flag_the_cache_is_shared(gateway, options):
    client = gateway("qwen", **options)
    assert salt(client, "key-a") is salt(client, "key-b") is None
    assert salt(client, "key-a", cache_salt="team") == "team"


@pytest.mark.parametrize("options", [{}, KEYS])
def test_a_salt_that_vllm_forbids_is_passed_in_a_form_that_it_takes(gateway, options):
    client = gateway("qwen", **options)
    salts = {salt(client, "key-a", cache_salt=s) for s in ("a/b", "a@b", "a\\b", "\0", "x" * 200)}
    assert len(salts) == 5
    assert all(re.fullmatch(r"\w{1,128}", each) for each in salts)
