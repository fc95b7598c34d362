"""vLLM: the HTTP client, its wire format, and the supervisor behind `--engine vllm`."""
