"""From files, on disk or on the hub, to weights on a device."""
