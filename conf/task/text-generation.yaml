_target_: runner.tasks.text_generation.TextGeneration
name: text-generation
chat: null
system: null
template_kwargs: null
