"""Plain data, without torch: schemes, models, placement and settings."""
