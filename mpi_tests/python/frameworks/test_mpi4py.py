"""Beside mpi4py, whichever of the two starts MPI."""

import pytest


@pytest.mark.parametrize("is_first", [True, False])
def test_both_use_one_mpi(job, is_first):
    def rank(is_first):
        if is_first:
            from mpi4py import MPI
        import distinit

        dist = distinit.init(seed=1, deterministic=True)
        from mpi4py import MPI

        assert MPI.COMM_WORLD.rank == dist.comm.rank == dist.rank
        return [dist.local_comm.allreduce(1), dist.cross_comm.size, distinit.exact_sum(dist, 1)]

    outcome = job("2+1", rank, is_first, variables={"PYTHONHASHSEED": None})
    assert outcome.results == [[2, 2, 3], [2, 1, 3], [1, 2, 3]]
    assert outcome.err.count("because MPI was running already") == is_first


def test_an_error_on_our_communicators_raises(job):
    def rank():
        import distinit

        dist = distinit.init(seed=1)
        from mpi4py import MPI

        kinds = []
        for comm in (dist.comm, dist.local_comm, dist.cross_comm):
            try:
                comm.Send(b"", dest=99)
            except MPI.Exception as error:
                kinds.append(error.Get_error_class() == MPI.ERR_RANK)
        return kinds

    assert job(2, rank).results == [[True] * 3] * 2


def test_a_communicator_limits_the_job(job):
    def rank():
        from mpi4py import MPI

        import distinit

        dist = distinit.init(seed=1, comm=MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank % 2))
        return [dist.rank, distinit.exact_sum(dist, 1)]

    assert job(3, rank).results == [[0, 2], [0, 1], [1, 2]]


def test_an_uncaught_exception_ends_a_job_that_mpi4py_started(job):
    def rank():
        from mpi4py import MPI

        import distinit

        if distinit.init(seed=1).rank == 1:
            raise KeyError("plan" + "ted")
        MPI.COMM_WORLD.Barrier()

    assert job(2, rank, status=1).err.count("KeyError: 'planted'") == 1


def test_freeing_a_groups_communicator_does_not_harm_the_next_one(job):
    def rank():
        import distinit

        dist = distinit.init(seed=1)
        group = dist.split(0)
        group.comm.Free()
        own = dist.comm.Dup()
        del group
        dist.split(dist.rank)
        return own.allreduce(1)

    assert job(2, rank).results == [2, 2]
