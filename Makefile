PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(abspath .tools)/bin:$(PATH)

.PHONY: demo test lint export exports-match lab docs test-install speed

demo: $(VENV)/.installed
	neural-encoding demo --out demo

# One thread a worker: many small tests side by side are faster than one wide test at a time.
test: export NEURAL_ENCODING_QUIET = 1
test: lint exports-match
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && export NEURAL_ENCODING_CACHE="$$cache" OMP_NUM_THREADS=1 \
		&& nbdev_test --n_workers 2 && pytest -n 2 --dist loadgroup

lint: $(VENV)/.dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports

# nbdev leaves the modules of deleted notebooks behind, so start from an empty package.
export: $(VENV)/.dev
	find neural_encoding -name '*.py' -delete
	nbdev_export

exports-match: $(VENV)/.dev
	copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -r nbs settings.ini pyproject.toml "$$copy" \
		&& (cd "$$copy" && nbdev_export) && diff -r -x __pycache__ -x py.typed "$$copy/neural_encoding" neural_encoding

lab: $(VENV)/.dev
	jupyter lab nbs

# Needs Quarto. Also rewrites README.md from nbs/index.ipynb.
docs: $(VENV)/.dev
	rm -rf _proc
	nbdev_docs
	nbdev_readme
	perl -pi -e 's{\]\((?=\d_|images/)}{](nbs/}g' README.md
	python scripts/check_links.py _docs

test-install: $(VENV)/.dev
	scripts/test_install.sh

# About 70 minutes on two cores, and 13 GB of disk.
speed: $(VENV)/.dev
	for name in training_step training_memory inference ridge romp gaussian_fields permutations \
		prepare_nsd rf_ridge_scale interfaces; do \
		python benchmarks/$$name.py || exit; done

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: settings.ini setup.py | $(VENV)/bin/pip
	$(VENV)/bin/pip install -e .
	touch $@

$(VENV)/.dev: settings.ini setup.py | $(VENV)/bin/pip
	$(VENV)/bin/pip install -e '.[dev]'
	touch $@ $(VENV)/.installed
