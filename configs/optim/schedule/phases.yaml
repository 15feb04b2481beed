# A rise, a hold, a cosine to a tenth, and two low steps. The proportions are DeepSeek-V3's (arXiv 2412.19437),
# but for its warm-up of 2,000 steps.
type: phases
phases:
  rise: {type: linear, until: 1%, from: 0, to: 1}
  hold: {type: constant, until: 67.5%}
  fall: {type: cosine, until: 96.6%, to: 0.1}
  low: {type: constant, until: 98.9%}
  last: {type: constant, from: 0.033}
