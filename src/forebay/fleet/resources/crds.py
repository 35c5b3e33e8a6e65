"""From the models to CustomResourceDefinitions. `python -m forebay.fleet.resources.crds FOLDER` writes them."""

import sys
from pathlib import Path
from typing import Any

import yaml

from forebay.fleet.resources.base import GROUP, NAME_PATTERN, VERSION, Resource
from forebay.fleet.resources.cache import ModelCache
from forebay.fleet.resources.cluster import GPUCluster
from forebay.fleet.resources.endpoint import InferenceEndpoint
from forebay.fleet.resources.pool import GPUPool
from forebay.fleet.resources.quota import GPUTenantQuota

RESOURCES: tuple[type[Resource], ...] = (GPUCluster, GPUPool, InferenceEndpoint, ModelCache, GPUTenantQuota)
_NAME_RULE = {
    "rule": f"self.metadata.name.matches('{NAME_PATTERN}')",
    "message": "a name has up to 40 small letters, digits and hyphens, and starts with a letter",
}

Schema = dict[str, Any]


def files() -> dict[str, str]:
    opening = "# Made from the models in src/forebay/fleet/resources by `make reference`.\n"
    return {
        f"{each.plural}.yaml": opening + yaml.safe_dump(crd(each), sort_keys=False, width=120) for each in RESOURCES
    }


def crd(resource: type[Resource]) -> Schema:
    whole = resource.model_json_schema()
    whole["properties"] = {name: whole["properties"][name] for name in ("spec", "status")}
    whole["required"] = [name for name in whole["required"] if name == "spec"]
    schema = _structural(whole, whole.pop("$defs")) | {"x-kubernetes-validations": [_NAME_RULE]}
    columns = resource.columns | {"Age": ("date", ".metadata.creationTimestamp")}
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path} for name, (kind, path) in columns.items()
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{resource.plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced" if resource.is_namespaced else "Cluster",
            "names": {"kind": resource.__name__, "plural": resource.plural, "categories": ["forebay"]},
            "versions": [version],
        },
    }


def _structural(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """Return a schema as Kubernetes takes it: with no references, no nulls, and one kind of union."""
    schema = {key: value for key, value in schema.items() if key != "title" and value not in (None, [])}
    if reference := schema.pop("$ref", None):
        return _structural(definitions[reference.rpartition("/")[2]] | schema, definitions)
    if choices := [choice for choice in schema.pop("anyOf", ()) if choice.get("type") != "null"]:
        if len(choices) == 1:
            return _structural(choices[0] | schema, definitions)
        limits = {key: value for choice in choices for key, value in choice.items() if key != "type"}
        return schema | limits | {"x-kubernetes-int-or-string": True}
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    for key in ("items", "additionalProperties"):
        if key in schema:
            schema[key] = _structural(schema[key], definitions)
    if "properties" in schema:
        schema["properties"] = {name: _structural(each, definitions) for name, each in schema["properties"].items()}
    if schema.get("default") == {}:
        del schema["default"]
    elif "default" in schema:
        schema["default"] = _pruned(schema["default"])
    return schema


def _pruned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _pruned(field) for key, field in value.items() if field not in (None, [], {})}
    return list(map(_pruned, value)) if isinstance(value, list) else value


if __name__ == "__main__":
    for name, text in files().items():
        Path(sys.argv[1], name).write_text(text)
