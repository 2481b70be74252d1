"""Stored runs: recording, replaying, resuming, forking, comparing and auditing them."""
