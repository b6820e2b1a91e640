# @package _global_
# For `selfgen` on a CPU: only QA kinds with quoted answers, so that no model reads a whole document.
defaults:
  - override /model: smollm2-135m

selfgen:
  questions: 0
  lookups: 4
  clozes: 1
  continuations: 0
  summary: false
  max_question_tokens: 28
  top_k: 0 # quoted answers have no teacher log-probabilities
