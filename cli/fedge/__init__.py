"""Federated learning for edge boards."""
