"""First word vectors from the collection itself, by latent semantic analysis.

A few hundred judged queries cannot teach KNRM which words are alike, and the documents can.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .batches import IndexedCollection
from .model import Knrm

_DOCUMENTS = 50_000  # at most this many are used


@torch.no_grad()
def start_new_words(model: Knrm, indexed: IndexedCollection) -> None:
    """Give a vector to each of the collection's words that has none yet."""
    table, rows = model.embedding.weight, indexed.rows.to(model.started.device)
    old = model.started[rows] & (rows > 0)
    new = ~model.started[rows] & (rows > 0)
    if not new.any():
        return
    vectors = _latent(indexed, table.shape[1]).to(table.device)
    if old.any():  # turn the new space to fit the words that an earlier task placed
        left, _, right = torch.linalg.svd(vectors[old].T @ F.normalize(table[rows[old]], dim=1))
        vectors = vectors @ left @ right
    table[rows[new]] = vectors[new]
    model.started[rows[new]] = True


def _latent(indexed: IndexedCollection, width: int) -> Tensor:
    collection = indexed.collection
    sample = range(0, len(collection.names), 1 + len(collection.names) // _DOCUMENTS)
    found = [np.unique(collection.documents[place], return_counts=True) for place in sample]
    terms, counts = (
        torch.from_numpy(np.concatenate(part)).long() for part in zip(*found, strict=True)
    )
    documents = torch.arange(len(found)).repeat_interleave(torch.tensor([len(t) for t, _ in found]))
    values = (counts.sqrt() * torch.from_numpy(collection.rarity)[terms]).to(
        torch.get_default_dtype()
    )
    values /= (
        torch.zeros(len(found))
        .index_add_(0, documents, values**2)
        .sqrt()
        .clamp(min=1e-6)[documents]
    )
    shape = len(collection.terms) + 1, len(found)
    matrix = torch.sparse_coo_tensor(
        torch.stack([terms, documents]), values, shape, check_invariants=False
    )
    left, sizes, _ = torch.svd_lowrank(matrix.coalesce(), min(width, *shape), niter=4)
    return F.pad(F.normalize(left * sizes.sqrt(), dim=1), (0, width - len(sizes)))
