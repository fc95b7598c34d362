"""The persistent store of runs, tasks, leases and groups.

Each query is a function that takes a `Transaction`. `Store` runs it in a thread, off the event loop. On PostgreSQL,
transactions run concurrently and lock rows in this order: `rollout_store`, `runs` by key, `replicas`, `queue`.
"""

from .database import Store
from .transaction import CLAIM_REVOKED, CONTROL_STATE_CHANGED, TASK_QUEUED, StoreUnavailableError, Transaction

__all__ = ["CLAIM_REVOKED", "CONTROL_STATE_CHANGED", "TASK_QUEUED", "Store", "StoreUnavailableError", "Transaction"]
