"""Loading models and adapters, and the shared-prefix forward pass."""
