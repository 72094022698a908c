"""Loading has two stages: `files` reads the headers and needs no device, and `assembly` uploads."""
