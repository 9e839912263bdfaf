PYTHON ?= python3
BIN := .venv/bin
RUNTIME := .venv/.runtime
READY := .venv/.installed

.PHONY: sim test torch test-long lint verilog docs bench answer fpga litex prove exhaustive coverage mutate timing clean

sim: $(RUNTIME)
	$(BIN)/bwgmma sim $(if $(SIM),--sim $(SIM)) $(if $(SEED),--seed $(SEED)) $(if $(filter-out 0,$(WAVES)),--waves build/waves)

test: $(READY)
	$(BIN)/python -m pytest -n 2 $(ARGS)

# For the tests of the PyTorch bridge, which skip without it.
torch: $(READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements.lock -r requirements-torch.lock

test-long: $(READY)
	$(BIN)/python -m pytest -n auto -m slow $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

verilog: $(RUNTIME)
	$(BIN)/bwgmma verilog all -o build/verilog

docs: $(READY)
	$(BIN)/python -m bwgmma.reference.pages docs/reference/instructions.md docs/reference/jobs.md docs/reference/tile.md docs/reference/vector.md

fpga: $(READY)
	$(BIN)/bwgmma fpga tile --preset fpga

litex: $(READY)
	$(BIN)/python examples/litex_soc/run.py $(ARGS)

prove: $(READY)
	$(BIN)/python -m assurance.prove $(ONLY)

exhaustive: $(READY)
	$(BIN)/python -m assurance.exhaustive $(ONLY)

coverage: $(READY)
	$(BIN)/python -m assurance.coverage $(ONLY)

mutate: $(READY)
	$(BIN)/python -m assurance.mutate $(ONLY) $(if $(SEED),--seed $(SEED))

# Records the timed bench's cycles again, after a change that was meant to alter them.
timing: $(READY)
	$(BIN)/python -m assurance.timed.bench

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

# A whole language model on the RTL, compared with the model backend. ARGS can replace any option.
answer: $(RUNTIME)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c requirements.lock -c requirements-torch.lock -e '.[language]'
	$(BIN)/bwgmma generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt "The capital of France is" --new-tokens 2 \
		--backend verilator --memory dram --check $(ARGS)

clean:
	rm -rf build

# Debian and Ubuntu ship Python without ensurepip; there the system's pip fills the environment.
$(RUNTIME): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else "bwgmma needs Python 3.11 to 3.14: set PYTHON=")'
	@$(PYTHON) -m venv .venv >/dev/null 2>&1 \
		|| { $(PYTHON) -m venv --without-pip .venv && $(PYTHON) -m pip --python $(BIN)/python install --quiet pip; } \
		|| { echo "$(PYTHON) has neither ensurepip nor pip: install python3-venv" >&2; exit 1; }
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements.lock --editable .
	@touch $@

# The tools for testing, linting and plotting, which `make sim` need not wait for.
$(READY): $(RUNTIME)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements.lock
	@touch $@
