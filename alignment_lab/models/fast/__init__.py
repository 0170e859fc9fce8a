"""The shared-prefix forward pass. All code that reaches inside a model or inside torch is here."""
