"""What is measured. The parent imports these modules, so they import torch only in functions."""
