"""The operations: each checks its arguments, asks for a plan and launches it."""
