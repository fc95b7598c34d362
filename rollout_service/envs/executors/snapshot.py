"""Copies the state of an isolated instance out of its process, for reward functions."""

import functools
import inspect
import pickle
from types import MemberDescriptorType, SimpleNamespace
from typing import Any


class InstanceSnapshot(SimpleNamespace):
    """The copied attributes of an instance. `__omitted__` maps each other attribute to the reason for its omission."""

    def __getattr__(self, name: str) -> Any:
        reason = vars(self).get("__omitted__", {}).get(name)
        if reason:
            # This is not an AttributeError, which `getattr(env, name, 0)` would silently turn into a reward.
            raise RuntimeError(f"attribute {name!r} was not copied from the isolated instance's process: {reason}")
        raise AttributeError(f"the environment has no attribute {name!r}")


def take_snapshot(instance: Any) -> InstanceSnapshot:
    """Return the picklable instance attributes, public properties and scalar class attributes of `instance`."""
    copied = {}
    omitted = {}
    instance_attributes = getattr(instance, "__dict__", {})
    for name in {name for name in (*dir(instance), *instance_attributes) if not name.startswith("__")}:
        if name not in instance_attributes and not _should_copy_class_attribute(instance, name):
            omitted[name] = "only instance attributes, public properties and scalar class attributes are copied"
            continue
        try:
            value = getattr(instance, name)
        except AttributeError:
            continue
        except Exception as error:
            omitted[name] = f"it raised {error!r}"
            continue
        if is_picklable(value):
            copied[name] = value
        else:
            omitted[name] = "it cannot be pickled"
    return InstanceSnapshot(**copied, __omitted__=omitted)


def is_picklable(value: Any) -> bool:
    """Return whether `value` can be both pickled and unpickled."""
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def _should_copy_class_attribute(instance: Any, name: str) -> bool:
    """Accept only scalars, slots and public properties. A class may hold a dataset, too large to copy per episode."""
    attribute = inspect.getattr_static(instance, name, None)
    if isinstance(attribute, property | functools.cached_property):
        return not name.startswith("_")
    return isinstance(attribute, MemberDescriptorType | str | int | float | None)
