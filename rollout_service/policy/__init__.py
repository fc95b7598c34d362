"""Which weights are sampled from, and whether sampling is paused."""
