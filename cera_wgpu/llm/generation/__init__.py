"""Running many sequences on one model."""
