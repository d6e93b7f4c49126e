"""How a model is loaded and called. These modules run in workers only."""
