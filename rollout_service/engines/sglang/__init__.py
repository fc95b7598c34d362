"""SGLang: the HTTP client, its wire format, and the checks of a server's configuration."""
