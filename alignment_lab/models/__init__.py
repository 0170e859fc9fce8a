"""Loading models and adapters, and scoring questions with them."""
