"""A search for the best setting within a time budget, which has an answer whenever it ends.

It knows no workload. Its user gives it a `Space`, an `Objective` and constraints (`problem`), and
a file for the trials (`trials`). `halving.Search` decides what to try, and holds the answer.
"""
