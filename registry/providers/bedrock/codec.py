"""Amazon Bedrock's Converse protocol."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from registry.core.errors import BadRequestError
from registry.core.messages import Image, Message, Thought, ToolCall
from registry.core.request import ChatRequest
from registry.core.runtime import Target
from registry.providers.anthropic.claude import claude
from registry.providers.bedrock.reply import BedrockReader
from registry.providers.codec import ListedModel, ModelPage, WireRequest
from registry.providers.common import history
from registry.providers.common.base import JsonCodec, Vectors, checked_vectors, decode_body, page_of
from registry.providers.common.history import Block
from registry.providers.common.options import OptionProfile, same_names
from registry.providers.common.schemas import (
    CLAUDE_RULES,
    ask_for_json,
    declared,
    may_call_tools,
    schema_name,
)
from registry.providers.common.wire import encode_json, segment

_INFERENCE_NAMES = {
    "max_tokens": "maxTokens",
    "temperature": "temperature",
    "top_p": "topP",
    "stop_sequences": "stopSequences",
}
_ANY_MODEL = OptionProfile(
    same_names("max_tokens", "temperature", "top_p") | {"stop": "stop_sequences"}, max_temperature=1.0
)
_GPT_OSS = OptionProfile(
    same_names("max_tokens", "temperature", "top_p", "reasoning_effort"),
    max_temperature=1.0,
    efforts={"none": "low", "minimal": "low"},
)
_IMAGE_FORMATS = ("png", "jpeg", "gif", "webp")
_MODELS = "/foundation-models"
_PROFILES = "/inference-profiles?maxResults=1000"


class _Model(Struct, rename="camel"):
    model_id: str
    output_modalities: tuple[str, ...] = ("TEXT",)
    inference_types_supported: tuple[str, ...] = ("ON_DEMAND",)


class _Models(Struct, rename="camel"):
    model_summaries: list[_Model]


class _Profile(Struct, rename="camel"):
    inference_profile_id: str


class _Profiles(Struct, rename="camel"):
    inference_profile_summaries: tuple[_Profile, ...] = ()
    next_token: str | None = None


class _TitanEmbedding(Struct, rename="camel"):
    embedding: list[float]
    input_text_token_count: int | None = None


class _CohereEmbeddings(Struct):
    embeddings: list[list[float]] | dict[str, list[list[float]]]


class BedrockCodec(JsonCodec):
    """Writes requests for Bedrock's Converse API."""

    reader_class = BedrockReader
    lists_every_model = False

    def encode(self, target: Target, request: ChatRequest, stream: bool) -> WireRequest:
        notes: list[str] = []
        model = claude(target.name)
        body = self._option_fields(target, request, notes)
        messages = history.without_trailing_space(history.with_tool_ids(request.messages, r"[\w-]{1,64}"))
        if may_call_tools(request):
            body["toolConfig"] = _tool_config(request, model.tool_choice(request, notes), notes)
        elif any(message.tool_calls for message in messages):
            notes.append("sent earlier tool calls as text")
            messages = [history.tools_as_text(message) for message in messages]
        if output := request.output:
            if model.schemas and "fable" not in target.name and (schema := CLAUDE_RULES.fit(output.schema)):
                named = {"name": schema_name(output), "schema": encode_json(schema).decode()}
                body["outputConfig"] = {
                    "textFormat": {"type": "json_schema", "structure": {"jsonSchema": named}}
                }
            else:
                messages = ask_for_json(messages, output, notes)
        if system := history.system_text(messages):
            body["system"] = [{"text": system}]
        turns = history.turns(messages, lambda message: self._blocks(message, "claude" in target.name))
        if turns and turns[0][0] == "assistant":
            notes.append("added an opening user message")
            turns.insert(0, ("user", [{"text": "."}]))
        body["messages"] = [{"role": role, "content": blocks} for role, blocks in turns]
        path = f"/model/{segment(target.name)}/{'converse-stream' if stream else 'converse'}"
        return self.chat_request(path, body, request.options.max_tokens is not None, notes)

    def _option_fields(self, target: Target, request: ChatRequest, notes: list[str]) -> dict[str, Any]:
        if "claude" in target.name:
            fields = claude(target.name).fit(target, request, self.runtime.id, notes)
        else:
            fields = (_GPT_OSS if "gpt-oss" in target.name else _ANY_MODEL).fit(
                request.options, target, notes
            )
        common = {name: fields.pop(key) for key, name in _INFERENCE_NAMES.items() if key in fields}
        sections = {"inferenceConfig": common, "additionalModelRequestFields": fields}
        return {name: section for name, section in sections.items() if section}

    def _blocks(self, message: Message, with_thoughts: bool) -> list[Block]:
        maker = self.runtime.id if with_thoughts else None
        blocks = [_part(part) for part in history.ordered_parts(message, maker)]
        if message.role == "tool":
            content = blocks or [{"text": "(empty)"}]
            return [{"toolResult": {"toolUseId": message.tool_call_id, "content": content}}]
        return blocks

    def accepts_prefill(self, target: Target) -> bool:
        return claude(target.name).prefill

    def list_request(self) -> WireRequest:
        return WireRequest(self._control_plane() + _MODELS, method="GET")

    def decode_list(self, request: WireRequest, body: bytes) -> ModelPage:
        profiles_path = self._control_plane() + _PROFILES
        if request.path.endswith(_MODELS):
            models = [
                ListedModel(model.model_id, "TEXT" in model.output_modalities)
                for model in decode_body(body, _Models).model_summaries
                if "ON_DEMAND" in model.inference_types_supported
            ]
            return ModelPage(models, WireRequest(profiles_path, method="GET"))
        page = decode_body(body, _Profiles)
        names = [profile.inference_profile_id for profile in page.inference_profile_summaries]
        models = [ListedModel(name, "embed" not in name) for name in names]
        return page_of(models, f"{profiles_path}&nextToken=", page.next_token)

    def _control_plane(self) -> str:
        """AWS lists models on another host. An address of the operator's own is never left for it."""
        region = self.runtime.region
        usual = f"https://bedrock-runtime.{region}.amazonaws.com"
        is_usual = all(server.url == usual for server in self.runtime.servers)
        return f"https://bedrock.{region}.amazonaws.com" if is_usual else ""

    def embedding_batch(self, target: Target) -> int:
        return self.embedding_batch_size if "cohere" in target.name else 1

    def encode_embedding(self, target: Target, texts: Sequence[str], dimensions: int | None) -> WireRequest:
        body: dict[str, Any]
        if "cohere" in target.name:
            body = {"texts": list(texts), "input_type": "search_document", "truncate": "NONE"}
            size_name = "output_dimension"
        elif "titan" in target.name:
            (text,) = texts
            body, size_name = {"inputText": text}, "dimensions"
        else:
            raise BadRequestError("On Bedrock, embeddings work with Amazon Titan and Cohere models.")
        if dimensions:
            body[size_name] = dimensions
        return WireRequest(f"/model/{segment(target.name)}/invoke", encode_json(body))

    def decode_embedding(self, target: Target, body: bytes) -> Vectors:
        if "cohere" in target.name:
            found = decode_body(body, _CohereEmbeddings).embeddings
            return checked_vectors(found.get("float", []) if isinstance(found, dict) else found, None)
        reply = decode_body(body, _TitanEmbedding)
        return checked_vectors([reply.embedding], reply.input_text_token_count)


def _tool_config(request: ChatRequest, choice: str | None, notes: list[str]) -> Block:
    specs = [declared(tool, "inputSchema", None, notes) for tool in request.tools]
    config: Block = {
        "tools": [{"toolSpec": spec | {"inputSchema": {"json": spec["inputSchema"]}}} for spec in specs]
    }
    if choice not in (None, "auto"):
        config["toolChoice"] = {"any": {}} if choice == "required" else {"tool": {"name": choice}}
    return config


def _part(part: str | Image | Thought | ToolCall) -> Block:
    if isinstance(part, Thought):
        return _thought(part)
    if isinstance(part, ToolCall):
        return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": part.arguments}}
    if isinstance(part, str):
        return {"text": part}
    data = history.inline_data(part, "Bedrock")
    kind = part.media_type.lower().removeprefix("image/").replace("jpg", "jpeg")
    if kind not in _IMAGE_FORMATS:
        raise BadRequestError(f"Bedrock takes only these images: {', '.join(_IMAGE_FORMATS)}.")
    return {"image": {"format": kind, "source": {"bytes": data}}}


def _thought(thought: Thought) -> Block:
    if thought.redacted:
        return {"reasoningContent": {"redactedContent": thought.redacted}}
    return {"reasoningContent": {"reasoningText": {"text": thought.text, "signature": thought.signature}}}
