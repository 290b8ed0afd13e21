"""The alert rules, by promtool. test_pods.py finds their series on a real Prometheus."""

import shutil
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import RULES, attempt, of_kind, render, run

pytestmark = pytest.mark.deploy


def rules_of(release):
    objects = render(release, prometheusRule={"enabled": True})
    return yaml.safe_dump(objects["PrometheusRule", release]["spec"])


def run_cases(rules, folder):
    (folder / "rules.yaml").write_text(rules)
    run("promtool", "check", "rules", folder / "rules.yaml")
    cases = shutil.copy(Path(__file__).with_name("alerts.yaml"), folder)
    return attempt("promtool", "test", "rules", cases)


@pytest.mark.parametrize("source", ["file", "chart"])
def test_the_rules_alert_in_just_the_right_cases(source, tmp_path):
    result = run_cases(RULES.read_text() if source == "file" else rules_of("tokenway"), tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_release_does_not_alert_for_another(tmp_path):
    result = run_cases(rules_of("tokenway-other"), tmp_path)
    assert (result.stdout + result.stderr).count("got:[]") == 2


def test_the_operators_kind_is_left_out_unless_asked_for():
    assert not of_kind(render(), "PrometheusRule")
