"""Replaces long passages with numbered summaries. The model can request the original of a block with a tool call."""
