"""For maintainers. Nothing here is installed."""
