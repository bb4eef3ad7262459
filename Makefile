PYTHON ?= python3
RUN = .venv/bin/python -m

# Packages are installed without bytecode, so each process would otherwise compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-amd lint bench

demo: .venv/installed
	.venv/bin/ukd run examples/conv_bias_relu.json

# A file stays with one worker, so that what its tests share is built once. The last files in order are all short.
test: .venv/installed-test
	$(RUN) pytest -n auto --dist loadfile --no-loadscope-reorder

# Tests on the first AMD GPU. The first command fails at once if there is none.
test-amd: .venv/installed-test .venv/installed-hip
	.venv/bin/ukd run examples/conv_bias_relu.json --device hip
	UKD_TEST_DEVICE=hip $(RUN) pytest -rs tests/gpu; tests=$$?; .venv/bin/ukd verify --device hip && exit $$tests

lint: .venv/installed-lint
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	.venv/bin/lint-imports

bench: .venv/installed-bench
	$(RUN) benchmarks

.venv/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit("ukd needs Python 3.11 or later: try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | .venv/bin/pip
	$(RUN) pip install --quiet --disable-pip-version-check --no-compile --editable .
	@touch $@

# The stem is one extra, or several with commas between them.
.venv/installed-%: pyproject.toml | .venv/bin/pip
	$(RUN) pip install --quiet --disable-pip-version-check --no-compile --editable ".[$*]"
	@touch $@ .venv/installed $$(echo $* | tr , '\n' | sed 's|^|.venv/installed-|')
