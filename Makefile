# Every target builds .venv first if it has to. `make help` lists them.
PYTHON ?= python3
RECIPE ?= quickstart
SET ?=
OUT ?=

VENV := .venv
BIN := $(VENV)/bin
# Without globbing, so that SET="eval.tasks=[mmlu]" reaches the program as typed.
LAB := set -f; $(BIN)/alignment-lab
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile
SCHEMES := $(basename $(notdir $(wildcard data_gen/schemes/*.yaml)))
option = $(if $(2),$(1) "$(2)")
STUDY := "$(RECIPE)" $(SET) $(call option,--out,$(OUT))
FILES := $(call option,--data,$(DATA))
BENCH := $(BIN)/python benchmarks
RUN_OF_RECIPE = $$($(LAB) where "$(RECIPE)" $(SET))

.DEFAULT_GOAL := help
.PHONY: help setup study data show $(SCHEMES) eval audit calibrate compare dry-run reproduce remedies test test-quick lint bench gpu-check

help:
	@echo 'make TARGET [RECIPE=quickstart] [SET="key=value ..."] [OUT=DIR]'
	@echo
	@sed -n 's/^## //p' Makefile

## setup       build .venv
setup: $(VENV)/.installed

## study       generate data, train every scheme, score every checkpoint, compare
study: setup
	@$(LAB) study $(STUDY)

## data        write each scheme's training data to OUT (default: runs/data)
data: setup
	@$(LAB) data "$(RECIPE)" $(SET) --out "$(or $(OUT),runs/data)"

## show        print training examples with the trained tokens highlighted
show: setup
	@$(LAB) show "$(RECIPE)" $(SET)

## sft-format  train one scheme; likewise sft-choice, sft-mixed, dpo-format,
##             dpo-choice, dpo-mixed and any other file in data_gen/schemes
$(SCHEMES): setup
	@$(LAB) train $(STUDY) --scheme $@

## eval        score the base model and the schemes trained so far
eval: setup
	@$(LAB) study $(STUDY) --no-train

## audit       did a fine-tune break calibration? MODEL=DIR [BASE=ID] [DATA=MMLU_DIR] [ARGS="--locate"]
audit: setup
	@$(LAB) audit "$(or $(MODEL),$(error Give the fine-tune's folder: make audit MODEL=DIR))" \
		$(call option,--base,$(BASE)) $(call option,--data,$(DATA)) $(call option,--out,$(OUT)) $(ARGS)

## calibrate   repair one scheme's final adapter post hoc [SCHEME=sft-choice]
calibrate: setup
	@$(LAB) calibrate $(STUDY) $(call option,--scheme,$(SCHEME))

## compare     compare finished or unfinished runs [RUNS="DIR ..."] [BY=KEY]
compare: setup
	@$(BIN)/alignment-lab compare $(or $(RUNS),"$(or $(OUT),$(RUN_OF_RECIPE))") $(call option,--by,$(BY))

## dry-run     print a study's jobs, tokens, memory and disk, and what would fail
dry-run: setup
	@$(LAB) study $(STUDY) --dry-run

## reproduce   test the paper's claims on SmolLM2-1.7B [DATA=MMLU_DIR] [ARGS="--only PART"]
reproduce: setup
	@$(BIN)/python reproduction/run_claims.py $(FILES) $(ARGS)

## remedies    compare the remedies on three fine-tunes of SmolLM2-1.7B. DATA=DIR [ARGS="--only NAME"]
remedies: setup
	@HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python reproduction/run_remedies.py \
		"$(or $(DATA),$(error Give the data's folder, as reproduction/remedies.md describes: make remedies DATA=DIR))" $(ARGS)

## test        run the tests
test: $(VENV)/.installed-dev
	$(PYTEST)

## test-quick  run all but the slow tests, in under a minute
test-quick: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

## lint        run ruff and mypy, and check the direction of imports
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

## bench       time scoring, training, a study and each command, beside lm-eval and TRL [DATA=MMLU_DIR]
##             [ENDPOINT=URL MODEL=NAME] also times eval against that server's own throughput
bench: $(VENV)/.installed-bench
	$(BENCH)/speed.py $(FILES)
	$(BENCH)/speed.py $(FILES) --model HuggingFaceTB/SmolLM2-1.7B --limit 32 --steps 2 --repeats 1 \
		--schemes sft-mixed dpo-mixed --only scoring training floor memory
	$(BENCH)/families.py $(FILES)
	$(BENCH)/audit.py $(FILES)
	$(BENCH)/commands.py $(FILES)
	$(if $(ENDPOINT),$(BENCH)/endpoint.py "$(ENDPOINT)" "$(MODEL)")

## gpu-check   check a CUDA machine at Llama-7B's shape, with no downloads [TINY=1]
gpu-check: setup
	$(BIN)/python benchmarks/gpu_check.py $(if $(TINY),--tiny)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(INSTALL) ".[$*]"
	@touch $@
