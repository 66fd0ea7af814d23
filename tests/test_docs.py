"""The manual is true: its code runs, its configuration loads, its commands exist and its links lead on."""

import ast
import json
import logging
import re
import runpy
import shlex
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import click
import pytest
from click.testing import CliRunner

from registry import ExecutionContext, create_container
from registry.cli import main
from registry.pipeline import Pipeline
from registry.testing import faults
from tests import programs
from tests.routing.support import outcomes, write_policy
from tests.temporal_server import temporal_server  # noqa: F401

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
NOTES = sorted(ROOT.glob("tests/*/README.md"))
TUTORIAL, HOSPITAL = ROOT / "docs/tutorial.md", ROOT / "docs/hospital.md"
PUBLIC_MODULES = ("registry", "registry.pipeline", "registry.testing", "registry.gateway")
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")

CONFIGURATION = """
layer1: {model: qwen2.5:7b, backup: llama3.1:8b}
layer2: {model: llama3.1:8b}
models:
  qwen2.5-coder:7b: {aliases: [code]}
  nomic-embed-text: {runtime: ollama, type: embedding, primary: true}
---
spring.config.activate.on-profile: prod
local-only: true
"""
MODELS = ["qwen2.5:7b", "llama3.1:8b", "qwen2.5-coder:7b", "nomic-embed-text"]
ANSWER = '{"stage": "T2b", "verified": true}'


class Block(NamedTuple):
    page: Path
    line: int
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


@cache
def read(path):
    return path.read_text(encoding="utf-8")


def blocks(*languages, pages=PAGES):
    return [
        Block(page, fence.string.count("\n", 0, fence.start(2)) + 1, fence[2])
        for page in pages
        for fence in FENCE.finditer(read(page))
        if fence[1] in languages
    ]


def prose(page):
    return FENCE.sub("", read(page))


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def page_name(page):
    return page.name


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def write_files_of(page):
    """Saves each block that opens with its file's name."""
    for block in blocks("python", "yaml", pages=[page]):
        if name := re.match(r"# (\S+)\n", block.text):
            write(name[1], block.text)


@pytest.fixture
def ollama(serve, monkeypatch):
    """The server and the configuration that the pages take for granted."""

    def answer(request):
        return (
            faults.error(404, "model not found")
            if "missing" in request.body["model"]
            else faults.answer(ANSWER)
        )

    server = serve(models=MODELS).always(answer)
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    write("config/application.yml", CONFIGURATION)
    return server


def test_each_block_is_in_a_language_that_these_tests_know():
    languages = {fence[1] for page in PAGES for fence in FENCE.finditer(read(page))}
    assert languages <= {"python", "yaml", "sh", "console", "json", "toml", "text"}


# Python

TEMPORAL = "localhost:7233"


@pytest.mark.parametrize(
    "page", sorted({block.page for block in blocks("python")} - {TUTORIAL, HOSPITAL}), ids=page_name
)
def test_a_page_s_python_runs(page, ollama, request):
    sources = ["\n" * (block.line - 1) + block.text for block in blocks("python", pages=[page])]
    if TEMPORAL in "".join(sources):
        sources = [source.replace(TEMPORAL, request.getfixturevalue("temporal_server")) for source in sources]
    ran = programs.run(programs.run_blocks, str(page), sources)
    assert ran.returncode == 0, ran.stderr


def test_the_tutorial_s_files_pass_its_own_test(ollama, monkeypatch):
    write_files_of(TUTORIAL)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # A reader has none, and they load slowly.
    ran = programs.run(programs.run_module, "pytest", "-q")
    assert "1 passed" in ran.stdout, ran.stdout


def test_the_example_provider_works_once_it_is_published(serve, monkeypatch):
    (module,) = blocks("python", pages=[ROOT / "docs/providers.md"])
    (declaration,) = blocks("toml", pages=[ROOT / "docs/providers.md"])
    write("acme_modelreg.py", module.text)
    write("acme-1.dist-info/METADATA", "Name: acme\nVersion: 1\n")
    write("acme-1.dist-info/entry_points.txt", re.sub(r'project\.entry-points\.|"', "", declaration.text))
    server = serve("From Acme.")
    monkeypatch.setenv("ACME_API_KEY", "dummy-key")
    monkeypatch.setenv("MODELREG_RUNTIMES__ACME__BASE_URL", server.url)
    ran = programs.run(
        programs.run_module, "registry", "chat", "--model=acme/some-model", "--no-fallback", "Hi"
    )
    assert (ran.returncode, ran.stdout.strip()) == (0, "From Acme."), ran.stderr
    assert server.requests[0].headers["x-acme-key"].endswith("dummy-key")


# YAML


@pytest.mark.parametrize("block", blocks("yaml"), ids=str)
def test_a_yaml_block_is_a_valid_configuration(block, monkeypatch):
    for name in re.findall(r"\$\{([A-Z_]+)\}", block.text):
        monkeypatch.setenv(name, f"dummy-value-of-{name}")
    write_policy(Path("routing.json"))
    write_policy(Path("cascade.json"), kind="cascade")
    write("application.yml", block.text)
    if "find: clinical" in block.text:  # Whether its model is on this machine is no part of the block.
        monkeypatch.setattr(
            "registry.privacy.identifiers.name_models.require_name_model", lambda snapshot: None
        )
    assert create_container().registry().snapshot().configuration.file.name == "application.yml"


# Commands

COMMAND_LINE = re.compile(r"(?:\$ )?((?:\w+=\S+ )*)modelreg (.*)")
COMMAND_LINES = [
    Block(block.page, block.line + offset, line)
    for block in blocks("sh", "console")
    for offset, line in enumerate(block.text.splitlines())
    if COMMAND_LINE.fullmatch(line)
]


@pytest.fixture
def workplace(ollama, monkeypatch):
    """The files that the commands name."""
    monkeypatch.setattr(logging.getLogger("modelreg"), "handlers", [])
    (rows,) = blocks("json", pages=[ROOT / "docs/batch.md"])
    write("alerts.jsonl", rows.text)
    write("alerts.csv", "id,description\n1,A sign-in at night\n")
    write("prompts.jsonl", blocks("json", pages=[ROOT / "docs/retiering.md"])[0].text)
    write("litellm.yaml", blocks("text", pages=[ROOT / "docs/litellm.md"])[0].text)
    write("question.txt", "Why?")
    write("report.txt", "All is well.")
    write("src/main/resources/application.yml", CONFIGURATION)


def make_a_call_with_a_receipt():
    container, pipeline = create_container(), Pipeline("credit")

    @pipeline.step()
    def ask(run):
        return run.client.chat("Hello", ExecutionContext(request_id="REQUEST_ID")).text

    with container.client():
        write("receipt.json", pipeline.run(container, run_id="1").receipt.to_json())


def run_command(line):
    variables, rest = COMMAND_LINE.fullmatch(line).groups()
    arguments, stdin = shlex.split(rest, comments=True), None
    if "<" in arguments:
        *arguments, _, file = arguments
        stdin = Path(file).read_text(encoding="utf-8")
    if arguments[-2:-1] in ([">"], [">>"]):
        arguments = arguments[:-2]
    if arguments[0] == "tune":
        rows = (json.dumps(row | {"weak_answer": "Yes"}) for row in outcomes(200))
        write("outcomes.jsonl", "\n".join(rows))
    if {"usage", "receipt"} & set(arguments):
        make_a_call_with_a_receipt()
    if arguments == ["init"]:
        Path("config/application.yml").unlink()
    if "serve" in arguments:  # It would not end, so its options are only parsed.
        main.get_command(None, "serve").make_context("serve", arguments[arguments.index("serve") + 1 :])
        arguments = [*arguments, "--help"]
    environment = dict(variable.split("=", 1) for variable in variables.split())
    return CliRunner().invoke(main, arguments, input=stdin, env=environment, catch_exceptions=False)


@pytest.mark.parametrize("line", [line for line in COMMAND_LINES if line.page != HOSPITAL], ids=str)
def test_a_command_line_runs(line, workplace):
    result = run_command(line.text)
    assert result.exit_code == 0, result.output


def test_the_readme_leads_to_the_backup_s_answer(workplace):
    *_, last = [run_command(line.text) for line in COMMAND_LINES if line.page.name == "README.md"]
    assert '"modelSelectionSource": "tier:1:backup"' in last.stdout


def test_the_hospital_s_page_leads_to_a_masked_call_with_its_record(serve, monkeypatch, capsys):
    local, cloud = serve("Septic.", models=["smollm2:135m"]), serve("Dear [TERM_1]", models=["gpt-5.4-mini"])
    monkeypatch.setenv("OLLAMA_HOST", local.url)
    monkeypatch.setattr(logging.getLogger("modelreg"), "handlers", [])
    write_files_of(HOSPITAL)
    write(".env", f"{blocks('text', pages=[HOSPITAL])[0].text}OPENAI_BASE_URL={cloud.url}/v1\n")

    runpy.run_path("ward.py")
    assert capsys.readouterr().out == "smollm2:135m Septic.\ngpt-5.4-mini Dear Jane Roe\n"
    (sent,) = [request.body["messages"] for request in cloud.requests if request.body]
    assert [message["content"] in code_spans(HOSPITAL) for message in sent] == [True]

    printed = ""
    for line in (line.text for line in COMMAND_LINES if line.page == HOSPITAL):
        result = run_command(line)
        assert result.exit_code == 0, result.output
        printed += result.stdout
        if ">>" in line:
            write(line.split()[-1], result.stdout)
    shown = [line for block in blocks("console", pages=[HOSPITAL]) for line in block.text.splitlines()]
    assert [line for line in shown if not line.startswith(("$", "...")) and line not in printed] == []
    assert "dr-lee" in printed
    assert "It agrees with 1 saved head." in printed


def test_the_importer_writes_what_its_page_shows(workplace):
    (shown,) = blocks("yaml", pages=[ROOT / "docs/litellm.md"])
    assert run_command("modelreg import-litellm litellm.yaml").stdout == shown.text


def options_of(command):
    return {name for parameter in command.params for name in parameter.opts if name.startswith("--")}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_a_command_in_the_text_exists_with_its_options(page):
    for span in filter(COMMAND_LINE.fullmatch, code_spans(page)):
        command = main
        for word in span.split()[1:]:
            if word.startswith("--"):
                assert word in options_of(command) | {"--help"}, span
            elif isinstance(command, click.Group) and word.islower():
                command = command.get_command(None, word)
                assert command, span


def test_each_command_and_option_is_documented():
    manual, commands = "".join(map(read, PAGES)), [main]
    for command in commands:
        assert [option for option in options_of(command) if option not in manual] == [], command.name
        if isinstance(command, click.Group):
            names = command.list_commands(None)
            assert [name for name in names if not re.search(rf"(`|modelreg (\w+ )?){name}\b", manual)] == []
            commands.extend(command.get_command(None, name) for name in names)


# Links


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def links(page):
    """Each link within the repository, as its file and its anchor."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


@pytest.mark.parametrize("page", [*PAGES, *NOTES], ids=lambda page: page.relative_to(ROOT).as_posix())
def test_each_link_leads_somewhere(page):
    broken = [
        (file, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {file for file, _ in links(ROOT / "README.md")}


# Public names

# Names in code spans that are Python's, another library's, or parts of the codecs and the engine.
NOT_PUBLIC = {
    *("CallAttempt", "ContextOverflowError", "FallbackModel", "ModelAPIError", "Outbound"),
    *("ApplicationContext", "ChatClient", "Decimal", "DefaultAzureCredential", "False", "None", "True"),
    *("Host", "HttpClient", "OpenAIChatModel", "Origin", "RunContext"),
    *("Call", "Driver", "JsonCodec", "Plan", "Provider", "Reader", "Snapshot"),
    *("OpenAICodec", "Quirks", "Target"),
    *("Advisor", "Bearer", "OpenAIEmbeddings", "Router", "Triage"),
    *("Mrs", "RegistryModel", "TextContent", "UserPromptPart"),
}


def imported_by_examples():
    sources = [*(block.text for block in blocks("python")), *map(read, ROOT.glob("docs/examples/*.py"))]
    return {
        alias.name
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module in PUBLIC_MODULES
        for alias in node.names
    }


def test_the_public_names_are_those_that_the_docs_show():
    modules = map(import_module, PUBLIC_MODULES)
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    spans = [span for page in PAGES for span in code_spans(page)]
    named = {match[1] for span in spans if (match := re.fullmatch(r"(\w+)([.(].*)?", span))}
    classes = {name for name in named if re.fullmatch(r"[A-Z][a-z]\w+", name)} - NOT_PUBLIC
    assert public.keys() - named - imported_by_examples() == set()
    assert (classes | imported_by_examples()) - public.keys() == set(), "export it, or list it in NOT_PUBLIC"
