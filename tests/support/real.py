"""The real models that tests run."""

GRANITE = "ibm-granite/granite-4.0-350m"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
