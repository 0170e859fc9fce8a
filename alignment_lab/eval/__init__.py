"""Scoring questions, stored predictions and metrics."""
