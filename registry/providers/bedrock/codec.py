"""Amazon Bedrock's Converse protocol."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct, structs

from registry.core.descriptors import same_names
from registry.core.errors import BadRequestError
from registry.core.request import ChatRequest
from registry.core.runtime import Target
from registry.models.families import quirks_of
from registry.providers.anthropic.claude import claude_options, claude_tool_choice
from registry.providers.anthropic.prompt import FittedPrompt, PromptCodec, fit_prompt
from registry.providers.bedrock.content import BlockWriter, tool_config
from registry.providers.bedrock.reply import BedrockReader
from registry.providers.codec import CountedVectors, ListedModel, ModelPage, WireRequest
from registry.providers.common.base import checked_vectors, decode_body, page_of
from registry.providers.common.content import ContentRules
from registry.providers.common.history import HistoryRules
from registry.providers.common.options import OptionProfile
from registry.providers.common.schemas import chosen_tools, forces_tool, may_call_tools, schema_name
from registry.providers.common.tool_history import tools_as_text, with_paired_calls
from registry.providers.common.wire import CamelCase, encode_json, url_segment

_INFERENCE_NAMES = {
    "max_tokens": "maxTokens",
    "temperature": "temperature",
    "top_p": "topP",
    "stop_sequences": "stopSequences",
}
_NAMES = same_names("max_tokens", "temperature", "top_p") | {"stop": "stop_sequences"}
_MODELS = "/foundation-models"
_PROFILES = "/inference-profiles?maxResults=1000"


class _Model(CamelCase):
    model_id: str
    output_modalities: tuple[str, ...] = ("TEXT",)
    inference_types_supported: tuple[str, ...] = ("ON_DEMAND",)


class _Models(CamelCase):
    model_summaries: list[_Model]


class _Profile(CamelCase):
    inference_profile_id: str


class _Profiles(CamelCase):
    inference_profile_summaries: tuple[_Profile, ...] = ()
    next_token: str | None = None


class _TitanEmbedding(CamelCase):
    embedding: list[float]
    input_text_token_count: int | None = None


class _CohereEmbeddings(Struct):
    embeddings: list[list[float]] | dict[str, list[list[float]]]


class BedrockCodec(PromptCodec):
    """Writes requests for Bedrock's Converse API."""

    reader_class = BedrockReader

    def encode(self, target: Target, request: ChatRequest, stream: bool) -> WireRequest:
        notes: list[str] = []
        model, prompt = quirks_of(target.name), self.prompt(target, request, notes)
        if model.family == "claude":
            fields, own_limit = claude_options(target, request, prompt.messages, False, notes)
        else:
            fields, own_limit = _profile(target.name).fit(request, target, notes), 0
        common = {name: fields.pop(key) for key, name in _INFERENCE_NAMES.items() if key in fields}
        sections = {"inferenceConfig": common, "additionalModelRequestFields": fields}
        body: dict[str, Any] = {name: section for name, section in sections.items() if section}
        if prompt.tools:
            choice = None if _cannot_force(target, request) else claude_tool_choice(model, request, notes)
            body["toolConfig"] = tool_config(prompt.tools, choice, model.bedrock_bare_schemas)
        if prompt.schema and request.output:
            named = {"name": schema_name(request.output), "schema": encode_json(prompt.schema).decode()}
            body["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": named}}}
        writer = BlockWriter()
        if (first := prompt.messages[0]).role == "system":
            body["system"] = writer.blocks(first)
        body["messages"] = writer.messages(prompt.messages)
        path = f"/model/{url_segment(target.name)}/{'converse-stream' if stream else 'converse'}"
        return self.chat_request(path, body, request.options.max_tokens is not None, notes, target, own_limit)

    def maker(self, target: Target) -> str:
        """Names the model too, since each vendor on Bedrock takes only its own signatures."""
        is_claude = quirks_of(target.name).family == "claude"
        return self.runtime.id if is_claude else f"{self.runtime.id} {target.name}"

    def prompt(self, target: Target, request: ChatRequest, notes: list[str]) -> FittedPrompt:
        model, messages = quirks_of(target.name), request.messages
        if not may_call_tools(request):
            # Converse has no choice of `none`, and refuses earlier calls where no tools are offered.
            if any(message.tool_calls for message in messages):
                notes.append("sent earlier tool calls as text")
                paired = with_paired_calls(messages, ".+", notes)
                messages = tuple([tools_as_text(each) for each in paired])
            request = structs.replace(request, messages=messages, tools=())
        elif _cannot_force(target, request):
            notes.append("dropped tool_choice")
            request = structs.replace(request, tools=tuple(chosen_tools(request)))
        # Claude refuses a document in the same turn as a tool's result.
        lone_results = model.bedrock_lone_results or any(message.documents for message in messages)
        rules = _rules(self.maker(target), target.name, self.takes_documents(target), lone_results)
        return fit_prompt(target, request, model, rules, model.bedrock_schemas, notes)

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
        """The host on which AWS lists models, or nothing if the operator has set an address."""
        region = self.runtime.region
        usual = f"https://bedrock-runtime.{region}.amazonaws.com"
        is_usual = all(server.url == usual for server in self.runtime.servers)
        return f"https://bedrock.{region}.amazonaws.com" if is_usual else ""

    def embedding_batch(self, target: Target) -> int:
        return self.embedding_batch_size if quirks_of(target.name).bedrock_embeddings == "cohere" else 1

    def encode_embedding(self, target: Target, texts: Sequence[str], dimensions: int | None) -> WireRequest:
        body: dict[str, Any]
        if quirks_of(target.name).bedrock_embeddings == "cohere":
            body = {"texts": list(texts), "input_type": "search_document", "truncate": "NONE"}
            size_name = "output_dimension"
        elif quirks_of(target.name).bedrock_embeddings == "titan":
            (text,) = texts
            body, size_name = {"inputText": text}, "dimensions"
        else:
            raise BadRequestError("On Bedrock, embeddings work with Amazon Titan and Cohere models.")
        if dimensions:
            body[size_name] = dimensions
        return WireRequest(f"/model/{url_segment(target.name)}/invoke", encode_json(body))

    def decode_embedding(self, target: Target, body: bytes) -> CountedVectors:
        if quirks_of(target.name).bedrock_embeddings == "cohere":
            found = decode_body(body, _CohereEmbeddings).embeddings
            return checked_vectors(found.get("float", []) if isinstance(found, dict) else found, None)
        reply = decode_body(body, _TitanEmbedding)
        return checked_vectors([reply.embedding], reply.input_text_token_count)


def _cannot_force(target: Target, request: ChatRequest) -> bool:
    """True if a tool is forced on a model that can't be. An ARN names no model, so it is tried."""
    return forces_tool(request) and not (quirks_of(target.name).bedrock_forced_tools or "arn:" in target.name)


@lru_cache(maxsize=256)
def _profile(name: str) -> OptionProfile:
    model = quirks_of(name)
    names = _NAMES | ({"reasoning_effort": model.bedrock_effort} if model.bedrock_effort else {})
    return OptionProfile(names, 1.0, efforts=model.efforts).without(model.bedrock_unsupported)


@lru_cache(maxsize=256)
def _rules(maker: str, name: str, pdfs: bool, lone_results: bool) -> HistoryRules:
    model = quirks_of(name)
    content = ContentRules(
        maker=maker,
        bound=model.binds_thinking,
        pdfs=pdfs,
        media_in_results=model.family == "claude",
        cache_ttls=model.cache_ttls,
    )
    return HistoryRules(
        content=content,
        one_system_message=True,
        strict_turns=True,
        user_after_result=not lone_results,
    ).for_model(model)
