"""`confirm`: measures stored jobs again, interleaved, until their order is settled."""
