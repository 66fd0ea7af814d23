"""Each stated limit of size, met exactly and passed by one, in a process with capped memory and CPU time."""

import gc
import json
import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from click.testing import CliRunner

from registry import ExecutionContext, InvalidRequestError, RegistryError, create_container, extract_json
from registry.cli import main
from registry.pipeline import Pipeline, Receipt
from registry.testing import FaultServer, ScriptedModel, faults
from tests.fleet import chain

MEMORY_BYTES, CPU_SECONDS = 2**30, 60
MIB = 2**20
LIMITS = {}
REPLY = '{"padding":"TEXT","choices":[{"message":{"content":"Hi"},"finish_reason":"stop"}]}'
EVENT = f"data: {REPLY.replace('message', 'delta')}\n\n"


def limit(size, complaint):
    """The function makes and uses an input of a given size."""
    return lambda attempt: LIMITS.update({attempt.__name__: (attempt, size, complaint)})


def load(text):
    Path("application.yml").write_text(text)
    create_container()


def nested(levels):
    return "[" * levels + "]" * levels


@limit(8 * MIB, "8 MB")
def yaml_bytes(size):
    load(("x-data: [" + "word," * 100_000 + "]").ljust(size))


@limit(8 * MIB, "8 MB")
def dotenv_bytes(size):
    Path(".env").write_text("".join(f"NAME_{n}=value\n" for n in range(10_000)).ljust(size, "#"))
    create_container()


@limit(64, "64 levels")
def yaml_levels(size):
    load(f"x-data: {nested(size - 1)}")


@limit(1024, "1024 characters")
def yaml_key(size):
    load(f"? {'x-'.ljust(size, 'k')}\n: 1")


@limit(500_000, "500,000")
def yaml_aliased_values(size):
    aliases = "*many," * (size // 1000) + "*one," * (size % 1000)
    load(f"x-one: &one 1\nx-many: &many [{'1,' * 999}]\nruntimes.vllm.extra-body.data: [{aliases}]")


@limit(5, "500,000")
def yaml_alias_bomb(size):
    levels = [f"x-{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]" for n in range(size)]
    load("\n".join(["x-0: &a0 lol", *levels, f"runtimes.vllm.extra-body.data: *a{size}"]))


@limit(16, "16 deep")
def placeholder_levels(size):
    load("application-name: " + "${UNSET:" * size + "name" + "}" * size)


@limit(65_536, "65,536")
def placeholder_characters(size):
    load(f"x-text: {'t' * size}\noptions.stop: ${{x-text}}")


@limit(16_000_000, "16,000,000")
def placeholder_characters_in_all(size):
    items = "- ${x-many}\n" * (size // 50_000) + "- ${x-one}\n" * (size % 50_000)
    load(f"x-one: t\nx-many: {'t' * 50_000}\nruntimes.vllm.extra-body.data:\n{items}")


def scripted():
    return create_container(settings={"default-model": "m"}, chat_models={"m": ScriptedModel("Hi")})


@limit(2048, "2048 characters")
def model_name(size):
    scripted().client().chat("hi", ExecutionContext(preferred_model="n" * size))


@limit(1024, "1,?024")
def batch_concurrency(size):
    assert all(result.reply for result in scripted().client().batch(["hi"] * 3, concurrency=size))


@limit(10_000, "10,000")
def recent_records(size):
    scripted().usage().recent(size)


@limit(366 * 24, "8,784")
def traffic_hours(size):
    scripted().usage().traffic(size)


@limit(100, "100 levels")
def answer_levels(size):
    extract_json(f'Here: {{"a": {nested(size - 1)}}}')


@limit(1000, "1,000 JSON values")
def answer_values(size):
    extract_json('Here: {"a": 1}\n' * size)


@limit(250_000, "250,000")
def answer_open_brackets(size):
    extract_json("{ x " * size + '{"a": 1}')


@limit(16 * MIB, "16 MiB")
def answer_length(size):
    extract_json('{"a": 1}'.rjust(size))


def served(act, streamed=False, **options):
    with FaultServer().always(act) as server, create_container(settings=chain(server)).client() as client:
        if not streamed:
            return client.chat("hi", **options)
        with client.stream("hi", **options) as stream:
            return list(stream)


def padded(template, size, padding="t"):
    return template.replace("TEXT", padding * (size - len(template) + len("TEXT"))).encode()


@limit(16 * MIB, "16 MiB")
def reply_bytes(size):
    served(faults.raw(padded(REPLY, size)))


@limit(64 * MIB, "64 MiB")
def reply_bytes_with_logprobs(size):
    served(faults.raw(padded(REPLY, size, ",")), top_logprobs=20)


@limit(16, "16 MiB")
def event_mebibytes(size):
    served(faults.raw(padded(EVENT, size * MIB)), streamed=True)


@limit(32, "32 MiB")
def event_mebibytes_with_logprobs(size):
    served(faults.raw(padded(EVENT, size * MIB)), streamed=True, logprobs=True)


@limit(64, "64 MiB")
def stream_mebibytes(size):
    served(faults.answer(" ".rjust(MIB - 1, "t") * size), streamed=True)


@limit(1024, "1,?024")
def tool_calls(size):
    served(faults.answer("", tool_calls=[("tool", {})] * size))


@limit(100, "100 levels")
def tool_argument_levels(size):
    served(faults.answer("", tool_calls=[("tool", {"a": json.loads(nested(size - 1))})]))


@limit(250_000, "250,000 commas")
def tool_argument_marks(size):
    served(faults.answer("", tool_calls=[("tool", {"a": [0] * (size - 1)})]), streamed=True)


def with_marks(template, size):
    return template.replace("TEXT", "," * (size - sum(map(template.count, ",[{")))).encode()


@limit(500_000, "500,000 commas")
def reply_marks(size):
    served(faults.raw(with_marks(REPLY, size)))


@limit(500_000, "500,000 commas")
def event_marks(size):
    served(faults.raw(with_marks(EVENT, size)), streamed=True)


def run_step(result):
    pipeline = Pipeline("one")

    @pipeline.step()
    def step(run):
        return result

    return pipeline.run(create_container(), None, run_id=os.urandom(4).hex())


@limit(16 * MIB, "16,777,216")
def result_bytes(size):
    run_step("r" * (size - 2))


@limit(100, "100 levels")
def result_levels(size):
    run_step(json.loads(nested(size)))


@limit(64 * MIB, "67,108,864")
def receipt_bytes(size):
    Path("receipt.json").write_text(run_step(1).receipt.to_json().ljust(size))
    Receipt.read("receipt.json").verify()


def command(words, stdin=None):
    with FaultServer() as server:
        Path("application.yml").write_text(json.dumps(chain(server)))
        result = CliRunner().invoke(main, words, input=stdin, catch_exceptions=False)
    if result.exit_code:
        raise InvalidRequestError(result.output)


@limit(16 * MIB, "16 MiB")
def piped_bytes(size):
    command("chat", "p" * size)


@limit(16_000_000, "16,000,000")
def jsonl_row(size):
    Path("in.jsonl").write_bytes(padded('{"prompt": "TEXT"}', size) + b"\n")
    command(f"batch in.jsonl -o {size}.jsonl")


@limit(16_000_000, "16,000,000")
def csv_row(size):
    Path("in.csv").write_text(f"prompt\n{'p' * size}\n")
    command(f"batch in.csv -o {size}.jsonl")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
def test_each_limit_is_accepted_and_one_more_is_refused(root):
    # glibc would reserve 64 MiB of addresses for each thread.
    variables = {**os.environ, "PYTHONPATH": str(root), "MALLOC_ARENA_MAX": "1"}
    child = subprocess.run([sys.executable, __file__], env=variables, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert child.stdout.split() == list(LIMITS)


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    gc.freeze()  # So that the collection after each case passes over the imported modules.
    for name, (attempt, size, complaint) in LIMITS.items():
        with TemporaryDirectory() as folder, chdir(folder):
            attempt(size)
            with pytest.raises(RegistryError, match=complaint):
                attempt(size + 1)
        gc.collect()
        print(name)
