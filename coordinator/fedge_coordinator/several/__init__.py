"""Runs with several models, each device belonging to one: clusters, and different architectures.

Each model is an ordinary run over its own devices, with a record and blobs of its own. `run.py` keeps them in step.
"""
