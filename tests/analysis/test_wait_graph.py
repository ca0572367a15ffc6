from stress.analysis.wait_graph import WaitGraph


def test_the_end_with_most_direct_waiters_comes_first():
    graph = WaitGraph([(0, 1), (1, 2), (3, 9), (4, 9), (4, 9)])
    assert graph.ends == [9, 2]
    assert (graph.behind(2), graph.behind(0)) == ({0, 1}, set())


def test_a_cycle_is_a_deadlock_only_if_no_chain_ends():
    cycle = [(0, 1), (1, 0), (2, 0)]
    assert WaitGraph(cycle).is_deadlocked
    assert WaitGraph(cycle).behind(0) == {0, 1, 2}
    assert not WaitGraph([*cycle, (1, 5)]).is_deadlocked
    assert not WaitGraph([]).is_deadlocked


def test_waits_between_nodes():
    assert WaitGraph([(0, 3), (3, 4), (4, 7)]).between_nodes(4).awaits == {3: {4}}
