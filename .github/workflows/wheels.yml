# Builds and tests the wheels. From a tag such as v0.2.0 it also publishes them, as CONTRIBUTING.md describes.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      # The oldest Python that the wheel is for.
      - uses: actions/setup-python@v7
        with:
          python-version: "3.10"
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --out dist
          manylinux: "2_28"
      - run: .ci/try-package dist/*.whl
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ matrix.runner }}
          path: dist

  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - run: .ci/try-package dist/*.tar.gz
      - uses: actions/upload-artifact@v7
        with:
          name: dist-source
          path: dist

  test:
    name: test the wheel for Linux x86-64
    needs: wheel
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      - uses: actions/download-artifact@v8
        with:
          name: dist-ubuntu-24.04
          path: dist
      - run: |
          envs/make dev
          .envs/uv/bin/uv pip install --python .envs/dev/bin/python dist/*.whl
          .envs/dev/bin/pytest --numprocesses auto -q

  publish:
    if: github.event_name == 'push'
    needs: [ci, wheel, source, test]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      # For trusted publishing, which needs no stored token.
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - name: Check that the tag names this version
        run: ls "dist/tokpack-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: pypa/gh-action-pypi-publish@release/v1
