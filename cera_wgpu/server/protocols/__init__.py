"""One file a protocol. Each translates a body to the one inner `Request`, and writes the reply."""
