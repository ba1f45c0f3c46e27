"""Decoding: its options, the searches, and the KV caches that they run on."""
