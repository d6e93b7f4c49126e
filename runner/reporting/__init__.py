"""Views of results: tables, reports and comparisons."""
