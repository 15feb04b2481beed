type: multistep
milestones: [50%, 75%]
gamma: 0.1
warmup: 0
warmup_from: 0
