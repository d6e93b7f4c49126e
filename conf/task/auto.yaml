# Read from the checkpoint. The keys of any other option may be set here too.
name: auto
