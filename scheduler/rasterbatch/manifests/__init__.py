"""Manifests: reading the formats that users have, writing our own, and comparing them."""
