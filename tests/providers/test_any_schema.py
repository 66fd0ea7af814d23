"""Seeded random schemas, as pydantic and MCP servers write them, each with a right and a wrong value."""

import copy
import datetime
import enum
import json
import random
from typing import Annotated, Any, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, create_model

from registry.core.errors import BadRequestError
from registry.core.request import OutputSpec, ToolSpec
from tests.providers import vendor_schemas
from tests.providers.support import ask, encode, target_for


class Side(enum.Enum):
    LEFT = "left"
    RIGHT = "right"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: int = 0


class Node(BaseModel):
    children: list["Node"]


# A type, a value that it takes, and one that it refuses.
PYDANTIC = [
    (str, "a", 1),
    (Annotated[int, Field(ge=1, description="Dose.")], 2, "x"),
    (float | None, None, "x"),
    (Side, "left", "up"),
    (Side | None, "right", "up"),
    (Literal[1, "a"], 1, 2),
    (datetime.date, "2027-01-01", 1),
    (Annotated[str, Field(pattern="^a+$", max_length=3)], "aa", 1),
    (list[Side], ["left"], ["up"]),
    (set[int], [1], ["x"]),
    (tuple[int, str], [1, "a"], ["a", 1]),
    (dict[str, int], {"a": 1}, {"a": "x"}),
    (list[Any], [1, {}], 1),
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "cat"}, {"kind": "cow"}),
    (Node, {"children": [{"children": []}]}, {"children": [1]}),
]
MCP = [
    ({"type": ["string", "null"]}, None, 1),
    ({"type": "array"}, [1], 1),
    ({"type": "array", "items": [{"type": "number"}, {"type": "string"}]}, [1, "a"], ["a", 1]),
    ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1, "x"),
    ({"type": "string", "nullable": True}, None, 1),
    ({"type": "string", "format": "uri", "pattern": "^(?!x)"}, "a:b", 1),
    ({"type": "object", "additionalProperties": {}}, {"a": 1}, 1),
    ({"enum": ["a", "b"]}, "a", "c"),
    ({"const": 3}, 3, 4),
    ({"$ref": "#/definitions/a~1b", "description": "Place."}, {"x": 1}, {"x": "a"}),
    (
        {"allOf": [{"$ref": "#/definitions/a~1b"}, {"properties": {"y": {"type": "string"}}}]},
        {"x": 1, "y": "a"},
        {"y": "a"},
    ),
    ({"$ref": "#/properties/name"}, "a", 1),
    ({"type": "array", "items": {"$ref": "#"}}, [], [1]),
    ({"oneOf": [{"type": "string"}, {"type": "array", "items": True}]}, [1], 1),
]
MODELS = [
    ("openai", "gpt-4o"),
    ("openai", "gpt-6-sol"),
    ("anthropic", "claude-haiku-4-5"),
    ("gemini", "gemini-3-flash-preview"),
    ("bedrock", "us.anthropic.claude-sonnet-5-6"),
    ("bedrock", "us.amazon.nova-pro-v1:0"),
    ("ollama", "qwen3:8b"),
    ("vllm", "any"),
    ("llamacpp", "any"),
    ("mistral", "mistral-large-latest"),
]


def example(rng):
    """A schema, a value that it takes, and the same with one wrong field."""
    pool = rng.choice([PYDANTIC, MCP])
    fields = {f"f{place}": each for place, each in enumerate(rng.choices(pool, k=rng.randrange(1, 4)))}
    required = [name for name in fields if rng.random() < 0.7]
    if pool is PYDANTIC:
        types = {name: (each[0], ... if name in required else None) for name, each in fields.items()}
        schema = create_model("Form", name=(str, ...), **types).model_json_schema()
    else:
        schema = {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "type": "object",
            "properties": {"name": {"type": "string"}} | {name: each[0] for name, each in fields.items()},
            "required": ["name", *required],
            "definitions": {
                "a/b": {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
            },
        }
    right = {"name": "n"} | {name: each[1] for name, each in fields.items()}
    return schema, right, right | {"f0": fields["f0"][2]}


def objects(node):
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from objects(child)


def sent_schemas(body):
    for node in objects(body):
        for key in (
            "parameters",
            "input_schema",
            "parametersJsonSchema",
            "json",
            "schema",
            "responseJsonSchema",
        ):
            if key in node:
                is_claudes_output = key == "schema" and "strict" not in node
                schema = json.loads(node[key]) if isinstance(node[key], str) else node[key]
                yield schema, node.get("strict") or is_claudes_output


def check_strict(schema, all_required):
    for node in objects(schema):
        assert not node.keys() & {"oneOf", "allOf", "prefixItems", "const", "default", "maxLength"}
        assert "$ref" not in node or len(node) == 1
        if node.get("type") == "object":
            assert node["additionalProperties"] is False
            assert not all_required or node["required"] == list(node["properties"])


@pytest.mark.parametrize(("provider", "model"), MODELS)
def test_any_schema_fits_and_keeps_its_meaning(provider, model):
    rng = random.Random(model)
    for _ in range(60):
        schema, right, wrong = example(rng)
        tool = ToolSpec("file", "", schema, strict=rng.random() < 0.5)
        request = rng.choice([ask(tools=[tool]), ask(output=OutputSpec("form", schema))])
        before = copy.deepcopy(request)
        body, wire = encode(provider, request, target_for(provider, model))
        assert request == before
        vendor_schemas.check(provider, body)
        if provider == "mistral":
            vendor_schemas.check_mistral(body)
        sent = list(sent_schemas(body))
        assert sent or "asked for JSON in the prompt" in wire.adjustments
        for fitted, strict in sent:
            Draft202012Validator.check_schema(fitted)
            assert fitted["type"] == "object"
            arrays = [node for node in objects(fitted) if node.get("type") == "array"]
            assert provider in ("ollama", "llamacpp") or all("items" in node for node in arrays)
            if strict and provider not in ("vllm", "llamacpp"):
                check_strict(fitted, all_required=provider in ("openai", "mistral"))
            validator = Draft202012Validator(fitted)
            assert validator.is_valid(right), fitted
            # What Ollama has no field for is only told to the model.
            assert provider == "ollama" or not validator.is_valid(wrong), fitted
            for name in set(fitted["required"]) - set(schema["required"]):
                assert validator.is_valid(right | {name: None}), fitted


def flat(count, kind, required):
    names = [f"f{place}" for place in range(count)]
    return {"type": "object", "properties": dict.fromkeys(names, kind), "required": names * required}


@pytest.mark.parametrize(
    ("kind", "required", "most"), [({"type": ["string", "null"]}, True, 16), ({"type": "string"}, False, 24)]
)
def test_claudes_limits_hold_over_all_the_schemas_of_a_request(kind, required, most):
    def enforced(in_output, in_tool):
        tool = ToolSpec("file", "", flat(in_tool, kind, required), strict=True)
        body, _ = encode(
            "anthropic", ask(tools=[tool], output=OutputSpec("form", flat(in_output, kind, required)))
        )
        return "output_config" in body, "strict" in body["tools"][0]

    assert enforced(most - 1, 1) == (True, True)
    assert enforced(most, 1) == (True, False)
    assert enforced(most + 1, 1) == (False, True)


def test_claude_gets_at_most_twenty_strict_tools():
    body, wire = encode("anthropic", ask(tools=[ToolSpec(f"t{place}", "", {}, True) for place in range(21)]))
    assert sum("strict" in tool for tool in body["tools"]) == 20
    assert "dropped strict from the tool t20" in wire.adjustments


def test_openai_is_never_made_to_invent_an_optional_value():
    body, wire = encode("openai", ask(output=OutputSpec("form", flat(1, {"type": "string"}, False))))
    form = body["response_format"]["json_schema"]
    assert (form["strict"], form["schema"]["required"], len(wire.adjustments)) == (False, [], 1)


def test_ollama_is_told_all_of_a_tools_schema_in_the_fields_that_it_keeps():
    model = create_model("Form", side=(Side, Field(description="Which.")), dose=(int, Field(le=5)))
    tool = encode("ollama", ask(tools=[ToolSpec("file", "", model.model_json_schema())]))[0]["tools"][0]
    side, dose = tool["function"]["parameters"]["properties"].values()
    assert (side["type"], side["enum"], side["description"]) == ("string", ["left", "right"], "Which.")
    assert dose["description"] == '{"maximum":5}'


@pytest.mark.parametrize(
    ("rule", "compiled"),
    [
        ({"pattern": "^[A-Z]{2}-[0-9]+$"}, True),
        ({"maxItems": 40}, True),
        *[
            ({"pattern": each}, False)
            for each in (r"^\d{3}$", "abc", "^(?:a|b).*?$", "^[a-z]+?$", "^a{5000}$")
        ],
        ({"maxLength": 5000}, False),
    ],
)
def test_a_rule_that_would_break_a_grammar_is_only_described(rule, compiled):
    request = ask(output=OutputSpec("form", flat(1, {"type": "string"} | rule, True)))
    schemas = [encode("ollama", request)[0]["format"]]
    for provider in ("llamacpp", "lmstudio", "openai"):
        body, _ = encode(provider, request, target_for(provider, "any"), local=True)
        schemas.append(body["response_format"]["json_schema"]["schema"])
    told = {"description": json.dumps(rule, separators=(",", ":"))}
    for schema in schemas:
        assert schema["properties"]["f0"] == {"type": "string"} | (rule if compiled else told)


def test_a_choice_at_the_top_of_a_tools_schema_becomes_keys_and_words():
    choice = {
        "anyOf": [{"properties": {key: {"type": "string"}}, "required": [key]} for key in ("id", "url")]
    }
    schema = encode("anthropic", ask(tools=[ToolSpec("open", "", choice)]))[0]["tools"][0]["input_schema"]
    assert (schema.keys(), list(schema["properties"])) == (
        {"type", "properties", "description"},
        ["id", "url"],
    )
    assert json.loads(schema["description"]) == choice


def test_a_schema_that_explodes_when_written_out_is_refused_quickly():
    levels = {f"d{n}": {"properties": {k: {"$ref": f"#/$defs/d{n + 1}"} for k in "ab"}} for n in range(40)}
    tool = ToolSpec("file", "", {"$ref": "#/$defs/d0", "$defs": levels | {"d40": {}}})
    assert encode("openai", ask(tools=[tool]))[0]["tools"]
    with pytest.raises(BadRequestError, match="50,000"):
        encode("ollama", ask(tools=[tool]))
