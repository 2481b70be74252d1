"""The viewer: a read-only site over a store, served on loopback."""
