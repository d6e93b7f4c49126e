"""Views of results: tables, reports and MLflow."""
