"""Training questions, the responses that schemes show, and which of their tokens carry loss."""
