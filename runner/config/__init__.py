"""From overrides and YAML to checked jobs."""
