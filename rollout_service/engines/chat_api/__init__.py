"""The client of an OpenAI-compatible chat API, which returns messages but no token ids."""
