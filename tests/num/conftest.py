from itertools import pairwise

import networkx as nx
import numpy as np
import pytest

from odel2o import num


@pytest.fixture(scope="session")
def graph():
    """A ring of six cities with two chords, and capacities in bit/s."""
    graph = nx.Graph()
    cities = ["Oslo", "Bonn", "Rome", "Bern", "Riga", "Nice", "Oslo"]
    for number, edge in enumerate([*pairwise(cities), ("Oslo", "Bern"), ("Bonn", "Riga")]):
        graph.add_edge(*edge, capacity=[1e10, 2.4e9, 1.55e8][number % 3])
    return graph


@pytest.fixture(scope="session")
def demands(graph):
    return 1e7 * num.gravity_demands(num.network(graph), 30)


@pytest.fixture(scope="session")
def model(graph, demands):
    return num.train(graph, demands, layers=4, steps=40, progress=False)


@pytest.fixture(scope="session")
def highest_load():
    """The highest utilisation, worked out from node lists alone."""

    def load(graph, paths, rates):
        traffic = {}
        for path, rate in zip(paths, np.transpose(rates), strict=True):
            for hop in pairwise(path):
                traffic[hop] = traffic.get(hop, 0) + rate
        return max(np.max(total) / graph.edges[hop]["capacity"] for hop, total in traffic.items())

    return load
