"""The checks that a contributor gets: the GitHub workflow, and the hooks of pre-commit."""

import os

import pytest
import yaml

from tests.deploy.tools import run
from tests.support.models import ROOT

pytestmark = pytest.mark.deploy

WORKFLOW = ROOT / ".github/workflows/checks.yaml"


def test_actionlint_finds_nothing():
    assert run("actionlint", WORKFLOW) == ""


def test_the_workflow_and_the_hooks_call_the_same_scripts():
    names = yaml.safe_load(WORKFLOW.read_text())["jobs"]["check"]["strategy"]["matrix"]["script"]
    (local,) = yaml.safe_load((ROOT / ".pre-commit-config.yaml").read_text())["repos"]
    scripts = [hook["entry"] for hook in local["hooks"]]
    assert scripts == [f"scripts/{name}" for name in names]
    assert all(os.access(ROOT / script, os.X_OK) for script in scripts)
