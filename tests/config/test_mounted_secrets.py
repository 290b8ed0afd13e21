"""Secrets that reach a setting from beside the file, as a cluster hands them over."""

import pytest
import yaml
from valkey.asyncio.connection import parse_url

from tokenway.config.sources import Sources, stamps_of
from tokenway.core.errors import SetupError


def store_with_password(url, password):
    flags = {"model": "org/model", "store": url, "store_password": password}
    return Sources(flags).load().server.store.get_secret_value()


@pytest.mark.parametrize(("user", "start"), [(None, "valkey://"), ("app", "rediss://app@")])
def test_the_stores_password_needs_no_escaping(user, start):
    found = parse_url(store_with_password(f"{start}cache:6380/2", "a/b+c@d:\\1%41 #"))
    assert (found.get("username"), found["password"]) == (user, "a/b+c@d:\\1%41 #")
    assert (found["host"], found["port"], found["db"]) == ("cache", 6380, 2)


@pytest.mark.parametrize("url", ["valkey://:own@cache/0", "valkey://u:own@cache", "sqlite:///a.db"])
def test_a_store_that_needs_no_password_stays_as_it_is(url):
    assert store_with_password(url, "other") == url


def load_with_key_file(folder):
    entries = [{"model": "org/a", "upstream_api_key_file": str(folder / "key")}, {"model": "org/b"}]
    (path := folder / "config.yaml").write_text(
        yaml.safe_dump({"upstream_api_key": "general", "models": entries})
    )
    return Sources(path=path).load()


def test_a_models_upstream_key_comes_from_a_watched_file(tmp_path):
    (tmp_path / "key").write_text("own\n")
    config = load_with_key_file(tmp_path)
    assert [m.upstream_api_key.get_secret_value() for m in config.models] == ["own", "general"]
    (tmp_path / "key").write_text("another\n")
    assert stamps_of(config.stamps) != config.stamps


@pytest.mark.parametrize(("text", "fault"), [(None, "cannot read"), ("\n", "must hold one key")])
def test_a_bad_upstream_key_file_is_reported_with_its_entry(tmp_path, text, fault):
    if text:
        (tmp_path / "key").write_text(text)
    with pytest.raises(SetupError, match=rf"models\[0\].*{fault}"):
        load_with_key_file(tmp_path)
