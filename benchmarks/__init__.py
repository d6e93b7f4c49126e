"""The scripts behind docs/figures.md. Run each from the top folder, on an idle machine."""
