"""Looking inside a model, and finding the op that is to blame."""
