"""Simulated sensors, and a fleet on a virtual clock."""
