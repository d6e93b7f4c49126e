defaults: [auto, _self_]
name: cross-encoder/ms-marco-MiniLM-L6-v2
