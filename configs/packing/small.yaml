# Small packs: on a CPU, many small steps train better than fewer large ones.
max_input_tokens: 1024
max_context_tokens: 1024
