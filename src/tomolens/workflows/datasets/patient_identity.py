"""Grouping of lesions by patient, so that no patient is in both the training and the test data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tomolens.core.patient_ids import get_sibling_ids
from tomolens.models.card import ModelCard
from tomolens.workflows.datasets.cohort_row import CohortRow

AnyRow = TypeVar("AnyRow", bound=CohortRow)


def compute_patient_groups(lesions: Sequence[CohortRow]) -> np.ndarray:
    """Return each lesion's patient index. IDs that share an image or a linked lesion are one patient."""
    id_nodes = np.unique([lesion.patient_id.strip().casefold() for lesion in lesions], return_inverse=True)[1]
    edges = [
        (node, key) for node, lesion in zip(id_nodes, lesions, strict=True) for key in lesion.identity_keys
    ]
    source_nodes, keys = zip(*edges, strict=True)
    key_nodes = np.unique(keys, return_inverse=True)[1] + len(lesions)
    graph = coo_array((np.ones(len(edges)), (source_nodes, key_nodes)), shape=(key_nodes.max() + 1,) * 2)
    return connected_components(graph, directed=False)[1][id_nodes]


def link_patient_ids(lesions: Sequence[AnyRow]) -> list[AnyRow]:
    """Return `lesions` with `same_patient_as` set where one patient has several IDs."""
    grouped = list(zip(compute_patient_groups(lesions), lesions, strict=True)) if lesions else []
    first_ids = dict(sorted(((group, lesion.patient_id) for group, lesion in grouped), reverse=True))
    return [
        lesion if lesion.patient_id == first_ids[group] else replace(lesion, same_patient_as=first_ids[group])
        for group, lesion in grouped
    ]


def find_seen_patients(manifests: Sequence[ModelCard], lesions: Sequence[CohortRow]) -> set[str]:
    """Return the IDs of the patients that any of the models was trained on, under that ID or another."""
    # A run may have stored only the per-image ID of another view of the patient.
    key_sets = [lesion.identity_keys | get_sibling_ids(lesion.row.patient_id) for lesion in lesions]
    all_keys = set[str]().union(*key_sets)
    if not (seen_keys := set().union(*(manifest.find_training_patients(all_keys) for manifest in manifests))):
        return set()
    groups = compute_patient_groups(lesions)
    seen_groups = {group for group, keys in zip(groups, key_sets, strict=True) if keys & seen_keys}
    return {lesion.patient_id for group, lesion in zip(groups, lesions, strict=True) if group in seen_groups}
