"""Making GGUF files: from checkpoints, and from nothing."""
