"""The KV-cache layer of LLM inference."""
