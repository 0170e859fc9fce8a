"""LoRA training with TRL's trainers on the shared-prefix forward pass."""
