# `make help` lists the targets and their options.
PYTHON ?= python3
BIN := .venv/bin
RUNTIME := .venv/.runtime
READY := .venv/.installed
INSTALL := install --quiet --disable-pip-version-check
# Each worker starts with its own stretch of the tests, so it seldom waits for a build that another is making.
PYTEST := $(BIN)/python -m pytest --dist worksteal

.DEFAULT_GOAL := sim

# $(call target,NAME,OPTIONS,SUMMARY) enters a target into the help, and names the options that it takes.
define target
$(eval .PHONY: $1)$(eval TARGETS += $1)$(eval $1.options := $2)$(eval $1.summary := $3)
endef
comma := ,
flag = $(if $2,$1 '$2')
names = $(subst $(comma), ,$(ONLY))

SIM_OPTIONS := ONLY SIM SEED SEEDS JUNIT WAVES WORKERS CLUSTER
where = $(call flag,--workers,$(WORKERS)) $(call flag,--cluster,$(CLUSTER))
sim_flags = $(names:%=--bench %) $(call flag,--sim,$(SIM)) $(call flag,--seed,$(SEED)) $(call flag,--seeds,$(SEEDS)) \
	$(call flag,--junit,$(or $(JUNIT),$(if $(SEEDS),build/junit.xml))) $(if $(filter-out 0,$(WAVES)),--waves build/waves) $(where)

$(call target,sim,$(SIM_OPTIONS),Test the MAC array$(comma) softmax and the converter against the golden model)
sim: $(if $(CLUSTER),$(READY),$(RUNTIME)) | build
	@$(BIN)/bwgmma sim --all-command 'make sim-all' $(sim_flags)

$(call target,sim-all,$(SIM_OPTIONS),The same$(comma) and the tile$(comma) the kernels and the vector unit)
sim-all: $(if $(CLUSTER),$(READY),$(RUNTIME)) | build
	@$(BIN)/bwgmma sim $(if $(names),,--all) $(sim_flags)

$(call target,verilog,,Write every unit into build/verilog)
verilog: $(RUNTIME)
	$(BIN)/bwgmma verilog all -o build/verilog

$(call target,test,ARGS,Run tests/unit and tests/sim on two cores)
test: $(READY)
	$(PYTEST) -n 2 $(ARGS)

$(call target,test-all,,The same$(comma) and then tests/flow)
test-all: test torch
	$(PYTEST) -n 2 tests/flow

$(call target,test-long,ARGS,Run the slow tests on all cores)
test-long: torch
	$(PYTEST) -n auto -m slow -o testpaths=tests $(ARGS)

$(call target,torch,,Install torch and transformers$(comma) which tests/flow needs)
torch: $(READY)
	$(BIN)/python -m pip $(INSTALL) -r requirements.lock -r requirements-torch.lock

$(call target,lint,,Run ruff and pyright)
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

$(call target,prove,ONLY,Prove the formal claims about the Verilog)
prove: $(READY)
	$(BIN)/python -m assurance.prove $(names)

$(call target,exhaustive,ONLY,Run the converter and parts of softmax on every input)
exhaustive: $(READY)
	$(BIN)/python -m assurance.exhaustive $(names)

$(call target,coverage,ONLY,Measure how much of the Verilog the testbenches reach)
coverage: $(READY)
	$(BIN)/python -m assurance.coverage $(names)

$(call target,mutate,ONLY SEED WORKERS CLUSTER ARGS,Plant faults$(comma) and count those that the testbenches catch)
mutate: $(READY)
	$(BIN)/python -m assurance.mutate $(names) $(call flag,--seed,$(SEED)) $(where) $(ARGS)

$(call target,timing,,Record the cycles of the tile again$(comma) after a change that was meant to alter them)
timing: $(READY)
	$(BIN)/python -m assurance.timed.bench

$(call target,bench,ONLY LIBERTY,Measure the figures of docs/performance.md)
bench: $(READY)
	$(BIN)/python -m benchmarks $(names)

$(call target,fpga,,Place and route the tile for a Lattice ECP5)
fpga: $(READY)
	$(BIN)/bwgmma fpga tile --preset fpga

$(call target,board,BOARD ARGS,Build a SoC for an FPGA board$(comma) up to its bitstream)
board: $(READY)
	$(BIN)/bwgmma board '$(or $(BOARD),ecpix5)' -o build/board $(ARGS)

$(call target,litex,ARGS,Run a GEMM from C in a simulated LiteX SoC)
litex: $(READY)
	$(BIN)/python examples/litex_gemm/run.py $(ARGS)

$(call target,answer,ARGS,Run a whole language model on the RTL$(comma) and compare it with the golden model)
answer: $(RUNTIME)
	$(BIN)/python -m pip $(INSTALL) -c requirements.lock -c requirements-torch.lock -e '.[language]'
	$(BIN)/bwgmma generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt "The quick brown fox jumps" --new-tokens 2 \
		--backend verilator --memory ddr3 --check $(ARGS)

$(call target,docs,,Rewrite the generated tables of the manual)
docs: $(READY)
	$(BIN)/python -m docs.tables $(patsubst %,docs/reference/%.md,instructions jobs networks tile vector)

$(call target,clean,,Delete the folder build)
clean:
	rm -rf build

$(call target,help,,List the targets)
help:
	@$(foreach each,$(TARGETS),printf 'make %-11s %s\n' $(each) '$($(each).summary)'; \
		$(if $($(each).options),printf '%17s%s\n' '' '$($(each).options:%=%=)';))
	@printf '\n%s\n' 'PYTHON= names the Python that makes .venv. docs/reference/testing.md explains every option.'

build:
	@mkdir -p $@

# An option that no goal takes is an error. It is only a warning if it may be meant for another program: when it comes
# from the environment, or from a Makefile that calls this one.
goals := $(or $(MAKECMDGOALS),$(.DEFAULT_GOAL))
options_of = $(foreach each,$1,$($(each).options))
taken := $(call options_of,$(goals)) PYTHON BWGMMA_% PIP_% HF_% CXX TMPDIR PATH
set_by = $(foreach name,$2,$(if $(filter $1,$(origin $(name))),$(name)))
typed := $(filter-out $(taken),$(call set_by,command,$(.VARIABLES)))
inherited := $(filter-out $(taken),$(call set_by,environment,$(sort $(call options_of,$(TARGETS)))))
refusal = `make $(goals)` does not take $(addsuffix =,$(typed) $(inherited)); `make help` lists the options
ifneq ($(and $(typed),$(filter 0,$(MAKELEVEL))),)
$(error $(refusal))
else ifneq ($(typed)$(inherited),)
$(warning $(refusal))
endif
ifneq ($(and $(call set_by,command,PYTHON),$(wildcard $(RUNTIME))),)
identity := -c 'import sys; print(sys.base_prefix, sys.version)'
ifneq ($(shell $(PYTHON) $(identity)),$(shell $(BIN)/python $(identity)))
$(error .venv was made with another Python than $(PYTHON); `rm -rf .venv` lets it be made again)
endif
endif

# Compiling every installed module would take longer than installing it, so Python compiles only those that it imports.
unexport PYTHONDONTWRITEBYTECODE
# The system's pip fills the environment if it can: ensurepip is slow, and Debian and Ubuntu ship Python without it.
$(RUNTIME): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else "bwgmma needs Python 3.11 to 3.14: set PYTHON=")'
	@echo "Installing bwgmma and its Python packages into .venv" >&2
	@test -x $(BIN)/python || $(PYTHON) -m venv --without-pip .venv
	@if $(PYTHON) -m pip --help 2>/dev/null | grep -q -e '--python <'; then pip="$(PYTHON) -m pip --python $(BIN)/python"; \
	elif $(BIN)/python -m ensurepip --default-pip >/dev/null 2>&1; then pip="$(BIN)/python -m pip"; \
	else echo "$(PYTHON) has neither ensurepip nor pip: install python3-venv" >&2; exit 1; fi; \
	PIP_COMPILE=0 $$pip $(INSTALL) --constraint requirements.lock pip --editable .
	@touch $@

# The tools for testing, linting and plotting, which `make sim` need not wait for.
$(READY): $(RUNTIME)
	$(BIN)/python -m pip $(INSTALL) -r requirements.lock
	@$(BIN)/python -m compileall -qq .venv/lib || true  # Some packages ship files that are not meant to compile.
	@touch $@
