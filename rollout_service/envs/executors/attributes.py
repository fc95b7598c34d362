"""Reads the optional attributes of an environment instance."""

import inspect
from typing import Any


def get_optional_attribute(instance: Any, name: str) -> Any:
    """Return the attribute `name` of `instance`, or None if it is absent. An error inside a property is raised."""
    class_attribute = inspect.getattr_static(type(instance), name, None)
    if class_attribute is None or inspect.ismemberdescriptor(class_attribute):
        return getattr(instance, name, None)
    return getattr(instance, name)
