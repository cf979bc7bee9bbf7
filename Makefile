PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= In two sentences, what is a Mixture-of-Experts model?

BIN := .venv/bin
VENV := .venv/.installed
# Each tests/tools/NAME.sh fills .tools/NAME with something that the slow tests run.
TOOLS := $(patsubst tests/tools/%.sh,.tools/%/.installed,$(wildcard tests/tools/*.sh))

# Slow tests that keep about one core busy run in two lanes. The rest start clusters, and run alone.
LANE_1 := tests/frontends
LANE_2 := tests/checkpoint tests/kernels tests/router tests/wire tests/test_package.py

.PHONY: demo test test-slow lane-1 lane-2 lint install tools

demo: export PROMPT := $(PROMPT)
demo: $(VENV)
	$(BIN)/moeserve generate $(MODEL) "$$PROMPT" --shards 2 --route router

test: $(VENV)
	$(BIN)/pytest -m "not slow"

test-slow: $(VENV) $(TOOLS)
	$(MAKE) --jobs=2 --output-sync lane-1 lane-2
	$(BIN)/pytest -m slow $(addprefix --ignore=,$(LANE_1) $(LANE_2))

lane-1 lane-2: lane-%:
	$(BIN)/pytest -m slow $(LANE_$*)

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)

tools: $(TOOLS)

# A CUDA build of torch requires one exact triton, so there the pin on triton has to give way.
$(VENV): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep '^torch' constraints.txt)"
	if $(BIN)/pip show torch | grep -q '^Requires:.*triton'; \
	then grep -v '^triton' constraints.txt; else cat constraints.txt; fi > .venv/constraints.txt
	$(BIN)/pip install --quiet -c .venv/constraints.txt -e '.[server,transformers,dev]'
	touch $@

.tools/%/.installed: tests/tools/%.sh | $(VENV)
	bash $< $(@D)
	touch $@
