"""Against real Lightning."""


def test_lightning_shuffles_alike_on_all_ranks_and_a_set_pool_is_a_warning(job):
    def rank():
        import torch

        import distinit

        torch.set_num_interop_threads(7)
        distinit.init(seed=2**32 + 3)
        from lightning.fabric.utilities.seed import reset_seed

        own = torch.initial_seed()
        reset_seed()
        return [own, torch.initial_seed()]

    outcome = job(2, rank)
    assert outcome.results == [[2**32 + 3, 3], [2**32 + 4, 3]]
    assert "was already 7 and cannot become the planned 1" in outcome.err
