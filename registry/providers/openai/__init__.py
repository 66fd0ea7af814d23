"""OpenAI's protocol, and the servers that speak it."""
