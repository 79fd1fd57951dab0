# Every target makes the environment that it needs. Those of the other backends are kept outside the checkout.
PYTHON ?= python3
# If set, .venv gets this Python, wherever that must come from, and not PYTHON.
PYTHON_VERSION ?=
VENV ?= .venv
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/compmodel
RANKS ?= 2
HOSTS ?= 2
RANKS_PER_HOST ?= 4
RATE ?= 1gbit
BIN := $(abspath $(VENV))/bin
HOROVOD := $(CACHE)/horovod-3.14
OPENMPI := $(CACHE)/openmpi-3.14
XLA := $(CACHE)/xla-3.13
PACKAGE := pyproject.toml constraints.txt
UV_VERSION := 0.14.0
UV := $(CACHE)/uv-$(UV_VERSION)/bin/uv
# $(call environment,FOLDER,PYTHON) makes one, unless it is there.
environment = test -x $(1)/bin/python || $(UV) venv --quiet --clear --seed --python "$(2)" $(1)
python_version = $$(scripts/find-python.sh $(1) $(UV) $(CACHE)/pythons)
own_python = $$($(PYTHON) -c 'import sys; print(sys.executable)')
# No library is built from source, but for a small parser that has no wheel.
INSTALL := $(UV) pip install --quiet --only-binary :all: --no-binary compmodel --no-binary antlr4-python3-runtime
PINNED := $(INSTALL) --constraint constraints.txt

# Everything here runs on this host, and XLA on its CPU.
export GLOO_SOCKET_IFNAME ?= lo
export PJRT_DEVICE ?= CPU
export OMP_NUM_THREADS ?= 1
# Without bytecode, each of the tests' hundreds of processes would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
TORCHRUN := $(BIN)/torchrun --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --nproc-per-node
# The tests that a backend must pass. If all of them are skipped, that is a failure.
backend_tests = COMPMODEL_TEST_BACKEND=$(1) $(2)/python -m pytest -m "every_backend or $(1)" --must-run

.PHONY: demo demo-hosts test test-slow lint test-mpi test-openmpi test-horovod test-xla test-cuda test-3.15 test-all pins bench bench-pair bench-hosts bench-busy bench-idle bench-no-shm bench-training bench-messages bench-torch bench-checkpoints bench-backends bench-cuda gpu soak openmpi-env horovod-env xla-env

demo: $(VENV)/.demo
	$(TORCHRUN) 2 examples/digits.py

# On two hosts made of network namespaces, which needs root.
demo-hosts: $(VENV)/.demo
	$(BIN)/python scripts/hosts.py $(BIN)/torchrun --nproc-per-node 2 examples/digits.py

test: lint
	$(BIN)/python -m pytest -m "not slow"

# Launchers, several nodes, other libraries' programs and torch's own suite.
test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -m slow --must-run

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $$($(BIN)/python -m pip show --quiet pytorch-ignite 2> /dev/null || echo --exclude compmodel/ignite.py)
	$(BIN)/lint-imports --no-logo

# On the Python that most users have. Ignite has no release for it.
test-3.15:
	rm -f $(CACHE)/3.15/.dev
	$(MAKE) test VENV=$(CACHE)/3.15 PYTHON_VERSION=3.15

test-mpi: $(VENV)/.dev
	$(call backend_tests,mpi,$(BIN))

# On the system's own MPI, since this environment has none.
test-openmpi: export OMPI_ALLOW_RUN_AS_ROOT = 1
test-openmpi: export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = 1
test-openmpi: export OMPI_MCA_btl = self,vader
test-openmpi: openmpi-env
	mpiexec --version | grep -E 'Open ?(MPI|RTE)'
	$(call backend_tests,mpi,$(OPENMPI)/bin)

test-horovod: horovod-env
	$(call backend_tests,horovod,$(HOROVOD)/bin)

test-xla: xla-env
	$(call backend_tests,xla,$(XLA)/bin)

# Runs in the Python that you name, which has your CUDA build of torch.
test-cuda:
	$(PYTHON) -m pip install --quiet --editable ".[test]"
	$(PYTHON) -m pytest -m cuda --must-run

# All that needs a GPU.
gpu: test-cuda bench-cuda

bench-cuda:
	$(PYTHON) -m pip install --quiet --editable ".[ignite]"
	$(PYTHON) -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node $(RANKS) benchmarks/devices.py

test-all: test test-3.15 test-slow test-mpi test-openmpi test-horovod test-xla

# Pins the latest release of every library. torch pins its own GPU libraries.
pins: | $(UV)
	echo '# The versions that development and CI use, from `make pins`. The ranges in pyproject.toml are wide.' > constraints.new
	$(UV) pip compile --quiet pyproject.toml --extra dev --python-version 3.14 --no-header --no-annotate >> constraints.new
	grep -Ev '^(nvidia-|cuda-|triton=)' constraints.new > constraints.txt
	rm constraints.new

bench: bench-pair bench-hosts bench-busy bench-idle bench-no-shm bench-training bench-messages bench-torch bench-checkpoints bench-backends

# Two hosts of one rank: as fast as their link goes, and then with a round trip of a millisecond.
bench-pair: $(VENV)/.dev
	for delay in 0 0.0005; do \
		$(BIN)/python scripts/hosts.py --delay $$delay $(BIN)/torchrun --nproc-per-node 1 benchmarks/run.py pair $(BENCH) || exit; \
	done

# On hosts made of network namespaces, which needs root. RATE= leaves their links as fast as they go.
bench-hosts: $(VENV)/.dev
	$(BIN)/python scripts/hosts.py --hosts $(HOSTS) --rate "$(RATE)" \
		$(BIN)/torchrun --nproc-per-node $(RANKS_PER_HOST) benchmarks/run.py hosts $(BENCH)

# Under mpiexec, so that mpi4py runs in the same processes as the others.
bench-busy: $(VENV)/.dev
	$(BIN)/mpiexec -n $(RANKS) $(BIN)/python benchmarks/run.py busy $(BENCH)

bench-idle: $(VENV)/.dev
	$(BIN)/mpiexec -n $(RANKS) $(BIN)/python benchmarks/run.py $(BENCH)

# MPICH too goes by TCP.
bench-no-shm: $(VENV)/.dev
	MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=lo \
		$(BIN)/mpiexec -n $(RANKS) $(BIN)/python benchmarks/run.py --shm off $(or $(BENCH),headline wide)

bench-training: $(VENV)/.dev
	$(TORCHRUN) $(RANKS) benchmarks/training.py
	COMPMODEL_SHM=0 $(TORCHRUN) $(RANKS) benchmarks/training.py
	$(TORCHRUN) $(RANKS) benchmarks/tools.py

bench-messages: $(VENV)/.dev
	$(TORCHRUN) $(RANKS) benchmarks/messages.py

bench-torch: $(VENV)/.dev
	$(TORCHRUN) $(RANKS) benchmarks/torch_backend.py
	$(BIN)/python scripts/hosts.py --hosts $(HOSTS) --rate "$(RATE)" \
		$(BIN)/torchrun --nproc-per-node 2 benchmarks/torch_backend.py calls

bench-checkpoints: $(VENV)/.dev
	$(BIN)/python benchmarks/checkpoints.py

bench-backends: $(VENV)/.dev horovod-env
	$(BIN)/mpiexec -n $(RANKS) $(BIN)/python benchmarks/backends.py
	$(HOROVOD)/bin/horovodrun --gloo -np $(RANKS) -H localhost:$(RANKS) --network-interface lo \
		$(HOROVOD)/bin/python benchmarks/backends.py

soak: $(VENV)/.dev
	COMPMODEL_SOAK=full $(BIN)/python -m pytest tests/test_soak.py tests/test_soak_faults.py tests/test_soak_hosts.py tests/checkpoints/test_kills.py --timeout=0 -s

$(UV):
	$(PYTHON) -m venv --clear $(CACHE)/uv-$(UV_VERSION)
	$(@D)/python -m pip install --quiet uv==$(UV_VERSION)

$(VENV)/bin/python: | $(UV)
	$(call environment,$(VENV),$(if $(PYTHON_VERSION),$(call python_version,$(PYTHON_VERSION)),$(own_python)))

$(VENV)/.demo: $(PACKAGE) | $(VENV)/bin/python $(UV)
	$(PINNED) --python $(BIN)/python --editable . scikit-learn
	touch $@

$(VENV)/.dev: $(PACKAGE) | $(VENV)/bin/python $(UV)
	$(PINNED) --python $(BIN)/python --editable ".[dev]"
	touch $@

# These install every time, because another checkout may have used the environment since.
openmpi-env: | $(UV)
	$(call environment,$(OPENMPI),$(call python_version,3.14))
	$(PINNED) --python $(OPENMPI)/bin/python --editable ".[ignite,mpi,test]"

horovod-env: | $(UV)
	$(call environment,$(HOROVOD),$(call python_version,3.14))
	$(PINNED) --python $(HOROVOD)/bin/python --editable ".[ignite,test]" cffi pyyaml setuptools wheel
	scripts/install-horovod.sh $(HOROVOD)/bin/python $(CACHE)/wheels

# torch-xla has no newer build than this. It needs libpython, which conda-forge's and uv's Pythons keep where it does not look.
xla-env: | $(UV)
	$(call environment,$(XLA),$(call python_version,3.13))
	grep -v '^torch==' constraints.txt > $(XLA)/constraints.txt
	$(INSTALL) --python $(XLA)/bin/python --constraint $(XLA)/constraints.txt --editable ".[ignite,test]" \
		torch==2.9.0 torch-xla==2.9.0
	mkdir -p $(XLA)/lib/python3.13/site-packages/torch_xla/lib
	ln -sf "$$($(XLA)/bin/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')/libpython3.13.so.1.0" \
		$(XLA)/lib/python3.13/site-packages/torch_xla/lib/
