"""Fills the hub's cache with a model's files. It runs in vLLM's interpreter.

vLLM would list them by commit. A mirror of the hub may list them only by branch, and vLLM then finds no weights.
"""

import sys

from huggingface_hub import hf_hub_download, list_repo_files, model_info

model = sys.argv[1]
commit = model_info(model).sha
for name in list_repo_files(model):
    if name.endswith((".json", ".jinja", ".txt", ".safetensors")):
        hf_hub_download(model, name, revision=commit)
