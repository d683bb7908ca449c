"""Importing them is part of the test: some change how anyio, tenacity and kit behave."""

import importlib
import os

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
for name in ("anthropic", "django", "openai", "sentry_sdk", "sqlalchemy", "trio"):
    importlib.import_module(name)
