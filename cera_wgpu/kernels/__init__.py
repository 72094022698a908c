"""One frozen dataclass a template."""
