"""webdataset wants to split its shards among the ranks, while a `StepLoader` needs them whole."""


def load_with_each_splitter(folder):
    import torch
    import webdataset

    import distinit.torch

    dist = distinit.init(seed=1)
    distinit.torch.init_process_group(dist)

    def write():
        with webdataset.ShardWriter(f"{folder}/%d.tar", maxcount=4, verbose=0) as shards:
            for number in range(8):
                shards.write({"__key__": f"{number}", "cls": number})

    def load(workers=0, **options):
        samples = webdataset.WebDataset(f"{folder}/{{0..1}}.tar", shardshuffle=False, **options)
        loader = torch.utils.data.DataLoader(samples.decode().to_tuple("cls"), num_workers=workers)
        try:
            steps = distinit.torch.StepLoader(dist, loader, 2)
            return [int(batch[0]) for step in steps for batch in step.for_evaluation()]
        except distinit.Error as error:
            return str(error)

    distinit.on_rank_zero(dist, write)
    split = load(nodesplitter=webdataset.split_by_node)
    return [load(nodesplitter=None), split, load(), load(workers=1)]


def test_a_split_data_set_is_refused_with_the_remedy(job, tmp_path):
    results = job(2, load_with_each_splitter, str(tmp_path), timeout=300).results
    assert [whole for whole, *_ in results] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    for _, *errors in results:
        assert all("nodesplitter=None" in error for error in errors)
