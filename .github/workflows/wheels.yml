name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --out dist
          manylinux: "2_28"
      - name: Run the main job from the wheel
        run: |
          pip install dist/*.whl
          tokpack tokenize examples/sample.jsonl --tokenizer openai-community/gpt2 --output out
          tokpack verify out
          tokpack pack out --seq-len 128
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist

  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - name: Build from the source distribution
        run: |
          python3 -m venv clean
          clean/bin/pip install dist/*.tar.gz
          clean/bin/tokpack --version
      - uses: actions/upload-artifact@v4
        with:
          name: source
          path: dist
