# Every target makes the environment that it needs. Those of the other backends are kept outside the checkout.
PYTHON ?= python3
VENV ?= .venv
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/compmodel
RANKS ?= 2
HOSTS ?= 2
RANKS_PER_HOST ?= 4
RATE ?= 1gbit
BIN := $(abspath $(VENV))/bin
HOROVOD := $(CACHE)/horovod
OPENMPI := $(CACHE)/openmpi
XLA := $(CACHE)/xla
PACKAGE := pyproject.toml constraints.txt

# Everything here runs on this host, and XLA on its CPU.
export GLOO_SOCKET_IFNAME ?= lo
export PJRT_DEVICE ?= CPU
export OMP_NUM_THREADS ?= 1
TORCHRUN := $(BIN)/torchrun --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --nproc-per-node
# The tests that a backend must pass. If all of them are skipped, that is a failure.
backend_tests = COMPMODEL_TEST_BACKEND=$(1) $(2)/python -m pytest -m "every_backend or $(1)" --must-run

.PHONY: demo demo-hosts test test-slow lint test-mpi test-openmpi test-horovod test-xla test-cuda test-all test-oldest test-newest bench bench-hosts bench-busy bench-idle bench-no-shm bench-training bench-messages bench-torch bench-backends bench-cuda gpu soak openmpi-env horovod-env xla-env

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
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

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

test-all: test test-slow test-mpi test-openmpi test-horovod test-xla

# The two ends of what pyproject.toml claims. Name the Python: make test-oldest PYTHON=python3.10
test-oldest: VERSIONS = torch==2.6.0 numpy==1.26.4 cloudpickle==3.0.0 posix_ipc==1.2.0 psutil==5.9.8
test-newest: VERSIONS = --upgrade torch numpy
test-oldest test-newest:
	test -x $(CACHE)/$@/bin/python || $(PYTHON) -m venv $(CACHE)/$@
	$(CACHE)/$@/bin/python -m pip install --quiet --editable ".[dev]" $(VERSIONS)
	$(CACHE)/$@/bin/python -m pytest

bench: bench-hosts bench-busy bench-idle bench-no-shm bench-training bench-messages bench-torch bench-backends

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
	$(TORCHRUN) $(RANKS) benchmarks/tools.py

bench-messages: $(VENV)/.dev
	$(TORCHRUN) $(RANKS) benchmarks/messages.py

bench-torch: $(VENV)/.dev
	$(TORCHRUN) $(RANKS) benchmarks/torch_backend.py
	$(BIN)/python scripts/hosts.py --hosts $(HOSTS) --rate "$(RATE)" \
		$(BIN)/torchrun --nproc-per-node 2 benchmarks/torch_backend.py calls

bench-backends: $(VENV)/.dev horovod-env
	$(BIN)/mpiexec -n $(RANKS) $(BIN)/python benchmarks/backends.py
	$(HOROVOD)/bin/horovodrun --gloo -np $(RANKS) -H localhost:$(RANKS) --network-interface lo \
		$(HOROVOD)/bin/python benchmarks/backends.py

soak: $(VENV)/.dev
	COMPMODEL_SOAK=full $(BIN)/python -m pytest tests/test_soak.py tests/test_soak_faults.py --timeout=0 -s

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(PACKAGE) | $(VENV)/bin/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable . scikit-learn
	touch $@

$(VENV)/.dev: $(PACKAGE) | $(VENV)/bin/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# These install every time, because another checkout may have used the environment since.
openmpi-env:
	test -x $(OPENMPI)/bin/python || $(PYTHON) -m venv $(OPENMPI)
	$(OPENMPI)/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[ignite,mpi,test]"

horovod-env:
	test -x $(HOROVOD)/bin/python || $(PYTHON) -m venv $(HOROVOD)
	$(HOROVOD)/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[ignite,test]" setuptools wheel
	scripts/install-horovod.sh $(HOROVOD)/bin/python $(CACHE)/wheels

xla-env:
	test -x $(XLA)/bin/python || $(PYTHON) -m venv $(XLA)
	grep -v '^torch==' constraints.txt > $(XLA)/constraints.txt
	$(XLA)/bin/python -m pip install --quiet --constraint $(XLA)/constraints.txt --editable ".[ignite,test]" \
		torch==2.9.0 torch-xla==2.9.0
