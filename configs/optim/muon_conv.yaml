# The recipe muon for a convolutional network: each kernel but the first is one matrix, outputs by the rest.
defaults:
  - muon
  - _self_

groups:
  kernels:
    match: {ndim: 4}
    keep_tags: true
    exclude: [conv1, stem, "*.embedder.embedder"]  # the layer that reads the image, in torchvision, timm and transformers
    optional: true
    optimizer: ${..hidden.optimizer}
    lr: ${..hidden.lr}
    as_matrices: true
  hidden: {optional: true}
