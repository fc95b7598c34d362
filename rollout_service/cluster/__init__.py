"""This process as one replica of a store. With SQLite it is the only replica, and runs the same code."""

from .capacity import CapacityAllocator
from .engine_key import get_engine_key
from .engine_membership import EngineMembership
from .heartbeat import Heartbeat
from .lease import Lease
from .locks import ClusterLocks
from .maintenance import StoreMaintenance
from .policy_controller import PolicyController
from .policy_updater import PolicyUpdater
from .propagation import StatePropagator
from .weight_synchronizer import WeightSynchronizer

__all__ = [
    "CapacityAllocator",
    "ClusterLocks",
    "EngineMembership",
    "Heartbeat",
    "Lease",
    "PolicyController",
    "PolicyUpdater",
    "StatePropagator",
    "StoreMaintenance",
    "WeightSynchronizer",
    "get_engine_key",
]
