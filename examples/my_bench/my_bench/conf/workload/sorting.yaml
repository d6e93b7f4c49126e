_target_: my_bench.Sorting
size: 100000
