"""What goes into a model, what comes out, and when two answers agree. No torch here."""
