"""Whether a graph matches: patterns, the search for them, criteria and matchers."""
