defaults: [auto, _self_]
name: openai/whisper-tiny
