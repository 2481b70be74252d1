"""The log: event types, their one encoding, the hash chain and the reader."""
