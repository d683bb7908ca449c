"""Runs a Markdown page's Python blocks in order, as one program: `python run_page.py PAGE`.

A block may use `await` at its top level. A `test_` function that it defines is called too.
"""

import ast
import asyncio
import inspect
import re
import sys
import textwrap
import types
from pathlib import Path

BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def compiled_blocks(page):
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(2))  # So that a traceback names the page's own line.
        yield compile(padding + textwrap.dedent(block[2]), page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def run(page):
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    namespace = vars(program)
    with asyncio.Runner() as runner:

        def finish(result):
            if inspect.iscoroutine(result):
                runner.run(result)

        for code in compiled_blocks(page):
            finish(eval(code, namespace))
            for name in [name for name in namespace if name.startswith("test_")]:
                finish(namespace.pop(name)())


if __name__ == "__main__":
    run(Path(sys.argv[1]))
