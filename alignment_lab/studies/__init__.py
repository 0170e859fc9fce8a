"""What a recipe asks for: its models, the training of their schemes, and what each is scored on."""
