# Every target sets up what it needs, under .envs/. They take Rust, and Python 3.11 or later for the tokenizers 1.0 of the tests.
DEV := .envs/dev/bin
export PYO3_BUILD_EXTENSION_MODULE := 1
export PYO3_PYTHON := $(abspath $(DEV)/python)

.PHONY: demo test test-interop lint wheel fuzz

demo: install-dev
	$(DEV)/tokpack tokenize examples/sample.jsonl --tokenizer openai-community/gpt2 --output out/demo --overwrite
	$(DEV)/tokpack pack out/demo --seq-len 128

test: install-dev
	cargo test --release --locked --quiet --workspace
	$(DEV)/pytest -q

test-interop: install-trainers install-olmo .envs/seaweedfs/bin/weed
	.envs/trainers/bin/python -m pytest -q tests/interop --ignore tests/interop/test_olmo.py
	.envs/olmo/bin/python -m pytest -q tests/interop/test_olmo.py

lint: install-dev
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/python -m mypy.stubtest tokpack._native --mypy-config-file pyproject.toml
	$(DEV)/python .ci/check_mir.py

wheel:
	envs/make dev
	rm -rf dist
	$(DEV)/maturin build --quiet --release --interpreter $(DEV)/python --out dist

install-%: wheel
	envs/make $*
	.envs/uv/bin/uv pip install --quiet --python .envs/$*/bin/python --reinstall-package tokpack dist/*.whl

# The S3 server of the tests. It takes micromamba, or SeaweedFS's `weed` on the path.
.envs/seaweedfs/bin/weed:
	if command -v weed; then mkdir -p $(@D) && ln -s "$$(command -v weed)" $@; \
	else micromamba create --quiet --yes --prefix $(abspath .envs/seaweedfs) --channel conda-forge seaweedfs; fi

# Takes cargo-fuzz.
FUZZ_SECONDS ?= 600
fuzz:
	for target in $$(cargo fuzz list); do fuzz/run $$target $(FUZZ_SECONDS) || exit; done
