PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install -q

.PHONY: demo test test-slow test-flink test-airflow lint docs check-install check-constraints bench bench-survey bench-real constraints clean

demo: $(BIN)/liftline
	$(BIN)/liftline demo

# Two processes fill two cores, so further threads in each would only spin.
test: .venv/ready
	TF_NUM_INTRAOP_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

test-slow: .venv/ready
	$(BIN)/pytest -q -m slow

# Needs Java 17, Maven and Linux. ONLY='not slow' picks the short part that CI runs.
test-flink: .venv/ready .flink/ready
	unshare --map-root-user --net $(BIN)/pytest -q -m '$(ONLY)' tests/flink/test_flink.py

test-airflow: .venv/ready .venv-airflow/ready
	$(BIN)/pytest -q tests/airflow/test_dag.py

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint deploy/*.Dockerfile

# The manual, as a site in build/site. A broken link or reference fails the build.
docs: .venv/ready
	rm -rf build/manual && mkdir -p build/manual
	cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples deploy build/manual
	$(BIN)/mkdocs build

# Builds the wheel from the sdist and runs the demo from it, away from the checkout. The wheel gets an
# environment of its own, which borrows .venv's dependencies instead of installing them again.
check-install: .venv/ready
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(BIN)/python -m build --outdir "$$away" > "$$away/build.log" 2>&1 || { cat "$$away/build.log"; exit 1; }; \
	$(PYTHON) -m venv "$$away/env"; \
	"$$away/env/bin/pip" install -q --no-deps "$$away"/*.whl; \
	echo $(CURDIR)/.venv/lib/python*/site-packages > "$$(echo "$$away"/env/lib/python*/site-packages)/borrowed.pth"; \
	cd "$$away"; env/bin/python -c 'import sys, liftline; assert liftline.__file__.startswith(sys.prefix)'; \
	env/bin/liftline demo

bench: .venv/ready .venv-peers/ready
	$(BIN)/python benchmarks/speed.py

bench-survey: .venv/ready
	$(BIN)/python benchmarks/survey.py

# DATA is a folder with the files that benchmarks/trial_splits.py and click_splits.py name.
bench-real: .venv/ready .venv-peers/ready
	$(BIN)/python benchmarks/uplift_quality.py --data '$(DATA)'
	$(BIN)/python benchmarks/uplift_rules.py '$(DATA)'
	$(BIN)/python benchmarks/real_logs.py --data '$(DATA)'
	$(BIN)/python benchmarks/recs_cold.py
	$(BIN)/python benchmarks/recs_vectors.py --data '$(DATA)'
	$(BIN)/python benchmarks/recs_serving.py --data '$(DATA)'

# Pins the newest versions that pyproject.toml allows. No one version of the two excluded packages suits every Python.
constraints:
	set -e; fresh=$$(mktemp -d); trap 'rm -rf "$$fresh"' EXIT; \
	$(PYTHON) -m venv "$$fresh"; "$$fresh/bin/pip" install -q -e '.[dev,gpu]'; \
	"$$fresh/bin/pip" freeze --exclude-editable --exclude google-apitools --exclude setuptools > constraints.txt

# Fails unless the pinned versions can be installed on every supported Python.
check-constraints: .venv/ready
	set -e; for python in 3.11 3.12 3.13; do \
	$(BIN)/uv pip compile -q --python-version $$python --all-extras -c constraints.txt pyproject.toml > /dev/null; done

clean:
	rm -rf .venv .venv-peers .venv-airflow .flink build dist *.egg-info benchmarks/data

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/liftline: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e .
	touch $@

.venv/ready: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e '.[dev]'
	touch $@

.flink/ready: tests/flink/pom.xml
	mvn -B -q -f $< dependency:copy-dependencies -DincludeScope=runtime -DoutputDirectory=$(CURDIR)/.flink/beam
	$(PYTHON) -m pip install -q --upgrade --no-deps --no-compile --target .flink apache-flink-libraries==1.20.3
	touch $@

.venv-airflow/ready: tests/airflow/requirements.txt
	$(PYTHON) -m venv .venv-airflow
	.venv-airflow/bin/pip install -q -r $<
	touch $@

# The reference is installed without its dependencies, most of which serve its vision and text models.
.venv-peers/ready: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q -r $<
	.venv-peers/bin/pip install -q --no-deps tf-models-official==2.20.0 tensorflow-model-optimization obp==0.4.1
	touch $@
