"""The `search` environment: question answering with BM25 retrieval."""

from .environment import open_search

__all__ = ["open_search"]
