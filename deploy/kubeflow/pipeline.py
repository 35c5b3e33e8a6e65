"""A Kubeflow pipeline that extracts a folder of documents and scores the records. No step asks for a GPU.

make pipeline ARGS="--image REGISTRY/forebay-extract:TAG -o pipeline.yaml"
"""

import argparse

from kfp import compiler, dsl, kubernetes

MOUNT = "/data"

# The values come as arguments, so that none is read as shell. Status 1 may say only that some documents failed, and
# then the summary says that the run got to its end with an answer. Records of an earlier try prove nothing.
EXTRACT = """
set -f
folder=$1 output=$2 server=$3 model=$4 schemas=$5 log=$(mktemp)
set -- --retry-failed --server="$server" --output="$output" ${model:+--model="$model"}
for schema in $schemas; do set -- "$@" --schema="$schema"; done
{ forebay extract "$@" -- "$folder" 2>&1; echo "Exit status $?"; } | tee "$log"
case $(tail -n 1 "$log") in
  "Exit status 0") ;;
  "Exit status 1") grep -qE '^(Done in .*|Nothing is left to run): [1-9][0-9,]* answered' "$log" ;;
  *) exit 1 ;;
esac
"""
EVALUATE = 'mkdir -p "$(dirname "$3")" && forebay evaluate --truth="$2" --report="$3" -- "$1"'


def build(image: str) -> dsl.base_component.BaseComponent:
    @dsl.container_component
    def extract(folder: str, output: str, server: str, model: str, schemas: str) -> dsl.ContainerSpec:
        return dsl.ContainerSpec(image, ["sh", "-c", EXTRACT, "sh"], [folder, output, server, model, schemas])

    @dsl.container_component
    def evaluate(output: str, truth: str, report: dsl.Output[dsl.HTML]) -> dsl.ContainerSpec:
        return dsl.ContainerSpec(image, ["sh", "-c", EVALUATE, "sh"], [output, truth, report.path])

    @dsl.pipeline(name="forebay-extract")
    def pipeline(
        server: str,
        volume: str = "documents",
        folder: str = f"{MOUNT}/scans",
        output: str = f"{MOUNT}/records.jsonl",
        schemas: str = "invoice receipt bank_statement",
        model: str = "",
        truth: str = "",
    ) -> None:
        """Detect each document's type, extract its fields, and score them if `truth` names the known values."""
        extraction = extract(folder=folder, output=output, server=server, model=model, schemas=schemas)
        # The output is on the volume, so a step that is evicted resumes.
        extraction.set_cpu_request("4").set_memory_request("4Gi").set_retry(3, backoff_duration="30s")
        extraction.set_env_variable("FOREBAY_DOCUMENTS__DECODERS", "4")
        # The server may have been scaled to zero.
        extraction.set_env_variable("FOREBAY_STARTUP_WAIT_SECONDS", "900")
        kubernetes.use_secret_as_env(extraction, "forebay", {"server-api-key": "FOREBAY_SERVER_API_KEY"}, optional=True)
        with dsl.If(truth != "", name="has-truth"):
            evaluation = evaluate(output=output, truth=truth).after(extraction)
        for step in (extraction, evaluation):
            kubernetes.mount_pvc(step, pvc_name=volume, mount_path=MOUNT)
            # The same parameters do not mean the same files.
            step.set_caching_options(False)

    return pipeline


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--image", default="forebay-extract:0.1.0", help="built from the Dockerfile beside this file")
    parser.add_argument("--output", "-o", default="pipeline.yaml")
    options = parser.parse_args()
    compiler.Compiler().compile(build(options.image), options.output)
