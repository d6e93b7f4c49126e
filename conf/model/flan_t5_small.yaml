defaults: [auto, _self_]
name: google/flan-t5-small
