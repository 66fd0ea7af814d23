# yaml-language-server: $schema=../docs/modelreg.schema.json
#
# Local models first. When they fail, a cloud model answers, within a monthly budget.
#   modelreg --config config/local-with-cloud-backup.yml check
# Put the keys in the environment or in .env. A model whose key is missing is passed over.

layer1:                          # fast and cheap
  model: qwen2.5:7b
  backup: gpt-5.4-mini
  timeout-ms: 30000

layer2:                          # strong
  model: qwen2.5:14b
  backups: [anthropic/claude-haiku-5-5, gpt-5.4-mini]
  timeout-ms: 120000

monthly-usd: 50                  # all models together; local ones keep working when it is spent

runtimes:
  ollama:
    base-url: ${OLLAMA_HOST:http://127.0.0.1:11434}
  openai:
    api-key: ${OPENAI_API_KEY:}
  anthropic:
    api-key: ${ANTHROPIC_API_KEY:}

---
# With `--profile private` or MODELREG_PROFILES=private, the cloud backups are never used.
spring.config.activate.on-profile: private
local-only: true
