"""`export`: makes a folder that runs a tune's winner without runner."""
