_target_: runner.tasks.image_text_to_text.ImageTextToText
name: image-text-to-text
chat: null
system: null
template_kwargs: null
