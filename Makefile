VERSION := $(shell cat .python-version)
# pyenv reads that file too. Without pyenv, the version's own command is the sure way to it.
PYTHON ?= python$(VERSION)
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(abspath .tools)/bin:$(PATH)

.PHONY: demo test test-notebooks test-slow lint export exports-match lab docs test-install speed

demo: $(VENV)/.installed
	neural-encoding demo --out demo

# These draw the papers' figures from dozens of example fits. tests/test_papers.py runs their cells on two studies.
EXAMPLES := _(atten_rf|icfvem)_(table|figure)_|^51_examples
IN_A_NEW_CACHE := cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && NEURAL_ENCODING_CACHE="$$cache"

# One thread a worker: many small tests side by side are faster than one wide test at a time.
test test-notebooks test-slow: export OMP_NUM_THREADS = 1
test test-notebooks test-slow: export NEURAL_ENCODING_QUIET = 1
# Many tests start a process, which would compile the package anew.
test test-slow: export PYTHONDONTWRITEBYTECODE =

test: $(VENV)/.dev
	$(MAKE) -j2 test-notebooks lint exports-match
	$(IN_A_NEW_CACHE) pytest -n 2 --dist loadgroup -m "not slow"

test-notebooks: $(VENV)/.dev
	$(IN_A_NEW_CACHE) nbdev-test --n-workers 2 --skip-file-re '^[_.]|$(EXAMPLES)'

test-slow: $(VENV)/.dev
	$(IN_A_NEW_CACHE) nbdev-test --n-workers 2 --file-re '$(EXAMPLES)'
	$(IN_A_NEW_CACHE) pytest -n 2 --dist loadgroup -m slow

lint: $(VENV)/.dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports

# nbdev leaves the modules of deleted notebooks behind, so start from an empty package.
export: $(VENV)/.dev
	find neural_encoding -name '*.py' -delete
	nbdev-export

exports-match: $(VENV)/.dev
	copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -r nbs settings.ini pyproject.toml "$$copy" \
		&& (cd "$$copy" && nbdev-export) && diff -r -x __pycache__ -x py.typed -x assets "$$copy/neural_encoding" neural_encoding

lab: $(VENV)/.dev
	jupyter lab nbs

# Needs Quarto. Also rewrites README.md from nbs/index.ipynb.
# With workers, nbdev hands Quarto the pages one by one, and Quarto reads the whole project again for each.
docs: $(VENV)/.dev
	rm -rf _proc
	nbdev-docs --n-workers 0
	nbdev-readme
	perl -pi -e 's{\]\((?=\d_|images/)}{](nbs/}g' README.md
	python scripts/check_links.py _docs

test-install: $(VENV)/.dev
	scripts/test_install.sh

# A few hours on two cores, and 40 GB of disk. The two variables, where a site sets them, would slow the peers.
speed: $(VENV)/.dev
	for name in training_step training_memory inference ridge banded_ridge romp gaussian_fields permutations \
		prepare_nsd rf_ridge_scale whole_cortex forecasts under_load interfaces; do \
		env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python benchmarks/$$name.py || exit; done

# An environment of another Python lacks this file, and is made anew.
$(VENV)/bin/python$(VERSION):
	@$(PYTHON) -c 'import sys, ensurepip; sys.exit(not sys.version.startswith("$(VERSION)."))' 2>/dev/null || { echo \
		"Install Python $(VERSION) with venv (python.org, or: pyenv install $(VERSION)), or name it: make PYTHON=/path/to/it" >&2; exit 1; }
	$(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)

$(VENV)/.installed: settings.ini setup.py pyproject.toml $(VENV)/bin/python$(VERSION)
	$(VENV)/bin/pip install -e .
	touch $@

$(VENV)/.dev: settings.ini setup.py pyproject.toml $(VENV)/bin/python$(VERSION)
	$(VENV)/bin/pip install -e '.[dev]'
	touch $@ $(VENV)/.installed
