import pytest

from tests.deploy.kubelet import Pod
from tokenway.cli.main import parse_arguments, sources_of


@pytest.fixture
def config_in(tmp_path, monkeypatch):
    """A function that gives what tokenway would read in a pod."""

    def read(objects, component):
        pod = Pod(objects, component, tmp_path)
        for name, value in pod.environment.items():
            monkeypatch.setenv(name, value)
        return sources_of(parse_arguments(["serve", *pod.arguments])).load()

    return read
