# Every target but `accelerator` sets up the environment that it needs. Only Python 3.11 or later and make are required.
PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
# The newest JAX needs a later Python than the oldest that we support. uv finds or fetches one.
NEWEST_PYTHON ?= 3.12
# Each dependency at the oldest version that we declare, as in "jax==0.7.1".
FLOORS := $(shell sed -n 's/^dependencies = \[\(.*\)\]/\1/p' pyproject.toml | sed 's/>=/==/g; s/,//g')
# Where there is an NVIDIA GPU, the demo and the benchmarks get JAX's build for it. `make demo CUDA=` does without.
CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda)
WITH_CUDA := $(CUDA:%=.venv/%.stamp)
PYTEST := -m pytest -q -n auto --dist worksteal

# Without cached bytecode, each process that a test starts spends seconds on importing JAX.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: accelerator demo notebooks docs test lint ruff mypy pytest test-slow test-examples test-notebooks test-newest test-oldest test-wheel test-envs test-robots robot-fixtures test-gpu bench bench-newest bench-kernels gpu-compiler

demo: .venv/examples.stamp $(WITH_CUDA)
	$(BIN)/python examples/dqn.py $(ARGS)

# This one installs nothing. It runs in $(PYTHON) if that has what the library needs, as in Colab, and otherwise in .venv.
accelerator:
	@for python in $(PYTHON) $(BIN)/python; do \
		if "$$python" -c 'import jaxreplay, orbax.checkpoint' 2>/dev/null; then exec "$$python" -m accelerator $(ARGS); fi; \
	done; \
	echo "Neither $(PYTHON) nor .venv can import jaxreplay. Run 'make demo' or \"pip install '.[cuda]'\" first." >&2; exit 1

notebooks: .venv/notebooks.stamp
	$(UV) pip install -q --python $(BIN)/python jupyterlab
	$(BIN)/jupyter lab notebooks $(ARGS)

docs: .venv/docs.stamp build/notebooks.stamp
	rm -rf docs/notebooks
	$(BIN)/jupyter nbconvert --log-level WARN --to markdown --template-file notebooks/page.md.j2 \
		--TagRemovePreprocessor.remove_cell_tags install --output-dir docs/notebooks build/notebooks/*.ipynb
	$(BIN)/mkdocs build --strict

# mypy uses one core, so it runs beside the tests.
test: ruff
	$(MAKE) -j2 --no-print-directory mypy pytest

pytest: .venv/dev.stamp
	$(BIN)/python $(PYTEST) -m 'not slow' --ignore tests/test_examples.py $(ARGS)

test-slow: .venv/dev.stamp
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

# Compiling the whole agents takes minutes, so their brief trainings stand apart.
test-examples: .venv/dev.stamp
	$(BIN)/python $(PYTEST) tests/test_examples.py $(ARGS)

test-notebooks:
	rm -f build/notebooks.stamp
	$(MAKE) build/notebooks.stamp

# Runs copies of the notebooks, whose outputs `docs` then shows. ARGS may leave some out, so it earns no stamp.
# Without conftest.py, so that they run under JAX's defaults, as they do for users.
build/notebooks.stamp: .venv/notebooks.stamp $(wildcard notebooks/*.ipynb) $(shell find jaxreplay -name '*.py')
	rm -rf $@ build/notebooks
	mkdir -p build/notebooks
	cp notebooks/*.ipynb build/notebooks
	JAX_PLATFORMS=cpu $(BIN)/python $(PYTEST) --noconftest --nbmake --overwrite build/notebooks $(ARGS)
	$(if $(ARGS),,touch $@)

lint: ruff mypy

ruff: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check

mypy: .venv/dev.stamp
	$(BIN)/mypy

# gymnax would hold JAX back, so these two leave it out and its tests skip.
test-newest: $(UV)
	$(UV) venv -q --allow-existing --python '$(NEWEST_PYTHON)' .venv-newest
	$(UV) pip install -q --upgrade --python .venv-newest -e '.[test]'
	.venv-newest/bin/python $(PYTEST) -m 'not slow' $(ARGS)

# Minari needs NumPy 2, so this one leaves it out too.
test-oldest: $(UV)
	$(UV) venv -q --allow-existing --python $(BIN)/python .venv-oldest
	$(UV) pip install -q --python .venv-oldest -e '.[gymnasium,plot,h5py,lerobot,progress]' pytest pytest-xdist scipy rlax ale-py \
		av==15.1.0 pyarrow==15.0.0 $(FLOORS)
	.venv-oldest/bin/python $(PYTEST) -m 'not slow' --ignore tests/datasets/test_minari.py $(ARGS)

# The environment libraries take minutes to compile, which is why CI leaves them out. They need JAX's default
# promotion, so conftest.py stays out, and their warnings are not ours to mend.
test-envs: $(UV)
	$(UV) venv -q --allow-existing --python '$(NEWEST_PYTHON)' .venv-envs
	$(UV) pip install -q --python .venv-envs -e '.[brax,playground,gymnax]' pytest jumanji pgx navix jaxmarl craftax
	JAX_PLATFORMS=cpu .venv-envs/bin/python -m pytest -q --noconftest -p no:warnings tests/packages $(ARGS)

# The real LeRobot, robomimic and flashbax write datasets, on which our loaders must agree with theirs. LeRobot wrote
# v2.1 until 0.3.3, which needs an environment of its own. Each has a PyTorch of 5 GB, so CI leaves them out.
# That LeRobot and robomimic come without their simulators, robots and loggers.
WRITE_ROBOT_FILES := tests/packages/write_robot_files.py build/robots
test-robots: $(UV)
	$(UV) venv -q --allow-existing --python '$(NEWEST_PYTHON)' .venv-robots-v2
	$(UV) pip install -q --python .venv-robots-v2 torch==2.7.1 torchvision==0.22.1 datasets==3.6.0 draccus==0.10.0 \
		'huggingface-hub<1' 'av<16' 'numpy<2.4' deepdiff einops imageio jsonlines pyserial safetensors termcolor
	$(UV) pip install -q --python .venv-robots-v2 --no-deps lerobot==0.3.3
	$(UV) venv -q --allow-existing --python '$(NEWEST_PYTHON)' .venv-robots
	$(UV) pip install -q --python .venv-robots -e '.[h5py,lerobot,progress]' 'lerobot[dataset]>=0.7.1' flashbax pytest \
		imageio matplotlib psutil six zarr
	$(UV) pip install -q --python .venv-robots --no-deps robomimic==0.3.0
	rm -rf build/robots
	.venv-robots-v2/bin/python $(WRITE_ROBOT_FILES) lerobot_v2
	JAX_PLATFORMS=cpu .venv-robots/bin/python $(WRITE_ROBOT_FILES) lerobot_v3 robomimic vault
	ROBOT_FILES=build/robots .venv-robots/bin/python -m pytest -q tests/datasets/robots $(ARGS)

# `make test` runs the same tests on this copy of those datasets.
robot-fixtures: test-robots
	.venv-robots/bin/python -m zipfile -c tests/data/robots.zip build/robots/*

# These two compile for an H100 and run nothing, so they need no GPU. They install 4.5 GB, so CI leaves them out.
test-gpu: gpu-compiler
	JAX_PLATFORMS=cpu .venv-gpu/bin/python $(PYTEST) --noconftest tests/gpu $(ARGS)

bench-kernels: gpu-compiler
	JAX_PLATFORMS=cpu .venv-gpu/bin/python -m benchmarks.kernels

gpu-compiler: $(UV)
	$(UV) venv -q --allow-existing --python '$(NEWEST_PYTHON)' .venv-gpu
	$(UV) pip install -q --upgrade --python .venv-gpu -e . pytest pytest-xdist flashbax 'jax[cuda13]'

# The README's example, outside the checkout, with only the wheel and what it requires.
test-wheel: $(UV)
	$(UV) build -q --clear --wheel --python $(BIN)/python
	$(UV) venv -q --clear --python $(BIN)/python .venv-wheel
	$(UV) pip install -q --python .venv-wheel dist/*.whl
	awk '/^```python/ {on = 1; next} on && /^```/ {exit} on' README.md | (cd / && '$(CURDIR)/.venv-wheel/bin/python' -)

# Without ARGS it also counts the H100's kernels, on Linux, where that compiler installs.
bench: .venv/examples.stamp .venv/bench.stamp $(WITH_CUDA)
	$(UV) pip install -q --python $(BIN)/python jaxued
	$(BIN)/python -m benchmarks $(ARGS)
	$(if $(ARGS),,$(if $(filter Linux,$(shell uname)),$(MAKE) bench-kernels))

# gymnax runs on the newest JAX, though its pins forbid it, so it comes without them; it imports seaborn.
bench-newest: $(UV)
	$(UV) venv -q --allow-existing --python '$(NEWEST_PYTHON)' .venv-bench
	$(UV) pip install -q --upgrade --python .venv-bench -e '.[bench$(CUDA:%=,%)]' seaborn
	$(UV) pip install -q --python .venv-bench --no-deps 'gymnax>=1.1' jaxued
	.venv-bench/bin/python -m benchmarks $(ARGS)

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q uv

.venv/%.stamp: pyproject.toml | $(UV)
	$(UV) pip install -q --python $(BIN)/python -e '.[$*]'
	touch $@
