defaults: [auto, _self_]
name: dslim/bert-base-NER
