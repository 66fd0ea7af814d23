import pytest

from registry import infer_provider

NAMES = {
    "ollama": """Llama-3.1-8B qwen2.5:7b GEMMA2 mistral-large phi4 exaone3.5 codellama deepseek-r1
        gpt-oss gpt-oss:20b openai/gpt-oss-120b marco-o1:7b claude-distill:8b
        meta-llama/Llama-3.1-8B Llama-2-7B-GPTQ qwen.custom:7b""",
    "anthropic": "claude-haiku-4-5 Claude-3-Opus",
    "openai": """gpt-4o GPT-4.1-mini chatgpt-4o-latest o1 o1-preview o3-mini o4-mini text-davinci-003
        custom-gpt ft:gpt-4o-mini:org::abc""",
    "gemini": "gemini-2.5-pro models/gemini-2.0-flash gemini-1.5-flash-8b vertex-text",
    "bedrock": """us.anthropic.claude-3-5-haiku-20241022-v1:0 anthropic.claude-v2
        meta.llama3-70b-instruct-v1:0 mistral.mistral-7b-instruct-v0:2 amazon.nova-pro-v1:0
        openai.gpt-oss-120b-1:0 my-bedrock
        arn:aws:bedrock:us-east-1:123456789012:inference-profile/x""",
    "spring": """marco-o1 Skywork-o1 gpt2 gpt-j-6b gpt-neox-20b gpt4all biogpt EleutherAI/gpt-neo
        yi-34b-GPTQ olmo1 claude2-alpaca-7b something""",
}


@pytest.mark.parametrize(("name", "provider"), [(n, p) for p, names in NAMES.items() for n in names.split()])
def test_a_name_gives_its_provider(name, provider):
    assert infer_provider(name) == provider
