"""The export formats, and the precisions that each supports."""

FLOATS = ("f32", "f16", "bf16")
K_QUANTS = ("q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_m")
QUANTS = (*FLOATS, "q8_0", "q4_0", *K_QUANTS)
FORMS = {"merged": FLOATS, "gguf": QUANTS, "gguf-adapter": ("f32",), "gguf-base": QUANTS}
DEFAULT_QUANT = "q8_0"
MAX_ERROR = 0.05
