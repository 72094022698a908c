"""Pure functions from an operation, its shapes and a device's capabilities to kernel launches."""
