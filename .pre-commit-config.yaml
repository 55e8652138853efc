# The quick part of `make lint`, with the same tools, so that the two cannot disagree.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        language: system
        entry: .venv/bin/ruff check --fix --force-exclude
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        language: system
        entry: .venv/bin/ruff format --force-exclude
        types_or: [python, pyi, markdown]
      - id: clang-format
        name: clang-format
        language: system
        entry: clang-format -i
        files: \.([ch]pp|cuh?)$
      - id: layers
        name: each layer includes only those before it
        language: system
        entry: scripts/check-layers
        files: ^(cli|examples|include|libtorch|python|src)/
        pass_filenames: false
