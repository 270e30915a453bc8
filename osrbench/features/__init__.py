"""Model loading, feature extraction and its cache, shared by inference and training."""
