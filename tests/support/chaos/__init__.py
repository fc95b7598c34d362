"""The chaos test: three replicas behind nginx run episodes while each component fails in turn."""
