"""The API formats that agents can use. Each module implements the `base.ApiFormat` protocol."""
