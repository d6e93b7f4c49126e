defaults: [auto, _self_]
name: sentence-transformers/all-MiniLM-L6-v2
