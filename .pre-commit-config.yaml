# `pre-commit install` runs the linters before each commit, and the quick tests before a push.
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: format, lint, types and imports
        entry: scripts/lint
        language: script
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
        stages: [pre-commit]
      - id: test
        name: quick tests
        entry: scripts/test
        language: script
        always_run: true
        pass_filenames: false
        stages: [pre-push]
