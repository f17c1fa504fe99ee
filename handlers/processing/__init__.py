"""Input processing (typed request -> engine request) and output processing (tokens -> response)."""
