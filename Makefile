# Needs only Python 3.11 or later. Everything installs into this folder.
PYTHON ?= python3
MODELS ?= .models
UV := .tools/bin/uv
RUN := $(UV) run --python $(PYTHON)
export MODELS

.PHONY: demo test test-crashes test-live lint bench

demo: $(UV)
	$(RUN) --no-dev simledger demo
	@echo "To put simledger on your path first: source .venv/bin/activate"

test: $(UV)
	$(RUN) --all-extras pytest --numprocesses 2

test-crashes: $(UV)
	$(RUN) --all-extras pytest --numprocesses 2 -m crashes tests/test_kills.py

test-live: $(UV) $(MODELS)/llama/bin/llama-server $(MODELS)/smollm2-135m.gguf chromium
	$(RUN) --all-extras --group live pytest -m live tests/live

lint: $(UV)
	$(RUN) --all-extras ruff check
	$(RUN) --all-extras ruff format --check
	$(RUN) --all-extras mypy
	$(RUN) --all-extras lint-imports

bench: $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-peers
	$(UV) pip install --quiet --python .venv-peers -r benchmarks/peers/requirements.txt
	$(RUN) python benchmarks/against_peers.py .venv-peers/bin/python
	$(RUN) python benchmarks/against_sdk.py
	$(RUN) python benchmarks/scale.py
	$(RUN) python benchmarks/study_scale.py
	$(RUN) python benchmarks/viewer_scale.py

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet 'uv>=0.14,<1'

$(MODELS)/llama/bin/llama-server:
	@command -v micromamba >/dev/null || { echo "Install micromamba, which fetches llama.cpp."; exit 1; }
	micromamba create --quiet --yes --prefix $(abspath $(MODELS))/llama -c conda-forge 'llama.cpp=9222=cpu*'

$(MODELS)/smollm2-135m.gguf: | $(UV)
	mkdir -p $(MODELS)
	$(RUN) --group live python tests/live/make_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct $@

.PHONY: chromium
chromium:
	@command -v chromium >/dev/null || { apt-get update -qq && apt-get install -qq -y chromium; } \
		|| { echo "Install Chromium, so that \`chromium\` is on the PATH."; exit 1; }
