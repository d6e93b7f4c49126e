"""A task and a back end in a package of one's own. docs/extending.md walks through them."""
