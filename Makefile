# Every target sets up what it needs, under .envs/. They take Rust, and Python 3.11 or later for the tokenizers 1.0 of the tests.
DEV := .envs/dev/bin
export PYO3_BUILD_EXTENSION_MODULE := 1
export PYO3_PYTHON := $(abspath $(DEV)/python)

# One build serves the wheel, the Rust tests and the check of the MIR.
export RUSTC_WORKSPACE_WRAPPER := $(abspath .ci/emit-mir)

# uv installs no bytecode. If Python may not keep any, each process of a test compiles PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

# A process for each core, and one more, since many tests wait for servers. More threads of PyTorch would gain nothing.
ON_ALL_CORES := --numprocesses $(shell expr $$(nproc) + 1) --dist worksteal
test test-interop: export OMP_NUM_THREADS := 1

.PHONY: demo test quick test-interop test-large lint docs site wheel fuzz

demo: install-dev
	$(DEV)/tokpack tokenize examples/sample.jsonl --tokenizer openai-community/gpt2 --output out/demo --overwrite
	$(DEV)/tokpack pack out/demo --seq-len 128

test: install-dev
	cargo test --release --locked --workspace -- --quiet
	$(DEV)/pytest $(ON_ALL_CORES) -q

# Links the working tree into the environment, until the next target installs a wheel there.
quick:
	envs/make dev
	VIRTUAL_ENV=$(abspath .envs/dev) PATH=$(abspath .envs/uv/bin):$$PATH $(DEV)/maturin develop --release --uv
	$(DEV)/pytest -q --exitfirst --failed-first $(ARGS)

test-interop: install-trainers install-olmo .envs/seaweedfs/bin/weed
	.envs/trainers/bin/python -m pytest $(ON_ALL_CORES) -q tests/interop --ignore tests/interop/test_olmo.py
	.envs/olmo/bin/python -m pytest -q tests/interop/test_olmo.py

# Their environments take 20 GB together, so `.ci/run` leaves these out. Run them after a change to an adapter.
# The oldest PyTorch cannot compile transformers' own LFM2 to one graph, even without tokpack, so that test is left out there.
test-large: $(addprefix install-,titan training oldest trainers llamafactory axolotl unsloth)
	.envs/titan/bin/python -m pytest -q tests/large/test_titan.py
	.envs/uv/bin/uv pip install --quiet --python .envs/titan/bin/python --no-deps --target .envs/titan-0.5 torchtitan==0.5.0
	PYTHONPATH=$(abspath .envs/titan-0.5) .envs/titan/bin/python -m pytest -q tests/large/test_titan.py
	.envs/training/bin/python -m pytest -q $(addprefix tests/large/test_,deepspeed.py liger.py slow_link.py)
	LD_LIBRARY_PATH=$(abspath .envs/oldest/lib) .envs/oldest/bin/python -m pytest -q tests/stores/test_export.py tests/stores/test_report.py \
		$(addprefix tests/interop/test_,prepare.py loss.py hf_trainer.py lightning.py) \
		--deselect tests/interop/test_prepare.py::test_a_padded_batch_still_compiles_to_one_graph
	.envs/llamafactory/bin/python -m pytest -q tests/large/test_llamafactory.py
	.envs/axolotl/bin/python -m pytest -q tests/large/test_axolotl.py
	.envs/unsloth/bin/python -m pytest -q tests/large/test_unsloth.py

lint: install-dev .envs/actionlint/bin/actionlint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(DEV)/python .ci/check_layers.py
	cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/python -m mypy.stubtest tokpack._native --mypy-config-file pyproject.toml --allowlist .ci/stubtest-allowlist
	$(DEV)/lint-imports --no-cache
	$(DEV)/python .ci/check_mir.py
	PATH=$(abspath .envs/actionlint/bin):$$PATH actionlint

docs: install-dev
	$(DEV)/python docs/options.py > docs/options.md
	$(DEV)/python docs/packed_row.py > docs/packed-row.svg

# Writes out/site. A broken link or a docstring that does not fit its function fails it.
site: install-site
	.envs/site/bin/python docs/site/gather.py
	.envs/site/bin/zensical build --clean --strict
	.envs/site/bin/pytest -q --noconftest tests/docs/site

wheel:
	envs/make dev
	rm -rf dist
	$(DEV)/maturin build --release --interpreter $(DEV)/python --out dist

install-%: wheel
	envs/make $*
	.envs/uv/bin/uv pip install --quiet --python .envs/$*/bin/python --reinstall-package tokpack dist/*.whl

# The S3 server of the tests. It takes micromamba, or SeaweedFS's `weed` on the path.
.envs/seaweedfs/bin/weed:
	if command -v weed; then mkdir -p $(@D) && ln -s "$$(command -v weed)" $@; \
	else micromamba create --quiet --yes --prefix $(abspath .envs/seaweedfs) --channel conda-forge seaweedfs; fi

# Likewise micromamba, or actionlint on the path. It checks the workflows' scripts with shellcheck.
.envs/actionlint/bin/actionlint:
	if command -v actionlint; then mkdir -p $(@D) && ln -s "$$(command -v actionlint)" $@; \
	else micromamba create --quiet --yes --prefix $(abspath .envs/actionlint) --channel conda-forge actionlint shellcheck; fi

# Takes cargo-fuzz.
FUZZ_SECONDS ?= 600
fuzz:
	for target in $$(cargo fuzz list); do fuzz/run $$target $(FUZZ_SECONDS) || exit; done
