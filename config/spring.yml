# A Spring application's own file. modelreg reads its model settings and ignores the rest.
#   modelreg --config config/spring.yml check

server:
  port: 8080

spring:
  application:
    name: triage                 # names modelreg's state file
  datasource:
    url: ${DATABASE_URL}         # not modelreg's, so it need not be set
  ai:
    security:
      layer1:
        model: qwen2.5:7b
        backup:
          model: llama3.1:8b
      layer2:
        model: llama3.1:8b
        backup:
          model: gpt-5.4-mini
      tiered:
        layer1:
          timeout-ms: 30000
        layer2:
          timeout-ms: 60000
    openai:
      base-url: https://api.openai.com     # without /v1, as Spring AI has it
      api-key: ${OPENAI_API_KEY:}
      chat:
        options:
          model: gpt-5.4-mini

contexa:
  llm:
    chat:
      ollama:
        base-url: ${OLLAMA_HOST:http://127.0.0.1:11434}
        model: qwen2.5:7b        # also the default model
