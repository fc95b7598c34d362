"""The request logic of the clients. It does no I/O, so `Client` and `AsyncClient` share it."""
