"""Embed some texts, load them into the vector store Qdrant, and search them.

    pip install qdrant-client
    FOREBAY_SERVERS=http://gpu-1:8000 python examples/search.py "What makes electricity from water?"

The server needs an embedding model. The store is the folder `search-store`; for a Qdrant server, give a `url` instead.
"""

import sys
from collections.abc import Sequence
from contextlib import closing

from qdrant_client import QdrantClient, models

from forebay import BlockingClient
from forebay.sinks import Embedded

COLLECTION = "texts"
TEXTS = [
    "A forebay is the pool that feeds a turbine.",
    "Sourdough needs a day to rise.",
    "The night train to Vienna leaves at eight.",
    "Owls hunt mice after dark.",
]


class QdrantSink:
    def __init__(self, store: QdrantClient) -> None:
        self._store = store

    def write(self, records: Sequence[Embedded]) -> None:
        if not self._store.collection_exists(COLLECTION):
            vectors = models.VectorParams(size=len(records[0].vector), distance=models.Distance.COSINE)
            self._store.create_collection(COLLECTION, vectors)
        points = [models.PointStruct(id=one.id, vector=one.vector, payload=dict(one.metadata)) for one in records]
        self._store.upsert(COLLECTION, points)


def main(question: str = "What makes electricity from water?") -> None:
    with BlockingClient() as client, closing(QdrantClient(path="search-store")) as store:
        client.embed_into(QdrantSink(store), ((number, text, {"text": text}) for number, text in enumerate(TEXTS)))
        for hit in store.query_points(COLLECTION, client.embed(question).vector, limit=3).points:
            print(f"{hit.score:.2f}  {(hit.payload or {})['text']}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
