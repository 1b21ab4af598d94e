# These run from the active environment: pip install -e '.[dev]' && pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff check
        entry: ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        types: [python]
      - id: same-source
        name: same name, same source
        entry: pytest -q -n 0 tests/tools/test_sync.py
        language: system
        files: ^cleanrl/
        pass_filenames: false
