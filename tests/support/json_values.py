"""Comparison of decoded JSON values."""


def is_json_superset(actual, expected):
    """Return whether `actual` equals `expected`, except for fields that later formats added."""
    if isinstance(expected, dict):
        return all(key in actual and is_json_superset(actual[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_json_superset, actual, expected))
    return actual == expected
