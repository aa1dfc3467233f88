"""The coordinator's side of differential privacy, and of owners' consent. Secure aggregation is in `masking/`."""
