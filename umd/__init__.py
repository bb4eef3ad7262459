"""What is asked, and whether it matches: graphs, expressions and matchers."""
