"""Find out which part of alignment makes a language model overconfident."""
