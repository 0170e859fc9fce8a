"""The run directory, the names of the models in it, and the fingerprints that keep its contents apart."""
