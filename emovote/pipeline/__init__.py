"""From utterances to features: extraction, datasets, the cache, and parallel execution."""
