"""What the tests of budgets share."""

import json
import subprocess
import sys

from registry.testing import faults
from tests.programs import QUICK_START

# A cent for each token of output, so the stand-in's usual answer costs five.
PAID = {"price": {"input": 0, "output": 10_000}, "options": {"max-tokens": 10}}


def spent(client, month=None):
    return {each.scope: each.spent for each in client.container.usage().report(month).budgets}


def limit_of(request):
    return request.body.get("max_tokens") or request.body.get("max_completion_tokens")


def writes(tokens):
    """A model whose answer needs this many tokens."""

    def act(request):
        written = min(tokens, limit_of(request) or tokens)
        if written < tokens:
            return faults.answer("The dose is", finish_reason="length", usage=(1, written))
        return faults.answer("The dose is 5 mg.", usage=(1, written))

    return act


def start(script, settings, *arguments, **options):
    """Runs a script in a process of its own. Its first argument is the settings, as JSON."""
    command = [sys.executable, "-c", QUICK_START + script, json.dumps(settings), *arguments]
    return subprocess.Popen(command, **options)
