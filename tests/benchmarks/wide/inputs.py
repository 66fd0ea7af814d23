"""Seeded inputs of any size, in English and Korean, with quotes and line breaks to escape."""

import base64
import json
import random

from tests.benchmarks.scripts.clients import MODEL

_SAMPLE = 'the patient was given "5 mg" and slept.\n login failed from host 환자 경과 양호 접속 차단'
CHARACTERS_A_TOKEN = 4


def prose(size, seed=0):
    """Of `size` bytes in UTF-8, or a few less, with no space at either end."""
    text = " ".join(random.Random(seed).choices(_SAMPLE.split(" "), k=size // 3 + 1))
    return text.encode()[:size].decode(errors="ignore").strip()


def pieces(text, size):
    return [text[at : at + size] for at in range(0, len(text), size)]


def chunks(count):
    """Of about one token each."""
    return [*pieces(prose(count * 8), CHARACTERS_A_TOKEN)[: count - 1], "end."]


def history(tokens):
    """Turns of about 200 tokens, the user's first and last."""
    return [
        {"role": "assistant" if n % 2 else "user", "content": prose(200 * CHARACTERS_A_TOKEN, n)}
        for n in range(tokens // 200 | 1)
    ]


def agent_history(rounds):
    """A question, and then tool calls with results of about 200 tokens."""
    messages = history(1)
    for n in range(rounds):
        function = {"name": "tool0", "arguments": json.dumps({"field0": prose(40, n)})}
        call = {"id": f"call_{n}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": prose(800, n)})
    return messages


def document(size):
    data = base64.b64encode(b"%PDF-1.7\n" + random.Random(0).randbytes(size)).decode()
    file = {"filename": "scan.pdf", "file_data": f"data:application/pdf;base64,{data}"}
    return [
        {"role": "user", "content": [{"type": "text", "text": "Read it."}, {"type": "file", "file": file}]}
    ]


def image(size):
    url = "data:image/png;base64," + base64.b64encode(random.Random(0).randbytes(size)).decode()
    parts = [{"type": "text", "text": "Describe it."}, {"type": "image_url", "image_url": {"url": url}}]
    return [{"role": "user", "content": parts}]


def tools(count):
    fields = {f"field{n}": {"type": "string", "description": prose(60, n)} for n in range(8)}
    parameters = {"type": "object", "properties": fields, "required": ["field0"]}
    return [
        {
            "type": "function",
            "function": {"name": f"tool{n}", "description": prose(200, n), "parameters": parameters},
        }
        for n in range(count)
    ]


def functions(count):
    def make(name):
        def look_up(field0: str, days: int = 7, wards: list[str] | None = None) -> str:
            """Finds a patient's recent results."""
            return field0

        look_up.__name__ = name
        return look_up

    return [make(f"tool{n}") for n in range(count)]


def models(count):
    shared = {"runtime": "at-model0", "name": MODEL}
    return {
        f"model{n}": {**shared, "aliases": [f"alias{n}"], "options": {"temperature": 0.3}}
        for n in range(count)
    }
