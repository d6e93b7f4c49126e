_target_: runner.tasks.retrieval.Retrieval
name: retrieval
query_prefix: null
passage_prefix: null
normalize: null
