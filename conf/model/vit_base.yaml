defaults: [auto, _self_]
name: google/vit-base-patch16-224
