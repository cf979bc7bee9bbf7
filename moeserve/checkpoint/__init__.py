"""From a model's files to typed expert weights."""
