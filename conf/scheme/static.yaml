_target_: runner.schemes.static.Static
name: static
