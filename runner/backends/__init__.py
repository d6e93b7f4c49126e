"""What runs a model. A back end is a `Backend` here, and a YAML file in conf/optimization."""
