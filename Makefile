# Needs only make and Python 3.11 or later. Everything else is installed into .venv.
PYTHON ?= python3
PORT ?= 8080
BIN := .venv/bin
INSTALLED := .venv/installed

# SOURCE may be a URL with a password, so the shell expands it and make never echoes it.
FEED = $${SOURCE:+--source "$$SOURCE"} $(foreach setting,$(SET),--set '$(setting)')

SECRETS := ADMIN_PASSWORD SERVE_TOKEN POSTGRES_PASSWORD AIRFLOW_DB_PASSWORD REGISTRY_PASSWORD REDIS_PASSWORD \
	STORE_SECRET API_SECRET JWT_SECRET

.DELETE_ON_ERROR:
.PHONY: help venv demo up test test-deployment lint settings-page bench benchmark

help:
	@sed -n 's/^## /make /p' Makefile

## venv                        install the pinned packages into .venv
venv: $(INSTALLED)

## demo [SOURCE= DAY= SET=]    run the daily DAG through Airflow, by default on a simulated platform
demo: venv
	@$(BIN)/watchnext demo $(FEED) $(if $(DAY),--day '$(DAY)')

## up [SOURCE= SET= PORT=]     start Airflow's UI and scheduler on loopback
up: venv
	@exec $(BIN)/watchnext up $(FEED) --port '$(PORT)'

## test [ARGS=]                run the tests, and list any that were skipped with the reason
test: venv
	$(BIN)/python -m pytest -n 2 $(ARGS)

## test-deployment [ARGS=]     test the wheel, Compose, a Celery cluster and the pages in a browser; see docs/deployment.md
test-deployment: venv
	$(BIN)/python -m pytest -m deployment $(ARGS)

## settings-page               write docs/settings.md from the settings' classes
settings-page: venv
	$(BIN)/python -m watchnext.cli.settings_page > docs/settings.md

## lint                        check style, types and the direction of imports
lint: venv
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

## bench [ARGS=]               time the pipeline
bench: venv
	$(BIN)/python -m benchmarks.pipeline $(ARGS)

## benchmark [ORIGINALS= ARGS=] measure quality against tuned baselines, then time and memory; see docs/benchmarks.md
benchmark: venv
	$(BIN)/python -m benchmarks.suite $(if $(ORIGINALS),--originals '$(ORIGINALS)') $(ARGS)

## .env                        generate the secrets of docker-compose.yaml, once
.env:
	@umask 077 && $(PYTHON) -c 'import secrets; \
		print(*(f"{name}={secrets.token_hex(32)}" for name in "$(SECRETS)".split()), sep="\n"); \
		print(f"FERNET_KEY={secrets.token_urlsafe(32)}=")' > $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv --clear .venv || { rm -rf .venv; exit 1; }

# uv is many times quicker, but only pip reads pip.conf, where a company's index is usually named.
# Without bytecode, each of Airflow's tasks would spend seconds compiling its imports.
$(INSTALLED): requirements.txt pyproject.toml | $(BIN)/python
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.txt -e . \
		|| $(BIN)/python -m pip install --quiet -r requirements.txt -e .
	$(BIN)/python -m compileall -q include
	@touch $@
